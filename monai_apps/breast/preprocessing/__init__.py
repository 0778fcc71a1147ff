"""Cropping and cleaning ultrasound frames."""
