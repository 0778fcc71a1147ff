"""A name that release 0.3.0 documented must not disappear. Additions are allowed."""

import re
from pathlib import Path

import monai_apps
from tests.formats.public_names import collect_public_names

FIXTURE_DIRECTORY = Path(__file__).parent


def test_public_names_include_those_of_release_0_3_0():
    expected_names = set((FIXTURE_DIRECTORY / "public_names_0.3.0.txt").read_text().splitlines())
    assert sorted(expected_names - collect_public_names()) == []


def test_package_contains_file_names_columns_and_values_of_release_0_3_0():
    """These are string literals and field names, so this detects a rename but not a change of meaning."""
    source = "\n".join(path.read_text() for path in Path(monai_apps.__file__).parent.rglob("*.py"))
    expected_names = (FIXTURE_DIRECTORY / "data_names_0.3.0.txt").read_text().splitlines()
    assert [
        name for name in expected_names if not re.search(rf"(?<!\w){re.escape(name)}(?!\w)", source)
    ] == []
