"""A trained network with its calibration and OOD detectors, and its model file."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from monai_apps.breast import BUNDLE
from monai_apps.breast.model.calibration import (
    ConformalCalibrator,
    LesionPresenceCalibrator,
    ProbabilityCalibrator,
    validate_calibration_size,
)
from monai_apps.breast.model.encoders import CropEncoder, EncodedBatch, Encoder
from monai_apps.breast.model.feature_encoder import LesionEncoder, OutlineEncoder
from monai_apps.breast.model.learned_encoder import LearnedEncoder
from monai_apps.breast.model.masks import convert_logits_to_mask, measure_axes
from monai_apps.breast.model.networks import TriAugNetwork, build_network
from monai_apps.breast.model.quantization import dequantize_weights, quantize_weights
from monai_apps.breast.model.subtypes import Subtypes
from monai_apps.breast.ood import scorers
from monai_apps.breast.ood.non_breast import NonBreastDetector
from monai_apps.breast.ood.scorers import ClassGaussians, FeatureBank, Scorer
from monai_apps.breast.preprocessing.images import PreprocessedImage, Region
from monai_apps.config.bundles import get_pretrained_model_path
from monai_apps.errors import ModelFileError, wrap_errors
from monai_apps.io.files import PathLike
from monai_apps.runtime.devices import DeviceContext
from monai_apps.serialization.model_file import get_cpu_state_dict, load_model_file, save_model_file

BATCH_SIZE = 16
CLASS_PREFIX = "probability_"
NOT_BREAST, UNFAMILIAR, UPSIDE_DOWN = "not breast", "unfamiliar", "upside down"
NO_BREAST = "not a breast image"
NO_LESION, BENIGN, MALIGNANT = "no lesion seen", "looks benign", "looks malignant"
UNDIAGNOSED_ANSWERS = (NO_BREAST, NO_LESION)

_ENCODERS = {kind.__name__: kind for kind in (CropEncoder, LearnedEncoder, LesionEncoder, OutlineEncoder)}


@dataclass(frozen=True)
class BranchOutput:
    """The branches' mean output for a batch and one ROI type."""

    region: Region
    inputs: Tensor
    features: Tensor
    logits: Tensor
    global_features: Tensor | None
    maps: Tensor | None


@dataclass
class LesionClassifier:
    """Predicts subtype and malignancy, and scores inputs as out-of-distribution (OOD).

    Attributes:
        encoder: From images to the network's inputs.
        network: The branches.
        compute: Where they run.
        subtypes: The classes.
        scorer: The score behind the flag.
        k_share: The neighbor's rank, as a fraction of the bank.
        flag_rate: Images with a p-value up to this are flagged.
        banks: For each ROI type that the model was trained with, most precise first.
        calibrations: Likewise.
        references: Likewise.
        presence: Says whether there is a lesion, if it was trained on enough normal images.
        organs: Says whether an image is of a breast.
        scene: What release 0.2.0 had instead: the distribution of whole images, as part of `ood_score`.
        cases: The hash of each image in the banks.
        training: What it was trained on, and how.
        digest: Identifies the file that it was loaded from.
    """

    encoder: Encoder
    network: TriAugNetwork
    compute: DeviceContext
    subtypes: Subtypes
    scorer: Scorer
    k_share: float
    flag_rate: float
    banks: dict[Region, FeatureBank] = field(default_factory=dict)
    calibrations: dict[Region, ProbabilityCalibrator] = field(default_factory=dict)
    references: dict[Region, ConformalCalibrator] = field(default_factory=dict)
    presence: LesionPresenceCalibrator | None = None
    organs: NonBreastDetector | None = None
    scene: ClassGaussians | None = None
    cases: list[str] = field(default_factory=list)
    training: dict[str, Any] = field(default_factory=dict)
    digest: str = ""

    @classmethod
    def load(
        cls,
        path: PathLike | None = None,
        compute: DeviceContext | None = None,
        network: nn.Module | None = None,
    ) -> LesionClassifier:
        """Read a model file, by default the bundled one. `network` replaces the stored architecture."""
        path = Path(path or get_pretrained_model_path(BUNDLE))
        content = load_model_file(path, BUNDLE)
        compute = compute or DeviceContext()
        with wrap_errors(path, "does not describe a whole model", "Copy it again, or check network_def."):
            encoder = _ENCODERS[content["preprocessing"].pop("name")](**content["preprocessing"])
            fetched = {
                name: value
                for name, value in encoder.state_dict().items()
                if _is_downloaded_weight(encoder, name)
            }
            encoder.load_state_dict(dequantize_weights(content["encoder"]) | fetched)
            network = build_network(content["architecture"], network)
            network.load_state_dict(content["model"])
            return cls(
                encoder,
                compute.move_to_device(network),
                compute,
                Subtypes(**content["classes"]),
                banks={region: FeatureBank(**bank) for region, bank in content["banks"].items()},
                calibrations={
                    region: ProbabilityCalibrator(**values)
                    for region, values in content["calibrations"].items()
                },
                references={
                    region: ConformalCalibrator(**values) for region, values in content["references"].items()
                },
                presence=(presence := content.get("presence")) and LesionPresenceCalibrator(**presence),
                organs=(organs := content.get("organs")) and NonBreastDetector.from_stored(organs),
                scene=content["scene"] and ClassGaussians(**content["scene"]),
                digest=content["digest"],
                cases=content["cases"],
                training=content["training"],
                **content["scoring"],
            )

    def save(self, path: Path) -> None:
        """Write the model file."""
        weights = {
            name: value
            for name, value in get_cpu_state_dict(self.encoder).items()
            if not _is_downloaded_weight(self.encoder, name)
        }
        content = {
            "architecture": self.network.get_architecture(),
            "model": get_cpu_state_dict(self.network),
            "preprocessing": self.encoder.get_architecture(),
            "encoder": quantize_weights(weights) if isinstance(self.encoder, LearnedEncoder) else weights,
            "classes": asdict(self.subtypes),
            "scoring": {"scorer": self.scorer, "k_share": self.k_share, "flag_rate": self.flag_rate},
            "banks": {region: asdict(bank) for region, bank in self.banks.items()},
            "calibrations": {region: asdict(values) for region, values in self.calibrations.items()},
            "references": {region: asdict(values) for region, values in self.references.items()},
            "presence": self.presence and asdict(self.presence),
            "organs": self.organs and asdict(self.organs),
            "scene": self.scene and asdict(self.scene),
            "cases": self.cases,
            "training": self.training,
        }
        save_model_file(path, BUNDLE, content)

    def has_seen(self, preprocessed: PreprocessedImage) -> bool:
        """Return whether the model was fitted to this frame or to its ultrasound field."""
        return not {preprocessed.case, preprocessed.tissue}.isdisjoint(self.training["seen"])

    def select_roi_type(self, preprocessed: PreprocessedImage) -> Region:
        """Return the most precise ROI type that both the image and the model support."""
        return preprocessed.get_roi_type(limit=next(iter(self.banks)))

    def encode(self, preprocessed_images: Sequence[PreprocessedImage]) -> EncodedBatch:
        """Return the branches' inputs."""
        return self.encoder.encode(preprocessed_images, self.compute)

    @torch.no_grad()
    def run_branches(self, encoded: EncodedBatch, region: Region) -> BranchOutput:
        """Run the branches on the inputs for ROI type `region`."""
        self.network.eval()
        inputs = encoded.inputs[region]
        joined = [
            self.compute(batch, self._compute_features_and_logits).cpu() for batch in inputs.split(BATCH_SIZE)
        ]
        features, logits = torch.cat(joined).tensor_split([-len(self.subtypes.names)], dim=1)
        if not logits.isfinite().all():
            raise ModelFileError(
                "The network's output is not a number. Use --precision float32, or another model."
            )
        return BranchOutput(region, inputs, features, logits, encoded.global_features, encoded.maps)

    def compute_ood_scores(self, scorer: Scorer, output: BranchOutput) -> Tensor:
        """Return each lesion's OOD score by `scorer`."""
        if scorer == "msp":
            return scorers.compute_max_softmax_score(output.logits)
        if scorer == "odin":
            batches = output.inputs.to(self.compute.device).split(BATCH_SIZE)
            return torch.cat([scorers.compute_odin_score(self.network, batch) for batch in batches])
        bank = self.banks[output.region]
        if scorer == "knn":
            return bank.compute_kth_distance(output.features, self.k_share).double()
        return bank.compute_mahalanobis_distance(
            output.features, normalized=scorer == "mahalanobis_normalised"
        ).double()

    def compute_raw_scores(self, output: BranchOutput) -> Tensor:
        """Return the uncalibrated OOD scores; see `ConformalCalibrator`."""
        scores = [self.compute_ood_scores(self.scorer, output)]
        if self.scene and output.global_features is not None:
            scores.append(self.scene.compute_distance(output.global_features).double())
        return torch.stack(scores, dim=1)

    def compute_scores(self, output: BranchOutput) -> dict[str, Tensor]:
        """Return the numeric columns of `predictions.csv` that need no image, and three flags as 0 or 1."""
        calibration, reference = self.calibrations[output.region], self.references[output.region]
        logits, scores = output.logits.double(), reference.combine_scores(self.compute_raw_scores(output))
        malignancy = calibration.slope * self.subtypes.malignancy_logit(logits) + calibration.offset
        probabilities = (logits / calibration.temperature).softmax(dim=1).unbind(1)
        lesion = scores * torch.nan
        not_breast = rejected = flipped = torch.zeros_like(scores)
        if self.presence and output.maps is not None:
            lesion = self.presence.compute_probability(self.encoder.compute_peaks(output.maps))
        if self.organs and output.global_features is not None:
            not_breast, rejected = (
                flag.double() for flag in self.organs.check_images(output.global_features)
            )
        if output.global_features is not None:
            flipped = self.encoder.detect_flips(output.global_features).double()
        return {
            "malignancy": malignancy.sigmoid(),
            "ood_score": scores,
            "ood_p_value": reference.compute_p_values(scores),
            **{
                CLASS_PREFIX + name: column
                for name, column in zip(self.subtypes.names, probabilities, strict=True)
            },
            "lesion": lesion,
            "not_breast": not_breast,
            "rejected": rejected,
            "flipped": flipped,
        }

    def predict(
        self, output: BranchOutput, preprocessed_images: Sequence[PreprocessedImage]
    ) -> list[dict[str, Any]]:
        """Return the model's columns of `predictions.csv` for each image."""
        columns = {name: values.tolist() for name, values in self.compute_scores(output).items()}
        return [
            self._create_prediction(
                preprocessed, output, row, {name: values[row] for name, values in columns.items()}
            )
            for row, preprocessed in enumerate(preprocessed_images)
        ]

    def segment_lesions(
        self, preprocessed_images: Sequence[PreprocessedImage], encoded: EncodedBatch
    ) -> list[Image.Image]:
        """Return each lesion as 255 on 0: the given mask, or else the predicted one, which may be empty."""
        return [
            self._segment_lesion(preprocessed, None if encoded.maps is None else encoded.maps[row])
            for row, preprocessed in enumerate(preprocessed_images)
        ]

    def _segment_lesion(self, preprocessed: PreprocessedImage, logits: Tensor | None) -> Image.Image:
        """Return one mask of `segment_lesions`, from its map of logits."""
        if preprocessed.mask:
            return preprocessed.mask
        if logits is None or self._is_lesion_absent(preprocessed, logits):
            return Image.new("L", preprocessed.image.size)
        return convert_logits_to_mask(
            logits.numpy(),
            preprocessed.image.size,
            preprocessed.box,
            self.encoder.edge_logit,
            self.encoder.peak_margin,
        )

    def find_nearest_neighbors(self, output: BranchOutput, count: int = 3) -> list[list[dict[str, Any]]]:
        """Return each image's `count` nearest training images."""
        bank = self.banks[output.region]
        return [
            [
                {
                    "rank": rank,
                    "case": self.cases[index],
                    "subtype": self.subtypes.names[bank.labels[index]],
                    "distance": distance,
                }
                for rank, (distance, index) in enumerate(
                    zip(distances.tolist(), indices.tolist(), strict=True), start=1
                )
            ]
            for distances, indices in zip(*bank.find_nearest(output.features, count), strict=True)
        ]

    def __call__(
        self, preprocessed_images: Sequence[PreprocessedImage], encoded: EncodedBatch | None = None
    ) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
        """Return each image's prediction and neighbors, using its most precise ROI type."""
        encoded = encoded or self.encode(preprocessed_images)
        regions = [self.select_roi_type(preprocessed) for preprocessed in preprocessed_images]
        results: dict[int, tuple[dict[str, Any], list[dict[str, Any]]]] = {}
        for region in set(regions):
            rows = [row for row, best in enumerate(regions) if best == region]
            output, selected_images = (
                self.run_branches(encoded.select_rows(rows), region),
                [preprocessed_images[row] for row in rows],
            )
            results |= dict(
                zip(
                    rows,
                    zip(
                        self.predict(output, selected_images),
                        self.find_nearest_neighbors(output),
                        strict=True,
                    ),
                    strict=True,
                )
            )
        return [results[row] for row in range(len(preprocessed_images))]

    def compute_saliency(
        self, preprocessed: PreprocessedImage, region: Region, encoded: EncodedBatch
    ) -> tuple[Image.Image, Tensor]:
        """Return the network's input image, and the predicted subtype's saliency map from 0 to 1."""

        def gradient(inputs: Tensor, leaf: Tensor) -> Tensor:
            logits = self.network.eval()(inputs.to(self.compute.device))
            return torch.autograd.grad(logits.max() - logits.mean(), leaf)[0]

        image, heat = self.encoder.compute_saliency(preprocessed, region, encoded, gradient)
        return image, heat.detach() / heat.detach().max().clamp(min=1e-12)

    def recalibrate(self, batches: Iterable[Sequence[PreprocessedImage]]) -> int:
        """Refit the conformal p-values to the lesions in `batches`, and return the number used."""
        scores: dict[Region, dict[str, Tensor]] = {region: {} for region in self.banks}
        for batch in batches:
            # Training images lie in the bank, and would make every other image look strange.
            if not (
                preprocessed_images := [
                    preprocessed for preprocessed in batch if not self.has_seen(preprocessed)
                ]
            ):
                continue
            encoded = self.encode(preprocessed_images)
            rows = [
                row
                for row, (prediction, _) in enumerate(self(preprocessed_images, encoded))
                if prediction["answer"] not in UNDIAGNOSED_ANSWERS
                and {NOT_BREAST, UPSIDE_DOWN}.isdisjoint(str(prediction["ood_reason"]).split("; "))
            ]
            for region, site_scores in scores.items():
                raw = self.compute_raw_scores(self.run_branches(encoded, region))
                site_scores.update({preprocessed_images[row].tissue: raw[row] for row in rows})
        count = len(scores["whole"])
        validate_calibration_size(
            count, self.flag_rate, "Add distinct breast lesions that the model has not seen."
        )
        for region, site_scores in scores.items():
            self.references[region] = ConformalCalibrator.fit(torch.stack(list(site_scores.values())))
        self.training["recalibration_images"] = count
        return count

    def _create_prediction(
        self, preprocessed: PreprocessedImage, output: BranchOutput, row: int, columns: dict[str, float]
    ) -> dict[str, Any]:
        logits = None if output.maps is None else output.maps[row]
        subtype, malignancy = self.subtypes.names[output.logits[row].argmax()], columns["malignancy"]
        looks = MALIGNANT if malignancy >= self.calibrations[output.region].threshold else BENIGN
        answer: Any = looks if self.subtypes.malignant else np.nan
        answer = NO_LESION if logits is not None and self._is_lesion_absent(preprocessed, logits) else answer
        answer = NO_BREAST if columns["rejected"] else answer
        is_comparable = (
            answer not in UNDIAGNOSED_ANSWERS and not columns["not_breast"] and not columns["flipped"]
        )
        failed = {
            NOT_BREAST: columns["not_breast"],
            UNFAMILIAR: columns["ood_p_value"] <= self.flag_rate and is_comparable,
            UPSIDE_DOWN: columns["flipped"] and not columns["rejected"],
        }
        reason = "; ".join([*preprocessed.quality_flags, *filter(failed.get, failed)])
        outline = (
            self._segment_lesion(preprocessed, logits) if self.encoder.can_outline else preprocessed.mask
        )
        return {
            "subtype": subtype,
            "probability": columns[CLASS_PREFIX + subtype],
            **{name: columns[name] for name in ("malignancy", "ood_score", "ood_p_value")},
            "is_ood": bool(reason),
            **{name: value for name, value in columns.items() if name.startswith(CLASS_PREFIX)},
            "region": output.region,
            "ood_reason": reason or np.nan,
            "lesion": columns["lesion"],
            "answer": answer,
            **measure_axes(outline, preprocessed),
        }

    def _is_lesion_absent(self, preprocessed: PreprocessedImage, logits: Tensor) -> bool:
        """Return whether the map shows no lesion. An annotated lesion always counts as present."""
        presence = None if preprocessed.box else self.presence
        return presence is not None and bool(
            presence.compute_probability(self.encoder.compute_peaks(logits)) < presence.threshold
        )

    def _compute_features_and_logits(self, inputs: Tensor) -> Tensor:
        return torch.cat(self.network.compute_features_and_logits(inputs), dim=1)


def build_stored_network(path: Path) -> TriAugNetwork:
    """Build the untrained `network_def` that a model file describes."""
    with wrap_errors(path, "does not describe a whole model", "Copy it again."):
        return build_network(load_model_file(path, BUNDLE)["architecture"])


def _is_downloaded_weight(encoder: Encoder, name: str) -> bool:
    return name.startswith("trunk.") and bool(encoder.from_hub)
