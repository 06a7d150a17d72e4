"""verl's reward function, or the one that it would pick by `data_source`, as a recipe's `[[reward]]`."""

import os
from pathlib import Path

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags

PATIENCE_SECONDS = 600.0
_FILES = "data.train_files"
# What verl's own scorer for each data source does. Names that start with "aime" are DAPO's too.
_SCORERS = {
    "gsm8k": "openai/gsm8k",
    "math": "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500 numina_aops_forum "
    "numina_synthetic_math numina_amc_aime numina_synthetic_amc numina_cn_k12 numina_olympiads",
    "dapo": "math_dapo math math_dapo_reasoning",
    "code": "codecontests apps codeforces taco",
}


def convert(flags: Flags, draft: Draft) -> None:
    older = any(flags.value(name) is not None for name in flags.matching("custom_reward_function.*"))
    group = "custom_reward_function" if older else "reward.custom_reward_function"
    if older:
        flags.skip("verl takes custom_reward_function in its place", "reward.custom_reward_function.*")
    if path := flags.text(flag := f"{group}.path", None):
        _own_function(flags, draft, group, path)
    elif flag not in flags.refused and (
        draft.get("algorithm.task_rewards") is not False or draft.get("data.eval")
    ):
        _by_data_source(flags, draft)
    flags.skip("no reward file is named", f"{group}.*", "custom_reward_function.*")
    flags.skip("only verl's own reward for code reads it", "*sandbox_fusion.*")
    _manager(flags, draft)


def _own_function(flags: Flags, draft: Draft, group: str, path: str) -> None:
    if path.startswith("pkg://"):
        flags.refuse(f"{group}.path", "rlctl takes a file, and not a package's name")
    draft.set("reward.0.type", "python", f"{group}.path")
    draft.set("reward.0.path", path.removeprefix("file://"), f"{group}.path")
    draft.set("reward.0.function", flags.text(flag := f"{group}.name", "compute_score"), flag)
    kwargs, names = flags.table(f"{group}.reward_kwargs")
    draft.set("reward.0.kwargs", kwargs or None, *names)
    draft.set("reward.0.timeout_seconds", PATIENCE_SECONDS, why="verl has no deadline")


def _by_data_source(flags: Flags, draft: Draft) -> None:
    sources = _data_sources(draft.get("data.train"))
    scorers = {_scorer(source) for source in sources}
    if not sources:
        common.math_reward(draft, _FILES)
        draft.differs(
            "verl picks a reward by data_source. The data could not be read here, so `math` is a guess."
        )
    elif scorers == {"gsm8k"}:
        draft.set("reward.0.type", "regex", why="verl's reward for openai/gsm8k")
        draft.set("reward.0.pattern", r"#### (-?[0-9.,]+)")
        draft.set("reward.0.match_answer", True)
        draft.differs("a reply of `#### 1,000` is wrong for the answer 1000, where verl drops the comma.")
    elif scorers <= {"gsm8k", "math"} or scorers == {"dapo"}:
        common.math_reward(draft, _FILES, signed=scorers == {"dapo"})
        common.require_a_baseline(flags, draft, "algorithm.adv_estimator")
    elif scorers == {"code"}:
        draft.set("reward.0.type", "code", why="verl's reward for this data_source")
        draft.differs(
            "the reward is the share of all tests that pass, where verl may run only the first ten."
        )
        url = flags.first(*(f"{group}sandbox_fusion.url" for group in ("", "reward_model.", "reward.")))
        draft.set("sandbox.url", flags.text(url, None), url)
    else:
        cause = f"no one reward of rlctl's is verl's for the data_source {', '.join(sorted(sources)[:5])}"
        flags.refuse(_FILES, f"{cause}. Give reward.custom_reward_function.path")
    if sources and not {_scorer(source) for source in _data_sources(draft.get("data.eval") or [])} <= scorers:
        draft.differs("evaluation uses the training reward, where verl picks another for its data_source.")


def _scorer(source: str) -> str | None:
    named = (scorer for scorer, sources in _SCORERS.items() if source in sources.split())
    return "dapo" if source.startswith("aime") else next(named, None)


def _data_sources(files: list[str]) -> set[str]:
    """The values of that column; none, unless every file is Parquet that has it."""
    import pyarrow
    import pyarrow.parquet

    found: set[str] = set()
    try:
        for path in (Path(os.path.expanduser(file)) for file in files):  # noqa: PTH111 (it never raises)
            if not path.is_file():
                return set()
            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(columns=["data_source"]):
                found |= {str(one) for one in batch["data_source"].unique().to_pylist()}
    except (OSError, KeyError, ValueError, pyarrow.ArrowException):
        return set()
    return found


def _manager(flags: Flags, draft: Draft) -> None:
    manager = flags.first("reward_model.reward_manager", "reward.reward_manager.name")
    penalises = flags.choice(manager, "naive", {"naive": False, "prime": False, "dapo": True})
    flags.skip(
        "rlctl calls the reward once for each reply",
        "reward_model.reward_manager",
        "reward.reward_manager.name",
    )
    groups = (
        "reward_model.reward_kwargs.overlong_buffer_cfg",
        "reward.reward_kwargs.overlong_buffer_cfg",
        "reward_model.overlong_buffer",
    )
    switch = flags.first(*(f"{group}.enable" for group in groups))
    group = switch.removesuffix(".enable")
    if penalises and flags.switch(switch, False):
        if draft.get("algorithm.type") != "grpo":
            flags.refuse(switch, "rlctl has this penalty only with no critic and no teacher")
        else:
            flags.require(length := f"{group}.len")
            draft.set("algorithm.overlong_buffer_tokens", flags.count(length, None), length, switch, manager)
        flags.insist(f"{group}.penalty_factor", 1, "rlctl's penalty grows to 1")
        for flag in flags.matching("reward*.reward_kwargs.max_resp_len"):
            flags.insist(
                flag, draft.get("rollout.max_response_tokens"), "rlctl's penalty ends at the longest reply"
            )
        flags.skip(common.RECORDS, f"{group}.log")
    else:
        flags.skip(
            "no length is penalised", *(f"{one}.*" for one in groups), "reward*.reward_kwargs.max_resp_len"
        )
