"""Decoding ultrasound files into frames and samples."""
