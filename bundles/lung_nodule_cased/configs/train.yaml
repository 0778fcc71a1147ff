# `training` writes output_dir/model.pt. `cross_fitting` does too, from several trainings that between them hold
# out every patient. `cross_validation` trains every fold and scores them together.
# The same command resumes an interrupted run. Override any setting on the command line, as in `--max_epochs 10`.

# ---- Data
dataset_dir: null  # LUNA16, an LIDC-IDRI DICOM tree, a datalist, or scans with masks or annotations.csv
output_dir: null
partly_marked_dir: null  # additional scans in which only the main lesion, or nothing, is annotated
crops_dir: null  # additional nodule crops, for copy-paste augmentation
cubes_dir: null  # additional nodule sub-volumes with enough context to train on directly
cache_dir: null  # the preprocessing cache; null: ~/.cache/monai_apps
test_folds: null  # fold numbers to hold out for testing; null: the first fold with nodules; []: none
val_folds: null  # fold numbers to validate on; null: the next fold with nodules
# The source of voxel labels. outlines: masks, or the 50% consensus of LIDC's contours.
# intersection: masks, or the contours' intersection. spheres: centers and diameters only.
labels: outlines
min_readers: 3  # 1 to 3; LIDC nodules that fewer radiologists contoured are excluded from the loss
spacing_mm: 1.25  # the isotropic voxel spacing of the network's input, 0.5 to 3 mm
crop_lungs: true  # restrict training and inference to the lungs' bounding box; false: the whole scan

# ---- Cross-fitting and cross-validation
members: 3  # the number of networks in a cross-fitted model, 2 or more
member: null  # makes `training` train the member with this index; the index `members` is the search network
# Three widths of a FastUNet that `cross_fitting` also trains, on all patients, to find and segment candidates.
# The members then only score them, so they can be larger. null: the first member finds the candidates.
search_widths: null
ensemble: 1  # the number of models per cross-validation fold, 1 or more; their logits are averaged
fold: null  # makes `training` hold out this fold for testing and validate on the next

# ---- Optimization
device: auto
precision: auto
num_workers: null
seed: 0
initial_model: null  # a model.pt to fine-tune; null: train from scratch
max_epochs: 40
steps_per_epoch: 250
batch_size: 16
learning_rate: 4.0e-3
weight_decay: 0.05
small_nodule_weight: 10  # the maximum cross-entropy weight of a small nodule's voxels, 1 or more
dice_weight: 0.5  # the weight of the soft Dice loss, 0 or more
peak_weight: 0.5  # the weight of the loss on each patch's highest nodule and background logits, 0 or more

# ---- Patches
patch_size: 32  # the side of a training patch in voxels; a multiple of 8 for FastUNet
cell_size: 8  # the side of the sampler's grid cells in voxels, 1 or more; a patch is centered on a cell
nodule_centres: true  # sample only the cell at each nodule's center; false: every cell with nodule voxels
augment: true  # apply the geometric, texture and acquisition augmentations
implant_share: 0.7  # the probability, 0 to 1, of replacing a foreground patch by lung with an inserted nodule
mass_share: 0.12  # the fraction of insertions that are masses, 0 to 1; 0 disables mass detection

# ---- Curriculum (eq. 1). Each probability halves its distance from its floor once per half-life.
nodule_share_start: 1.0  # the initial probability of sampling a foreground cell, 0 to 1
nodule_share_floor: 0.45  # its limit, 0 to 1
nodule_half_life: 150  # in steps, above 0
hard_share_start: 0.85  # the initial probability that another cell is a hard negative, 0 to 1
hard_share_floor: 0.7  # its limit, 0 to 1
hard_half_life: 5000  # in steps, above 0
mined_scans: 2  # whole scans to mine after each epoch, with 50 cubes for each; 0 disables mining
hard_threshold: 0.02  # the probability, between 0 and 1, above which a background voxel is a hard negative
hard_cells_per_scan: 300  # the maximum number of hard-negative cells per scan, 1 or more

# ---- Validation and candidates
val_interval: 10
candidate_threshold: 0.1  # the voxel probability, between 0 and 1, above which components are candidates
# The candidate score. poses: the maximum logit, averaged over the input and 3 flipped, shifted copies
# (test-time augmentation). peak: the maximum logit. mean: the mean voxel probability, as in the paper.
score: poses
# The weight of a candidate's log volume in its score, 0 or more. Fine-tuning keeps the initial model's.
size_weight: 1
false_positives: 1  # false positives per scan at the default threshold: 0.125, 0.25, 0.5, 1, 2, 4 or 8

# ---- Components
bundle_root: null  # null: the parent of this file's directory
settings: null  # set by initialize_workflow
bundle_run: null  # set by initialize_workflow
imports:
  - $import ignite
  - $import torch

device_context:
  _target_: monai_apps.engines.DeviceContext
  device: "@device"
  precision: "@precision"

data:
  _target_: monai_apps.lung.LungTrainingData
  _requires_: "@detector"  # validates the network before the slow preprocessing
  dataset_dir: "@dataset_dir"
  partly_marked_dir: "@partly_marked_dir"
  crops_dir: "@crops_dir"
  cubes_dir: "@cubes_dir"
  test_folds: "@test_folds"
  val_folds: "@val_folds"
  fold: "@fold"
  member: "@member"
  members: "@members"
  masses: $@detector.detects_masses
  cache:
    _target_: monai_apps.lung.PreprocessingCache
    root: "@cache_dir"
    spacing_mm: "@spacing_mm"
    labels: "@labels"
    min_readers: "@min_readers"
    crop_lungs: "@crop_lungs"

network_def:  # or any of MONAI's, with one input channel and one or two output channels
  _target_: monai_apps.lung.FastUNet
  widths: [16, 48, 96]

detector:
  _target_: monai_apps.lung.initialize_detector
  model: "@initial_model"
  detector:
    _target_: monai_apps.lung.NoduleDetector
    network:
      _target_: monai_apps.lung.wrap_network
      network: "@network_def"
      arguments: $@bundle_run.get_component_arguments('network_def')
      patch_size: "@patch_size"
    device_context: "@device_context"
    spacing_mm: "@spacing_mm"
    candidate_threshold: "@candidate_threshold"
    score: "@score"
    size_weight: "@size_weight"
    crop_lungs: "@crop_lungs"
    detects_masses: $@settings.detects_masses
    false_positives: "@false_positives"

pipeline:
  _target_: monai_apps.lung.LungPipeline
  detector: "@detector"

crop:
  _target_: monai_apps.lung.RandCurriculumCropd
  keys: [image, label]
  images: "@data"
  foreground: $@data.get_foreground(@nodule_centres)
  spatial_size: $@settings.crop_size
  jitter: $@settings.compute_jitter(@detector.network)
  label_fill: -1  # ignored
  cell_size: "@cell_size"
  foreground_share:
    _target_: monai_apps.lung.Decay
    start: "@nodule_share_start"
    half_life: "@nodule_half_life"
    floor: "@nodule_share_floor"
  hard_share:
    _target_: monai_apps.lung.Decay
    start: "@hard_share_start"
    half_life: "@hard_half_life"
    floor: "@hard_share_floor"

loss:
  _target_: monai_apps.lung.NoduleLoss
  small_nodule_weight: "@small_nodule_weight"
  dice_weight: "@dice_weight"
  peak_weight: "@peak_weight"

optimizer:
  _target_: torch.optim.AdamW
  params: $@network_def.parameters()
  lr: "@learning_rate"
  weight_decay: "@weight_decay"

lr_scheduler:  # stepped after every batch
  _target_: monai_apps.lung.create_lr_schedule
  optimizer: "@optimizer"
  max_epochs: "@train#trainer#max_epochs"
  steps_per_epoch: "@train#trainer#steps_per_epoch"
  warmup_fraction: 0.03

train:
  batch_transform:  # builds and augments a whole batch on the device
    _target_: Compose
    transforms:
      - _target_: monai_apps.lung.RandSampleLocationsd
        crop: "@crop"
        batch_size: "@batch_size"
      - _target_: monai_apps.lung.RandSelectNodulesd
        data: "@data"
        patch_size: "@patch_size"
        prob: "@implant_share"
        mass_prob: "@mass_share"
        faint_prob: 0.17
        fade_prob: 0.15
        enlarge_prob: 0.15
        neighbors_prob: 0.08
      - _target_: monai_apps.lung.RandReadPatchesd
        crop: "@crop"
        device: $@device_context.device
      - _target_: monai_apps.lung.RandAffineElasticd
        _disabled_: $not @augment
        spatial_size: "@patch_size"
        prob: 0.7
        zoom: [0.8, 1.4]
        elastic_prob: 0.5
        elastic_voxels: 1.5
      - _target_: monai_apps.lung.RandParenchymaTextured
        _disabled_: $not @augment
        emphysema_prob: 0.1
        ground_glass_prob: 0.1
      - _target_: monai_apps.lung.InsertNodulesd
        data: "@data"
        device: $@device_context.device
        zoom: $[0.85, 1.25] if @augment else None
      - _target_: monai_apps.lung.RandNoduleContentd
        _disabled_: $not @augment
        cavity_prob: 0.15
        metal_prob: 0.02
      - _target_: monai_apps.lung.RandAcquisitionArtifactsd
        _disabled_: $not @augment
        thick_prob: 0.22
        thicker_prob: 0.04
        noise_prob: 0.4
        kernel_prob: 0.7
  preprocessing:  # is then applied to each patch
    _target_: Compose
    transforms: []
  dataset:
    _target_: monai_apps.lung.CurriculumPatchDataset
    batch_transform: "@train#batch_transform"
    transform: "@train#preprocessing"
    seed: "@seed"
    device: $@device_context.device
    margin: $@detector.network.margin
  inferer: "@device_context"
  mined_scan_count: "@mined_scans"
  handlers:
    - _target_: LrScheduleHandler
      lr_scheduler: "@lr_scheduler"
      epoch_level: false
      print_lr: false
    - _target_: monai_apps.lung.HardNegativeMiner
      crop: "@crop"
      inferer: "@validate#inferer"
      image_indices: $@data.mined_scans
      images_per_epoch: "@train#mined_scan_count"
      threshold: "@hard_threshold"
      cells_per_image: "@hard_cells_per_scan"
      flip: "@augment"
    - _target_: monai_apps.lung.HardNegativeMiner
      crop: "@crop"
      inferer: "@validate#inferer"
      image_indices: $@data.mined_low_resolution_scans
      images_per_epoch: $@settings.mined_image_counts['low_resolution']
      threshold: "@hard_threshold"
      cells_per_image: $@settings.hard_cell_limits['low_resolution']
      flip: "@augment"
    - _target_: monai_apps.lung.HardNegativeMiner
      crop: "@crop"
      inferer: "@validate#inferer"
      image_indices: $@data.mined_cubes
      images_per_epoch: $@settings.mined_image_counts['cubes']
      threshold: "@hard_threshold"
      cells_per_image: $@settings.hard_cell_limits['cubes']
      flip: "@augment"
    - _target_: ValidationHandler
      validator: "@validate#evaluator"
      interval: "@val_interval"
    - _target_: StatsHandler
      _disabled_: $ignite.distributed.get_rank() > 0
      iteration_log: false
      name: monai_apps.training
    - _target_: TensorBoardStatsHandler
      _disabled_: $ignite.distributed.get_rank() > 0
      log_dir: $@settings.tensorboard_directory
      iteration_log: false
    - _target_: monai_apps.engines.CheckpointHandler
      bundle_run: "@bundle_run"
      data_digests: {data: $@data.digest, initial_weights: $@detector.digest}
      stateful: {sampler: $@crop.sampler, validation: "@validate#model_saver"}
  trainer:
    _target_: monai_apps.engines.Trainer
    inferer: "@train#inferer"
    network: $@detector.network
    dataset: "@train#dataset"
    optimizer: "@optimizer"
    loss_function: "@loss"
    max_epochs: "@max_epochs"
    steps_per_epoch: "@steps_per_epoch"
    seed: "@seed"
    num_workers: "@num_workers"
    train_handlers: "@train#handlers"

validate:
  preprocessing:
    _target_: Compose
    transforms:
      - _target_: monai_apps.lung.LoadValidationSampled
        keys: image
        crop_lungs: "@crop_lungs"
  postprocessing:
    _target_: Compose
    transforms:
      - _target_: monai_apps.lung.ExtractCandidatesd
        keys: [image, pred]
        pipeline: "@pipeline"
  dataset:
    _target_: monai_apps.lung.list_validation_samples
    data: "@data"
  inferer:
    _target_: monai_apps.lung.TiledInferer
    device_context: "@device_context"
  metric:
    _target_: monai_apps.lung.HeldOutFrocMetric
    fingerprint: $@data.fingerprint
    record:
      _target_: monai_apps.lung.create_training_record
      data: "@data"
      detector: "@detector"
      hyperparameters: $@settings.get_hyperparameters()
  key_metric:
    validation/cpm: "@validate#metric"
  model_saver:
    _target_: monai_apps.lung.BestModelSaver
    detector: "@detector"
    metric: "@validate#metric"
    output_dir: "@output_dir"
    steps_per_epoch: "@train#trainer#steps_per_epoch"
  handlers:
    - "@validate#model_saver"
    - _target_: StatsHandler
      _disabled_: $ignite.distributed.get_rank() > 0
      iteration_log: false
      name: monai_apps.training
    - _target_: TensorBoardStatsHandler
      _disabled_: $ignite.distributed.get_rank() > 0
      log_dir: $@settings.tensorboard_directory
      iteration_log: false
  evaluator:
    _target_: monai_apps.engines.Evaluator
    dataset: "@validate#dataset"
    network: $@detector.network
    inferer: "@validate#inferer"
    device_context: "@device_context"
    preprocessing: "@validate#preprocessing"
    postprocessing: "@validate#postprocessing"
    key_val_metric: "@validate#key_metric"
    val_handlers: "@validate#handlers"

initialize:
  - _target_: monai_apps.engines.initialize_workflow
    settings_class: monai_apps.lung.LungTrainingSettings
  - $torch.manual_seed(@seed)
training:
  - $@train#trainer.run()
cross_fitting:
  - _target_: monai_apps.lung.cross_fit
    bundle_run: "@bundle_run"
cross_validation:
  - _target_: monai_apps.lung.cross_validate
    bundle_run: "@bundle_run"
run: "%training"
