"""MONAI Label tasks: inference, active learning and training."""
