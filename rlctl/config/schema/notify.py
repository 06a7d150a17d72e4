"""The `[notify]` table."""

from typing import Annotated

from rlctl.fields import Argument, IsPath, Table, Url, Variable


class Notify(Table):
    webhook: Url | None = None
    """A URL that gets a POST of JSON when a guard fires, and when the run ends or pauses."""
    webhook_secret: Variable | None = None
    """In place of `webhook`, the name of a variable in the submitting shell that holds the URL. The value is
    kept secret."""
    command: Annotated[list[Argument], IsPath("command")] = []
    """A program and its arguments, which get the same JSON on stdin. The program runs on the daemon's host,
    without a shell."""
