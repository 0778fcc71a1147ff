"""Matching the findings of two CT scans, and classifying their changes."""
