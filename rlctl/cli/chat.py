"""The `chat` command, which talks to a model in the terminal."""

import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from rlctl.cli.arguments import Overrides
from rlctl.cli.output import echo_err
from rlctl.cli.serve import ContextTokens, ModelName, Terminated, serving_run
from rlctl.cli.submit import Priority

if TYPE_CHECKING:
    from rlctl.cli.conversation import Conversation

_HELP = "/clear forgets the conversation, Ctrl-C stops an answer, and Ctrl-D or /exit ends the chat."
_TERMINATED = 143


def chat(
    model: ModelName,
    /,
    *,
    temperature: Annotated[
        float | None,
        Parameter(help="0 is greedy. By default, the run's.", validator=validators.Number(gte=0, lte=2)),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Parameter(
            help="The longest answer. By default, what the context has left.",
            validator=validators.Number(gte=1, lte=2**24),
        ),
    ] = None,
    context_tokens: ContextTokens = None,
    overrides: Overrides = None,
    priority: Priority = 0,
) -> int:
    """Talk to a model, with its run's template, system message and tools. Each line of input is a message."""
    from rlctl.client.tool_process import ToolProcess

    with contextlib.suppress(Terminated), contextlib.ExitStack() as stack:
        run = stack.enter_context(serving_run(model, overrides, 0, context_tokens, priority, is_chat=True))
        tools = stack.enter_context(ToolProcess(run.folder)) if run.plan.recipe.tool else None
        from rlctl.cli.conversation import Conversation  # openai is imported while the model loads

        conversation = stack.enter_context(
            contextlib.closing(Conversation(run, tools, temperature, max_tokens))
        )
        run.wait_until_ready(echo_err)
        if sys.stdin.isatty():
            echo_err(f"Chatting with {run.model}. {_HELP}")
        return _talk(conversation)
    return _TERMINATED


def _talk(conversation: "Conversation") -> int:
    """Answer each line. A script gets the exit status 1 if a message was refused."""
    from rlctl.cli.conversation import MessageRefused

    is_terminal = sys.stdin.isatty()
    status = 0
    for line in _typed_lines() if is_terminal else _piped_lines():
        if line.strip() == "/exit":
            break
        if line.strip() == "/clear":
            conversation.clear()
            echo_err("The conversation is cleared.")
        elif line.strip() == "/help":
            echo_err(_HELP)
        elif line.strip():
            try:
                conversation.say(line)
            except MessageRefused as error:
                echo_err(f"error: {error}")
                status = 0 if is_terminal else 1
            except KeyboardInterrupt:
                if not is_terminal:
                    raise
                echo_err("(stopped)")
    return status


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # importing it gives `input` line editing and a history
        importlib.import_module("readline")
    while True:
        try:
            line = input("> ")
        except KeyboardInterrupt:
            echo_err("\nCtrl-D ends the chat.")
        except EOFError:
            echo_err("")
            return
        else:
            yield line


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    return (line.rstrip("\r\n") for line in sys.stdin)
