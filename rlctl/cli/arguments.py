"""Arguments that several commands share, with their help text and shell completion.

cyclopts calls a completer when the user presses Tab, and hides any error that it raises.
"""

import glob
import os
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rlctl.errors import BadInput

if TYPE_CHECKING:
    from cyclopts.completion import CompletionContext

_COMPLETION_TIMEOUT_SECONDS = 2.0


def complete_recipe(context: "CompletionContext") -> list[str]:
    """Offer recipe files and shipped recipes. A shell ends the word at a folder, so offer its files."""
    from rlctl.config.load import shipped

    typed = context.incomplete
    start = os.path.expanduser(typed) if "/" in typed else typed  # noqa: PTH111 (it never raises)
    files = (path for end in ("*", "*/*") for path in glob.glob(glob.escape(start) + end))  # noqa: PTH207
    return [*(typed + path[len(start) :] for path in files if path.endswith(".toml")), *shipped.paths()]


def complete_run(_: "CompletionContext") -> list[str]:
    """Offer the names and ids of recent runs, without starting a daemon."""
    from rlctl.client.connection import Client, destination, is_running
    from rlctl.rpc import protocol
    from rlctl.system.paths import Home

    where = destination()
    if isinstance(where, Home) and not is_running(where):
        return []
    with Client(where, _COMPLETION_TIMEOUT_SECONDS) as client:
        runs = client.ask(protocol.ListRuns(limit=100))
    return list(dict.fromkeys(word for run in runs for word in (run.name, run.id)))


Json = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
Csv = Annotated[bool, Parameter(name="--csv", help="Print CSV, for a spreadsheet.")]
Follow = Annotated[bool, Parameter(alias="-f", help="Show progress until the end. Ctrl-C only detaches.")]
WaitForNodes = Annotated[bool, Parameter(help="Queue the run even if it cannot fit the current nodes.")]
RunName = Annotated[
    str, Parameter(help="An id, a prefix of an id, or a name (its newest run).", completer=complete_run)
]
RunOrMirror = Annotated[
    str,
    Parameter(help="An id, a prefix of an id, a name, or the URL of a run's mirror.", completer=complete_run),
]
CheckpointName = Annotated[
    str, Parameter(help="RUN for its newest checkpoint, RUN@STEP, or RUN@best.", completer=complete_run)
]
RecipeName = Annotated[
    str, Parameter(help="A TOML file, or a shipped recipe: see `rlctl recipes`.", completer=complete_recipe)
]
Overrides = Annotated[
    list[str] | None,
    Parameter(name="--set", help="Override a key, as in train.lr=1e-5. Can be repeated.", json_list=False),
]


def require_one_format(*, json: bool, csv: bool) -> None:
    if json and csv:
        raise BadInput("--csv", "--json is given too", "Keep one of the two.")
