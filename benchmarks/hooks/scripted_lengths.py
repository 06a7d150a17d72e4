"""Ends completions where a benchmark wants them to end.

COMPLETION_LENGTHS names a JSON file of lengths, by step, prompt and sample. SHORT_STEP, as in "3:256", gives
a step and the most tokens that its completions have.

A model with random weights has no natural lengths, so a completion's random numbers are changed: 0 picks the
first token, which is made the stop token, and the other numbers are kept clear of it. The sampler is told
nothing, and learns of each end as it would with a real model.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any


@functools.cache
def _read_lengths(path: str) -> Any:
    return json.loads(Path(path).read_text())


def _ends(key: Any) -> list[int]:
    ends = []
    if "COMPLETION_LENGTHS" in os.environ:
        ends.append(_read_lengths(os.environ["COMPLETION_LENGTHS"])[key.step - 1][key.prompt][key.sample])
    step, _, tokens = os.environ.get("SHORT_STEP", "").partition(":")
    if step == str(key.step):
        ends.append(int(tokens))
    return ends


def patch(trajectory: Any) -> None:
    plain_uniforms = trajectory.Key.uniforms

    def uniforms(key: Any, count: int) -> Any:
        numbers = plain_uniforms(key, count).clip(1e-3)
        for end in _ends(key):
            numbers[end - 1 : end] = 0
        return numbers

    if {"COMPLETION_LENGTHS", "SHORT_STEP"} & set(os.environ):
        trajectory.Key.uniforms = uniforms
