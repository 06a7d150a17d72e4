"""What a round of rejection sampling selected: as tokens to train on, and as JSONL for the user to keep."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TextIO

from rlctl.engine.common.trajectory import Trajectory
from rlctl.engine.data import prompts
from rlctl.engine.data.prompts import Prompt, Prompts
from rlctl.rewards.types import Score
from rlctl.run.folder import RunFolder
from rlctl.system.files import sync


class Example(NamedTuple):
    prompt: Prompt
    replies: list[Trajectory]
    """The selected one, and for a pair, the rejected."""
    score: Score


def _path(folder: RunFolder, round: int, suffix: str) -> Path:
    return folder.rounds / f"round-{round}{suffix}"


def read(folder: RunFolder, round: int) -> Prompts:
    return Prompts(_path(folder, round, ".arrow"))


class Selection:
    def __init__(self, append: Callable[[Iterable[Prompt]], None], lines: TextIO) -> None:
        self._append, self._lines, self.count = append, lines, 0

    def add(self, examples: Sequence[Example]) -> None:
        self.count += len(examples)
        self._append(
            replace(one.prompt, episodes=[reply.segments for reply in one.replies]) for one in examples
        )
        self._lines.writelines(
            json.dumps(_row(one), ensure_ascii=False, default=str) + "\n" for one in examples
        )


def _row(example: Example) -> dict[str, object]:
    """In a form that `sft` and `dpo` read, as does TRL."""
    prompt, (chosen, *rejected) = (
        example.prompt,
        ([{"role": "assistant", "content": one.text}] for one in example.replies),
    )
    pair = {"prompt": prompt.messages, "chosen": chosen, "rejected": rejected[0]} if rejected else None
    return {
        **(pair or {"messages": prompt.messages + chosen}),
        **({"tools": prompt.tools} if prompt.tools else {}),
        "answer": prompt.truth.ground_truth,
        "row": prompt.row,
        "finish": example.replies[0].finish,
        "rewards": example.score.parts,
    }


@contextmanager
def writing(folder: RunFolder, round: int) -> Iterator[Selection]:
    """The files are whole or absent. Any of this round or a later one are from a replaced history."""
    folder.rounds.mkdir(exist_ok=True)
    for path in folder.rounds.glob("round-*"):
        if (number := path.name.removeprefix("round-").partition(".")[0]).isdecimal() and int(
            number
        ) >= round:
            path.unlink()
    tokens, text = (_path(folder, round, f"{suffix}.partial") for suffix in (".arrow", ".jsonl"))
    with (
        prompts.writing(tokens) as append,
        text.open("w", encoding="utf-8", errors="backslashreplace") as lines,
    ):
        yield Selection(append, lines)
    for path in (tokens, text):
        sync(path)
        path.rename(path.with_suffix(""))
    sync(folder.rounds)
