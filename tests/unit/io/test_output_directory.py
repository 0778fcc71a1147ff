import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from monai_apps.errors import OutputError
from monai_apps.io.output_directory import OutputDirectory


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("[!.]*")}
    return {
        name: path.read_text() for name, path in paths.items() if path.is_file() and "previous" not in name
    }


def read_backups(directory):
    return [read_files(backup_directory) for backup_directory in directory.glob("previous/*")]


def publish_files(directory, contents, command="detect", before_publish=lambda: None):
    names = {"".join(name.partition("/")[:2]) for name in contents}
    with OutputDirectory(directory, command, names) as output:
        write_files(output.open(), contents)
        before_publish()
        output.publish()


def fail_test():
    pytest.fail("work started before the output directory was validated")


def test_publish_moves_only_earlier_outputs_of_same_command(tmp_path):
    user_files = {"masks/b_nodules.nii.gz": "drawn", "dicom/1.dcm": "scan", "candidates.csv": "user"}
    first_outputs = {"nodules.csv": "first", "masks/a_nodules.nii.gz": "first"}
    write_files(tmp_path, user_files)
    publish_files(tmp_path, first_outputs)
    publish_files(tmp_path, {"masks/a_lesion.png": "other"}, "classify")
    publish_files(tmp_path, {"table.csv": "second"})
    assert read_backups(tmp_path) == [first_outputs]
    assert read_files(tmp_path) == user_files | {"table.csv": "second", "masks/a_lesion.png": "other"}


@pytest.mark.parametrize("is_legacy_manifest", [False, True])
def test_publish_keeps_report_and_input_table_of_other_command(tmp_path, is_legacy_manifest):
    shared_names = ["inputs.csv", "report.html", "report_pages/2.html"]
    detect_outputs = dict.fromkeys([*shared_names, "nodules.csv"], "detect")
    publish_files(tmp_path, detect_outputs)
    if is_legacy_manifest:
        (tmp_path / ".monai-apps.json").write_text(json.dumps(list(detect_outputs)))
    for text in ("first", "second"):
        publish_files(tmp_path, dict.fromkeys([*shared_names, "predictions.csv"], text), "classify")
    classify_names = ["predictions.csv", *(f"classify/{name}" for name in shared_names)]
    assert read_files(tmp_path) == detect_outputs | dict.fromkeys(classify_names, "second")
    assert read_backups(tmp_path) == [dict.fromkeys(classify_names, "first")]


def test_publish_replaces_outputs_listed_by_release_0_3_0(tmp_path):
    earlier_outputs = dict.fromkeys(["nodules.csv", "inputs.csv", "dicom/1_sr.dcm"], "earlier")
    write_files(tmp_path, earlier_outputs | {".monai-apps.json": json.dumps(list(earlier_outputs))})
    publish_files(tmp_path, {"nodules.csv": "new"})
    assert (read_files(tmp_path), read_backups(tmp_path)) == ({"nodules.csv": "new"}, [earlier_outputs])


def test_open_rejects_unrecorded_file_with_content_of_an_output(tmp_path):
    user_files = {"inputs.csv": "input,status,message\n"}
    write_files(tmp_path, user_files)
    with pytest.raises(OutputError, match=r"inputs\.csv"):
        publish_files(tmp_path, {"inputs.csv": "new"}, before_publish=fail_test)
    assert read_files(tmp_path) == user_files


def test_open_rejects_unwritable_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError):
        publish_files(tmp_path / "file/output", {"a.csv": ""}, before_publish=fail_test)


def test_publish_keeps_both_files_on_late_conflict(tmp_path):
    def create_conflict():
        write_files(tmp_path, {"masks/a.png": "user"})

    with pytest.raises(OutputError):
        publish_files(tmp_path, {"masks/a.png": "output"}, before_publish=create_conflict)
    assert (tmp_path / "masks/a.png").read_text() == "user"
    assert read_files(next(tmp_path.glob("results_*"))) == {"masks/a.png": "output"}


def test_publish_keeps_each_concurrent_run_complete(tmp_path):
    barrier = Barrier(6, timeout=60)
    runs = [dict.fromkeys(["a.csv", "b.csv", "masks/c.png"], str(index)) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda contents: publish_files(tmp_path, contents, before_publish=barrier.wait), runs))
    assert sorted([read_files(tmp_path), *read_backups(tmp_path)], key=lambda files: files["a.csv"]) == runs


def test_interrupted_run_leaves_no_temporary_files(tmp_path):
    with pytest.raises(ZeroDivisionError):
        publish_files(tmp_path / "new/output", {"a.csv": ""}, before_publish=lambda: 1 / 0)
    assert list(tmp_path.iterdir()) == []
    write_files(tmp_path, {f".partial-{'0' * 32}/a.csv": "of a killed run"})
    publish_files(tmp_path, {"a.csv": ""})
    assert list(tmp_path.glob(".partial*")) == []


def test_reserve_copies_only_files_modified_since_last_run(tmp_path):
    output = OutputDirectory(tmp_path, "training", ["model.pt", "split.csv"])
    output.reserve(resume=False)
    write_files(tmp_path, {"model.pt": "weights", "split.csv": "written"})
    output.record_hashes()
    write_files(tmp_path, {"split.csv": "edited"})
    output.reserve(resume=True)
    assert read_files(tmp_path) == {"model.pt": "weights", "split.csv": "edited"}
    assert read_backups(tmp_path) == [{"split.csv": "edited"}]
