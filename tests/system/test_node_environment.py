"""Which variables a worker takes from its node. tests/daemon/test_cluster.py has the same through Ray."""

import os
from unittest import mock

from rlctl.system.environment import Environment
from rlctl.system.node_environment import on_this_node, runtime_variables

NODE = {"NCCL_SOCKET_IFNAME": "ib0", "FI_PROVIDER": "efa", "HCCL_IF_BASE_PORT": "50000", "PATH": "/node/bin"}


def worker_variables(shell, **where):
    with mock.patch.dict(os.environ, shell, clear=True):
        run, from_driver = Environment.capture({}, ()), runtime_variables([], **where)
    with mock.patch.dict(os.environ, NODE | from_driver | {"HOST_LD_LIBRARY_PATH": ""}, clear=True):
        return run.variables, on_this_node(run).variables


def test_the_submitters_fabric_variables_reach_a_worker_unless_its_node_has_its_own():
    fabric = ["FI_EFA_USE_DEVICE_RDMA", "OFI_NCCL_PROTOCOL", "UCX_TLS", "NVSHMEM_HCA_LIST", "RANK_TABLE_FILE"]
    shell = dict.fromkeys([*fabric, "NCCL_SOCKET_IFNAME", "FI_AUTH_KEY"], "shell") | {"PATH": "/run/bin"}
    _, worker = worker_variables(shell, in_cluster=True, multi_node=True)
    assert {name for name, value in worker.items() if value == "shell"} == set(fabric)
    assert worker.items() >= (NODE | {"PATH": "/run/bin:/node/bin"}).items()
    assert "HCCL_HOST_SOCKET_PORT_RANGE" not in worker  # rlctl's default, which HCCL prefers to a base port


def test_a_run_on_one_node_takes_the_nodes_fabric_but_not_its_network_interface():
    _, worker = worker_variables({}, in_cluster=True, multi_node=False)
    assert (worker["FI_PROVIDER"], worker.get("NCCL_SOCKET_IFNAME")) == ("efa", None)


def test_outside_a_cluster_a_run_takes_nothing_from_the_shell_that_started_ray():
    run, worker = worker_variables({"PATH": "/run/bin"}, in_cluster=False, multi_node=False)
    assert worker == run
