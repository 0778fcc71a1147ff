"""OLTR's classifier (Liu et al. 2019), a baseline of the TriAug paper."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

_REACHABILITY_SCALE = 10.0


class MetaEmbeddingClassifier(nn.Module):
    """Adds a memory of class centroids to each feature, and scales it by its closeness to that memory.

    Attributes:
        centroids: The mean feature of each class, which `CentroidLoss` updates.
        last_features: The latest input in training mode, until `CentroidLoss` takes it.
    """

    centroids: Tensor

    def __init__(self, width: int, classes: int, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(normalize(torch.randn(classes, width)))
        self.hallucinator, self.selector = nn.Linear(width, classes), nn.Linear(width, width)
        self.register_buffer("centroids", torch.zeros(classes, width))
        self.scale = scale
        self.last_features: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, width) features to (B, classes) logits."""
        with torch.autocast(features.device.type, enabled=False):
            features, centroids = features.float(), self.centroids.clone()
            self.last_features = features if self.training else None
            memory = self.hallucinator(features).softmax(dim=1) @ centroids
            distance = (features[:, None] - centroids).norm(dim=2).amin(dim=1, keepdim=True).clamp(min=1e-3)
            embedding = _REACHABILITY_SCALE / distance * (features + self.selector(features).tanh() * memory)
            return (
                self.scale * embedding / (1 + embedding.norm(dim=1, keepdim=True)) @ normalize(self.weight).T
            )
