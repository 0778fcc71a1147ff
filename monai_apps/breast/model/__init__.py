"""The networks, the scores of OOD and their calibration."""
