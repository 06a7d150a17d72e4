"""Decides which rewards a row gets, from each reward's `sources` and the names of the row's source."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from rlctl.rewards.base import RewardSettings


def is_named(name: str, row_sources: Sequence[str]) -> bool:
    """Whether a name of `sources` means the row. The loader has made paths absolute, so their ends count."""
    ending = "/" + str(PurePosixPath(name.removeprefix("~/")))
    return any(
        source == name or (source.startswith("/") and source.endswith(ending)) for source in row_sources
    )


def covers(reward: RewardSettings, row_sources: Sequence[str]) -> bool:
    return not reward.sources or any(is_named(name, row_sources) for name in reward.sources)


def first_reward(rewards: Sequence[RewardSettings], row_sources: Sequence[str]) -> int:
    """Return the index of the reward that says whether a completion of the row passes.

    If the recipe's first reward is for other rows, a reward that names this row's source takes its place,
    rather than a reward for all rows, which is likely to be a format bonus.
    """
    covering = [index for index, reward in enumerate(rewards) if covers(reward, row_sources)]
    return min(covering, key=lambda index: index > 0 and not rewards[index].sources, default=0)
