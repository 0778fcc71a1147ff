"""TriAug's branches and their cosine classifiers."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from monai_apps.breast.model.backbones import create_backbone
from monai_apps.breast.model.meta_embedding import MetaEmbeddingClassifier
from monai_apps.errors import wrap_errors
from monai_apps.serialization.networks import build_monai_network


class CosineClassifier(nn.Module):
    """Logits are a scale times the cosine between a feature and each class's vector."""

    def __init__(self, width: int, classes: int, scale: float, learn_scale: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(normalize(torch.randn(classes, width)))
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)), requires_grad=learn_scale)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, width) features to (B, classes) logits."""
        # bfloat16 is too coarse for a scaled cosine.
        with torch.autocast(features.device.type, enabled=False):
            return self.log_scale.exp() * normalize(features.float()) @ normalize(self.weight).T


class Adapter(nn.Module):
    """A branch for frozen descriptors: a small residual correction to them.

    It appends a constant, so that normalizing to the unit sphere keeps how far an input lies from the
    training mean. That distance is what sets other organs apart.
    """

    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.down, self.up = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False)
        nn.init.zeros_(self.up.weight)
        self.num_features = width + 1

    def forward(self, descriptors: Tensor) -> Tensor:
        """Map (B, width) descriptors to (B, width + 1) features."""
        descriptors = self.dropout(descriptors)
        corrected = descriptors + self.up(self.down(descriptors).relu())
        return pad(corrected, (0, 1), value=math.sqrt(descriptors.shape[1]))


class HeadlessClassifier(nn.Module):
    """A branch made of any 2D classifier, whose features are the input of its last linear layer."""

    def __init__(self, network: nn.Module, image_size: int) -> None:
        super().__init__()
        self.network = network
        if linear := [name for name, module in network.named_modules() if isinstance(module, nn.Linear)]:
            network.set_submodule(linear[-1], nn.Identity())
        fix = "It needs two dimensions and one input channel."
        with (
            wrap_errors("network_def", f"does not take images of --image_size {image_size}", fix),
            torch.no_grad(),
        ):
            self.num_features = self.eval()(torch.zeros(1, 1, image_size, image_size)).shape[1]
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, 1, H, W) pixels to (B, features)."""
        output = self.network(images)
        return (output[0] if isinstance(output, list | tuple) else output).flatten(1)


class TriAugNetwork(nn.Module):
    """Independent branches whose features and logits are averaged (eq. 5).

    Args:
        classes: The number of subtypes.
        branches: The number of branches.
        scale: The cosine classifiers' scale.
        learn_scale: Whether training may change it.
        backbone: A timm name, to make each branch a CNN on pixels. Otherwise each is an `Adapter`.
        pretrained: The CNNs' initial weights; see `create_backbone`.
        width: The adapters' input width.
        hidden: Their hidden width.
        dropout: Their input dropout.
        classifier: Instead, makes each branch `HeadlessClassifier` of the network that this describes; see
            `describe_network`.
        image_size: That network's input size.
        build: Makes that network, if its description cannot.
        meta_embedding: Use OLTR's classifier in place of the cosine classifier.
    """

    def __init__(
        self,
        classes: int,
        branches: int,
        scale: float,
        learn_scale: bool = False,
        backbone: str | None = None,
        pretrained: str | Path | None = None,
        width: int = 0,
        hidden: int = 0,
        dropout: float = 0.0,
        classifier: dict[str, Any] | None = None,
        image_size: int = 0,
        build: Callable[[], nn.Module] | None = None,
        meta_embedding: bool = False,
    ) -> None:
        super().__init__()
        self._architecture: dict[str, Any] = {
            "classes": classes, "branches": branches, "scale": scale,
            "backbone": backbone, "width": width, "hidden": hidden,
        }  # fmt: skip
        self._architecture |= {"classifier": classifier, "image_size": image_size} if classifier else {}
        self._architecture |= {"meta_embedding": True} if meta_embedding else {}

        def create_extractor() -> Any:
            if classifier:
                return HeadlessClassifier(build() if build else build_monai_network(**classifier), image_size)
            return (
                create_backbone(backbone, pretrained, num_classes=0)
                if backbone
                else Adapter(width, hidden, dropout)
            )

        extractors = [create_extractor() for _ in range(branches)]
        self.extractors = nn.ModuleList(extractors)
        self.classifiers = nn.ModuleList(
            MetaEmbeddingClassifier(part.num_features, classes, scale)
            if meta_embedding
            else CosineClassifier(part.num_features, classes, scale, learn_scale)
            for part in extractors
        )

    def get_architecture(self) -> dict[str, Any]:
        """Return the constructor arguments, for a model file."""
        return dict(self._architecture)

    def run_branch(self, index: int, inputs: Tensor) -> Tensor:
        """Return the logits of branch `index`."""
        return self.classifiers[index](self.extractors[index](inputs))

    def compute_features_and_logits(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the branches' mean features and mean logits."""
        features = [extractor(inputs).float() for extractor in self.extractors]
        logits = [classifier(features[index]) for index, classifier in enumerate(self.classifiers)]
        return torch.stack(features).mean(0), torch.stack(logits).mean(0)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the mean logits, without the class prior."""
        return self.compute_features_and_logits(inputs)[1]


def build_network(architecture: dict[str, Any], network_def: nn.Module | None = None) -> TriAugNetwork:
    """Build the network that a model file describes, or wrap the `network_def` given for it."""
    if isinstance(network_def, TriAugNetwork):
        return network_def
    if network_def is not None and "classifier" not in architecture:
        raise ValueError(f"it has no {type(network_def).__name__}")
    return TriAugNetwork(
        **architecture, build=None if network_def is None else lambda: copy.deepcopy(network_def)
    )
