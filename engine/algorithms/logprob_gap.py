"""The metrics `logprob_gap/*`: how far the trainer's log-probabilities are from the sampler's."""

from collections.abc import Mapping, Sequence

import numpy as np

from rlctl.engine.common.trajectory import Floats, Trajectory

_MAX, _MEAN, _TOKENS = "logprob_gap/max", "logprob_gap/mean", "logprob_gap/tokens"


def logprob_gap(trajectories: Sequence[Trajectory], logprobs: Sequence[Floats]) -> dict[str, float]:
    """Measure the gap on the tokens of the current weights, and apart from those on the stale tokens."""
    if not trajectories:
        return {}
    arrays = [trajectory.arrays for trajectory in trajectories]
    gaps = np.concatenate(logprobs) - np.concatenate([named["sampler_logprob"] for named in arrays])
    if "staleness" not in arrays[0]:
        return gap_metrics(gaps)
    is_stale = np.concatenate([named["staleness"] for named in arrays]) > 0
    return gap_metrics(gaps[~is_stale]) | gap_metrics(gaps[is_stale], "stale_")


def gap_metrics(gaps: Floats, prefix: str = "") -> dict[str, float]:
    """Summarize each token's difference. A NaN stays a NaN."""
    if not len(gaps):
        return {}
    return {
        f"logprob_gap/{prefix}max": float(np.abs(gaps).max()),
        f"logprob_gap/{prefix}mean": float(np.abs(gaps).mean(dtype=np.float64)),
        f"logprob_gap/{prefix}tokens": len(gaps),
    }


def pooled_gap(*metrics: Mapping[str, float]) -> dict[str, float]:
    """Pool gaps that were measured at equal weights on different tokens. At least one must be there."""
    measured = [part for part in metrics if _TOKENS in part]
    tokens = sum(part[_TOKENS] for part in measured)
    return {
        _MAX: float(np.max([part[_MAX] for part in measured])),
        _MEAN: sum(part[_MEAN] * part[_TOKENS] for part in measured) / tokens,
        _TOKENS: tokens,
    }
