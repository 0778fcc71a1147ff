# Under a minute of training, for the synthetic phantoms of `monai-apps demo`.
network_def#widths: [8, 16, 32]
patch_size: 24
batch_size: 8
num_workers: 0
mass_share: 0  # the phantoms' lungs are too small for masses
max_epochs: 5
steps_per_epoch: 50
learning_rate: 0.01
nodule_half_life: 40
test_folds: [0, 1, 2]
val_folds: [3, 4]
