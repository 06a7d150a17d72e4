"""Implements the Python API, `rlctl.submit` and `rlctl.Run`. Each call opens its own connection."""

import json
import logging
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from rlctl.client import paging, resuming, submission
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

    overrides = _as_overrides(set)
    queueing = _validated("submit", protocol.Queueing, priority=priority)
    with explaining_files():
        recipes = [recipe_file.load(os.fspath(recipe), overrides)]
        with connect() as client:
            ((id, plan),) = submission.submit(client, recipes, queueing).items()
    for note in plan.notes:
        log.warning("note: %s", note)
    return Run(id)


class Run:
    """A run on the daemon that `RLCTL_KEY` or `RLCTL_HOME` names when this object is created."""

    def __init__(self, run: str) -> None:
        """Look up a run by its id, a prefix of its id, or a name, which means the newest run of that name."""
        self._where = destination()
        with connect(self._where) as client:
            detail = client.ask(protocol.GetRun(run))
        self.id: str = detail.id
        self.name: str = detail.name

    def __repr__(self) -> str:
        return f"rlctl.Run({self.id!r})"

    def show(self) -> dict[str, Any]:
        """Return what `rlctl show --json` prints, including `state`, `reason` and `step`."""
        with connect(self._where) as client:
            shown: dict[str, Any] = msgspec.to_builtins(client.ask(protocol.GetRun(self.id)))
        return shown

    def wait(self) -> None:
        """Wait until the run ends or pauses, and raise `RlctlError` unless it has succeeded."""
        with connect(self._where) as client:
            run = client.wait_until_inactive(self.id, log.warning)
        if run.state != "succeeded":
            cause = "the run failed" if run.state == "failed" else f"the run was {run.state}"
            fix = f"See `rlctl show {self.id}`. `rlctl resume {self.id}` continues from its last checkpoint."
            raise RlctlError(self.id, f"{cause}: {run.reason}" if run.reason else cause, fix)

    def pause(self) -> None:
        """Have the run finish its step, save a checkpoint and free its devices, and wait for that."""
        with connect(self._where) as client:
            client.wait_until_inactive(client.ask(protocol.Steer(self.id, "pause")).id, log.warning)

    def resume(self, *, set: Mapping[str, object] | None = None) -> None:
        """Queue the run again. `set` makes live edits or changes the layout, as `rlctl resume --set` does."""
        with connect(self._where) as client:
            _, notes = resuming.resume(client, client.ask(protocol.GetRun(self.id)), _as_overrides(set))
        for note in notes:
            log.warning("note: %s", note)

    def metrics(self, *, follow: bool = False) -> Iterator[dict[str, float]]:
        """Yield a dict for each step so far, with `step` and each metric by name.

        With `follow`, each step is yielded once it is complete, until the run ends or pauses. When a run goes
        back to a checkpoint, the repeated steps are yielded again, and replace the earlier values.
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
        """Return what `rlctl samples --json` prints: by default, the newest step's completions."""
        options = {"step": step, "eval": eval, "worst": worst, "errored": errored}
        request = _validated("samples", protocol.GetSamples, run=self.id, **options)
        if limit is not None and limit < 1:
            raise BadInput("samples", f"the limit is {limit}", "Give 1 or more, or None for all.")
        with connect(self._where) as client:
            samples = paging.samples(client, request, limit)
        return [paging.sample_as_dict(sample, tokens=False) for sample in samples]


def _validated(place: str, kind: type[T], **fields: object) -> T:
    plain = {
        name: int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value
        for name, value in fields.items()  # NumPy's integers are not `int`
    }
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise BadInput(place, str(error), "Check the arguments.") from None


def _as_overrides(values: Mapping[str, object] | None) -> list[str]:
    return [f"{key}={_as_toml(key, value)}" for key, value in (values or {}).items()]


def _as_toml(key: str, value: object) -> str:
    """Write a value as TOML, so that it keeps its type: the text "007" does not become a number."""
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
