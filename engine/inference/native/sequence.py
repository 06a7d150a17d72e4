"""A request while the sampler works on it."""

from array import array
from dataclasses import dataclass, field

from rlctl.engine.common.trajectory import Floats, Request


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
    """The number of completion tokens, including those that the host has not read from the device yet."""
    cached: int = 0
    """The number of prompt tokens that the episode's previous turn left in `pages`."""
    prefilled: int = 0

    @property
    def length(self) -> int:
        return len(self.request.prompt) + self.launched

    @property
    def last_read_position(self) -> int:
        """The position of the last token that the host has read. If a turn ends, it ends there or later."""
        return len(self.request.prompt) + len(self.tokens) - 1
