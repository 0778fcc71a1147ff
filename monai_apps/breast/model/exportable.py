"""The whole classifier as one module, which can be traced to TorchScript and ONNX."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from monai_apps.breast.model.classifier import BranchOutput, LesionClassifier
from monai_apps.breast.model.encoders import normalize_intensity
from monai_apps.errors import ModelFileError


class WholeImageClassifier(nn.Module):
    """Maps grayscale images without a mask or box to the numeric columns of `predictions.csv`.

    Attributes:
        columns: What each number in a row of the output is.
    """

    def __init__(self, classifier: LesionClassifier) -> None:
        super().__init__()
        if classifier.scorer == "odin":
            raise ModelFileError(
                "A model that flags by ODIN needs gradients, so it cannot be exported. Use another --scorer."
            )
        self.classifier, self.encoder, self.network = classifier, classifier.encoder, classifier.network
        # This also makes what the scorers derive from the bank, before any tracing.
        with torch.no_grad():
            self.columns = list(self._compute_columns(torch.zeros(1, 1, 32, 32)))

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, 1, H, W) values from 0 to 255 to (B, columns)."""
        return torch.stack(list(self._compute_columns(images).values()), dim=1).float()

    def _compute_columns(self, images: Tensor) -> dict[str, Tensor]:
        encoder = self.encoder
        # As Pillow resizes: across, then down, rounding each time.
        for size in ([images.shape[2], encoder.image_size], [encoder.image_size] * 2):
            images = (interpolate(images, size, mode="bilinear", antialias=True) + 0.5).floor()
        encoded = encoder(normalize_intensity(images))
        inputs = encoded.inputs["whole"]
        output = BranchOutput(
            "whole",
            inputs,
            *self.network.compute_features_and_logits(inputs),
            encoded.global_features,
            encoded.maps,
        )
        columns = self.classifier.compute_scores(output)
        del columns["lesion"], columns["rejected"]
        # There is no column for a reason, so the p-value alone must flag another organ or a flipped image.
        columns["ood_p_value"] = (
            columns["ood_p_value"] * (1 - columns.pop("not_breast")) * (1 - columns.pop("flipped"))
        )
        return columns
