"""Rows in every format, and what a check makes of them, without the rest of the check."""

import csv
import functools
import io
import json
from types import SimpleNamespace

import openpyxl
import pyarrow
import pyarrow.parquet

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.jobs.inputs import open_splits
from tests.support.models import EOS, make_tokenizer
from tests.support.refusals import assert_names, refused

ROWS = [
    {"question": 'Café: what is 1,000 + 234; "roughly"?', "answer": "1,234"},
    {"question": "Which agent?\n  Three digits.\n", "answer": "007"},
    {"question": "Half of 5 €?", "answer": "2.50"},
]
READ = [
    ('<s>[user]Café: what is 1,000 + 234; "roughly"?[assistant]', "1,234"),
    ("<s>[user]Which agent?\n  Three digits.\n[assistant]", "007"),
    ("<s>[user]Half of 5 €?[assistant]", "2.50"),
]
_tokenizer = functools.cache(make_tokenizer)


def cells_of(rows):
    return [[*rows[0]], *([*row.values()] for row in rows)]


def csv_text(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(cells_of(rows))
    return text.getvalue()


def jsonl_text(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def parquet_bytes(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def write_workbook(path, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for row, cells in enumerate(lines, 1):
            for column, cell in enumerate(cells, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(row, column, value)
                written.number_format = number_format or written.number_format
    book.save(path)
    return path


def checked(train, algorithm="grpo", reward="exact", split="train", **data):
    table = {
        "model": {"path": "/none"},
        "algorithm": {"type": algorithm},
        "data": {"train": [*map(str, train)] if isinstance(train, list) else str(train), **data},
        "reward": [{"type": reward}] if algorithm == "grpo" else [],
    }
    recipe, decode = Recipe.model_validate(table), _tokenizer().decode
    opened = open_splits(recipe)[split]
    prompts = list(opened.prompts(Renderer(_tokenizer(), recipe, [EOS], ""), [], None))
    return SimpleNamespace(
        prompts=prompts,
        read=[(decode(prompt.tokens), prompt.truth.ground_truth) for prompt in prompts],
        completions=[decode(episode[-1].tokens) for prompt in prompts for episode in prompt.episodes],
        notes=[*opened.notes, *(note for source in opened.sources for note in source.notes)],
        names=[source.name for source in opened.sources],
        dropped=opened.drops.summary,
    )


def assert_refused(train, place, *values, **settings):
    """The error's place ends with `place`, and its cause and fix name the values. Returns the error."""
    with refused(place) as caught:
        checked(train, **settings)
    error = caught.value
    assert error.place.endswith(place) and error.fix
    assert_names(f"{error.cause}\n{error.fix}", *values)
    return error
