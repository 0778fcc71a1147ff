"""Lung nodule detection in chest CT, trained with CASED (Jesson et al. 2017).

Configs reference only the names that this module exports, so they do not depend on the package's layout.
"""

from importlib import import_module
from typing import Any

BUNDLE = "lung_nodule_cased"

# Imported on first use, so that the console script starts without MONAI.
_EXPORTS_BY_MODULE = {
    "datasets.cache": ["PreprocessingCache"],
    "metrics.evaluation": ["FrocMetric", "FrocWriter", "create_evaluation_datalist"],
    "model.detector": ["NoduleDetector", "build_stored_network"],
    "model.networks": ["FastUNet", "PaperUNet", "wrap_network"],
    "pipeline": ["LungPipeline"],
    "reporting.handler": ["DetectionHandler"],
    "settings": ["LungEvaluationSettings", "LungInferenceSettings", "LungTrainingSettings"],
    "training.cased": ["HardNegativeMiner", "RandCurriculumCropd"],
    "training.cross_fitting": ["cross_fit"],
    "training.cross_validation": ["cross_validate"],
    "training.data": ["LungTrainingData"],
    "training.dataset": ["CurriculumPatchDataset"],
    "training.initialization": ["initialize_detector"],
    "training.insertion": ["InsertNodulesd", "RandSelectNodulesd"],
    "training.loss": ["NoduleLoss"],
    "training.sampler": ["Decay"],
    "training.schedule": ["create_lr_schedule"],
    "training.transforms": [
        "RandAcquisitionArtifactsd",
        "RandAffineElasticd",
        "RandNoduleContentd",
        "RandParenchymaTextured",
        "RandReadPatchesd",
        "RandSampleLocationsd",
    ],
    "training.validation": ["BestModelSaver", "HeldOutFrocMetric", "create_training_record"],
    "training.validation_samples": ["LoadValidationSampled", "list_validation_samples"],
    "transforms": [
        "CropLungsd",
        "ExtractCandidatesd",
        "LoadScand",
        "MeasureNodulesd",
        "ResampleCTd",
        "TiledInferer",
    ],
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
