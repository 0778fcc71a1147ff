import gzip

import pandas as pd
import pytest

from monai_apps.errors import InputError
from monai_apps.io import tables
from monai_apps.io.tables import read_list, read_table, write_csv


def read_rows(path):
    table = read_table(path, ["patient", "size_mm"], ["note"])
    return list(
        zip(
            table.get_text_column("patient"),
            table.get_numeric_column("size_mm"),
            table.cells["note"],
            strict=True,
        )
    )


@pytest.mark.parametrize(
    "text",
    [
        "patient,size_mm\n007,1.5\nNA,-2\n",
        "\ufeffPatient , Size (mm)\r\n 007 , 1.5\r\n\r\nNA,-2,\r\n,\r\n",
        "My study;\n\npatient;size_mm\n007;1,5\nNA;-2\n",
        "size_mm\tage\tpatient\n1.5\t3\t007\n\N{MINUS SIGN}2\t4\tNA",
        '"patient","size_mm"\n"007","1,5"\n"NA","-2"\n',
    ],
)
def test_read_table_accepts_spreadsheet_dialects(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert (
        read_rows(tmp_path / "t.csv")
        == read_rows(tmp_path / "t.csv.gz")
        == [("007", 1.5, ""), ("NA", -2, "")]
    )


def test_read_table_skips_cover_sheet_and_title(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["cover"]}).to_excel(book, sheet_name="cover")
        pd.DataFrame({"patient": ["007", 8], "size_mm": [1.5, 2]}).to_excel(
            book, sheet_name="data", startrow=2
        )
    assert read_rows(tmp_path / "t.xlsx") == [("007", 1.5, ""), ("8", 2, "")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"patient,size\na,1\n", "no column named size_mm"),
        (b"patient,size_mm\na,1\n\nb,large\n", "row 4: size_mm is 'large'"),
        (b"patient,size_mm\na,nan\n", "row 2: size_mm is 'nan'"),
        (b"patient,size_mm\n,1\n", "row 2: patient is empty"),
        (b"patient,size_mm\na,1,5\n", "row 2: 3 cells under 2 headers"),
        (b"patient;size_mm\na;1.5\nb;1,234\n", "row 3.*mixes commas and points"),
        (b"patient,Patient,size_mm\na,b,1\n", "two columns"),
        (b"patient,size_mm\nM\xfcller,1\n", "CSV UTF-8"),
    ],
)
def test_read_table_rejects_ambiguous_content(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_rows(tmp_path / "t.csv")


def test_read_table_rejects_too_many_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 5)
    (tmp_path / "t.csv").write_text("patient,size_mm\n" + "a,1\n" * 9)
    with pytest.raises(InputError, match="limit of 5 rows"):
        read_rows(tmp_path / "t.csv")


@pytest.mark.parametrize("text", ["a\nb\n", "SeriesUID\na\n\nb\na\n", "\ufeffa;\r\nb;\r\n"])
def test_read_list_accepts_optional_header(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_list(tmp_path / "t.csv", "seriesuid") == ["a", "b"]


def test_write_csv_escapes_formulas_reversibly(tmp_path):
    write_csv(
        tmp_path / "t.csv",
        pd.DataFrame({"patient": ["=1+1", "-a"], "size_mm": [-1.0, 2], "flag": [True, False]}),
    )
    assert (tmp_path / "t.csv").read_text() == "patient,size_mm,flag\n'=1+1,-1.0,true\n'-a,2.0,false\n"
    assert read_rows(tmp_path / "t.csv") == [("=1+1", -1, ""), ("-a", 2, "")]
