"""The errors that users see. Each names a place, a cause and a fix, and has an exit status."""

from collections.abc import Iterator
from contextlib import contextmanager


class RlctlError(Exception):
    """An error that is reported without a traceback."""

    exit_status = 1

    def __init__(self, place: str, cause: str, fix: str = "") -> None:
        super().__init__(place, cause, fix)
        self.place, self.cause, self.fix = place, cause, fix

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}" + (f"\nFix: {self.fix}" if self.fix else "")


class BadInput(RlctlError):
    """The user's recipe, data, code or arguments are at fault."""

    exit_status = 2


class Unreachable(RlctlError):
    """The daemon does not answer, or may not be used."""

    exit_status = 3


class Refused(Unreachable):
    """The daemon refused the request, so retrying would not help."""


def too_new(place: object) -> RlctlError:
    """Return the error for a stored file whose format this release does not know."""
    return RlctlError(str(place), "it was written by a newer rlctl", "Upgrade rlctl.")


def from_status(status: int, place: str, cause: str, fix: str) -> RlctlError:
    """Rebuild an error that crossed a process boundary."""
    return {2: BadInput, 3: Refused}.get(status, RlctlError)(place, cause, fix)


@contextmanager
def explaining_files() -> Iterator[None]:
    """Turn an `OSError` that names a file into `BadInput`, since the user can fix the path."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise BadInput(
            str(error.filename), str(error.strerror), "Check the path, and its permissions."
        ) from None


def describe(error: BaseException) -> str:
    """Format an exception as `Type: message`."""
    return f"{type(error).__name__}: {error}".strip()
