"""Decides when requests that arrive one by one are worth interrupting decoding for. It affects no result.

On a GPU, even a short prefill takes as long as several decode steps, because the host launches each of its
kernels. The calls of agents arrive all the time, and a prefill for each would leave little time for decoding.
"""

_LEAST_SHARE = 0.25
"""A single request beside a large batch counts as this share of the batch, which bounds its wait."""


class PrefillPacer:
    """Lets requests wait until the decode steps that they have missed have cost as much as a prefill."""

    def __init__(self, prefill_steps: int) -> None:
        """`prefill_steps` is the fixed cost of a prefill, in the fixed costs of decode steps."""
        self._prefill_steps = prefill_steps
        self._missed_steps = 0.0
        self._is_prefilling = False

    def allows_prefill(self, running: int) -> bool:
        """Once allowed, prefills go on until the next decode launch."""
        if not running or self._missed_steps >= self._prefill_steps:
            self._missed_steps, self._is_prefilling = 0.0, True
        return self._is_prefilling

    def count_decode(self, steps: int, running: int, waiting: int) -> None:
        self._is_prefilling = False
        if waiting:
            self._missed_steps += steps * max(_LEAST_SHARE, waiting / (waiting + running))
