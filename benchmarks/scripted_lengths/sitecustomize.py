"""With this folder on a run's PYTHONPATH, completions have the lengths in the JSON file COMPLETION_LENGTHS.

A model with random weights has no natural lengths, so a completion's random numbers are changed: 0 picks the
first token, which is made the stop token, and the other numbers are kept clear of it. The sampler is told
nothing, and learns of each end as it would with a real model.
"""

import functools
import json
import os
from pathlib import Path

from rlctl.engine.common.trajectory import Key

_plain_uniforms = Key.uniforms


@functools.cache
def _lengths() -> list[list[list[int]]]:
    return json.loads(Path(os.environ["COMPLETION_LENGTHS"]).read_text())


def _uniforms(key: Key, count: int):
    uniforms = _plain_uniforms(key, count).clip(1e-3)
    uniforms[_lengths()[key.step - 1][key.prompt][key.sample] - 1] = 0
    return uniforms


Key.uniforms = _uniforms
