"""A request while the sampler works on it."""

import zlib
from array import array
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rlctl.engine.common.trajectory import Completion, DraftCounts, Finish, Floats, Request


class Launch(NamedTuple):
    """Decode steps that run before the host reads their tokens."""

    steps: int
    width: int = 1
    """The inputs of a sequence in each step: its last token, and its drafts."""

    @property
    def most_tokens(self) -> int:
        return self.steps * self.width


class SharedPrefix(NamedTuple):
    """A prompt that was prefilled once for several sequences, which therefore have the same keys for it."""

    group: int = 0
    length: int = 0


@dataclass(eq=False)
class Sequence:
    """A request, and the state of its completion so far."""

    id: int
    request: Request
    uniforms: Floats
    pages: list[list[int]] = field(default_factory=list)
    """The sequence's page table in each pool of the cache. A page behind a sliding window is 0."""
    tokens: list[int] = field(default_factory=list)
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    entropy: "array[float]" = field(default_factory=lambda: array("f"))
    launched: int = 0
    """The number of completion tokens. For a launch that the host has not read yet, this counts the most."""
    cached: int = 0
    """The number of prompt tokens that the episode's previous turn left in `pages`."""
    prefix: SharedPrefix = field(default_factory=SharedPrefix)
    prefilled: int = 0
    drafted: int = 0
    accepted: int = 0

    @cached_property
    def group_hash(self) -> int:
        """A number of 63 bits, which all turns of all of a group's episodes share."""
        return zlib.crc32(repr(self.request.key._replace(sample=0, turn=0)).encode()) << 31

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens

    def completion(self, finish: Finish) -> Completion:
        """Return the tokens that the host has read, without those that the request came with."""
        return Completion(
            self.tokens[len(self.request.resumed) :],
            np.array(self.logprobs, np.float32),
            np.array(self.entropy, np.float32),
            finish,
            self.prefilled,
            drafts=DraftCounts(self.drafted, self.accepted),
        )

    def cached_after(self, launch: Launch) -> int:
        """Return the most tokens that the KV cache can hold of this sequence after one more launch.

        A token enters the cache when it is an input, so the last token never does. A draft model runs ahead.
        """
        return min(self.length + launch.most_tokens + launch.width - 1, self.max_length) - 1

    def is_prefix_of(self, prompt: list[int]) -> bool:
        """Whether a prompt goes on from all that the KV cache holds of this finished sequence."""
        cached = self.request.prompt + self.tokens[:-1]
        return len(prompt) > len(cached) and prompt[: len(cached)] == cached

    @property
    def length(self) -> int:
        return len(self.request.prompt) + self.launched

    @property
    def last_read_position(self) -> int:
        """The position of the last token that the host has read. If a turn ends, it ends there or later."""
        return len(self.request.prompt) + len(self.tokens) - 1
