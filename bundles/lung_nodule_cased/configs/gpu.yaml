# A larger recipe, as an override of train.yaml for `cross_fitting` on a GPU with about 1,000 real nodules in
# `cubes_dir`. It has not been trained to the end, so its accuracy is unmeasured.

# Three wide members score the candidates that a narrow, fast network finds.
network_def#widths: [32, 80, 128]
search_widths: [16, 48, 96]
test_folds: []

patch_size: 40
batch_size: 192
max_epochs: 16
steps_per_epoch: 250
mined_scans: 4
implant_share: 0.35
mass_share: 0.2
candidate_threshold: 0.05
