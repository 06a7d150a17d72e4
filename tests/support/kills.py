"""Attempts that tell which phase they are in, or die in one. A fork server imports this once."""

import itertools
import os
import signal

import pytest
from transformers import AutoTokenizer, GPT2LMHeadModel, LlamaForCausalLM, Qwen3ForCausalLM  # noqa: F401

from rlctl.engine.rewards.pool import RewardPool
from tests.support import local


def phase_of(method, *arguments):
    if method == "sample":
        return f"sample {arguments[2]}".removesuffix(" policy")
    if method == "train":
        return "measure" if arguments[2] is None else f"train {arguments[3]}"
    return f"score {arguments[1]}" if method == "score" else method


def attempt(folder, on_phase):
    score = RewardPool.score

    def rewarding(pool, case):
        on_phase("reward")
        return score(pool, case)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RewardPool, "score", rewarding)
        return local.attempt(folder, before_call=lambda *call: on_phase(phase_of(*call)))


def die_in(folder, phase, call):
    """Runs in a process of its own."""
    calls = itertools.count(1)
    attempt(folder, lambda now: now == phase and next(calls) == call and os.kill(os.getpid(), signal.SIGKILL))
