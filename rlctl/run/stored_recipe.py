"""Reads the recipe in a run's plan, which may be from a release that lacked some of today's keys."""

from typing import Any

# A plan holds every key of its release. For a key that it lacks, this value keeps the run what it was.
_ABSENT_ALGORITHM_KEYS: dict[str, dict[str, Any]] = {
    "rft": {"keep_truncated": True},
    "sdpo": {"correction": "none"},
}


def with_absent_keys(recipe: dict[str, Any]) -> dict[str, Any]:
    algorithm = recipe["algorithm"]
    if recipe["resources"]["nodes"] > 1 and algorithm["type"] != "eval":  # eval refuses the keys of [train]
        recipe = recipe | {"train": {"sharding": "full"} | recipe["train"]}
    return recipe | {
        "algorithm": _ABSENT_ALGORITHM_KEYS.get(algorithm["type"], {}) | algorithm,
        "rollout": _unsplit_as_before(recipe["rollout"]),
        "teacher": [_unsplit_as_before(teacher) for teacher in recipe["teacher"]],
    }


def _unsplit_as_before(engine: dict[str, Any]) -> dict[str, Any]:
    """In a release without `pipeline_parallel`, the native engine ignored `expert_parallel`."""
    was_ignored = engine["engine"] == "native" and "pipeline_parallel" not in engine
    return engine | {"expert_parallel": 1} if was_ignored else engine
