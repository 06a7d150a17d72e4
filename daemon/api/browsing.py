"""Searches a run's samples, tasks and logs, so that a client need not fetch all of them."""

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
from rlctl.daemon.store.queries import Queries
from rlctl.errors import BadInput, RlctlError
from rlctl.rpc import protocol
from rlctl.rpc.reports import EventPage, EventRecord, Run, SampleDetail, SamplePage, SampleRow, TaskPage
from rlctl.run import tasks
from rlctl.run.events import LEVELS, MAX_SAMPLES_SHOWN, AgentCall, Log, Sample
from rlctl.run.folder import RunFolder

_MAX_LOGS_SEARCHED = 200_000
_LOG_BATCH = 2000
_MAX_TOKENS_PER_CHARACTER = 8


class _SampleText(SampleRow, frozen=True, kw_only=True):
    """The fields of a sample that a search decodes. Its tokens are skipped."""

    prompt: str
    response: str
    eval_set: str = ""
    calls: tuple[AgentCall, ...] = ()


_SAMPLE_TEXT = msgspec.msgpack.Decoder(_SampleText)
_LOG = msgspec.msgpack.Decoder(Log)


async def find_samples(db: Database, run: Run, request: protocol.FindSamples) -> SamplePage:
    parameters = {"run": run.id, "eval": request.eval, "step": request.step, "row": request.row}
    scope = "run = :run and eval = :eval and replaced = 0"
    if request.row is None:
        aggregate, operator = {0: ("max", "="), -1: ("max", "<"), 1: ("min", ">")}[request.seek]
        near = "" if request.step is None else f"and step {operator} :step"
        query = f"select {aggregate}(step) from samples where {scope} {near}"
        (nearest,) = db.execute(query, parameters).fetchone()
        parameters["step"] = step = request.step if nearest is None else nearest
        selection = "samples_by_step where step = :step"
    else:
        step = None
        selection = "samples_by_row where row = :row"
    query = f"select id, provisional from samples indexed by {selection} and {scope} order by id desc"
    ids = db.execute(query, parameters).fetchall()
    needle = request.search.casefold()
    rows = []
    for count, (id, _) in enumerate(reversed(ids[:MAX_SAMPLES_SHOWN]), 1):
        for (body,) in db.execute("select body from samples where id = ?", [id]).fetchall():
            if row := _matching_row(id, _SAMPLE_TEXT.decode(body), needle):
                rows.append(row)
        if count % 64 == 0:
            await asyncio.sleep(0)
    return SamplePage(step, rows, len(ids), any(provisional for _, provisional in ids))


def _matching_row(id: int, sample: _SampleText, needle: str) -> SampleRow | None:
    position = sample.response.casefold().find(needle) if needle else 0
    others = (sample.prompt, sample.eval_set, sample.error, *(call.error for call in sample.calls))
    if position < 0 and not any(needle in text.casefold() for text in others if text):
        return None
    start = max(0, position - 20)
    excerpt = ("…" if start else "") + sample.response[start : start + 200]
    fields: dict[str, Any] = {name: getattr(sample, name) for name in SampleRow.__struct_fields__}
    fields.update(id=id, excerpt=excerpt, error=sample.error and sample.error[:200])
    return SampleRow(**fields)


async def read_sample(db: Database, request: protocol.ReadSample) -> SampleDetail:
    query = "select body, dir from samples join runs on runs.id = run where samples.id = ?"
    row = db.execute(query, [request.id]).fetchone()
    if not row:
        raise BadInput("sample", "it is no longer kept", "Choose another.")
    body, dir = row
    sample = msgspec.msgpack.decode(body, type=Sample)
    if not request.pieces or not sample.segments:
        return SampleDetail(sample, [])
    if sample.calls:  # each sequence has a prompt, and those can be far longer than the completions
        spans = [segment.tokens for segment in sample.segments if segment.role == "model"]
    else:
        spans = [[token for segment in sample.segments[1:] for token in segment.tokens]]
    file = RunFolder(Path(dir)).tokenizer / "tokenizer.json"

    def decode() -> list[str]:
        return [piece for tokens in spans for piece in _token_texts(file, tokens)]

    return SampleDetail(sample, await folders.call(Path(dir), decode))


@functools.lru_cache(1)
def _tokenizer(file: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_buffer(file.read_bytes())  # `from_file` would hold the GIL while it reads
    except Exception as error:  # the library raises nothing narrower
        raise RlctlError(str(file), f"the tokenizer cannot be loaded ({error})") from None


def _token_texts(file: Path, tokens: list[int]) -> list[str]:
    """Return each token's text. A character that spans several tokens goes to the last of them."""
    decode = functools.partial(_tokenizer(file).decode, skip_special_tokens=False)
    pieces = []
    context = start = 0  # a token is decoded after its predecessors, or it could lose its leading space
    for end in range(1, len(tokens) + 1):
        text = decode(tokens[context:end])
        if text.endswith("\ufffd") and end - start < _MAX_TOKENS_PER_CHARACTER and end < len(tokens):
            pieces.append("")
        else:
            pieces.append(text[len(decode(tokens[context:start])) :])
            context, start = start, end
    return pieces


async def find_tasks(run: Run, request: protocol.FindTasks) -> TaskPage:
    folder = RunFolder(Path(run.dir))
    return await folders.call(folder.root, lambda: _search_tasks(folder.tasks, request))


def _search_tasks(file: Path, request: protocol.FindTasks) -> TaskPage:
    try:
        status = file.stat()
        buffered = _read_tasks(file, status.st_ino, status.st_mtime_ns)
    except FileNotFoundError:
        buffered = []
    needle = request.search.casefold()
    before = math.inf if request.before is None else request.before
    matching = (
        task
        for task in buffered
        if request.type in (None, task.type) and task.number < before
        if any(needle in text.casefold() for text in (task.program, task.hint, *task.inputs, *task.outputs))
    )
    return TaskPage(list(islice(matching, request.limit)), dict(Counter(task.type for task in buffered)))


@functools.lru_cache(2)
def _read_tasks(file: Path, *version: int) -> list[tasks.Task]:
    return sorted(tasks.unpack(file.read_bytes()), key=lambda task: -task.number)


async def find_logs(db: Database, run: Run, request: protocol.FindLogs) -> EventPage:
    query = """select seq, attempt, time, body from events indexed by events_by_kind
        where run = ? and kind = 'log' and seq > ? and seq < ? order by seq desc limit ?"""
    levels = LEVELS[LEVELS.index(request.level) :]
    needle = request.search.casefold()
    rank_suffix = "" if request.rank is None else f"-{request.rank}"
    newest = Queries(db).newest_seq()
    before = newest + 1
    matches: list[EventRecord] = []
    for _ in range(_MAX_LOGS_SEARCHED // _LOG_BATCH):
        rows = db.execute(query, (run.id, request.after, before, _LOG_BATCH)).fetchall()
        for seq, attempt, time, body in rows:
            log = _LOG.decode(body)
            role_matches = log.role.startswith(request.role) and log.role.endswith(rank_suffix)
            if role_matches and log.level in levels and needle in log.text.casefold():
                matches.append(EventRecord(seq, run.id, attempt, time, log))
            before = seq
        if len(rows) < _LOG_BATCH or len(matches) >= request.limit:
            break
        await asyncio.sleep(0)
    return EventPage(matches[: request.limit][::-1], newest, more=False)
