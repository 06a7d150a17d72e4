"""What a shell offers for a recipe or a run. cyclopts calls these at a Tab, and hides their errors."""

import glob
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cyclopts.completion import CompletionContext

_PATIENCE_SECONDS = 2.0


def recipe_names(context: "CompletionContext") -> list[str]:
    """A shell would end the word after a folder's name, so the recipes in it are offered instead."""
    from rlctl.config.load import shipped

    typed = context.incomplete
    start = os.path.expanduser(typed) if "/" in typed else typed  # noqa: PTH111 (it never raises)
    files = (path for end in ("*", "*/*") for path in glob.glob(glob.escape(start) + end))  # noqa: PTH207
    return [*(typed + path[len(start) :] for path in files if path.endswith(".toml")), *shipped.paths()]


def run_names(_: "CompletionContext") -> list[str]:
    """A Tab starts no daemon."""
    from rlctl.client.connection import Client, destination, is_running
    from rlctl.rpc import protocol
    from rlctl.system.paths import Home

    where = destination()
    if isinstance(where, Home) and not is_running(where):
        return []
    with Client(where, _PATIENCE_SECONDS) as client:
        runs = client.ask(protocol.ListRuns(limit=100))
    return list(dict.fromkeys(word for run in runs for word in (run.name, run.id)))
