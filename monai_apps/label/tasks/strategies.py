"""Active learning strategies, which select the next unlabeled study."""

import logging
import math
import random
import time
from collections import Counter
from concurrent.futures import Future, wait
from threading import Lock

from monailabel.interfaces.tasks.strategy import Strategy

from monai_apps.errors import Refusal, collect_warnings
from monai_apps.label.background import run_in_background
from monai_apps.label.datastore.datastore import StudyDatastore
from monai_apps.label.datastore.dicomweb import PacsError
from monai_apps.label.modalities.study import JsonObject
from monai_apps.label.model_registry import ModelRegistry
from monai_apps.lung.readers.series import MIN_SLICES

logger = logging.getLogger(__name__)

_SCORING_BUDGET_SECONDS = 20
_TIMEOUT_SECONDS = 0.2
_LARGE_PACS_STUDY_COUNT = 100
_DOWNLOADS_PER_REQUEST = 5  # from a large PACS
_MAX_FAILED_DOWNLOADS = 3


class RandomStrategy(Strategy):
    """Selects readable unlabeled studies at random, without repetition until all have been selected.

    Upstream's strategy reads every study first, and so fails if any is damaged.
    """

    def __init__(self, description: str = "Any, at random") -> None:
        super().__init__(description)
        self._selection_counts: Counter[str] = Counter()

    def __call__(self, request: JsonObject, datastore: StudyDatastore) -> JsonObject | None:
        return self._select_sample(dict.fromkeys(datastore.get_unlabeled_images(), 0), datastore)

    def _select_sample(self, scores: dict[str, float], datastore: StudyDatastore) -> JsonObject | None:
        entries, errors = datastore.entries, []

        def get_sort_key(study_id: str) -> tuple[float, ...]:
            is_unreadable = bool(datastore.get_read_error(study_id, entries[study_id]))
            return is_unreadable, self._selection_counts[study_id], -scores[study_id], random.random()

        for study_id in sorted(scores.keys() & entries.keys(), key=get_sort_key):
            self._selection_counts[study_id] += 1
            try:
                return _create_sample(study_id, datastore)
            except Refusal as error:
                logger.warning("Not selected: %s", error)
                errors += [error] if isinstance(error, PacsError) else []
            if len(errors) == _MAX_FAILED_DOWNLOADS:
                break
        if errors:
            raise errors[-1]
        return None


class MaxScoreStrategy(RandomStrategy):
    """Selects the unlabeled study of modality `kind` with the highest `Study.compute_priority`.

    Each request scores further studies in the background, and waits only if it has no new scored study.
    With a large PACS it never waits, and selects a random study instead.
    """

    def __init__(self, description: str, kind: str, models: ModelRegistry) -> None:
        super().__init__(description)
        self.kind, self.models = kind, models
        self._scores: dict[tuple, float | None] = {}  # by model version, id and signature; None if unreadable
        self._scoring: Future[None] | None = None
        self._lock = Lock()

    def __call__(self, request: JsonObject, datastore: StudyDatastore) -> JsonObject | None:
        unlabeled_ids, entries = set(datastore.get_unlabeled_images()), datastore.entries
        version = self.models.version
        keys = {
            study_id: (version, study_id, entry.signature)
            for study_id, entry in entries.items()
            if study_id in unlabeled_ids and entry.kind == self.kind
        }
        pending_keys = [key for key in keys.values() if key not in self._scores]
        is_large = sum(entries[study_id].is_remote for study_id in keys) > _LARGE_PACS_STUDY_COUNT
        if not is_large:
            has_sample = any(
                self._scores.get(key) is not None and not self._selection_counts[study_id]
                for study_id, key in keys.items()
            )
            scoring = self._start_scoring(pending_keys, datastore)
            if wait([scoring], _TIMEOUT_SECONDS if has_sample else None).done:
                scoring.result()
        scores = {
            study_id: score
            for study_id, key in keys.items()
            if (score := self._scores.get(key, -math.inf)) is not None
        }
        sample = self._select_sample(scores, datastore)
        if is_large:
            random.shuffle(pending_keys)
            self._start_scoring(pending_keys[:_DOWNLOADS_PER_REQUEST], datastore)
        counts = {"scored": sum(map(math.isfinite, scores.values())), "unlabelled": len(keys)}
        return sample and sample | {"score": self._scores.get(keys[sample["id"]])} | counts

    def _start_scoring(self, keys: list[tuple], datastore: StudyDatastore) -> Future[None]:
        with self._lock:
            if self._scoring is None or self._scoring.done():
                self._scoring = run_in_background(lambda: self._score_studies(keys, datastore))
            return self._scoring

    def _score_studies(self, keys: list[tuple], datastore: StudyDatastore) -> None:
        deadline = time.monotonic() + _SCORING_BUDGET_SECONDS
        for key in keys:
            self.models.get_model()  # a loading error must not mark the study as unreadable
            try:
                with (
                    datastore.open_study(key[1]) as study,
                    self.models.acquire_model() as model,
                    collect_warnings(),
                ):
                    self._scores[key] = study.compute_priority(model)
            except Refusal as error:
                logger.warning("Not scored: %s", error)
                if not isinstance(error, PacsError):
                    self._scores[key] = None
            if time.monotonic() > deadline:
                break


def _create_sample(study_id: str, datastore: StudyDatastore) -> JsonObject:
    """Verify that a study is readable, except that a whole CT series may continue to download."""
    entry = datastore.get_entry(study_id)
    conversion = run_in_background(lambda: datastore.get_cached_nrrd(study_id))
    if wait(
        [conversion], _TIMEOUT_SECONDS if entry.is_remote and entry.slice_count >= MIN_SLICES else None
    ).done:
        return {"id": study_id, "path": str(conversion.result())}
    return {"id": study_id}
