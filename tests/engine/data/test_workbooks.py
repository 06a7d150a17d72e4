"""A workbook's cells are read as the sheet shows them, or refused."""

import datetime
import zipfile

import pytest

from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names
from tests.support.rows import READ, ROWS, assert_refused, cells_of, checked, write, write_workbook

HEADER = ["question", "answer"]


def rewrite(path, *changes):
    """Edit a workbook's XML, to get what other programs write."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in changes:
        assert any(old in text for text in parts.values())
        parts = {name: text.replace(old, new) for name, text in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


def test_a_table_is_found_below_a_title_and_beside_notes(tmp_path):
    _, first, *others = cells_of(ROWS)
    table = [["Sums"], [], [None, "Question ", "ANSWER"], [None, *first, None, "aside"], []]
    path = write_workbook(
        tmp_path / "a.xlsx", Notes=[["Read me"]], Sums=table + [[None, *cells] for cells in others]
    )
    result = checked(path)
    assert result.read == READ
    assert_names(result.notes[0], path, "'Sums'")


def test_several_sheets_with_rows_must_be_named(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", train=cells_of(ROWS[:2]), test=cells_of(ROWS[2:]))
    assert_refused(path, "a.xlsx", "'train'", "'test'", f"{path}#train")
    assert checked(f"{path}#test").read == READ[2:]
    assert_refused(f"{path}#tset", "a.xlsx#tset", "train, test")


def test_a_number_is_the_text_that_its_cell_shows(tmp_path):
    shown = {
        "42": 42.0,
        "0.3": 0.1 + 0.2,
        "0.0000001": 1e-7,
        "0": 0,
        "007": (7, "000"),
        "-007": (-7, "000"),
        "1,234": (1234, "#,##0"),
        "1,234.50": (1234.5, "#,##0.00"),
        "12.5%": (0.125, "0.0%"),
        "TRUE": True,
        "2024-02-01": datetime.date(2024, 2, 1),
        "a\nb": "a_x000D_\nb",
    }
    path = write_workbook(tmp_path / "a.xlsx", s=[HEADER, *(["q", cell] for cell in shown.values())])
    assert [answer for _, answer in checked(path).read] == [*shown]


@pytest.mark.parametrize(
    ("cell", "named"),
    [
        ((datetime.date(2024, 1, 2), "d-mmm"), ["2024-01-02"]),
        (datetime.time(3, 4), ["03:04"]),
        ((1 / 3, "0.00"), [0.333333333333333, "'0.00'"]),
        ((0.5, "# ?/?"), [0.5, "'# ?/?'"]),
        (12345678901234567, [12345678901234600, 15]),
        ("=6*7", ["formula"]),
        ("#DIV/0!", ["#DIV/0!"]),
    ],
)
def test_an_ambiguous_cell_is_refused_only_in_a_column_that_is_read(cell, named, tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", s=[[*HEADER, "remark"], ["q", "1", cell], ["q", cell, "x"]])
    assert_refused(path, "a.xlsx#s, row 3", "'answer'", *named)


def test_a_formula_counts_only_if_a_spreadsheet_has_calculated_it(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", s=[HEADER, ["q", "=1-1"]])
    assert_refused(rewrite(path, ("</f><v />", "</f><v>0</v>")), "a.xlsx#s, row 2", "formula")
    assert checked(rewrite(path, ('fullCalcOnLoad="1"', ""))).read[0][1] == "0"


def test_a_sheet_that_declares_too_small_a_size_loses_no_row(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", s=cells_of(ROWS))
    assert checked(rewrite(path, ('ref="A1:B4"', 'ref="A1:B2"'))).read == READ


def test_a_damaged_workbook_is_refused(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", s=cells_of(ROWS))
    assert_refused(write(tmp_path / "torn.xlsx", path.read_bytes()[:-50]), "torn.xlsx", "workbook")
    assert_refused(rewrite(path, ("</sheetData>", "")), "a.xlsx", "workbook", "ParseError")


def test_a_reward_gets_the_other_columns_as_plain_text(model, tmp_path):
    write_workbook(tmp_path / "a.xlsx", s=[[*HEADER, "at", "sum"], ["q", "1", datetime.time(3, 4), "=1+1"]])
    code = """
        def compute_score(data_source, solution_str, ground_truth, extra_info):
            return float(extra_info == {"at": "03:04:00", "sum": "=1+1"} and type(extra_info["at"]) is str)
    """
    assert local.plan_of(write_recipe(tmp_path, model, code, data={"train": "a.xlsx"})).trial_reward == 1


def test_a_prompt_keeps_the_spaces_around_it_and_a_label_does_not(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", s=[HEADER, ["  x = ", " 007 "], [" ", " "]])
    assert checked(path).read == [("<s>[user]  x = [assistant]", "007")]
