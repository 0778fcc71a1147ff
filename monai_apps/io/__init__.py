"""Input discovery, archives, the output directory, tables, HTML reports and DICOM."""
