"""With this folder on a run's PYTHONPATH, its replies have the lengths in the JSON file REPLY_LENGTHS.

A model with random weights has no lengths of its own. So a reply's random numbers are changed: 0 picks the
first token, which is made the stop token, and the others are kept clear of it. The sampler is told nothing,
and learns of each end as it would with a real model.
"""

import functools
import json
import os
from pathlib import Path

from rlctl.engine.common.trajectory import Key

_plain_uniforms = Key.uniforms


@functools.cache
def _lengths() -> list[list[list[int]]]:
    return json.loads(Path(os.environ["REPLY_LENGTHS"]).read_text())


def _uniforms(key: Key, count: int):
    uniforms = _plain_uniforms(key, count).clip(1e-3)
    uniforms[_lengths()[key.step - 1][key.prompt][key.sample] - 1] = 0
    return uniforms


Key.uniforms = _uniforms
