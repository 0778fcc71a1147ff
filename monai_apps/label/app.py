"""The MONAI Label app, which connects the datastore, the models and the tasks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from monai_apps import __version__, breast, lung
from monai_apps.breast.model.classifier import LesionClassifier
from monai_apps.errors import InputError, collect_warnings, get_messages, isolate_input_errors
from monai_apps.label.compat import AppOverrides, MONAILabelApp
from monai_apps.label.datastore.datastore import StudyDatastore
from monai_apps.label.datastore.directory import load_single_study
from monai_apps.label.datastore.uploads import get_client_id, open_upload
from monai_apps.label.modalities.study import Study
from monai_apps.label.model_registry import ModelRegistry
from monai_apps.label.tasks.breast_training import BreastTrainingTask
from monai_apps.label.tasks.inference import AutomaticTask, BreastTask, LungBoxTask, LungTask
from monai_apps.label.tasks.lung_training import LungTrainingTask
from monai_apps.label.tasks.strategies import MaxScoreStrategy, RandomStrategy
from monai_apps.lung.model.detector import NoduleDetector
from monai_apps.runtime.devices import DeviceContext


class App(AppOverrides, MONAILabelApp):  # MONAI Label finds the class by its direct base
    """Serves both bundles.

    Attributes:
        models: The model registry of each modality.
        open_study_ids: The study that each review page currently shows, by client id.
    """

    def __init__(self, app_dir: str, studies: str, conf: dict[str, Any]) -> None:
        self.output_directory, compute = Path(conf["output_directory"]), DeviceContext(conf["device"])
        self.models: dict[str, ModelRegistry] = {
            kind: ModelRegistry(bundle, load, self.output_directory, *conf.get(bundle, ()))
            for kind, bundle, load in (
                ("CT", lung.BUNDLE, partial(NoduleDetector.load, device_context=compute)),
                ("US", breast.BUNDLE, partial(LesionClassifier.load, compute=compute)),
            )
        }
        self.open_study_ids: dict[str, str] = {}
        description = "Research software; not for diagnosis"
        super().__init__(app_dir, studies, conf, "monai-apps", description, __version__)
        self.info()  # reads both model files, so that an invalid one fails at start-up

    def init_datastore(self) -> StudyDatastore:
        """Return the datastore."""
        return StudyDatastore(self.studies, self.output_directory, self.conf["is_pacs"])

    def init_infers(self) -> dict[str, Any]:
        """Return the inference tasks, `automatic` first."""
        tasks = {"CT": LungTask(self.models["CT"]), "US": BreastTask(self.models["US"])}
        return {"automatic": AutomaticTask(tasks)} | self._order_by_study_count(
            {lung.BUNDLE: tasks["CT"], f"{lung.BUNDLE}_boxes": LungBoxTask(self.models["CT"])},
            {breast.BUNDLE: tasks["US"]},
        )

    def init_trainers(self) -> dict[str, Any]:
        """Return each bundle's training task."""
        return self._order_by_study_count(
            {lung.BUNDLE: LungTrainingTask(self.models["CT"])},
            {breast.BUNDLE: BreastTrainingTask(self.models["US"])},
        )

    def init_strategies(self) -> dict[str, Any]:
        """Return the active learning strategies."""
        return self._order_by_study_count(
            {"most_doubtful": MaxScoreStrategy("Most doubtful CT", "CT", self.models["CT"])},
            {"least_familiar": MaxScoreStrategy("Least familiar US", "US", self.models["US"])},
        ) | {"random": RandomStrategy()}

    def next_sample(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the study that a strategy selects, without waiting for a CT series to download."""
        strategy, datastore = self.get_task("activelearning", request), self.datastore()
        datastore.refresh()
        if sample := strategy(request, datastore):
            datastore.record_sample(sample["id"], get_client_id(request))
        elif datastore.pacs and datastore.pacs.problems:
            raise InputError(f"No unlabeled study is listed. {datastore.pacs.problems[0]}")
        return sample or {}

    def train(self, request: dict[str, Any]) -> dict[str, Any]:
        """Train one model on the current labels."""
        self.datastore().refresh()
        return self.get_task("train", request)(request, self.datastore())

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Run a model on a study id, an upload, a session, or a path inside the study directory."""
        task, client_id = self.get_task("infer", request), get_client_id(request)
        with collect_warnings() as warnings, self._open_study(request) as (study_id, study):

            def is_cancelled() -> bool:
                return self.open_study_ids.get(client_id, study_id) != study_id

            path, params = task(request | {"study": study, "is_cancelled": is_cancelled})
            if study_id and path:
                self.datastore().record_inference(study_id, client_id, study)
        params["warnings"] = get_messages(warnings)
        if request.get("save_label") and study_id and path:
            info = {"label_info": [{"name": name} for name in params["label_names"]], "params": params}
            tag = request.get("label_tag", "original")
            self.datastore().save_label(study_id, path, tag, info | {"client_id": client_id})
        return {"file": path, "params": params}

    @contextmanager
    def _open_study(self, request: dict[str, Any]) -> Iterator[tuple[str | None, Study]]:
        """Yield the id (None if it is not in the datastore) and the study that `request` names."""
        with isolate_input_errors(image := str(request["image"])):
            path = Path(image).resolve() if Path(image).is_absolute() else None
            if path and Path(self.conf["uploads"]) in path.parents and path.exists():
                with isolate_input_errors("The upload"), open_upload(path) as upload_path:
                    yield None, load_single_study(upload_path)
            elif path and path.is_relative_to(self.studies):
                yield None, load_single_study(path)
            else:
                study_id = self.datastore().resolve_id(image, get_client_id(request))
                yield study_id, self.datastore().fetch_study(study_id)

    def _order_by_study_count(self, ct_tasks: dict[str, Any], us_tasks: dict[str, Any]) -> dict[str, Any]:
        """Put the more frequent modality first, because Slicer preselects the first task."""
        kinds = [entry.kind for entry in self.datastore().entries.values()]
        return ct_tasks | us_tasks if kinds.count("CT") >= kinds.count("US") else us_tasks | ct_tasks
