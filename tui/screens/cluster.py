"""The cluster screen: the nodes, each device's utilization and holder, and the queue."""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rlctl.rpc import protocol
from rlctl.rpc.reports import NodeReport, Run
from rlctl.system.resources import NPU_PREFIX, Load
from rlctl.text.display import one_line
from rlctl.tui import visuals
from rlctl.tui.client import AsyncClient
from rlctl.tui.screens.steering import SteeringScreen
from rlctl.tui.widgets.table import Column, Table

_POLL_SECONDS = 2.0
_NODE_COLORS = {"ready": "green", "avoided": "yellow", "drained": "magenta", "lost": "red"}


class Device(NamedTuple):
    node: NodeReport
    name: str
    load: Load | None
    runs: list[Run]


def devices(node: NodeReport, runs: dict[str, Run]) -> Iterator[Device]:
    """Yield a row for the CPU cores, which also stands for the node, and a row for each GPU and NPU."""
    node_runs = [runs[id] for id in node.runs if id in runs]
    yield Device(node, f"{node.used.cpus}/{node.total.cpus} cores", next(iter(node.loads), None), node_runs)
    for kind, label in (("gpus", "GPU"), ("npus", "NPU")):
        measured = [load for load in node.loads[1:] if load.device.startswith(NPU_PREFIX) == (kind == "npus")]
        for load in measured:
            holder = node.holders.get(load.device) or node.holders.get(load.uuid)
            name = f"{label} {load.device.removeprefix(NPU_PREFIX)}"
            yield Device(node, name, load, [run for run in node_runs if run.id == holder])
        if not measured and (total := getattr(node.total, kind)):
            holders = [run for run in node_runs if getattr(run.demand.each, kind)]
            yield Device(node, f"{getattr(node.used, kind)}/{total} {label}s", None, holders)


def _busy(device: Device) -> Text:
    if not device.load or device.load.busy is None:
        return Text("-", "dim")
    return visuals.gauge(device.load.busy, 6) + Text(f"{device.load.busy:5.0%}")


def _memory(device: Device) -> Text:
    load = device.load
    if not load or load.memory_used is None or not load.memory_total:
        return Text("-", "dim")
    gauge = visuals.gauge(load.memory_used / load.memory_total, 6, "magenta")
    return gauge + Text(f" {load.memory_used / 2**30:.0f}/{load.memory_total / 2**30:.0f}")


def _model(device: Device) -> str:
    return one_line(device.load.model, 40) if device.load and device.load.device != "cpu" else ""


def _per_node(cell: Callable[[NodeReport], Text]) -> Callable[[Device], Text]:
    """Show a cell only in a node's first row."""
    return lambda device: cell(device.node) if device.name.endswith("cores") else Text()


def _device_key(device: Device) -> tuple[str, str]:
    return device.node.name, device.name.rpartition("/")[2]  # without the count in use, which changes


_DEVICE_COLUMNS: list[Column[Device]] = [
    Column("NODE", _per_node(lambda node: Text(one_line(node.name, 64), "bold")), 12),
    Column("STATE", _per_node(lambda node: Text(node.state, _NODE_COLORS[node.state])), 7),
    Column("FAULTS", _per_node(lambda node: Text(str(node.faults))), 6, right=True, hide_below=110),
    Column("DEVICE", lambda device: one_line(device.name, 20), 13),
    Column("MODEL", _model, 22, hide_below=130),
    Column("BUSY", _busy, 11),
    Column("MEMORY, GiB", _memory, 15),
    Column("HELD BY", lambda device: one_line(", ".join(f"{r.name} ({r.owner})" for r in device.runs), 200)),
]
_QUEUE_COLUMNS: list[Column[Run]] = [
    Column("QUEUE", lambda run: one_line(run.name, 64), 16),
    Column("OWNER", lambda run: one_line(run.owner, 64), 8),
    Column("PRIO", lambda run: str(run.priority), 5, right=True),
    Column("NEEDS", visuals.devices, 7, right=True),
    Column("WHY IT WAITS", lambda run: one_line(run.reason, 200)),
]


class ClusterScreen(SteeringScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="Open the run"),
        Binding("tab", "app.focus_next", "Devices or queue"),
    ]
    AUTO_FOCUS = "#devices"

    def __init__(self, client: AsyncClient) -> None:
        super().__init__(client)
        self._search = ""
        self._last_reports: tuple[list[NodeReport], dict[str, Run]] | None = None
        self._devices = Table(_DEVICE_COLUMNS, key=_device_key, id="devices")
        self._queue = Table(_QUEUE_COLUMNS, key=lambda run: run.id, id="queue")

    def body(self) -> ComposeResult:
        yield from (self._devices, self._queue)

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        if self.is_active:
            self.mark_stale()

    async def reload(self) -> None:
        runs = {run.id: run for run in await self.client.ask(protocol.ListRuns(0))}
        if not self._devices.items:  # measuring the load takes a moment, so show the nodes first
            self._show(await self.client.ask(protocol.ListNodes()), runs)
        self._show(await self.client.ask(protocol.ListNodes(loads=True)), runs)

    def _show(self, nodes: list[NodeReport], runs: dict[str, Run]) -> None:
        def matches(*texts: str) -> bool:
            return self._search.casefold() in " ".join(texts).casefold()

        self._last_reports = nodes, runs
        rows = [row for node in nodes for row in devices(node, runs)]
        shown = [row for row in rows if matches(row.node.name, *(f"{r.name} {r.owner}" for r in row.runs))]
        self._devices.show(shown, empty="No node matches." if nodes else "No node has joined.")
        queue = [run for run in runs.values() if run.state == "queued"]
        queue.sort(key=lambda run: (-run.priority, run.queued_at))
        self._queue.show([run for run in queue if matches(run.name, run.owner)], empty="No run is waiting.")
        ready = sum(node.state == "ready" for node in nodes)
        summary = f"  nodes ready: {ready} of {len(nodes)}  runs waiting: {len(queue)}"
        filtered = f"/{one_line(self._search, 30)}" if self._search else ""
        self.heading.show(Text("Cluster", "bold"), Text(summary), right=Text(filtered))
        self.refresh_bindings()

    def targets(self) -> Sequence[Run]:
        if self._queue.has_focus:
            return [self._queue.current] if self._queue.current else []
        holders = self._devices.current.runs if self._devices.current else []
        return holders if len(holders) == 1 else []

    def on_table_row_highlighted(self) -> None:
        self.refresh_bindings()

    def on_table_row_selected(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        for run in self.targets():
            self.post_message(self.Opened(run.id))

    def filter_text(self) -> str:
        return self._search

    def filter_by(self, text: str) -> None:
        self._search = text
        if self._last_reports:
            self._show(*self._last_reports)
