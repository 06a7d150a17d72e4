"""The `rlctl` command: which commands there are, and how errors become exit statuses."""

import os
import sys

from cyclopts import App, CycloptsError, Group, Parameter

import rlctl
from rlctl.cli import daemon, records, runs, submit, tools
from rlctl.cli.output import tell
from rlctl.errors import RlctlError, explaining_files

app = App(
    name="rlctl",
    help="Post-train language models with reinforcement learning. Try `rlctl submit quickstart --follow`.",
    version=rlctl.__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
for title, commands in {
    "Start": (submit.submit, submit.check, tools.grade),
    "Watch": (tools.tui, runs.ls, runs.show, runs.wait, records.logs, records.metrics, records.samples),
    "Steer": (runs.pause, runs.resume, runs.cancel, tools.export, daemon.daemon),
}.items():
    group = Group.create_ordered(title)
    for position, command in enumerate(commands):
        if isinstance(command, App):
            command.group, command.sort_key = (group,), position
            app.command(command)
        else:
            app.command(command, group=group, sort_key=position)


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status."""
    try:
        with explaining_files():
            return int(app(arguments, exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        error.verbose = False
        tell(f"error: {error}\nFix: see `rlctl {' '.join([*(error.command_chain or ()), '--help'])}`.")
        return 2
    except RlctlError as error:
        tell(f"error: {error}")
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `rlctl logs RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def main() -> None:
    sys.exit(run(sys.argv[1:]))
