"""The names of the metrics that a guard can watch."""

EPISODE_COUNTS = (
    *("episode/turns", "episode/turn_limit", "prefill_tokens"),
    *(f"tools/{name}" for name in ("calls", "errors", "malformed", "timeouts", "cut", "over_limit")),
)

_ROLLOUT = (
    *("reward/std", "reward/errors", "reward/timeouts", "reward/parts/*", "entropy"),
    *("response_tokens/mean", "response_tokens/max", "truncated_fraction"),
    *EPISODE_COUNTS,
    *("episode/sequences", "episode/refused_calls"),
)

METRICS = (
    *_ROLLOUT,
    *(f"eval/{name}" for name in (*_ROLLOUT, "reward", "pass@*", "majority@*", "by/*", "loss", "divergence")),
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
    *("staleness/mean", "staleness/max", "speculation/acceptance", "time/weights"),
    *(f"time/{part}" for part in ("step", "sample", "reward", "tools", "score", "train", "other", "eval")),
)
