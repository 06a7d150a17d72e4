"""What rlctl says about a recipe: why a key is refused, and which values have no effect."""

import difflib
import re
from typing import get_args

from pydantic import ValidationError

from rlctl.guards import Guard
from rlctl.recipe import Recipe, Reward
from rlctl.recipe_types import Table

REWARD_TYPES: dict[str, type[Table]] = {
    get_args(table.model_fields["type"].annotation)[0]: table for table in get_args(get_args(Reward)[0])
}
TABLES: dict[str, type[Table]] = {
    name: field.annotation
    for name, field in Recipe.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Table)
}
_KEYS = [*Recipe.model_fields, *(f"{name}.{key}" for name in TABLES for key in TABLES[name].model_fields)]
_REQUIRED = {
    "model": 'Add a [model] table with path = "...".',
    "data": 'Add a [data] table with train = "...".',
    "reward": 'Add a [[reward]] table, for example with type = "math".',
}
# What other trainers call rlctl's keys, where spelling alone would not find them.
_OTHER_NAMES = {
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "num_generations": "rollout.samples_per_prompt",
    "max_new_tokens": "rollout.max_response_tokens",
    "max_tokens": "rollout.max_response_tokens",
}


def explain(error: ValidationError) -> tuple[str, str, str]:
    """The key, cause and fix of the first fault. A misspelt key comes before the one it leaves missing."""
    faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    fault, kind = faults[0], faults[0]["type"]
    parts = [str(part) for part in fault["loc"]]
    reward_type = parts.pop(2) if parts[0] == "reward" and len(parts) > 3 else None
    listed = Guard if parts[0] == "guard" and len(parts) > 2 else REWARD_TYPES.get(reward_type or "")
    if kind == "extra_forbidden":
        return ".".join(parts), *_unknown(parts, listed)
    depth = 3 if parts[0] in ("reward", "guard") else 2
    key = ".".join(parts[:depth])
    if kind == "missing":
        return key, "this is required", _REQUIRED.get(key, f"Add {parts[-1]} = ... to the table.")
    if kind in ("union_tag_invalid", "union_tag_not_found"):
        return f"{key}.type", "this is no reward type", f"Use one of: {', '.join(REWARD_TYPES)}."
    if key in ("reward", "guard"):
        return key, "expected a list of tables", f"Write [[{key}]], with two brackets."
    if kind in ("model_type", "model_attributes_type"):
        return (
            key,
            f"expected a table, got {fault['input']!r:.80}",
            f"Write [{parts[0]}], and its keys below.",
        )
    wishes = [other["msg"] for other in faults if other["loc"][:depth] == fault["loc"][:depth]]
    wish = " or ".join(dict.fromkeys(re.sub(r"^\w+ should ", "", message) for message in wishes))
    table = listed or TABLES.get(parts[0], Recipe)
    field = table.model_fields.get(key.rpartition(".")[2])
    meaning = " ".join((field.description or "").split()) if field else ""
    return key, f"it should {wish}, but is {fault['input']!r:.80}", f"Change the value. {meaning}".strip()


def _unknown(parts: list[str], listed: type[Table] | None) -> tuple[str, str]:
    *parents, name = parts
    if name in ("top_k", "top_p", "min_p"):
        return (
            "rlctl samples from the whole distribution: cutting it would make every step off-policy",
            "Remove the key. Lower rollout.temperature for less varied replies.",
        )
    table = listed or (TABLES[parents[0]] if parents else Recipe)
    if elsewhere := [key for key in _KEYS if key.rpartition(".")[2] == name and not listed]:
        homes = [f"[{key.partition('.')[0]}]" if "." in key else "the top of the file" for key in elsewhere]
        return "this key belongs elsewhere", f"Move it to {' or '.join(homes)}: {', '.join(elsewhere)}."
    close = [".".join([*parents, key]) for key in difflib.get_close_matches(name, table.model_fields, 1, 0.5)]
    if name in _OTHER_NAMES and not listed:
        close = [_OTHER_NAMES[name]]
    fix = f"Did you mean {close[0]}?" if close else f"The keys here are: {', '.join(table.model_fields)}."
    return "there is no such key", fix


def wants_text(key: str) -> bool:
    """Whether a key takes only text, so that `--set name=007` stays as typed."""
    parts = key.split(".")
    if parts[:2] == ["env", "set"]:
        return len(parts) == 3
    if parts[0] in ("reward", "guard"):
        return parts[2:] in (["name"], ["pattern"], ["path"], ["function"])
    texts = ("name", "model.path", "model.revision", "data.system", "data.prompt_key", "data.answer_key")
    return key in texts


def idle_values(recipe: Recipe) -> list[str]:
    """A note for each key that was given but changes nothing."""
    algorithm, train = recipe.algorithm, recipe.train
    correction_keys = ["algorithm.correction_level", "algorithm.correction_high"]
    rules = [
        (["algorithm.kl_estimator"], algorithm.kl_coef == 0, "algorithm.kl_coef is 0"),
        (["algorithm.dual_clip"], algorithm.loss == "cispo", "the cispo loss has no dual clip"),
        (
            ["algorithm.clip_low", "algorithm.clip_high", "algorithm.dual_clip"],
            train.updates_per_step == 1,
            "with one update per step the ratio is always 1",
        ),
        (correction_keys, algorithm.correction == "none", 'algorithm.correction is "none"'),
        (["algorithm.correction_low"], algorithm.correction != "mask", 'algorithm.correction is not "mask"'),
        (["train.min_lr"], train.schedule == "constant", 'train.schedule is "constant"'),
        (
            [f"eval.{key}" for key in type(recipe.eval).model_fields],
            not recipe.data.eval,
            "data.eval is empty",
        ),
        (["model.revision"], recipe.model.path.startswith(("/", "run:")), "model.path is no hub name"),
        (
            [
                f"checkpoint.{key}"
                for key in ("every_steps", "every_minutes", "keep_best", "keep_every_steps")
            ],
            recipe.checkpoint.save == "off",
            'checkpoint.save is "off"',
        ),
        (["checkpoint.keep_best"], not recipe.data.eval, "data.eval is empty"),
    ]
    notes = []
    for keys, idle, reason in rules:
        given = [
            key for key in keys if key.split(".")[1] in getattr(recipe, key.split(".")[0]).model_fields_set
        ]
        if idle and given:
            notes.append(f"{', '.join(given)}: no effect, since {reason}")
    if algorithm.kl_coef and algorithm.kl_estimator == "k1":
        notes.append(
            "algorithm.kl_estimator: k1's gradient ignores the starting model; k2 and k3 pull towards it"
        )
    for guard in recipe.guard:
        if guard.metric.startswith("eval/") and not recipe.data.eval:
            notes.append(f"guard {guard.title!r}: no effect, since data.eval is empty")
        if guard.metric == "kl" and not algorithm.kl_coef:
            notes.append(f"guard {guard.title!r}: no effect, since algorithm.kl_coef is 0")
    if train.lr == 0:
        notes.append("train.lr is 0, so the model will not change")
    return notes
