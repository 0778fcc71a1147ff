# Half the patches are on nodules throughout, as with MONAI's RandCropByPosNegLabel(pos=1, neg=1).
nodule_share_start: 0.5
nodule_share_floor: 0.5
nodule_centres: false
mined_scans: 0
