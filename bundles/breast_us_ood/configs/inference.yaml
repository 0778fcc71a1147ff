# Writes predictions.csv, summary.csv, neighbours.csv and inputs.csv, as `monai-apps classify` does.

dataset_dir: null  # an image, a folder to search, or a manifest with masks or boxes
output_dir: null
model: null  # null: this bundle's models/model.pt
masks: false  # also write each outline as masks/NAME_lesion.png
report: false  # also write report.html
training_data: null  # the model's dataset, for the report to show similar cases
identify: false  # let the report show whole paths
device: auto
precision: auto
seed: 0  # inference draws nothing at random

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

postprocessing:
  _target_: Compose
  transforms:
    - _target_: monai_apps.breast.transforms.Predictiond
      classifier: "@classifier"

writer:
  _target_: monai_apps.breast.reporting.handler.ClassificationWriter
  classifier: "@classifier"
  output_dir: "@output_dir"
  model: "@model"
  masks: "@masks"
  report: "@report"
  training_data: "@training_data"
  identify: "@identify"

datalist: $@writer.create_datalist(@dataset_dir)

dataset:
  _target_: Dataset
  data: "@datalist"
  transform: "@preprocessing"

handlers:
  - "@writer"

evaluator:
  _target_: monai_apps.engines.Evaluator
  dataset: "@dataset"
  network: $@classifier.network
  inferer: "@inferer"
  device_context: "@device_context"
  preprocessing: "@preprocessing"
  val_handlers: "@handlers"
  postprocessing: "@postprocessing"
  isolate_errors: true  # after an image fails

initialize:
  - _target_: monai_apps.engines.initialize_workflow
    settings_class: monai_apps.breast.settings.BreastInferenceSettings
inference:
  - $@evaluator.run_and_get_result()
run: "%inference"
