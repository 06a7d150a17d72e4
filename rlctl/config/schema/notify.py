"""The `[notify]` table."""

from rlctl.fields import Argument, Table, Url, Variable


class Notify(Table):
    webhook: Url | None = None
    """A URL that gets a POST of JSON when a guard fires, and when the run ends or pauses."""
    webhook_secret: Variable | None = None
    """In place of `webhook`, a variable of the submitting shell that holds the URL. It is kept secret."""
    command: list[Argument] = []
    """A program and its arguments, run without a shell on the daemon's host, with that JSON on stdin."""
