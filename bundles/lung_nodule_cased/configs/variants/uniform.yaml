# Every cell is equally likely.
nodule_share_start: 0
nodule_share_floor: 0
mined_scans: 0
