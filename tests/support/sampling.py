"""Requests for the native sampler, and completions in a form that compares bit for bit."""

import numpy as np

from rlctl.engine.common.trajectory import Key, Request


def requests(lengths, samples=1, temperature=1.0, max_tokens=40):
    return [
        Request(
            Key(1, "train", 1, prompt=length, sample=sample),
            np.random.default_rng(length).integers(2, 200, length).tolist(),
            max_tokens,
            temperature,
        )
        for length in lengths
        for sample in range(samples)
    ]


def as_bits(completions):
    return [
        (completion.tokens, completion.logprobs.tobytes(), completion.entropy.tobytes(), completion.finish)
        for completion in completions
    ]
