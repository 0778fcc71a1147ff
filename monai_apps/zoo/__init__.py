"""Export to the MONAI model zoo."""
