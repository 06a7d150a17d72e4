"""Formats that are UTF-8 by definition are read strictly. CSV may be in any encoding that Excel saves."""

import gzip
import json
from types import SimpleNamespace

import pytest

from rlctl.cli import app
from rlctl.config.load import recipe_file
from rlctl.engine.chat.renderer import adopt_template
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused
from tests.support.rows import assert_refused, checked, write

RECIPE = '[model]\npath = "org/model"\n[data]\nsystem = "Größe"\n# {}\ntrain = "builtin:copy"\n'
ROWS = [{"question": "Why?", "answer": "1"}, {"question": "Größe?", "answer": "2"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def answers(path):
    return [answer for _, answer in checked(path).read]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_one_bad_byte_in_a_recipe_is_refused_by_its_line(mark, newline, tmp_path):
    data = mark + RECIPE.encode().replace(b"# {}", b"\x96").replace(b"\n", newline)
    with refused("my.toml, line 5", "0x96", "UTF-8"):
        recipe_file.load(str(write(tmp_path / "my.toml", data)))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_utf16_is_named_as_the_cause(encoding, tmp_path):
    with refused("my.toml", "UTF-16"):
        recipe_file.load(str(write(tmp_path / "my.toml", RECIPE.encode(encoding))))
    assert_refused(write(tmp_path / "a.jsonl", JSONL.encode(encoding)), "a.jsonl", "UTF-16")


@pytest.mark.parametrize(
    ("name", "data", "line"),
    [
        ("a.jsonl", JSONL.encode("cp1252"), 2),
        ("a.jsonl.gz", gzip.compress((JSONL * 500).encode() + JSONL.encode("cp1252")), 1002),
        ("a.json", json.dumps(ROWS, indent=1, ensure_ascii=False).encode("cp1252"), 7),
    ],
    ids=["lines", "far down", "array"],
)
def test_json_that_is_not_utf8_is_refused_by_its_line(name, data, line, tmp_path):
    assert_refused(write(tmp_path / name, data), f"{name}, line {line}", "0xF6")


def test_a_template_is_read_strictly_and_may_have_a_byte_order_mark(model, tmp_path):
    template = "{% for message in messages %}é{{ message.content }}{% endfor %}\n{# note #}".encode()
    recipe = write_recipe(tmp_path, model, data={"chat_template": "my.jinja"})
    write(tmp_path / "my.jinja", template.replace(b"note", b"\x96"))
    with refused("my.jinja, line 2", "0x96"):
        local.stage(recipe)
    settings, tokenizer = recipe_file.load(str(recipe)).data, SimpleNamespace()
    write(tmp_path / "my.jinja", b"\xef\xbb\xbf" + template)
    adopt_template(tokenizer, settings)
    assert tokenizer.chat_template == template.decode()


def test_a_tool_file_that_is_not_utf8_is_refused_by_check(model, tmp_path):
    write(tmp_path / "tools.yaml", b"tools:\n- class_name: caf\xe9.Tool\n")
    with refused("tools.yaml", "line 2", "0xE9"):
        local.stage(write_recipe(tmp_path, model, tool=[{"type": "verl", "path": "tools.yaml"}]))


def test_a_tool_file_that_is_not_utf8_is_refused_by_a_conversion(tmp_path, capsys):
    path = write(tmp_path / "tools.yaml", b"tools:\n- class_name: caf\xe9.Tool\n")
    flags = "actor_rollout_ref.model.path=m data.train_files=a actor_rollout_ref.rollout.multi_turn"
    assert app.run(["convert", "verl", *f"{flags}.tool_config_path={path}".split()]) == 2
    assert_names(capsys.readouterr().err, "tools.yaml, line 2", "0xE9")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "cell", ["é", "±", "½ + ¼", "5 €", "It\u2019s", "„groß“", "«\xa0café\xa0»", "São João"]
)
def test_the_smallest_csv_gives_the_text_that_was_typed(cell, encoding, tmp_path):
    assert answers(write(tmp_path / "a.csv", f"question,answer\r\nq,{cell}\r\n".encode(encoding))) == [cell]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_of_a_csv_may_be_far_down(encoding, tmp_path):
    text = "question,answer\n" + f"q,{'1' * 5000}\n" * 60 + "q,café\n"
    assert answers(write(tmp_path / "a.csv", text.encode(encoding)))[-1] == "café"


def test_a_charset_that_a_cell_declares_is_not_the_files(tmp_path):
    cells = ["<meta charset=windows-1252>", "café"]
    assert answers(write(tmp_path / "a.csv", f"question,answer\nq,{cells[0]}\nq,{cells[1]}\n")) == cells


@pytest.mark.parametrize(
    ("rows", "line", "byte"),
    [
        (b"q,caf\xc3\nq,caf\xc3\xa9\n", 2, "0xC3"),
        (b"q,caf\xc3\xa9 \x96\n", 2, "0x96"),
        ("q,日本\n".encode() + b"q,\xe6\x97\n", 3, "0xE6"),
        (b"q,\xff\n" + b"q,%s\n" % (b"1" * 200_000) + "q,é\n".encode(), 2, "0xFF"),
    ],
    ids=["torn", "same line", "three bytes", "far apart"],
)
def test_a_utf8_csv_with_one_damaged_byte_is_refused_at_that_byte(rows, line, byte, tmp_path):
    assert_refused(write(tmp_path / "a.csv", b"question,answer\n" + rows), f"a.csv, line {line}", byte)


def test_a_byte_order_mark_makes_a_csv_utf8(tmp_path):
    path = write(tmp_path / "a.csv", b"\xef\xbb\xbfquestion,answer\nq,caf\xe9\n")
    assert_refused(path, "a.csv, line 2", "0xE9")
