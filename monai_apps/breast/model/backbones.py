"""timm backbones, with weights from the Hugging Face hub, from a local file, or random."""

from pathlib import Path
from typing import Any

from torch import nn

from monai_apps.errors import ConfigError, wrap_errors

HUB = "hub"

# Pinned, so that a model file always meets the weights that it was trained on.
REVISIONS = {
    "vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
    "vit_base_patch14_dinov2.lvd142m": "4685c99dabffe5affac90bd99dbffd25801ae58d",
    "resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}


def create_backbone(name: str, pretrained: str | Path | None, **options: Any) -> nn.Module:
    """Create a timm model with one input channel.

    Args:
        name: The timm name.
        pretrained: `hub`, a weights file, or None for random weights.
        options: For `timm.create_model`.
    """
    import timm  # slow to import, and not needed to load a model with a learned encoder

    if not timm.is_model(name):
        raise ConfigError(f"--backbone {name}: timm has no such model. Try {', '.join(REVISIONS)}.")
    if pretrained is None:
        return timm.create_model(name, in_chans=1, **options)
    file = _download_weights(name) if pretrained == HUB else Path(pretrained)
    with wrap_errors(file, f"does not hold weights for {name}", "Check --pretrained and --backbone."):
        return timm.create_model(
            name, pretrained=True, pretrained_cfg_overlay={"file": str(file)}, in_chans=1, **options
        )


def _download_weights(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    fix = "Connect to huggingface.co once, or copy its cache from a machine that has."
    with wrap_errors(f"timm/{name}", "its weights could not be downloaded", fix):
        return Path(hf_hub_download(f"timm/{name}", "model.safetensors", revision=REVISIONS.get(name)))
