"""What `rlctl check` costs for files of many rows: `python -m benchmarks.rows [jsonl csv ...] [ROWS ...]`.

The tokenizer and the template are those of the quickstart's model. One row in a hundred is too long.
"""

import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet

FORMATS = ["jsonl", "jsonl.gz", "json", "csv", "parquet", "xlsx"]
COLUMNS = ["question", "answer"]


def rows(count: int) -> Iterator[dict[str, str]]:
    for number in range(count):
        story = (
            f"A shop has {number} cups, sells {number % 97} on Monday, and buys {number % 89} on Tuesday. "
        )
        question = story * (8 if number % 100 == 99 else 1) + "How many cups does it have on Wednesday?"
        yield {"question": question, "answer": str(number - number % 97 + number % 89)}


def write(path: Path, kind: str, count: int) -> None:
    """Write a file row by row, since a child's peak memory starts at its parent's."""
    if kind == "parquet":
        schema, left = pyarrow.schema(dict.fromkeys(COLUMNS, pyarrow.string())), rows(count)
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while batch := list(islice(left, 100_000)):
                writer.write_table(pyarrow.Table.from_pylist(batch))
    elif kind == "xlsx":
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        sheet.append(COLUMNS)
        for row in rows(count):
            sheet.append([*row.values()])
        book.save(path)
    else:
        with gzip.open(path, "wt") if kind.endswith(".gz") else path.open("w") as file:
            if kind == "csv":
                (table := csv.DictWriter(file, COLUMNS)).writeheader()
                table.writerows(rows(count))
            elif kind == "json":
                file.writelines(("," if at else "[") + json.dumps(row) for at, row in enumerate(rows(count)))
                file.write("]")
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows(count))


def measure(kind: str, count: int) -> str:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        write(path := Path(folder, f"rows.{kind}"), kind, count)
        changes = [f"--set=data.{key}" for key in (f"train={path}", "max_prompt_tokens=160")]
        command, began = (
            [sys.executable, "-m", "rlctl", "check", "quickstart", "--json", *changes],
            time.time(),
        )
        environment = os.environ | {"RLCTL_HOME": f"{folder}/home"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as check:
            printed = check.stdout.read()
            _, status, used = os.wait4(check.pid, 0)  # with its children's
        if status or json.loads(printed)["rows"] != count - count // 100:
            raise AssertionError(printed)
        costs = (path.stat().st_size / 2**20, time.time() - began, used.ru_utime + used.ru_stime)
        cells = [f"{value:,.0f}" for value in (count, *costs, used.ru_maxrss / 2**10)]
        return f"| {kind} | {' | '.join(cells)} |"


if __name__ == "__main__":
    counts = [int(word) for word in sys.argv[1:] if word.isdecimal()] or [100, 100_000, 1_000_000]
    print("| Format | Rows | File, MiB | Seconds | CPU seconds | Peak memory, MiB |\n" + "|---" * 6 + "|")
    for kind in [word for word in sys.argv[1:] if not word.isdecimal()] or FORMATS:
        for count in counts:
            print(measure(kind, count), flush=True)
