"""The `[env]` table."""

from rlctl.fields import Argument, Table, Variable


class Env(Table):
    set: dict[Variable, Argument] = {}
    """Environment variables for all of the run's processes."""
    secrets: list[Variable] = ["HF_TOKEN"]
    """Variables taken from the shell that submits. Their values are kept out of the recipe and logs."""
