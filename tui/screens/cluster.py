"""The nodes, how busy each device is and who holds it, and the queue."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.rpc import protocol
from rlctl.rpc.reports import NodeReport, Run
from rlctl.system.resources import NPU_PREFIX, Load
from rlctl.text.display import one_line
from rlctl.tui import look
from rlctl.tui.link import Link
from rlctl.tui.screens.steering import SteeringScreen
from rlctl.tui.widgets.rows import Column, Rows

_MEASURE_SECONDS = 2.0
_HEALTH = {"ready": "green", "avoided": "yellow", "drained": "magenta", "lost": "red"}


class Device(NamedTuple):
    node: NodeReport
    name: str
    load: Load | None
    runs: list[Run]


def devices(node: NodeReport, runs: dict[str, Run]) -> Iterator[Device]:
    """A line for the cores, which stands for the node too, and one for each GPU and NPU."""
    tenants = [runs[id] for id in node.runs if id in runs]
    yield Device(node, f"{node.used.cpus}/{node.total.cpus} cores", next(iter(node.loads), None), tenants)
    for kind, label in (("gpus", "GPU"), ("npus", "NPU")):
        measured = [load for load in node.loads[1:] if load.device.startswith(NPU_PREFIX) == (kind == "npus")]
        for load in measured:
            holder = node.holders.get(load.device) or node.holders.get(load.uuid)
            name = f"{label} {load.device.removeprefix(NPU_PREFIX)}"
            yield Device(node, name, load, [run for run in tenants if run.id == holder])
        if not measured and (total := getattr(node.total, kind)):
            holders = [run for run in tenants if getattr(run.demand.each, kind)]
            yield Device(node, f"{getattr(node.used, kind)}/{total} {label}s", None, holders)


def _busy(device: Device) -> Text:
    if not device.load or (busy := device.load.busy) is None:
        return Text("-", "dim")
    return look.gauge(busy, 6) + Text(f"{busy:5.0%}")


def _memory(device: Device) -> Text:
    if not (load := device.load) or load.memory_used is None or not load.memory_total:
        return Text("-", "dim")
    gauge = look.gauge(load.memory_used / load.memory_total, 6, "magenta")
    return gauge + Text(f" {load.memory_used / 2**30:.0f}/{load.memory_total / 2**30:.0f}")


def _of_the_node(device: Device, text: Text) -> Text:
    return text if device.name.endswith("cores") else Text()


class ClusterScreen(SteeringScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="Open the run"),
        Binding("tab", "app.focus_next", "Devices or queue"),
    ]
    AUTO_FOCUS = "#devices"

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._text = ""
        self._known: tuple[list[NodeReport], dict[str, Run]] | None = None
        self._devices: Rows[Device] = Rows(
            [
                Column("NODE", lambda one: _of_the_node(one, Text(one_line(one.node.name, 64), "bold")), 12),
                Column(
                    "STATE", lambda one: _of_the_node(one, Text(one.node.state, _HEALTH[one.node.state])), 7
                ),
                Column(
                    "FAULTS", lambda one: _of_the_node(one, Text(str(one.node.faults))), 6, True, needs=110
                ),
                Column("DEVICE", lambda one: one_line(one.name, 20), 13),
                Column(
                    "MODEL",
                    lambda one: one_line(one.load.model, 40) if one.load and one.load.device != "cpu" else "",
                    22,
                    needs=130,
                ),
                Column("BUSY", _busy, 11),
                Column("MEMORY, GiB", _memory, 15),
                Column(
                    "HELD BY", lambda one: one_line(", ".join(f"{r.name} ({r.owner})" for r in one.runs), 200)
                ),
            ],
            key=lambda one: (
                one.node.name,
                one.name.rpartition("/")[2],
            ),  # without what is in use, which changes
            id="devices",
        )
        self._queue: Rows[Run] = Rows(
            [
                Column("QUEUE", lambda run: one_line(run.name, 64), 16),
                Column("OWNER", lambda run: one_line(run.owner, 64), 8),
                Column("PRIO", lambda run: str(run.priority), 5, True),
                Column("NEEDS", look.devices, 7, True),
                Column("WHY IT WAITS", lambda run: one_line(run.reason, 200)),
            ],
            key=lambda run: run.id,
            id="queue",
        )

    def body(self) -> ComposeResult:
        yield from (self._devices, self._queue)

    def on_mount(self) -> None:
        self.set_interval(_MEASURE_SECONDS, self._measure)

    def _measure(self) -> None:
        if self.is_active:
            self.mark_stale()

    async def reload(self) -> None:
        runs = {run.id: run for run in await self.link.ask(protocol.ListRuns(0))}
        if not self._devices.items:  # measuring takes a moment
            self._show(await self.link.ask(protocol.ListNodes()), runs)
        self._show(await self.link.ask(protocol.ListNodes(loads=True)), runs)

    def _show(self, nodes: list[NodeReport], runs: dict[str, Run]) -> None:
        def matches(*texts: str) -> bool:
            return self._text.casefold() in " ".join(texts).casefold()

        self._known = nodes, runs
        found = [one for node in nodes for one in devices(node, runs)]
        shown = [one for one in found if matches(one.node.name, *(f"{r.name} {r.owner}" for r in one.runs))]
        self._devices.show(shown, empty="No node matches." if nodes else "No node has joined.")
        queue = [run for run in runs.values() if run.state == "queued"]
        queue.sort(key=lambda run: (-run.priority, run.queued_at))
        self._queue.show([run for run in queue if matches(run.name, run.owner)], empty="No run is waiting.")
        ready = sum(node.state == "ready" for node in nodes)
        summary = f"  nodes ready: {ready} of {len(nodes)}  runs waiting: {len(queue)}"
        filtered = f"/{one_line(self._text, 30)}" * bool(self._text)
        self.heading.show(Text("Cluster", "bold"), Text(summary), right=Text(filtered))
        self.refresh_bindings()

    def targets(self) -> Sequence[Run]:
        if self._queue.has_focus:
            return list(filter(None, [self._queue.current]))
        holders = self._devices.current.runs if self._devices.current else []
        return holders if len(holders) == 1 else []

    def on_rows_moved(self) -> None:
        self.refresh_bindings()

    def on_rows_chosen(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        for run in self.targets():
            self.post_message(self.Opened(run.id))

    def filter_text(self) -> str:
        return self._text

    def filter_by(self, text: str) -> None:
        self._text = text
        if self._known:
            self._show(*self._known)
