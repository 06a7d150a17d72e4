"""Attempts that tell their phase, and the files that a SIGKILL in each phase would leave."""

import contextlib
import shutil

import pytest

from rlctl.engine.rewards.pool import RewardPool
from tests.support import local


def phase_of(method, *arguments):
    if method == "sample":
        return f"sample {arguments[2]}".removesuffix(" policy")
    if method == "train":
        return "measure" if arguments[2] is None else f"train {arguments[3]}"
    return f"score {arguments[1]}" if method == "score" else method


def attempt(folder, on_phase):
    score = RewardPool.score

    def rewarding(pool, reward_input):
        on_phase("reward")
        return score(pool, reward_input)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RewardPool, "score", rewarding)
        return local.attempt(folder, before_call=lambda *call: on_phase(phase_of(*call)))


def _listing(folder):
    """The sizes of a run's files. Journals are left out, since no attempt reads an earlier attempt's."""
    paths = (path for path in folder.root.rglob("*") if not path.name.startswith("journal-"))
    return frozenset((path, path.is_file() and path.stat().st_size) for path in paths)


def attempt_with_remains(folder):
    """An unbroken attempt, and for each call of each phase, the run folder that a SIGKILL there would leave.

    Calls between which no file changed share a copy of the folder.
    """
    copies, remains = {}, {}

    def copy_the_folder(phase):
        for _ in range(100):  # until no other thread changes the folder during the copy
            with contextlib.suppress(FileNotFoundError, shutil.Error):
                listing = _listing(folder)
                copy = copies.get(listing) or local.copy_of(folder)
                if _listing(folder) == listing:
                    copies[listing] = copy
                    remains.setdefault(phase, []).append(copy)
                    return
        raise AssertionError(f"{folder.root} could not be copied in the phase {phase}")

    return attempt(folder, copy_the_folder), remains
