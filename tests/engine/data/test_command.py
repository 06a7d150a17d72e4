"""Data in other forms, through `rlctl check` itself."""

import gzip
import hashlib
import json

from tests.support.cli import Cli
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names
from tests.support.rows import READ, ROWS, cells_of, csv_text, parquet_bytes, write, write_workbook

FROM_WINDOWS = r"""
extends = 'base\recipe.toml'

[data]
train = ['.\a.csv', "more", "hf:org/sums"]
weights = [1, 1, 0.5]
system = "Coûte 5 €."
"""


def test_check_gives_the_same_rows_and_prompt_for_data_and_a_recipe_in_other_forms(hub, model, tmp_path):
    respelled = [{"Question ": row["question"], "ANSWER": row["answer"]} for row in ROWS]
    write(tmp_path / "a.csv", f"Sums\n\n{csv_text(respelled, ';')}".replace("\n", "\r\n").encode("cp1252"))
    write(tmp_path / "more" / "b.json.gz", gzip.compress(json.dumps(ROWS).encode("utf-8-sig")))
    write_workbook(tmp_path / "more" / "c.xlsx", s=cells_of(ROWS))
    commit = hub.push("org/sums", {"train.parquet": (parquet := parquet_bytes(ROWS))})
    write_recipe(tmp_path / "base", model, reward=[{"type": "exact"}])
    recipe = write(tmp_path / "my.toml", FROM_WINDOWS.replace("\n", "\r\n").encode("utf-8-sig"))
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    result = Cli(tmp_path)("check", recipe, "--json", env=env)
    plan = json.loads(result.stdout)
    assert (plan["rows"], plan["prompt"], result.stderr) == (12, f"<s>[system]Coûte 5 €.{READ[0][0][3:]}", "")
    assert plan["data_sha256"][f"hf:org/sums@{commit}/train.parquet"] == hashlib.sha256(parquet).hexdigest()


def assert_progress_is_shown(cli, model, folder):
    recipe = write_recipe(folder, model, rows=[{"question": "q"}] * 1234)
    assert_names(cli.in_terminal("check", recipe, until_shown="data.train"), 1234)


def test_a_terminal_is_shown_the_progress(model, tmp_path):
    assert_progress_is_shown(Cli(tmp_path), model, tmp_path)


def test_a_terminal_is_shown_the_progress_of_a_check_that_a_warm_process_makes(rlctl, model, tmp_path):
    assert_progress_is_shown(rlctl, model, tmp_path)
