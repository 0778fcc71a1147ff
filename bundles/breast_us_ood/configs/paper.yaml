# The paper's recipe, as an overlay on train.yaml: three ResNet-50s trained on pixels. It needs a GPU.
# The paper leaves out image size, batch size, momentum, cosine scale and length: those values are ours.

backbone: resnet50.a1_in1k
cosine_scale: 20
learn_scale: true
grouping: sum
learning_rate: 1.0e-3
weight_decay: 2.0e-4
scene_check: false
calibration_folds: 0  # each would train the ResNets again
val_share: 0.2  # so the flag rests on this split alone, and a tenth of BrEaST is too few
k_share: 0.37  # the paper's k = 1000, among about 2,700 training images
max_epochs: 60
steps_per_epoch: 50
batch_size: 32
num_workers: null  # null: up to 8 beside a GPU

network_def:
  _target_: monai_apps.breast.model.networks.TriAugNetwork
  classes: $len(@data.subtypes.names)
  branches: $len(@states)
  scale: "@cosine_scale"
  learn_scale: "@learn_scale"
  backbone: "@backbone"
  pretrained: "@pretrained"
