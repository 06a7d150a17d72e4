"""Finding samples, tasks and logs for a reader, without sending all of them."""

import asyncio
import functools
import math
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from sqlite_utils import Database

from rlctl.daemon.files import folders
from rlctl.errors import BadInput, RlctlError
from rlctl.rpc import protocol
from rlctl.rpc.reports import Reading, Record, SamplePage, SampleRow, TaskPage
from rlctl.run import tasks
from rlctl.run.events import LEVELS, MOST_SHOWN, Log, Sample
from rlctl.run.folder import RunFolder

_MOST_SEARCHED = 200_000
_CHUNK = 2000
_LONGEST_CHARACTER = 8  # in tokens


class _Words(SampleRow, frozen=True, kw_only=True):
    """A sample, less its tokens."""

    prompt: str
    response: str


_WORDS, _SAMPLE, _LOG = map(msgspec.msgpack.Decoder, (_Words, Sample, Log))


async def find_samples(db: Database, run: str, request: protocol.FindSamples) -> SamplePage:
    parameters = {"run": run, "eval": request.eval, "step": request.step, "row": request.row}
    scope, step = "run = :run and eval = :eval and replaced = 0", None
    if request.row is None:
        choice, side = {0: ("max", "="), -1: ("max", "<"), 1: ("min", ">")}[request.seek]
        near = f"and step {side} :step" if request.step is not None else ""
        (step,) = db.execute(
            f"select {choice}(step) from samples where {scope} {near}", parameters
        ).fetchone()
        parameters["step"] = step = request.step if step is None else step
    which = "samples_by_step where step = :step" if request.row is None else "samples_by_row where row = :row"
    query = f"select id, provisional from samples indexed by {which} and {scope} order by id desc"
    ids, rows, needle = db.execute(query, parameters).fetchall(), [], request.search.casefold()
    for count, (id, _) in enumerate(reversed(ids[:MOST_SHOWN]), 1):
        for (body,) in db.execute("select body from samples where id = ?", [id]).fetchall():
            if row := _row(id, _WORDS.decode(body), needle):
                rows.append(row)
        if count % 64 == 0:
            await asyncio.sleep(0)
    return SamplePage(step, rows, len(ids), any(provisional for _, provisional in ids))


def _row(id: int, one: Any, needle: str) -> SampleRow | None:
    found = one.response.casefold().find(needle) if needle else 0
    if found < 0 and needle not in one.prompt.casefold() and needle not in (one.error or "").casefold():
        return None
    start = max(0, found - 20)
    excerpt = "…" * bool(start) + one.response[start : start + 200]
    fields: dict[str, Any] = {name: getattr(one, name) for name in SampleRow.__struct_fields__}
    fields.update(id=id, excerpt=excerpt, error=one.error and one.error[:200])
    return SampleRow(**fields)


async def read_sample(db: Database, request: protocol.ReadSample) -> Reading:
    query = "select body, dir from samples join runs on runs.id = run where samples.id = ?"
    if not (found := db.execute(query, [request.id]).fetchone()):
        raise BadInput("sample", "it is no longer kept", "Choose another.")
    sample, pieces = _SAMPLE.decode(found[0]), []
    if request.pieces and sample.segments:
        tokens = [token for segment in sample.segments[1:] for token in segment.tokens]
        file = RunFolder(Path(found[1])).tokenizer / "tokenizer.json"
        pieces = await folders.call(Path(found[1]), lambda: _pieces(file, tokens))
    return Reading(sample, pieces)


@functools.lru_cache(1)
def _tokenizer(file: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_buffer(file.read_bytes())  # `from_file` would hold the GIL while it reads
    except Exception as error:  # the library raises nothing narrower
        raise RlctlError(str(file), f"tokens cannot be told apart without it ({error})") from None


def _pieces(file: Path, tokens: list[int]) -> list[str]:
    """Each token's text. A character that takes several tokens goes to the last of them."""
    decode = functools.partial(_tokenizer(file).decode, skip_special_tokens=False)
    pieces, context, start = [], 0, 0  # a token is decoded after others, or it could lose its leading space
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[context:end])
        if text.endswith("\ufffd") and end - start < _LONGEST_CHARACTER and end < len(tokens):
            pieces.append("")
        else:
            pieces.append(text[len(decode(tokens[context:start])) :])
            context, start = start, end
    return pieces


def find_tasks(run: Path, request: protocol.FindTasks) -> TaskPage:
    try:
        status = (file := RunFolder(run).tasks).stat()
        every = _tasks(file, status.st_ino, status.st_mtime_ns)
    except FileNotFoundError:
        every = []
    needle, before = request.search.casefold(), math.inf if request.before is None else request.before
    matching = (
        task
        for task in every
        if request.type in (None, task.type) and task.number < before
        if any(needle in text.casefold() for text in (task.program, task.hint, *task.inputs, *task.outputs))
    )
    return TaskPage(list(islice(matching, request.limit)), dict(Counter(task.type for task in every)))


@functools.lru_cache(2)
def _tasks(file: Path, *version: int) -> list[tasks.Task]:
    return sorted(tasks.unpack(file.read_bytes()), key=lambda task: -task.number)


async def find_logs(db: Database, run: str, request: protocol.FindLogs, newest: int) -> list[Record]:
    query = """select seq, attempt, time, body from events indexed by events_by_kind
        where run = ? and kind = 'log' and seq > ? and seq < ? order by seq desc limit ?"""
    levels, needle = LEVELS[LEVELS.index(request.level) :], request.search.casefold()
    found: list[Record] = []
    before, rank = newest + 1, "" if request.rank is None else f"-{request.rank}"
    for _ in range(_MOST_SEARCHED // _CHUNK):
        rows = db.execute(query, (run, request.after, before, _CHUNK)).fetchall()
        for seq, attempt, time, body in rows:
            log, before = _LOG.decode(body), seq
            theirs = log.role.startswith(request.role) and log.role.endswith(rank)
            if theirs and log.level in levels and needle in log.text.casefold():
                found.append(Record(seq, run, attempt, time, log))
        if len(rows) < _CHUNK or len(found) >= request.limit:
            break
        await asyncio.sleep(0)
    return found[: request.limit][::-1]
