"""The rules on where a run's prompts come from: a data file, the algorithm, or seeds alone."""

from rlctl.config.algorithms.rft import RftSettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.metrics import split_eval_set
from rlctl.errors import BadInput

_MAX_SEEDED_EVAL_PROMPTS = 2**20
_REQUIRED = "this is required"


def check_data(recipe: Recipe) -> None:
    algorithm = recipe.algorithm
    split = "train" if algorithm.trains else "eval"
    if algorithm.makes_own_prompts:
        if not recipe.train.steps:
            raise BadInput("train.steps", _REQUIRED, "Add steps = ... to [train].")
    elif recipe.has_seeded_tasks:
        _require_a_length(recipe)
        _require_no_columns(recipe, split)
    elif not getattr(recipe.data, split):
        raise BadInput(f"data.{split}", _REQUIRED, f'Add {split} = "..." to [data].')
    if recipe.has_agent and isinstance(algorithm, RftSettings) and algorithm.original_replies != "ignore":
        cause = "an agent makes its own prompts, so a row has no completion to train on"
        raise BadInput("algorithm.original_replies", cause, "Remove the key.")
    if recipe.data.prompt_template and recipe.data.prompt_key:
        raise BadInput("data.prompt_template", "data.prompt_key is set too", "Keep one of the two.")
    for guard in recipe.guard:
        _require_its_eval_set(recipe, f"guard {guard.title!r}", guard.metric)
    if recipe.checkpoint.best_metric:
        _check_best_metric(recipe, recipe.checkpoint.best_metric)


def _check_best_metric(recipe: Recipe, metric: str) -> None:
    place, samples = "checkpoint.best_metric", recipe.eval.samples_per_prompt
    if not (recipe.evaluates and recipe.reward):
        raise BadInput(
            place, "no reward evaluates this run", "Add data.eval and a [[reward]], or remove the key."
        )
    _require_its_eval_set(recipe, place, metric)
    names = ["reward", *(f"pass@{k}" for k in recipe.eval.pass_at_ks)]
    if samples > 1:
        names.append(f"majority@{samples}")
    if split_eval_set(metric)[1] not in [f"eval/{name}" for name in names]:
        fix = f"After eval/ or eval/NAME/, write one of: {', '.join(names)}."
        raise BadInput(place, f"steps cannot be ranked by {metric!r:.80}", fix)


def _require_its_eval_set(recipe: Recipe, place: str, metric: str) -> None:
    name, pooled = split_eval_set(metric)
    if name and name not in recipe.data.eval_sets:
        names = ", ".join(recipe.data.eval_sets)
        fix = f"The sets are: {names}." if names else f"Use {pooled}, or make data.eval a table of sets."
        raise BadInput(place, f"data.eval has no set {name!r}", fix)


def _require_a_length(recipe: Recipe) -> None:
    """Tasks from seeds never run out, so the recipe must say how many to use."""
    algorithm = recipe.algorithm
    if not algorithm.trains:
        if not recipe.eval.max_prompts:
            fix = 'Add max_prompts = ... to [eval] for that many seeds, or eval = "..." to [data].'
            raise BadInput("eval.max_prompts", f"{_REQUIRED} without data.eval", fix)
    elif isinstance(algorithm, RftSettings):
        if not algorithm.prompts_per_round:
            fix = 'Add prompts_per_round = ... to [algorithm], or train = "..." to [data].'
            raise BadInput("algorithm.prompts_per_round", f"{_REQUIRED} without data.train", fix)
    elif not recipe.train.steps:
        fix = 'Add steps = ... to [train], or train = "..." to [data].'
        raise BadInput("train.steps", f"{_REQUIRED} without data.train", fix)
    if not recipe.data.eval and (recipe.eval.max_prompts or 0) > _MAX_SEEDED_EVAL_PROMPTS:
        cause = f"without data.eval, the limit is {_MAX_SEEDED_EVAL_PROMPTS:,}"
        raise BadInput("eval.max_prompts", cause, "Lower it.")


def _require_no_columns(recipe: Recipe, split: str) -> None:
    """Refuse whatever reads a column, since the rows are empty."""
    own_type = "agent" if recipe.has_agent else "environment"
    for index, reward in enumerate(recipe.reward):
        if reward.checks_answer:
            needed = "tests" if reward.needs_tests else "answer"
            cause = f"the reward {reward.type} needs each row's {needed}, and there is no data.{split}"
            fix = f'Add {split} = "..." to [data], or use a reward with type = "{own_type}".'
            raise BadInput(f"reward.{index}", cause, fix)
    for place, teacher in recipe.teachers.items():
        if teacher.key:
            cause = f"a column picks a row's teacher, and there is no data.{split}"
            raise BadInput(f"{place}.key", cause, "Use one teacher, with no key.")
    if recipe.eval.group_by and recipe.evaluates and not recipe.data.eval:
        raise BadInput("eval.group_by", "it names a column, and there is no data.eval", "Remove the key.")
