"""The daemon's eye on a Ray of several nodes: it prints them, as a line of JSON, every second.

A line on its standard input has it measure their loads, which go into the following lines.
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
from rlctl.system.ray_node import NAME_LABEL
from rlctl.system.resources import Load, Node, Slots


def nodes() -> list[Node]:
    return [
        Node(
            name=node["Labels"].get(NAME_LABEL) or node["NodeManagerHostname"],
            total=Slots(*(int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU", "NPU"))),
            address=node["NodeManagerAddress"],
            id=node["NodeID"],
            alive=node["Alive"],
        )
        for node in ray.nodes()
    ]


def main() -> None:
    reports = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    ray.init(address=os.environ["RAY_ADDRESS"], log_to_driver=False, logging_level=logging.ERROR)
    measure: Any = ray.remote(machine.measure_loads)
    loads: dict[str, list[Load]] = {}
    measuring: dict[Any, str] = {}
    while True:
        for call in ray.wait(list(measuring), num_returns=len(measuring), timeout=0)[0] if measuring else ():
            loads.pop(id := measuring.pop(call), None)
            with contextlib.suppress(ray.exceptions.RayError):
                loads[id] = ray.get(call)
        reports.write(msgspec.json.encode((present := nodes(), loads)) + b"\n")
        if select.select([sys.stdin], [], [], 1)[0]:
            if not os.read(0, 4096):  # the daemon is gone
                os._exit(0)
            for id in {node.id for node in present if node.alive} - set(measuring.values()):
                there = NodeAffinitySchedulingStrategy(id, soft=False)
                measuring[measure.options(num_cpus=0, max_retries=0, scheduling_strategy=there).remote()] = id


if __name__ == "__main__":
    main()
