"""The entry point of a reward process. In JSON lines, it reads a reward's settings and then scores batches.

Every check and every attempt starts these processes, so they import little. asyncio is not needed, and
pydantic, which takes 0.1 s, is imported only for a built-in reward.
"""

import contextlib
import json
import os
import pkgutil
from typing import Any

from rlctl.engine.common.stack_dumps import dump_stacks_on_hang
from rlctl.rewards import deadline
from rlctl.rewards.types import RewardFunction, RewardInput, failure
from rlctl.rewards.user_function import UserFunction, score_batch, signature_of
from rlctl.system.user_code import die_with_the_parent, format_user_error


def _build(class_name: str, settings: dict[str, Any], max_response_tokens: int) -> RewardFunction:
    if settings["type"] == "python":
        return UserFunction(settings)
    reward = pkgutil.resolve_name(class_name).model_validate(settings, strict=False)
    function: RewardFunction = reward.build(max_response_tokens)
    return function


def main() -> None:
    die_with_the_parent()
    # The user's code may print or read, so the messages move to other file descriptors.
    requests = os.fdopen(os.dup(0))
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def respond(response: object) -> None:
        responses.write(json.dumps(response) + "\n")

    class_name, settings, max_response_tokens, hang_minutes = json.loads(requests.readline())
    try:
        score = _build(class_name, settings, max_response_tokens)
    except BaseException as error:
        respond([format_user_error(error), []])
        return
    respond([None, signature_of(score).parameters])
    deadline.listeners.append(responses.write)
    for line in requests:
        samples = [RewardInput.from_json(values) for values in json.loads(line)]
        try:
            with dump_stacks_on_hang(hang_minutes) if hang_minutes else contextlib.nullcontext():
                outputs = score_batch(score, samples)
            respond(outputs)
        except BaseException as error:  # `sys.exit` in a reward function is an error too
            respond([failure(format_user_error(error))] * len(samples))


if __name__ == "__main__":
    main()
