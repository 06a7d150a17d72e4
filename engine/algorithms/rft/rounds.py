"""Stores the examples that a round selected: as tokens to train on, and as JSONL for the user."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.common.trajectory import Trajectory
from rlctl.engine.data import prompts
from rlctl.engine.data.prompts import Prompt, Prompts
from rlctl.run.folder import RunFolder
from rlctl.system.files import sync


def _path(folder: RunFolder, round: int, suffix: str) -> Path:
    return folder.rounds / f"round-{round}{suffix}"


def read(folder: RunFolder, round: int) -> Prompts:
    return Prompts(_path(folder, round, ".arrow"))


class SelectionWriter:
    def __init__(self, append_tokens: Callable[[Iterable[Prompt]], None], jsonl: TextIO) -> None:
        self._append_tokens = append_tokens
        self._jsonl = jsonl
        self.count = 0

    def add(self, group: Sequence[Rollout]) -> None:
        """Write an example for each selected completion, paired with the rejected one if the group has it."""
        selected = [rollout for rollout in group if rollout.selection == "selected"]
        rejected = [rollout.trajectory for rollout in group if rollout.selection == "rejected"]
        self.count += len(selected)
        self._append_tokens(
            replace(
                rollout.prompt,
                episodes=[side.segments for side in (*rollout.trajectory.sequences, *rejected)],
            )
            for rollout in selected
        )
        for rollout in selected:
            for row in _rows(rollout, rejected):
                self._jsonl.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")


def _rows(chosen: Rollout, rejected: list[Trajectory]) -> list[dict[str, object]]:
    """Build rows in the format that `sft`, `dpo` and TRL read. An agent has a row for each sequence."""
    prompt = chosen.prompt
    chosen_turn = [{"role": "assistant", "content": chosen.trajectory.text}]
    row: dict[str, object] = {"messages": prompt.messages + chosen_turn}
    if rejected:
        rejected_turn = [{"role": "assistant", "content": rejected[0].text}]
        row = {"prompt": prompt.messages, "chosen": chosen_turn, "rejected": rejected_turn}
    if prompt.tools:
        row["tools"] = prompt.tools
    facts = {
        "answer": prompt.truth.ground_truth,
        "row": prompt.row,
        "finish": chosen.trajectory.finish,
        "rewards": chosen.score.parts,
    }
    agent = chosen.trajectory.agent
    return [
        conversation | facts for conversation in (map(json.loads, agent.conversations) if agent else [row])
    ]


@contextmanager
def writing(folder: RunFolder, round: int) -> Iterator[SelectionWriter]:
    """Write a round's files atomically. Existing files of this or later rounds are stale, and are deleted."""
    folder.rounds.mkdir(exist_ok=True)
    for path in folder.rounds.glob("round-*"):
        number = path.name.removeprefix("round-").partition(".")[0]
        if number.isdecimal() and int(number) >= round:
            path.unlink()
    tokens, text = _path(folder, round, ".arrow.partial"), _path(folder, round, ".jsonl.partial")
    with (
        prompts.open_writer(tokens) as append,
        text.open("w", encoding="utf-8", errors="backslashreplace") as jsonl,
    ):
        yield SelectionWriter(append, jsonl)
    for path in (tokens, text):
        sync(path)
        path.rename(path.with_suffix(""))
    sync(folder.rounds)
