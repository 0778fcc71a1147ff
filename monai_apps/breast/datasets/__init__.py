"""Dataset layouts, labels and splits."""
