# Detects nodules and writes worklist.csv, nodules.csv and the other tables, as `monai-apps detect` does.

dataset_dir: null  # a scan, or a directory to search for scans
output_dir: null
model: null  # null: this bundle's models/model.pt
false_positives: null  # accepted per scan: 0.125, 0.25, 0.5, 1, 2, 4 or 8; null: the model's default
masks: false  # also write a label volume on each scan's grid
dicom: false  # also write a DICOM SEG and measurement report for each DICOM series
report: false  # also write report.html
identify: false  # include patient names, ids, dates and full paths in the worklist and the report
device: auto
precision: auto
seed: 0  # unused: inference is deterministic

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
  false_positives: "@false_positives"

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
    - _target_: monai_apps.lung.MeasureNodulesd
      keys: [candidates, volume]
      pipeline: "@pipeline"

writer:
  _target_: monai_apps.lung.DetectionHandler
  detector: "@detector"
  output_dir: "@output_dir"
  false_positives: "@false_positives"
  masks: "@masks"
  dicom: "@dicom"
  report: "@report"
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
  network: $@detector.network
  inferer: "@inferer"
  device_context: "@device_context"
  preprocessing: "@preprocessing"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"
  isolate_errors: true  # after a scan fails

initialize:
  - _target_: monai_apps.engines.initialize_workflow
    settings_class: monai_apps.lung.LungInferenceSettings
inference:
  - $@evaluator.run_and_get_result()
run: "%inference"
