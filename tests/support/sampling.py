"""Requests for the native sampler, and completions in a form that compares bit for bit."""

import numpy as np

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Key, Request
from tests.support.models import make_tokenizer


def requests(lengths, samples=1, temperature=1.0, max_tokens=40, **truncation):
    return [
        Request(
            Key(1, "train", 1, prompt=length, sample=sample),
            np.random.default_rng(length).integers(2, 200, length).tolist(),
            max_tokens,
            Sampling(temperature, **truncation),
        )
        for length in lengths
        for sample in range(samples)
    ]


def as_bits(completions):
    return [
        (completion.tokens, completion.logprobs.tobytes(), completion.entropy.tobytes(), completion.finish)
        for completion in completions
    ]


def spanning_strings(completions, start=5):
    """From each completion, a string of two tokens from position `start` on."""
    decode, strings = make_tokenizer().decode, []
    for tokens in (completion.tokens for completion in completions):
        pairs = (decode(tokens[at : at + 2]) for at in range(start, len(tokens) - 2))
        strings.append(next(pair for pair in pairs if pair.isascii()))
    return tuple(strings)


def until_stop(completion, stops):
    """The bits of a completion's shortest prefix whose text has a stop string."""
    decode, tokens = make_tokenizer().decode, completion.tokens
    for end in range(1, len(tokens) + 1):
        if any(stop in decode(tokens[:end]) for stop in stops):
            return (
                tokens[:end],
                completion.logprobs[:end].tobytes(),
                completion.entropy[:end].tobytes(),
                "stop",
            )
    return as_bits([completion])[0]
