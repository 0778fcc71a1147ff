# Scores a model on every patient that it was not fitted to, and writes the tables and a plot.

dataset_dir: null  # in any layout that training takes
output_dir: null
model: null  # null: this bundle's models/model.pt
other_organs_dir: null  # ultrasound of something else, to score as well
device: auto
precision: auto
seed: 0  # for the bootstrap

# ---- Components
bundle_root: null  # null: the folder above this file's

device_context:
  _target_: monai_apps.engines.DeviceContext
  device: "@device"
  precision: "@precision"

network_def:  # the model file's own; replace it only for a network that is neither ours nor MONAI's
  _target_: monai_apps.breast.model.classifier.build_stored_network
  path: "@model"

classifier:
  _target_: monai_apps.breast.model.classifier.LesionClassifier.load
  path: "@model"
  compute: "@device_context"
  network: "@network_def"

preprocessing:
  _target_: Compose
  transforms:
    - _target_: monai_apps.breast.transforms.LoadUltrasoundd

inferer:
  _target_: monai_apps.breast.transforms.EncodingInferer
  classifier: "@classifier"

datalist:
  _target_: monai_apps.breast.metrics.evaluation.create_held_out_datalist
  classifier: "@classifier"
  dataset:
    _target_: monai_apps.breast.datasets.loading.load_dataset
    source: "@dataset_dir"
    other_organs: "@other_organs_dir"

dataset:
  _target_: Dataset
  data: "@datalist"
  transform: "@preprocessing"

handlers:
  - _target_: monai_apps.breast.metrics.evaluation.MetricsWriter
    classifier: "@classifier"
    output_dir: "@output_dir"
    seed: "@seed"

evaluator:
  _target_: monai_apps.engines.Evaluator
  dataset: "@dataset"
  network: $@classifier.network
  inferer: "@inferer"
  device_context: "@device_context"
  preprocessing: "@preprocessing"
  val_handlers: "@handlers"

initialize:
  - _target_: monai_apps.engines.initialize_workflow
    settings_class: monai_apps.breast.settings.BreastEvaluationSettings
evaluation:
  - $@evaluator.run_and_get_result()
run: "%evaluation"
