"""Samples the evaluation rows, and decontaminates the training rows of their prompts."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from rlctl.engine.common.trajectory import Messages, keyed_bits
from rlctl.engine.data.cells import is_blank
from rlctl.rewards.types import Truth, answer_text

_WORD_OR_SIGN = re.compile(r"\w+|\S")


class HeldOut:
    """The prompts of the evaluation rows, as hashes. Memory does not grow with the training rows.

    Two prompts are the same if their messages are, up to the user's last and apart from spacing. System
    messages tell two prompts apart only if both have one.
    """

    def __init__(self, *, has_environment: bool) -> None:
        """With `has_environment`, the other columns are compared too, since the task is built from them."""
        self._has_environment = has_environment
        self._systems_by_question: dict[bytes, set[bytes]] = {}
        self._tasks: set[bytes] = set()

    def add(self, messages: Messages, truth: Truth, fields: dict[str, Any] | None = None) -> None:
        """Add an evaluation row. `fields` is the whole row, if the row is for an agent."""
        if fields is not None:
            self._tasks.update(self._task_hashes(messages, truth, fields))
        *_, question = self._question_hashes(messages, truth)
        self._systems_by_question.setdefault(question, set()).add(_system_hash(messages))

    def includes(self, messages: Messages, truth: Truth, *, every_turn: bool) -> bool:
        """Whether the row's prompt is held out. With `every_turn`, its earlier questions count too."""
        if not self._systems_by_question:
            return False
        questions = list(self._question_hashes(messages, truth))
        system = _system_hash(messages)
        for question in questions if every_turn else questions[-1:]:
            systems = self._systems_by_question.get(question)
            if systems and (not system or system in systems or b"" in systems):
                return True
        return False

    def includes_task(self, messages: Messages, truth: Truth, fields: dict[str, Any]) -> bool:
        """Whether an agent's row is held out. Its prompt alone may be the same for every task."""
        return bool(self._tasks) and not self._tasks.isdisjoint(self._task_hashes(messages, truth, fields))

    def _task_hashes(self, messages: Messages, truth: Truth, fields: dict[str, Any]) -> Iterator[bytes]:
        """Hash the whole row, and its prompt with its answer if the row has both."""
        yield hashlib.blake2b(json.dumps(fields, sort_keys=True).encode(), digest_size=16).digest()
        if messages and not is_blank(truth.ground_truth):
            *_, question = self._question_hashes(messages, truth)
            answer = _normalize_spacing(answer_text(truth.ground_truth))
            yield hashlib.blake2b(question + answer, digest_size=16).digest()

    def _question_hashes(self, messages: Messages, truth: Truth) -> Iterator[bytes]:
        """Hash the conversation up to each user message, or the whole conversation if it has none."""
        digest = hashlib.blake2b(digest_size=16)
        if self._has_environment:
            extra = truth.extra_info
            if isinstance(extra, dict):  # two files may have their columns in different orders
                extra = sorted(extra.items(), key=lambda item: str(item[0]))
            digest.update(json.dumps([truth.ground_truth, extra], default=str).encode())
        has_user = any(message["role"] == "user" for message in messages)
        for message in messages:
            if message["role"] != "system" or not has_user:
                digest.update(_normalize_spacing(f"{message['role']}\0{message.get('content') or ''}\0"))
            if message["role"] == "user":
                yield digest.digest()
        if not has_user:
            yield digest.digest()


def _system_hash(messages: Messages) -> bytes:
    text = " ".join(message.get("content") or "" for message in messages if message["role"] == "system")
    return hashlib.blake2b(_normalize_spacing(text), digest_size=16).digest() if text.strip() else b""


def _normalize_spacing(text: str) -> bytes:
    """Encode the text so that `2 + 3` equals `2+3`, but `2 3` does not equal `23`."""
    return " ".join(_WORD_OR_SIGN.findall(unicodedata.normalize("NFC", text))).encode()


def sample(parts: Sequence[Sequence[int]], count: int) -> set[int]:
    """Draw a stratified sample of `count` row numbers: one from each part, and the rest in proportion.

    A part is cut into equal strata, each of which gives one row at a keyed offset. So a sorted file and a
    file whose kinds of row alternate are both covered, and every run scores the same rows.
    """
    shares = [1] * len(parts)
    for _ in range(count - len(parts)):  # Sainte-Laguë apportionment
        neediest = max(range(len(parts)), key=lambda index: len(parts[index]) / (shares[index] + 0.5))
        shares[neediest] += 1
    chosen = set()
    for numbers, share in zip(parts, shares, strict=True):
        bounds = [len(numbers) * index // share for index in range(share + 1)]
        offsets = keyed_bits(share, "evaluation rows").tolist()
        for (start, end), offset in zip(pairwise(bounds), offsets, strict=True):
            chosen.add(numbers[start + offset % (end - start)])
    return chosen
