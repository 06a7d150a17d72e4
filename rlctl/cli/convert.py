"""`convert`: a recipe from another trainer's arguments."""

from typing import Annotated

from cyclopts import App, Parameter

from rlctl.cli.output import say, tell
from rlctl.convert.draft import Converted
from rlctl.convert.miles import recipe as from_miles
from rlctl.convert.verl import recipe as from_verl
from rlctl.text.display import one_line

Word = Annotated[str, Parameter(allow_leading_hyphen=True, help="As the other trainer gets them.")]

convert = App(name="convert", help="Print the recipe for another trainer's arguments.")


@convert.command
def verl(*args: Word) -> None:
    """Print the recipe for verl's KEY=VALUE arguments. What it did not need goes to stderr."""
    _report(from_verl.convert(args))


@convert.command
def miles(*args: Word) -> None:
    """Print the recipe for Miles's flags. What it did not need goes to stderr."""
    _report(from_miles.convert(args))


def _report(converted: Converted) -> None:
    """Flags are named without their values, one of which may be a secret."""
    say(converted.toml)
    for name, why in converted.unneeded.items():
        tell(f"not needed: {one_line(name, 200)}: {why}")
    for how in converted.differences:
        tell(f"differs: {how}")
