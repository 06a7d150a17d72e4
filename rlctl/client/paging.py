"""Reads a run's steps and samples page by page, for both the command line and the Python API."""

import array
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from rlctl.client.connection import Client
from rlctl.rpc import protocol
from rlctl.rpc.reports import Step
from rlctl.run.events import ACTIVE, Sample


def follow_steps(client: Client, id: str, on_silence: Callable[[str], None]) -> Iterator[Step]:
    """Yield each step once it is complete, while the run is active. A repeated step is yielded again."""
    request = protocol.GetNewSteps(id)
    while True:
        page = client.ask_through_outage(request, on_silence)
        yield from page.steps
        request = protocol.GetNewSteps(id, page.next, page.seq)
        if not page.more:
            if page.state not in ACTIVE:
                return
            client.wait_for_event(page.seq)


def samples(client: Client, request: protocol.GetSamples, limit: int | None) -> list[Sample]:
    fetched: list[Sample] = []
    while limit is None or len(fetched) < limit:
        page = client.ask(request)
        if not page:
            break
        fetched += page
        step = request.step if request.errored else page[0].step  # a newer step may arrive between two pages
        request = msgspec.structs.replace(request, step=step, offset=len(fetched))
    return fetched[:limit]


def sample_as_dict(sample: Sample, tokens: bool) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(sample, arrays={}))
    if tokens:
        return fields | {"arrays": {name: list(array.array("f", raw)) for name, raw in sample.arrays.items()}}
    return {name: value for name, value in fields.items() if name not in ("segments", "arrays")}
