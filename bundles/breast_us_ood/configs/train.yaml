# `training` writes output_dir/model.pt. `cross_validation` trains every fold and scores them together.
# The same command resumes an interrupted run. Override any setting on the command line, as in `--seed 1`.

# ---- Data
dataset_dir: null  # a manifest, a datalist, class folders, BrEaST or BUS-BRA; or a list of these, one a site
output_dir: null
cache_dir: null  # null: ~/.cache/monai_apps
val_share: 0.1  # of the patients, in tenths, unless the dataset has its own split
test_share: 0.2
by_site: true  # with several sites, calibration and cross-validation leave out each in turn
subtypes: null  # a list of the classes; lesions of other subtypes then teach only outline and malignancy
learn_unseen: false  # let the lesions of unseen groups teach those two as well
not_breast_dir: null  # ultrasound of other organs, to learn to refuse; null: see docs/breast.md
initial_model: null  # a model.pt to fine-tune

# ---- Cross-validation
folds: 5
repeats: 3
fold: null  # makes `training` train this fold alone
other_organs_dir: null  # ultrasound of something else, to score as well

# ---- Network
# true: train the backbone, the outliner and the branches together, on pixels. false: freeze the backbone, and
# train the rest on its cached features. auto: true on a GPU, unless there is an initial_model.
train_backbone: auto
backbone: vit_small_patch14_dinov2.lvd142m  # a timm name; only DINOv2 can be trained
pretrained: hub  # or a weights file, or null for random weights
layers: $[3, 6, 9] if @train_backbone else [5, 8]  # the blocks whose features are pooled
image_size: 224
cosine_scale: $12 if @train_backbone else 3  # a small, fixed scale limits overfitting
learn_scale: false
dropout: 0.3
drop_path: 0.15  # stochastic depth rate of a trained backbone's last block

# ---- Frozen backbone only
outliners: 1  # their maps are averaged
outline_steps: 300
views: 4  # augmented views kept of each image, with RandAugment and as many without
augmented_share: 0.3  # of the adapters' samples; zooming hides a lesion's size, which tells of malignancy

# ---- TriAug
states: [clean, mixed, reversed]  # one entry a branch; `plain+mixed` shows one branch both
mix_alpha: 1
balanced: true  # add the log of each class's frequency to its logit
subsphere_weight: 1
hypersphere_weight: 1
grouping: logsumexp  # or sum: eq. 7 as printed

# ---- Optimisation
device: auto
precision: auto
num_workers: 0
seed: 0
max_epochs: $4 if @train_backbone else 10
steps_per_epoch: $400 if @train_backbone else 20
batch_size: 48
learning_rate: $1e-3 if @train_backbone else 0.3  # AdamW's for the heads, or SGD's
backbone_rate_factor: 0.07  # the last block's learning rate, divided by learning_rate
layer_decay: 0.85  # each earlier block's learning rate, divided by the next one's
weight_decay: $0.05 if @train_backbone else 2e-4
val_interval: 1  # epochs

# ---- Answers and flags
sensitivity: 0.9  # the share of held-out cancers that look malignant at the operating point
scorer: knn  # or msp, odin, mahalanobis, mahalanobis_normalised
scene_check: true  # flag images that are not of a breast
k_share: 0.05  # the neighbour's rank, as a share of the training images
flag_rate: 0.05  # the share of known cases to flag
# Each fold repeats the training; a trained backbone uses the sites instead. 0: only the validation split.
calibration_folds: $3 if @train_backbone else 5

# ---- Components
bundle_root: null  # null: the folder above this file's
settings: null  # set by initialize_workflow
bundle_run: null  # set by initialize_workflow
imports:
  - $import ignite
  - $import torch

device_context:
  _target_: monai_apps.engines.DeviceContext
  device: "@device"
  precision: "@precision"

splitter:
  _target_: monai_apps.breast.datasets.splits.DatasetSplitter
  val_share: "@val_share"
  test_share: "@test_share"
  folds: "@folds"
  fold: "@fold"
  seed: "@seed"
  validate_folds: $not @calibration_folds
  by_site: "@by_site"

data:
  _target_: monai_apps.breast.training.data.TrainingData
  dataset:
    _target_: monai_apps.breast.datasets.loading.load_dataset
    _requires_: "@device_context"  # a wrong device is refused before the images are read
    source: "@dataset_dir"
    other_organs: "@not_breast_dir"
    subtypes: "@subtypes"
    learn_unseen: "@learn_unseen"
  splitter: "@splitter"
  balanced: "@balanced"

rows:
  _target_: monai_apps.breast.training.initialization.select_rows
  settings: "@settings"
  data: "@data"

initial:
  _target_: monai_apps.breast.training.initialization.load_initial_classifier
  _requires_: "@data"  # a wrong dataset is refused before any download
  bundle_run: "@bundle_run"
  model: "@initial_model"

encoder:
  _target_: monai_apps.breast.training.initialization.build_encoder
  bundle_run: "@bundle_run"
  initial: "@initial"

inputs:
  _target_: monai_apps.breast.training.initialization.prepare_inputs
  settings: "@settings"
  data: "@data"
  encoder: "@encoder"
  compute: "@device_context"

network_def:  # or any of MONAI's 2D classifiers, with one input channel
  _target_: monai_apps.breast.model.networks.TriAugNetwork
  classes: $len(@data.subtypes.names)
  branches: $len(@states)
  scale: "@cosine_scale"
  learn_scale: "@learn_scale"
  width: $@encoder.width
  hidden: 32
  dropout: "@dropout"

network:
  _target_: monai_apps.breast.training.initialization.build_triaug_network
  bundle_run: "@bundle_run"
  network_def: "@network_def"
  data: "@data"
  encoder: "@encoder"
  initial: "@initial"

classifier:
  _target_: monai_apps.breast.model.classifier.LesionClassifier
  encoder: "@encoder"
  network: "@network"
  compute: "@device_context"
  subtypes: $@data.subtypes
  scorer: "@scorer"
  k_share: "@k_share"
  flag_rate: "@flag_rate"

loss:
  _target_: monai_apps.breast.training.loss.BalancedSphereLoss
  subtypes: $@data.subtypes
  balanced: "@balanced"
  subsphere_weight: "@subsphere_weight"
  hypersphere_weight: "@hypersphere_weight"
  grouping: "@grouping"

training_network:
  _target_: monai_apps.breast.training.initialization.build_training_network
  settings: "@settings"
  data: "@data"
  encoder: "@encoder"
  network: "@network"

training_loss:
  _target_: monai_apps.breast.training.initialization.build_training_loss
  settings: "@settings"
  loss: "@loss"
  data: "@data"

optimizer:
  _target_: monai_apps.breast.training.initialization.build_optimizer
  settings: "@settings"
  network: "@training_network"
  compute: "@device_context"
  lr: $@learning_rate * (0.3 if @initial_model else 1)
  weight_decay: "@weight_decay"
  momentum: 0.9

lr_scheduler:  # stepped after every batch
  _target_: WarmupCosineSchedule
  optimizer: "@optimizer"
  t_total: $@train#trainer#max_epochs * @train#trainer#steps_per_epoch
  warmup_steps: $int((0.1 if @train_backbone else 0.03) * @lr_scheduler#t_total)

train:
  preprocessing:  # of a whole batch, as mixing needs one
    _target_: Compose
    transforms:
      - _target_: monai_apps.breast.training.states.RandSampleBatchd
        inputs: "@inputs"
        targets: $@data.targets
        rows: "@rows"
        states: "@states"
        batch_size: "@batch_size"
        probabilities: $@data.compute_sampling_probabilities(@rows) if @train_backbone else None
      - _target_: monai_apps.breast.training.states.RandAugmentStated
      - _target_: monai_apps.breast.training.states.RandMixupd
        alpha: "@mix_alpha"
      - _target_: monai_apps.breast.training.states.ReverseMixupd
      - _target_: monai_apps.breast.training.states.StackStatesd
  dataset:
    _target_: monai_apps.engines.StepSeededBatchDataset
    transform: "@train#preprocessing"
    device: $@device_context.device if @train_backbone else 'cpu'
    seed: "@seed"
  inferer: "@device_context"
  handlers:
    - _target_: LrScheduleHandler  # first, as the calibration's trainings take this one alone
      lr_scheduler: "@lr_scheduler"
      epoch_level: false
      print_lr: false
    - _target_: ValidationHandler
      validator: "@validate#evaluator"
      interval: "@val_interval"
    - _target_: StatsHandler
      _disabled_: $ignite.distributed.get_rank() > 0
      iteration_log: false
      name: monai_apps.training
    - _target_: TensorBoardStatsHandler
      _disabled_: $ignite.distributed.get_rank() > 0
      log_dir: $@output_dir + '/tensorboard'
      iteration_log: false
    - _target_: monai_apps.engines.CheckpointHandler
      bundle_run: "@bundle_run"
      data_digests:
        data: $@data.digest
        masks_or_patients: $@data.full_digest
        backbone_weights: $@inputs.digest
        initial_model: $@initial and @initial.digest
  trainer:
    _target_: monai_apps.engines.Trainer
    inferer: "@train#inferer"
    network: "@training_network"
    dataset: "@train#dataset"
    optimizer: "@optimizer"
    loss_function: "@training_loss"
    max_epochs: "@max_epochs"
    steps_per_epoch: "@steps_per_epoch"
    seed: "@seed"
    num_workers: "@num_workers"
    train_handlers: "@train#handlers"

validate:
  dataset:
    _target_: monai_apps.breast.training.validation.create_validation_datalist
    data: "@data"
    inputs: "@inputs"
  inferer: "@device_context"
  handlers:
    - _target_: monai_apps.breast.training.validation.ValidationMetrics
      data: "@data"
    - _target_: StatsHandler
      _disabled_: $ignite.distributed.get_rank() > 0
      iteration_log: false
      name: monai_apps.training
    - _target_: TensorBoardStatsHandler
      _disabled_: $ignite.distributed.get_rank() > 0
      log_dir: $@output_dir + '/tensorboard'
      iteration_log: false
  evaluator:
    _target_: monai_apps.engines.Evaluator
    dataset: "@validate#dataset"
    network: $@training_network if @train_backbone else @network
    inferer: "@validate#inferer"
    device_context: "@device_context"
    val_handlers: "@validate#handlers"

calibrator:
  _target_: monai_apps.breast.training.joint_calibration.create_calibrator
  bundle_run: "@bundle_run"
  data: "@data"
  classifier: "@classifier"
  inputs: "@inputs"
  initial: "@initial"

initialize:
  - _target_: monai_apps.engines.initialize_workflow
    settings_class: monai_apps.breast.settings.BreastTrainingSettings
  - $torch.manual_seed(@seed)
training:
  - "@calibrator"  # fits the encoder, and refuses data that is too little to calibrate on
  - $@train#trainer.run()
  - $@calibrator()
cross_validation:
  - _target_: monai_apps.breast.cross_validation.cross_validate
    bundle_run: "@bundle_run"
run: "%training"
