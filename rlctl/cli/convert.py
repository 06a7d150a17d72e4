"""The `convert` command, which prints a recipe for another trainer's arguments.

The converters are imported lazily, because they load pydantic and `rlctl --help` imports this module.
"""

from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from rlctl.cli.output import echo, echo_err
from rlctl.text.display import one_line

if TYPE_CHECKING:
    from rlctl.convert.builder import Conversion

Argument = Annotated[str, Parameter(allow_leading_hyphen=True, help="The other trainer's arguments.")]

convert = App(name="convert", help="Print the recipe for another trainer's arguments.")


@convert.command
def verl(*args: Argument) -> None:
    """Print the recipe for verl's KEY=VALUE arguments. Unused flags are listed on stderr."""
    from rlctl.convert.verl import recipe

    _report(recipe.convert(args))


@convert.command
def miles(*args: Argument) -> None:
    """Print the recipe for Miles's flags. Unused flags are listed on stderr."""
    from rlctl.convert.miles import recipe

    _report(recipe.convert(args))


@convert.command
def trl(*args: Argument) -> None:
    """Print the recipe for TRL's grpo, rloo, sft or dpo command. Unused flags are listed on stderr."""
    from rlctl.convert.trl import recipe

    _report(recipe.convert(args))


@convert.command
def swift(*args: Argument) -> None:
    """Print the recipe for ms-swift's rlhf or sft command, or a script. Unused flags are listed on stderr."""
    from rlctl.convert.swift import recipe

    _report(recipe.convert(args))


def _report(conversion: "Conversion") -> None:
    """Print the recipe and the notes. Flags are named without their values, which may be secrets."""
    echo(conversion.toml)
    for name, why in conversion.unneeded.items():
        echo_err(f"not needed: {one_line(name, 200)}: {why}")
    for how in conversion.differences:
        echo_err(f"differs: {how}")
