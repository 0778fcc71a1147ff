"""Image analysis without a network: lung masks, anatomy, and nodule measurements."""
