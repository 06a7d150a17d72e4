"""The `serve` command, which offers a model on an OpenAI-compatible endpoint."""

import contextlib
import json as json_module
import signal
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from rlctl.cli.arguments import Json, Overrides, complete_run
from rlctl.cli.output import echo, echo_err, print_fields
from rlctl.cli.submit import Priority
from rlctl.client.connection import connect
from rlctl.errors import BadInput
from rlctl.rpc.keys import Key
from rlctl.text.urls import require_store_url, url_scheme

if TYPE_CHECKING:
    from rlctl.client.serving import ServingRun

ModelName = Annotated[
    str,
    Parameter(
        help="RUN, RUN@STEP or RUN@best; the folder or URL of a model or an adapter; or ORG/NAME on the hub.",
        completer=complete_run,
    ),
]
ContextTokens = Annotated[
    int | None,
    Parameter(
        help="The longest prompt and completion together. By default, the model's own limit, within memory.",
        validator=validators.Number(gte=16, lte=2**24),
    ),
]


class Terminated(BaseException):
    """The command got SIGTERM or SIGHUP."""


def serve(
    model: ModelName,
    /,
    *,
    port: Annotated[
        int,
        Parameter(help="The port on 127.0.0.1, or 0 for any.", validator=validators.Number(gte=0, lte=65535)),
    ] = 0,
    context_tokens: ContextTokens = None,
    overrides: Overrides = None,
    priority: Priority = 0,
    json: Json = False,
) -> None:
    """Offer a model on an OpenAI-compatible endpoint, until Ctrl-C. RLCTL_API_KEY fixes the key."""
    with (
        contextlib.suppress(Terminated, KeyboardInterrupt),
        serving_run(model, overrides, port, context_tokens, priority, is_chat=False) as run,
    ):
        for count, _ in enumerate(run.readiness(echo_err)):
            fields = {"base_url": run.base_url, "api_key": run.api_key, "model": run.model}
            if count == 0 and json:
                echo(json_module.dumps(fields))
            elif count == 0:
                print_fields(fields.items())
            context = f"a context of {run.plan.longest_sequence:,} tokens"
            echo_err(f"Serving {run.model} as run {run.id}, with {context}. Ctrl-C stops it.")


@contextlib.contextmanager
def serving_run(
    name: str,
    overrides: list[str] | None,
    port: int,
    context_tokens: int | None,
    priority: int,
    *,
    is_chat: bool,
) -> Iterator["ServingRun"]:
    """Queue a run that serves the model for the length of the block, in which SIGTERM raises `Terminated`."""
    from rlctl.client import served_model, serving  # pydantic is too slow for `rlctl --help`

    if url_scheme(name):
        require_store_url("MODEL", name)  # before a daemon is started
    if Key.current():
        cause = "a model is served on the loopback of the daemon's host, which a remote client cannot reach"
        raise BadInput("RLCTL_KEY", cause, "Run the command on that host, and forward its port with ssh -L.")

    def terminate(*_: object) -> None:
        raise Terminated

    with contextlib.ExitStack() as stack:
        # A shell's background job starts with SIGINT ignored.
        handlers: dict[int, Callable[..., object]] = {
            signal.SIGINT: signal.default_int_handler,
            signal.SIGTERM: terminate,
        }
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            handlers[signal.SIGHUP] = terminate
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        client = stack.enter_context(connect())
        model = served_model.find(client, name)
        recipe = model.recipe(overrides or [], is_chat=is_chat)
        run = stack.enter_context(serving.served(client, model, recipe, port, context_tokens, priority))
        for note in run.plan.notes:
            echo_err(f"note: {note}")
        yield run
