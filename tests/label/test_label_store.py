import itertools
import os
from contextlib import suppress

import pytest

label_store = pytest.importorskip("monai_apps.label.datastore.label_store", reason="run `make label`")


class Killed(BaseException):
    """Ends a save like SIGKILL: the patched functions keep failing, so no cleanup runs."""


def store_version(directory, name, suffixes):
    (directory / name).mkdir()
    for suffix in suffixes:
        (directory / name / f"label{suffix}").write_text(name)
    path = directory / name / f"label{suffixes[0]}"
    label_store.LabelStore(directory).store_label("x", "final", path, {"summary": name})


@pytest.mark.parametrize("suffixes", [(".nrrd", ".review"), (".json",)])
def test_store_label_is_atomic_when_killed_at_any_step(tmp_path, monkeypatch, suffixes):
    def wrap_function(function):
        def call_or_kill(*args, **kwargs):
            if next(calls) >= kill_index:
                raise Killed
            return function(*args, **kwargs)

        return call_or_kill

    versions = []
    for kill_index in range(30):
        (directory := tmp_path / str(kill_index)).mkdir()
        store_version(directory, "old", (".nrrd", ".review"))
        calls = itertools.count()
        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("replace", "rename", "unlink"):
                patch.setattr(os, name, wrap_function(getattr(os, name)))
            store_version(directory, "new", suffixes)
        label = label_store.LabelStore(directory).get_label("x", "final")
        versions.append(version := label.info["summary"])
        contents = [path.read_text() for path in label.path.parent.glob("x.*")]
        assert contents == [version] * (len(suffixes) if version == "new" else 2)
        assert version == "old" or any(label.path.parent.glob("previous/*/x.nrrd"))
    assert versions[0] == "old" and versions[-1] == "new"
