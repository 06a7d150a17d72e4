"""Reading a run's steps and samples page by page, for the command line and the Python client alike."""

import array
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from rlctl.client.connection import Client
from rlctl.rpc import protocol
from rlctl.rpc.reports import Step
from rlctl.run.events import ACTIVE, Sample


def follow_steps(client: Client, id: str, on_silence: Callable[[str], None]) -> Iterator[Step]:
    """Each step once it is whole, until the run is no longer active. One that is done again comes again."""
    request = protocol.GetNewSteps(id)
    while True:
        news = client.outwait(request, on_silence)
        yield from news.steps
        request = protocol.GetNewSteps(id, news.next, news.seq)
        if not news.more:
            if news.state not in ACTIVE:
                return
            client.await_news(news.seq)


def samples(client: Client, request: protocol.GetSamples, limit: int | None) -> list[Sample]:
    found: list[Sample] = []
    while (limit is None or len(found) < limit) and (page := client.ask(request)):
        found += page
        step = request.step if request.errored else page[0].step  # a newer one may arrive between two pages
        request = msgspec.structs.replace(request, step=step, offset=len(found))
    return found[:limit]


def as_object(sample: Sample, tokens: bool) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(sample, arrays={}))
    if tokens:
        return fields | {"arrays": {name: list(array.array("f", raw)) for name, raw in sample.arrays.items()}}
    return {name: value for name, value in fields.items() if name not in ("segments", "arrays")}
