"""Volumes in patient coordinates: resampling, rasterization and morphology."""
