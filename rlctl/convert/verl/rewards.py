"""Converts verl's reward function, its reward model, or the scorers of `data_source` to `[[reward]]`."""

import os
from pathlib import Path

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags

_FILES = "data.train_files"
_ESTIMATOR = "algorithm.adv_estimator"
_MAX_LENGTH = "reward*.reward_kwargs.max_resp_len"
_OVERLONG_GROUPS = (
    "reward_model.reward_kwargs.overlong_buffer_cfg",
    "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.overlong_buffer",
)
# The data sources of each of verl's built-in scorers. Names that start with "aime" are DAPO's too.
# The math scorers come first, because `common.set_math_reward` sets the first reward.
_SCORERS = {
    "dapo": "math_dapo math math_dapo_reasoning",
    "math": "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500 numina_aops_forum "
    "numina_synthetic_math numina_amc_aime numina_synthetic_amc numina_cn_k12 numina_olympiads",
    "gsm8k": "openai/gsm8k",
    "code": "codecontests apps codeforces taco",
}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    group = "reward.custom_reward_function"
    if any(flags.value(name) is not None for name in flags.matching("custom_reward_function.*")):
        flags.skip("the older custom_reward_function takes precedence", f"{group}.*")
        group = "custom_reward_function"
    needs_reward = recipe.get("algorithm.task_rewards") is not False or recipe.get("data.eval")
    path = flags.text(f"{group}.path", None)
    switch = flags.first_given("reward_model.enable", "reward.reward_model.enable")
    has_model = flags.boolean(switch, False)
    if has_model and path:
        flags.refuse(switch, "rlctl starts no server for your function to call. See the reward `judge`")
    if path:
        _custom_function(flags, recipe, group, path)
    elif has_model:
        _reward_model(flags, recipe, switch)
    elif needs_reward and f"{group}.path" not in flags.refused:
        _built_in_scorers(flags, recipe)
    flags.skip("no reward file is named", f"{group}.*", "custom_reward_function.*")
    flags.skip("only verl's built-in code reward reads it", "*sandbox_fusion.*")
    _reward_manager(flags, recipe, is_used=bool(path) or not has_model)


def _reward_model(flags: Flags, recipe: RecipeBuilder, switch: str) -> None:
    """Convert a sequence classifier, whose logit verl takes in place of its built-in scorers."""
    flag = flags.first_given("reward_model.model.path", "reward.reward_model.model_path")
    if flags.value(flag) is None:
        flags.refuse(switch, "it needs reward.reward_model.model_path")
    recipe.set("reward.0.type", "classifier", switch)
    recipe.copy("reward.0.path", flags.text, flag)
    groups = "reward.reward_model.*", "reward_model.model.*", "reward_model.rollout.*"
    pool = "reward_model.enable_resource_pool", "reward_model.n_gpus_per_node", "reward_model.nnodes"
    flags.skip("the train workers run the reward model. See the reward's devices_per_node", *groups, *pool)


def _custom_function(flags: Flags, recipe: RecipeBuilder, group: str, path: str) -> None:
    if path.startswith("pkg://"):
        flags.refuse(f"{group}.path", "rlctl takes a file, and not a package's name")
    recipe.set("reward.0.type", "python", f"{group}.path")
    recipe.set("reward.0.path", path.removeprefix("file://"), f"{group}.path")
    recipe.copy("reward.0.function", flags.text, f"{group}.name", "compute_score")
    kwargs, names = flags.table(f"{group}.reward_kwargs")
    recipe.set("reward.0.kwargs", kwargs or None, *names)
    recipe.set("reward.0.timeout_seconds", common.USER_CODE_TIMEOUT_SECONDS, why="verl has no timeout")


def _built_in_scorers(flags: Flags, recipe: RecipeBuilder) -> None:
    """Add a reward for each of verl's scorers that the data needs, limited to that scorer's data sources."""
    training = _data_sources(recipe.get("data.train") or [])
    if not training:
        common.set_math_reward(recipe, _FILES)
        recipe.differs("`math` is assumed: verl picks a reward by data_source, which could not be read here.")
        return
    if unknown := sorted(source for source in training if not _scorer(source)):
        cause = f"no rlctl reward matches verl's for the data_source {', '.join(unknown[:5])}"
        flags.refuse(_FILES, f"{cause}. Give reward.custom_reward_function.path")
        return
    evaluation = _data_sources(flags.texts("data.val_files")) if recipe.get("data.eval") else set()
    groups = _sources_by_scorer(recipe, training, evaluation)
    for index, (scorer, sources) in enumerate(groups.items()):
        _add_reward(flags, recipe, f"reward.{index}", scorer)
        if len(groups) > 1:
            recipe.set(f"reward.{index}.name", scorer, why="verl's scorer")
            recipe.set(f"reward.{index}.sources", sources, why="the data_source values that verl gives it")
    common.require_baseline(flags, recipe, _ESTIMATOR)
    has_group_baseline = recipe.get("algorithm.estimator") in ("grpo", "dr_grpo", "rloo")
    if "dapo" in groups and {_scorer(source) for source in training} != {"dapo"} and not has_group_baseline:
        flags.refuse(_ESTIMATOR, "beside other rewards, only a group's baseline makes DAPO's -1 equal to 0")


def _sources_by_scorer(
    recipe: RecipeBuilder, training: set[str], evaluation: set[str]
) -> dict[str, list[str]]:
    """Group the data sources by their scorer, in the order of `_SCORERS`."""
    scorers = {source: _scorer(source) for source in sorted(training | evaluation)}
    trained = [scorer for scorer in _SCORERS if scorer in {scorers[source] for source in training}]
    if None in scorers.values():
        recipe.differs("evaluation uses a training reward where verl picks one that rlctl lacks.")
    for source in evaluation:
        if scorers[source] is None:
            scorers[source] = trained[0]
        elif scorers[source] == "dapo" and "dapo" not in trained:  # its weight matters only in training
            scorers[source] = "math"
    groups = {scorer: [source for source in scorers if scorers[source] == scorer] for scorer in _SCORERS}
    return {scorer: sources for scorer, sources in groups.items() if sources}


def _add_reward(flags: Flags, recipe: RecipeBuilder, table: str, scorer: str) -> None:
    if scorer == "gsm8k":
        recipe.set(f"{table}.type", "regex", why="verl's reward for openai/gsm8k")
        recipe.set(f"{table}.pattern", r"#### (-?[0-9.,]+)")
        recipe.set(f"{table}.match_answer", True)
        recipe.differs("`#### 1,000` is wrong for the answer 1000, whereas verl drops the comma.")
    elif scorer == "code":
        recipe.set(f"{table}.type", "code", why="verl's reward for this data_source")
        recipe.differs("the reward is the pass rate of all tests, whereas verl may run only the first ten.")
        url = flags.first_given(*(f"{group}sandbox_fusion.url" for group in ("", "reward_model.", "reward.")))
        recipe.copy("sandbox.url", flags.text, url)
    elif table == "reward.0":
        common.set_math_reward(recipe, _FILES, signed=scorer == "dapo")
    else:
        recipe.set(f"{table}.type", "math", _FILES)


def _scorer(source: str) -> str | None:
    named = (scorer for scorer, sources in _SCORERS.items() if source in sources.split())
    return "dapo" if source.startswith("aime") else next(named, None)


def _data_sources(files: list[str]) -> set[str]:
    """Return the values of the `data_source` column, or nothing unless every file is Parquet and has it."""
    import pyarrow
    import pyarrow.parquet

    sources: set[str] = set()
    try:
        for path in (Path(os.path.expanduser(file)) for file in files):  # noqa: PTH111 (it never raises)
            if not path.is_file():
                return set()
            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(columns=["data_source"]):
                sources |= {str(value) for value in batch["data_source"].unique().to_pylist()}
    except (OSError, KeyError, ValueError, pyarrow.ArrowException):
        return set()
    return sources


def _reward_manager(flags: Flags, recipe: RecipeBuilder, *, is_used: bool) -> None:
    """Convert the reward manager, of which only DAPO's overlong penalty has an effect."""
    aliases = "reward_model.reward_manager", "reward.reward_manager.name"
    manager = flags.first_given(*aliases)
    is_dapo = flags.choice(manager, "naive", {"naive": False, "prime": False, "dapo": True})
    flags.skip("rlctl calls the reward once for each completion", *aliases)
    switch = flags.first_given(*(f"{group}.enable" for group in _OVERLONG_GROUPS))
    if not (is_used and is_dapo and flags.boolean(switch, False)):
        flags.skip("there is no overlong penalty", *(f"{group}.*" for group in _OVERLONG_GROUPS), _MAX_LENGTH)
        return
    group = switch.removesuffix(".enable")
    if recipe.get("algorithm.type") != "grpo":
        flags.refuse(switch, "rlctl has this penalty only with no critic and no teacher")
    else:
        length = f"{group}.len"
        flags.require(length)
        recipe.set("algorithm.overlong_buffer_tokens", flags.count(length, None), length, switch, manager)
    flags.allow_only(f"{group}.penalty_factor", 1, "rlctl's penalty grows to 1")
    for flag in flags.matching(_MAX_LENGTH):
        flags.allow_only(
            flag, recipe.get("rollout.max_response_tokens"), "the penalty ends at the length limit"
        )
    flags.skip(common.RUN_KEEPS_LOGS, f"{group}.log")
