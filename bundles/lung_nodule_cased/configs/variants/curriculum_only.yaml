# The curriculum without hard negatives.
mined_scans: 0
