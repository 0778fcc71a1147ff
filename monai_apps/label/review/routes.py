"""What the review page needs besides MONAI Label's API: a worklist, slices, and editable annotations."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import FileResponse, Response
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.async_tasks.utils import tasks

from monai_apps import breast
from monai_apps.breast.datasets.subtype_names import expand_abbreviation
from monai_apps.errors import (
    InputError,
    QualityFlag,
    Refusal,
    collect_warnings,
    get_messages,
    isolate_input_errors,
)
from monai_apps.label.datastore.datastore import check_pixel_digest
from monai_apps.label.datastore.dicomweb import PacsError
from monai_apps.label.datastore.entry import StudyEntry
from monai_apps.label.datastore.label_store import SKIPPED_TAG
from monai_apps.label.encoding import decode_surrogates
from monai_apps.label.modalities.annotations import Edit, EncodedMask, SliceOptions
from monai_apps.label.modalities.breast_segments import INDICATOR_SEGMENTS, NO_LESION, parse_segment_name
from monai_apps.label.modalities.study import JsonObject, Study
from monai_apps.label.tasks.training import METRIC_NAMES
from monai_apps.lung.reporting.drawing import render_close_ups

router = APIRouter(prefix="/review")

_PAGE_DIRECTORY = Path(__file__).with_name("page")
# Explicit, because Windows reads media types from its registry, where JavaScript may be plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"


class SliceQuery(SliceOptions):
    """A slice of the study with the id `image` and the pixel digest `grid`."""

    image: str
    grid: str = ""


@router.get("/api/worklist")
def get_worklist(search: bool = True) -> JsonObject:
    """Return every study with its state. Without `search`, the sources are not searched again."""
    app = app_instance()
    (datastore := app.datastore()).store.reload()
    if search:
        with suppress(PacsError):  # it is listed in `problems`, and downloaded series remain readable
            datastore.refresh(blocking=True)
    info, labels, skipped, rows = app.info(), datastore.get_labels(), datastore.get_labels(SKIPPED_TAG), []
    segments = [name for name in info["models"][breast.BUNDLE]["labels"] if name not in INDICATOR_SEGMENTS]
    for study_id, entry in datastore.entries.items():
        if label := labels.get(study_id):
            state, note = "labelled", label.info.get("summary", "")
            segments += label.info.get("segments", [note] if entry.kind == "US" else [])
        elif label := skipped.get(study_id):
            state, note = "skipped", ""
        else:
            note = datastore.get_read_error(study_id, entry)
            state = "unreadable" if note else "new"
        state = "unsent" if label and label.info.get("unsent") else state
        rows.append(_describe_entry(study_id, entry) | {"state": state, "note": note})
    segments = [name for name in dict.fromkeys(segments) if name not in ("", NO_LESION)]
    subtypes = [parse_segment_name(name)[0] for name in segments]
    return {
        "studies": rows,
        "problems": datastore.list_problems(),
        "subtypes": segments,
        "full_names": {subtype: expand_abbreviation(subtype) for subtype in subtypes},
        "strategies": {name: strategy["description"] for name, strategy in info["strategies"].items()},
    }


@router.get("/api/study")
def get_study(image: str, client_id: str = "") -> JsonObject:
    """Return a study's layout and saved label, and cancel the client's queued analyses of other studies."""
    app = app_instance()
    if client_id:
        app.open_study_ids[client_id] = image
    (datastore := app.datastore()).store.reload()
    with (
        datastore.open_study(study_id := datastore.resolve_id(image)) as study,
        collect_warnings() as warnings,
    ):
        result = study.describe_display() | {"grid": study.get_pixel_digest(), "label": None, "version": None}
    if label := datastore.get_label(study_id):
        result["version"] = label.version
        try:
            with isolate_input_errors("The saved label"), collect_warnings():
                result["label"] = study.restore_review(app.models[study.kind], label.path, label.info)
        except Refusal as error:
            result["label"] = {"failure": decode_surrogates(str(error))}
    return (
        result
        | _describe_entry(study_id, datastore.get_entry(study_id))
        | {"warnings": get_messages(warnings)}
    )


@router.get("/api/slice")
def get_slice(query: Annotated[SliceQuery, Query()]) -> Response:
    """Return one slice of the display volume as PNG."""
    with _open_study(query.image, query.grid) as (study, _):
        if query.index >= (slice_count := len(study.get_display_volume().array)):
            raise InputError(f"index is {query.index}. Expected less than {slice_count}.")
        study.render_slice(query).save(stream := io.BytesIO(), "PNG", compress_level=1)
    return Response(stream.getvalue(), media_type="image/png", headers={"Cache-Control": "no-store"})


@router.post("/api/planes")
def get_planes(image: str, mask: EncodedMask, grid: str = "") -> list[JsonObject]:
    """Return coronal and sagittal images through the centroid of a CT finding."""
    with _open_study(image, grid) as (study, _):
        volume = mask.decode()
        points_lps = volume.to_lps(np.argwhere(volume.array))
        size_mm = np.ptp(points_lps, axis=0).max()
        return list(
            map(asdict, render_close_ups(study.get_volume(), points_lps.mean(axis=0), volume, size_mm)[1:])
        )


@router.post("/api/mark")
def create_annotation(image: str, edit: Edit, grid: str = "") -> JsonObject:
    """Return a new or transformed annotation, with its measurements or classification."""
    with _open_study(image, grid) as (study, warnings):
        return study.create_annotation(app_instance().models[study.kind], edit) | {
            "warnings": get_messages(warnings)
        }


@router.get("/api/training")
def get_training() -> JsonObject:
    """Return each trainer with its state and latest task. Unlike `/info/`, this does not query the PACS."""
    latest_tasks = {
        str(task["request"].get("model")): {"status": task["status"], "start_ts": task["start_ts"]}
        for task in tasks("train")
    }
    info = app_instance().info()
    return {
        name: trainer
        | {"task": latest_tasks.get(name), "stats": info["train_stats"][name], "metric_names": METRIC_NAMES}
        for name, trainer in info["trainers"].items()
    }


@router.get("/", include_in_schema=False)
@router.get("/{name}", include_in_schema=False)
def get_page_file(name: str = "index.html") -> Response:
    """Return one of the page's static files."""
    if (path := _PAGE_DIRECTORY / name) not in _PAGE_DIRECTORY.iterdir():
        raise HTTPException(404)
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"}
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=headers)


def _describe_entry(study_id: str, entry: StudyEntry) -> JsonObject:
    return {"id": study_id, "kind": entry.kind, "slice_count": entry.slice_count} | entry.details


@contextmanager
def _open_study(study_id: str, pixel_digest: str) -> Iterator[tuple[Study, list[QualityFlag]]]:
    """Yield a study, unless its pixels differ from those that the page shows, and the collected warnings."""
    with isolate_input_errors(study_id), collect_warnings() as warnings:
        check_pixel_digest(study := app_instance().datastore().fetch_study(study_id), pixel_digest)
        yield study, warnings
