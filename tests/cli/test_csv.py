"""`--csv`: metrics and samples, with text that a spreadsheet leaves alone."""

import csv
import io
import math

import pytest

from rlctl.text.spreadsheet import to_csv
from tests.support.cli import Cli


def read(text):
    """What is not in quotes is read as a number."""
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff")), quoting=csv.QUOTE_NONNUMERIC))


def test_metrics_have_a_column_each_and_an_empty_cell_where_a_step_lacks_one(rlctl, finished):
    steps, rows = rlctl.json("metrics", finished.id), read(rlctl("metrics", finished.id, "--csv").stdout)
    assert [{name: cell for name, cell in row.items() if cell != ""} for row in rows] == steps
    assert rows[1]["eval/reward"] == ""
    chosen = rlctl("metrics", finished.id, "lr", "loss", "--csv").stdout.splitlines()
    assert chosen[0] == '"step","lr","loss"' and chosen[2] == f"1,0.01,{steps[1]['loss']}"


def test_samples_are_utf8_in_any_locale(rlctl, finished):
    samples = rlctl.json("samples", finished.id, "--worst")
    printed = rlctl("samples", finished.id, "--worst", "--csv", env={"PYTHONIOENCODING": "ascii"}).stdout
    rows = read(printed)
    assert printed.startswith("\ufeff") and "\x1b" not in printed
    assert all("[/bold] \\x1b[31m 漢字" in row["prompt"] for row in rows)
    assert [(row["row"], row["reward"], row["rewards/python"]) for row in rows] == [
        (sample["row"], "" if sample["error"] else sample["reward"], sample["rewards"].get("python", ""))
        for sample in samples
    ]


@pytest.mark.parametrize("arguments", [("metrics", "--json"), ("samples", "--json"), ("samples", "--tokens")])
def test_what_a_table_cannot_be_is_refused(arguments, tmp_path):
    result = Cli(tmp_path)(*arguments, "any-run", "--csv", status=2)
    assert result.stdout == "" and arguments[1] in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        *("=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\n=1", " =1", "\uff1d1", "'quoted", '"=1"', "#N/A"),
        *("007", "1,234", "1e5", "1/2", "12:30", "50%", "$5", "(5)", ".5", "TRUE", "false", "May 5", "SEPT2"),
        *("Monday, May 5, 2020", "Mon 5 May 2020"),
    ],
)
def test_text_that_a_spreadsheet_would_run_or_convert_gets_an_apostrophe(text):
    assert read(to_csv([text], [[text]]).decode()) == [{f"'{text}": f"'{text}"}]


def test_numbers_and_words_are_left_as_they_are():
    row = [-1, -0.5, 1e-06, None, "", "True love", 'a, "b"\n=c', "été", "\r=1", math.nan, -math.inf]
    wanted = '-1,-0.5,1e-06,"","","True love","a, ""b""\n=c","été","\'\\r=1","NaN","\'-Infinity"\r\n'
    assert to_csv(["name"], [row]) == b'\xef\xbb\xbf"name"\r\n' + wanted.encode()
    assert to_csv(["name"], [["only ASCII"]]) == b'"name"\r\n"only ASCII"\r\n'
