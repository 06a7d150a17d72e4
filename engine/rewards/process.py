"""A reward process. In JSON lines, it reads a reward's settings and then cases, and answers with grades.

Every check and every attempt starts some, so they import neither pydantic nor asyncio: these take 0.2 s.
"""

import contextlib
import json
import os
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

from rlctl.engine.common.stack_dumps import watched
from rlctl.rewards import deadline
from rlctl.rewards.registry import build
from rlctl.rewards.types import RewardInput, RewardOutput, Truth
from rlctl.system.user_code import blame, die_with_the_parent

if TYPE_CHECKING:
    from rlctl.rewards.registry import Reward


def _failure(error: BaseException) -> RewardOutput:
    return RewardOutput(0.0, {}, blame(error))


def main() -> None:
    die_with_the_parent()
    # The user's code may print or read: it gets other streams than the ones that carry the messages.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(grade: RewardOutput) -> None:
        answers.write(json.dumps(grade) + "\n")

    settings, max_response_tokens, hang_minutes = json.loads(requests.readline())
    try:
        grader = build(cast("Reward", SimpleNamespace(**settings)), max_response_tokens)
    except BaseException as error:
        answer(_failure(error))
        return
    answer(RewardOutput(0.0, {}))
    deadline.listeners.append(answers.write)
    for line in requests:
        response, truth, *rest = json.loads(line)
        try:
            with watched(hang_minutes) if hang_minutes else contextlib.nullcontext():
                grade = grader(RewardInput(response, Truth(*truth), *rest))
            answer(grade)
        except BaseException as error:  # `sys.exit` in a reward is its error too
            answer(_failure(error))


if __name__ == "__main__":
    main()
