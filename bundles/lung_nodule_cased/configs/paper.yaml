# The paper's recipe, as an override of train.yaml. It needs a GPU and the whole of LUNA16.
# The paper leaves out widths, learning rate, schedules and length: those values are ours.

network_def:
  _target_: monai_apps.lung.PaperUNet
  widths: [16, 32, 64, 128]
  clamp: false
crop_lungs: false
patch_size: 68  # for 8 voxels of output
batch_size: 16
nodule_centres: false
augment: false
implant_share: 0
mass_share: 0
labels: intersection
min_readers: 1

# Plain cross-entropy.
small_nodule_weight: 1
dice_weight: 0
peak_weight: 0

optimizer:
  _target_: torch.optim.SGD
  params: $@network_def.parameters()
  lr: "@learning_rate"
  weight_decay: "@weight_decay"
  momentum: 0.9
  nesterov: true
learning_rate: 0.01  # the peak of train.yaml's warm-up and cosine decay
weight_decay: 0
max_epochs: 200
steps_per_epoch: 500

# Both shares fall to zero, so sampling tends to uniform.
nodule_share_start: 1.0
nodule_share_floor: 0
nodule_half_life: 25000
hard_share_start: 1.0
hard_share_floor: 0
hard_half_life: 100000
mined_scans: 20
hard_threshold: 0.5

candidate_threshold: 0.5
score: mean
size_weight: 0
