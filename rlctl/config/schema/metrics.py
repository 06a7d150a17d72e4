"""The names of the metrics that a guard can watch, and of the evaluation sets within them."""

import fnmatch
import re
from collections.abc import Collection, Iterable

SET_NAME = r"\w[\w.+-]{0,63}"
"""The pattern of an evaluation set's name."""

EPISODE_COUNTS = (
    *("episode/turns", "episode/turn_limit", "prefill_tokens"),
    *(f"tools/{name}" for name in ("calls", "errors", "malformed", "timeouts", "cut", "over_limit")),
)

_ROLLOUT = (
    *("reward/std", "reward/errors", "reward/timeouts", "reward/unscored", "reward/parts/*"),
    *("reward/sources/*", "entropy", "response_tokens/mean", "response_tokens/max", "truncated_fraction"),
    *EPISODE_COUNTS,
    *("episode/sequences", "episode/refused_calls"),
)

METRICS = (
    *_ROLLOUT,
    *(f"eval/{name}" for name in (*_ROLLOUT, "reward", "pass@*", "majority@*", "by/*", "loss", "divergence")),
    "eval/score",
    *(
        f"{split}dpo/{name}"
        for split in ("", "eval/")
        for name in ("accuracy", "margin", "chosen", "rejected")
    ),
    *(f"critic/{name}" for name in ("loss", "grad_norm", "clip_fraction", "value", "explained_variance")),
    *("divergence", "round", "selection/*", "sdpo/*", "selfplay/*", "plugin/*"),
    *("reward/mean", "zero_variance_fraction", "groups/sampled", "groups/kept", "epoch", "lr", "loss"),
    *("grad_norm", "skipped_updates", "trained_tokens", "kl"),
    *("clip_fraction", "correction_weight", "tokens_per_s"),
    *("logprob_gap/max", "logprob_gap/mean", "logprob_gap/tokens", "memory/peak_gib"),
    *("moe/entropy", "moe/max_load", "moe/unused_fraction", "moe/balancing_loss"),
    *("logprob_gap/stale_max", "logprob_gap/stale_mean", "logprob_gap/stale_tokens"),
    *(
        "staleness/mean",
        "staleness/max",
        "staleness/mixed_fraction",
        "speculation/acceptance",
        "time/weights",
    ),
    *(f"time/{part}" for part in ("step", "sample", "reward", "tools", "score", "train", "other", "eval")),
)

EVAL_ACCURACY = ("eval/reward", "eval/pass@*", "eval/majority@*")
RESERVED_SET_NAMES = {name.split("/")[1] for name in METRICS if name.startswith("eval/")}
"""The words that follow `eval/` in the metrics of a whole evaluation."""


def split_eval_set(metric: str) -> tuple[str, str]:
    """Split `eval/aime/reward` into `aime` and `eval/reward`. A metric of no named set has the set ""."""
    match = re.fullmatch(rf"eval/({SET_NAME})/(.+)", metric, re.DOTALL)
    return (match[1], f"eval/{match[2]}") if match and match[1] not in RESERVED_SET_NAMES else ("", metric)


def matches(metric: str, *patterns: str) -> bool:
    """Whether a metric fits one of the glob patterns, apart from the name of its evaluation set."""
    return any(fnmatch.fnmatchcase(split_eval_set(metric)[1], pattern) for pattern in patterns)


def with_eval_sets(wanted: Iterable[str], known: Collection[str]) -> list[str]:
    """Return the `wanted` metrics that are `known`, each followed by the same metric of each named set."""
    by_set = sorted((split_eval_set(name), name) for name in known)
    return [name for metric in wanted for (_, pooled), name in by_set if pooled == metric]
