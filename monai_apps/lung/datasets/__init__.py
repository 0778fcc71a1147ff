"""Annotated scans: dataset layouts, labels, patient splits and the preprocessing cache."""
