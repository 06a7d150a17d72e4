"""Polls Ray for the cluster's nodes, and prints them for the daemon as a line of JSON every second.

A line on standard input asks for the nodes' loads, which are measured and added to the following lines.
"""

import contextlib
import logging
import os
import select
import sys
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlctl.system import machine
from rlctl.system.ray_node import MEMORY_LABELS, NAME_LABEL
from rlctl.system.resources import Load, Memory, Node, Slots


def _bytes(label: str) -> int:
    """On someone else's Ray, a label may be absent or mistyped."""
    return int(label) if label.isdecimal() and len(label) < 19 else 0


def _list_nodes() -> list[Node]:
    return [
        Node(
            name=node["Labels"].get(NAME_LABEL) or node["NodeManagerHostname"],
            total=Slots(*(int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU", "NPU"))),
            address=node["NodeManagerAddress"],
            id=node["NodeID"],
            alive=node["Alive"],
            memory=Memory(*(_bytes(node["Labels"].get(label, "")) for label in MEMORY_LABELS)),
        )
        for node in ray.nodes()
    ]


def main() -> None:
    reports = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False, logging_level=logging.ERROR)
    measure: Any = ray.remote(machine.measure_loads)
    loads: dict[str, list[Load]] = {}
    pending: dict[Any, str] = {}  # the node of each measurement that is under way
    while True:
        finished = ray.wait(list(pending), num_returns=len(pending), timeout=0)[0] if pending else []
        for reference in finished:
            node_id = pending.pop(reference)
            loads.pop(node_id, None)
            with contextlib.suppress(ray.exceptions.RayError):
                loads[node_id] = ray.get(reference)
        nodes = _list_nodes()
        reports.write(msgspec.json.encode((nodes, loads)) + b"\n")
        if select.select([sys.stdin], [], [], 1)[0]:
            if not os.read(0, 4096):  # the daemon is gone
                os._exit(0)
            for node_id in {node.id for node in nodes if node.alive} - set(pending.values()):
                on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
                task = measure.options(num_cpus=0, max_retries=0, scheduling_strategy=on_node)
                pending[task.remote()] = node_id


if __name__ == "__main__":
    main()
