"""Augmentation, the three states, the balanced sphere loss and cross-validation."""
