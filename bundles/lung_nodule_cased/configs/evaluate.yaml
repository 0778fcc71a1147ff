# Scores a model by LUNA16's rules and writes froc.json, froc.png and candidates.csv.

dataset_dir: null  # in any layout that training takes
output_dir: null
model: null  # null: this bundle's models/model.pt
test_folds: null  # fold numbers to score; null: every patient that the model was neither trained nor validated on
cache_dir: null  # stores the scans' hashes; null: ~/.cache/monai_apps
device: auto
precision: auto
seed: 0  # for the bootstrap

# ---- Components
bundle_root: null  # null: the parent of this file's directory

device_context:
  _target_: monai_apps.engines.DeviceContext
  device: "@device"
  precision: "@precision"

network_def:  # as the model file describes it; replace it only for a custom network
  _target_: monai_apps.lung.build_stored_network
  path: "@model"

detector:
  _target_: monai_apps.lung.NoduleDetector.load
  path: "@model"
  device_context: "@device_context"
  network: "@network_def"

pipeline:
  _target_: monai_apps.lung.LungPipeline
  detector: "@detector"

preprocessing:
  _target_: Compose
  transforms:
    - _target_: monai_apps.lung.LoadScand
      keys: image
    - _target_: monai_apps.lung.ResampleCTd
      keys: image
      spacing_mm: $@detector.spacing_mm
    - _target_: monai_apps.lung.CropLungsd
      keys: image
      pipeline: "@pipeline"

inferer:
  _target_: monai_apps.lung.TiledInferer
  device_context: "@device_context"

postprocessing:
  _target_: Compose
  transforms:
    - _target_: monai_apps.lung.ExtractCandidatesd
      keys: [image, pred]
      pipeline: "@pipeline"

datalist:
  _target_: monai_apps.lung.create_evaluation_datalist
  detector: "@detector"
  dataset_dir: "@dataset_dir"
  test_folds: "@test_folds"
  cache_dir: "@cache_dir"

dataset:
  _target_: Dataset
  data: "@datalist"
  transform: "@preprocessing"

metric:
  _target_: monai_apps.lung.FrocMetric

key_metric:
  cpm: "@metric"

handlers:
  - _target_: monai_apps.lung.FrocWriter
    metric: "@metric"
    output_dir: "@output_dir"
    seed: "@seed"

evaluator:
  _target_: monai_apps.engines.Evaluator
  dataset: "@dataset"
  network: $@detector.network
  inferer: "@inferer"
  device_context: "@device_context"
  preprocessing: "@preprocessing"
  postprocessing: "@postprocessing"
  key_val_metric: "@key_metric"
  val_handlers: "@handlers"

initialize:
  - _target_: monai_apps.engines.initialize_workflow
    settings_class: monai_apps.lung.LungEvaluationSettings
evaluation:
  - $@evaluator.run_and_get_result()
run: "%evaluation"
