"""DICOM parsing, pixel decoding and derived objects."""
