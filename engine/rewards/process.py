"""A reward process. In JSON lines, it reads a reward's settings and then cases, and answers with grades."""

import contextlib
import ctypes
import json
import os
import signal
import sys
import traceback

from pydantic import TypeAdapter

from rlctl.engine.pulse import watched
from rlctl.engine.rewards.graders import Case, Grade, Truth, build
from rlctl.errors import describe
from rlctl.recipe_rewards import Reward
from rlctl.text import whole_words

_PR_SET_PDEATHSIG = 1


def _failure(error: BaseException) -> Grade:
    """The exception, then the frames that are not rlctl's own."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "/engine/rewards/" not in frame.filename and not frame.filename.startswith("<frozen")
    ]
    return Grade(
        0.0,
        {},
        "\n".join([whole_words(describe(error), 2000), "".join(traceback.format_list(frames[-6:]))]).rstrip(),
    )


def main() -> None:
    if sys.platform == "linux":  # a grader that hangs must not outlive the one who would kill it
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The user's code may print or read: it gets other streams than the ones that carry the messages.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(grade: Grade) -> None:
        answers.write(json.dumps(grade) + "\n")

    settings, max_response_tokens, hang_minutes = json.loads(requests.readline())
    try:
        grader = build(TypeAdapter(Reward).validate_python(settings), max_response_tokens)
    except BaseException as error:
        answer(_failure(error))
        return
    answer(Grade(0.0, {}))
    for line in requests:
        response, truth, *rest = json.loads(line)
        try:
            with watched(hang_minutes) if hang_minutes else contextlib.nullcontext():
                grade = grader(Case(response, Truth(*truth), *rest))
            answer(grade)
        except BaseException as error:  # `sys.exit` in a reward is its error too
            answer(_failure(error))


if __name__ == "__main__":
    main()
