"""The `[env]` table."""

from rlctl.fields import Argument, Table, Variable


class Env(Table):
    set: dict[Variable, Argument] = {}
    """Environment variables for all of the run's processes."""
    secrets: list[Variable] = ["HF_TOKEN"]
    """The names of variables that are forwarded from the submitting shell. Their values are kept out of the
    stored recipe and the logs."""
