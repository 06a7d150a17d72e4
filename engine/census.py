"""The daemon's eye on a Ray of several nodes: it prints them, as a line of JSON, every second."""

import logging
import os
import select
import sys

import msgspec
import ray

from rlctl.ray_node import NAME_LABEL
from rlctl.resources import Node, Slots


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
    while True:
        reports.write(msgspec.json.encode(nodes()) + b"\n")
        if select.select([sys.stdin], [], [], 1)[0]:  # the daemon is gone
            os._exit(0)


if __name__ == "__main__":
    main()
