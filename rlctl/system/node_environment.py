"""Combines a run's environment with the variables that describe a worker's node.

For a variable of the fabric or of a toolkit, the recipe's `[env]` comes first, then the node, then the shell
that submitted the run. The node's search paths follow the run's. All other variables are the run's alone.
"""

import os
from collections.abc import Iterable, Mapping

import msgspec

from rlctl.system.environment import CREDENTIALS, FABRIC, STARTUP, Environment, matches, without_defaults_for
from rlctl.system.resources import VISIBLE

_OF_A_NODE = (
    *FABRIC,
    "SLINGSHOT_*",  # Slurm gives each job step its own, for libfabric
    *("CUDA_HOME", "CUDA_PATH", "CUDA_DEVICE_ORDER"),
    *("ASCEND_*", "ATB_*", "ASDOPS_*", "TOOLCHAIN_HOME", "SOC_VERSION"),
)
# Ray expands a runtime environment's variables in alphabetical order, so this name must precede the original.
_NODE_LIBRARY_PATH = "HOST_LD_LIBRARY_PATH"
_SEARCH_PATHS = {"LD_LIBRARY_PATH": _NODE_LIBRARY_PATH, "PATH": "PATH"}
"""For each search path, the variable in which a starting worker finds its node's value."""
_NOT_FROM_NODE = "RLCTL_NOT_FROM_NODE"
"""Glob patterns, with spaces between them, of the variables that a worker does not take from its node."""
# The most that HCCL accepts on every chip. With the defaults, 120 s and 1,836 s, a slow rank fails its peers.
_HCCL_TIMEOUTS = {"HCCL_CONNECT_TIMEOUT": "7200", "HCCL_EXEC_TIMEOUT": "17340"}


def node_variables(variables: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return those of a process's variables that describe its machine's fabric and toolkits."""
    return {
        name: value
        for name, value in variables.items()
        if matches(name, _OF_A_NODE) and not matches(name, (*CREDENTIALS, "*_VISIBLE_DEVICES"))
    }


def runtime_variables(from_recipe: Iterable[str], *, in_cluster: bool, multi_node: bool) -> dict[str, str]:
    """Return the `env_vars` of the Ray runtime environment with which this driver starts its workers.

    Outside a cluster, the submitting shell describes the machine, and Ray may have been started from any
    other shell. A run on one node keeps its collectives on loopback, whichever interface the node names.
    """
    not_from_node = [*from_recipe] if in_cluster else ["*"]
    if not multi_node:
        not_from_node += ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
    return {
        _NOT_FROM_NODE: " ".join(not_from_node),
        _NODE_LIBRARY_PATH: "${LD_LIBRARY_PATH}",
        # Variables that are empty here are sent too, or the worker would keep what Ray was started with.
        **{name: os.environ.get(name, "") for name in STARTUP},
        # With these set, Ray shows a worker all of the node's devices, and every worker would use the first.
        **{f"RAY_EXPERIMENTAL_NOSET_{name}": "" for name in VISIBLE.values()},
    }


def on_this_node(run: Environment) -> Environment:
    """Return a run's environment with this node's variables. The caller is a worker that Ray started."""
    not_from_node = os.environ.get(_NOT_FROM_NODE, "*").split()
    node = node_variables()
    for name, source in _SEARCH_PATHS.items():
        if node_path := os.environ.get(source):
            folders = [*run.variables.get(name, "").split(os.pathsep), *node_path.split(os.pathsep)]
            node[name] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    node = {name: value for name, value in node.items() if not matches(name, not_from_node)}
    return msgspec.structs.replace(run, variables=without_defaults_for(node, run.variables) | node)


def collective_defaults(interface: str, *, multi_node: bool) -> dict[str, str]:
    """Return the settings of gloo, NCCL and HCCL that hold unless the run or the node has its own."""
    libraries = ("GLOO", "NCCL", "HCCL") if multi_node else ("GLOO", "NCCL")
    return {f"{library}_SOCKET_IFNAME": interface for library in libraries} | _HCCL_TIMEOUTS
