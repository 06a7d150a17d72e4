"""The Python client: `rlctl.submit` and `rlctl.Run`. Each call has a connection of its own."""

import json
import logging
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from rlctl.client import paging, submission
from rlctl.client.connection import connect, destination
from rlctl.errors import BadInput, RlctlError, explaining_files
from rlctl.rpc import protocol

T = TypeVar("T")
log = logging.getLogger("rlctl")


def submit(
    recipe: str | os.PathLike[str], *, set: Mapping[str, object] | None = None, priority: int = 0
) -> "Run":
    """Check a recipe and queue it. `set` changes its keys, as in `{"train.lr": 1e-5}`."""
    from rlctl.config.load import recipe_file

    overrides = [f"{key}={_as_toml(key, value)}" for key, value in (set or {}).items()]
    queueing = _checked("submit", protocol.Queueing, priority=priority)
    with explaining_files():
        recipes = [recipe_file.load(os.fspath(recipe), overrides)]
        with connect() as client:
            ((id, plan),) = submission.submit(client, recipes, queueing).items()
    for note in plan.notes:
        log.warning("note: %s", note)
    return Run(id)


class Run:
    """A run of the daemon that `RLCTL_KEY` or `RLCTL_HOME` names when this is made."""

    def __init__(self, run: str) -> None:
        """`run` is an id, the start of one, or a name, which means its newest run."""
        self._where = destination()
        with connect(self._where) as client:
            found = client.ask(protocol.GetRun(run))
        self.id: str = found.id
        self.name: str = found.name

    def __repr__(self) -> str:
        return f"rlctl.Run({self.id!r})"

    def show(self) -> dict[str, Any]:
        """What `rlctl show --json` prints, with its `state`, `reason` and `step`."""
        with connect(self._where) as client:
            shown: dict[str, Any] = msgspec.to_builtins(client.ask(protocol.GetRun(self.id)))
        return shown

    def wait(self) -> None:
        """Wait until the run ends or pauses, and raise `RlctlError` unless it has succeeded."""
        with connect(self._where) as client:
            run = client.until_still(self.id, log.warning)
        if run.state != "succeeded":
            cause = f"the run {'failed' if run.state == 'failed' else f'was {run.state}'}"
            fix = f"See `rlctl show {self.id}`. `rlctl resume {self.id}` goes on from its last checkpoint."
            raise RlctlError(self.id, f"{cause}: {run.reason}" if run.reason else cause, fix)

    def metrics(self, *, follow: bool = False) -> Iterator[dict[str, float]]:
        """For each step so far, `step` and each metric by name.

        With `follow`, each step comes once it is whole, until the run ends or pauses. When a run goes back to
        a checkpoint, the steps that it does again come again, and replace the earlier ones.
        """
        with connect(self._where) as client:
            if follow:
                yield from paging.follow_steps(client, self.id, log.warning)
            else:
                yield from client.ask(protocol.GetMetrics(self.id))

    def samples(
        self,
        step: int | None = None,
        *,
        eval: bool = False,
        worst: bool = False,
        errored: bool = False,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """What `rlctl samples --json` prints with these options: by default, the newest step's replies."""
        options = {"step": step, "eval": eval, "worst": worst, "errored": errored}
        request = _checked("samples", protocol.GetSamples, run=self.id, **options)
        if limit is not None and limit < 1:
            raise BadInput("samples", f"the limit is {limit}", "Give 1 or more, or None for all.")
        with connect(self._where) as client:
            return [paging.as_object(one, tokens=False) for one in paging.samples(client, request, limit)]


def _checked(place: str, kind: type[T], **fields: object) -> T:
    plain = {
        name: int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value
        for name, value in fields.items()  # numpy's integers are none of Python's
    }
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise BadInput(place, str(error), "Check the arguments.") from None


def _as_toml(key: str, value: object) -> str:
    """So that a value keeps its type: the text "007" does not become a number."""
    match value:
        case bool():
            return json.dumps(value)
        case numbers.Integral():
            return str(int(value))
        case numbers.Real():
            return repr(float(value))
        case str() | os.PathLike():
            return json.dumps(os.fspath(value), ensure_ascii=False).replace("\x7f", "\\u007f")
        case list() | tuple():
            return f"[{', '.join(_as_toml(key, item) for item in value)}]"
        case Mapping():
            pairs = (f"{_as_toml(key, str(name))} = {_as_toml(key, item)}" for name, item in value.items())
            return f"{{{', '.join(pairs)}}}"
    fix = "Give text, a path, a number, a bool, or a list or dict of those."
    raise BadInput(f"--set {key}", f"a recipe cannot hold {value!r:.60}", fix)
