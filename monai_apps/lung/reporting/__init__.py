"""The outputs of `detect` and `compare`: tables, HTML reports and DICOM objects."""
