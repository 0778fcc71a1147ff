"""The `monai-apps` console script."""
