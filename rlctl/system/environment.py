"""A run's interpreter and variables: taken from the shell that submits, stored, and used by every attempt."""

import fnmatch
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from rlctl.system.files import write_atomically
from rlctl.system.remote import variables as stores
from rlctl.text.redaction import Redactor, redactor_of, undeclared_secrets

# Read when a process starts, so they cannot be set from inside it.
STARTUP = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
SYSTEM = (*STARTUP, "PATH", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TMPDIR", "PYTHONUSERBASE")
WARM = "RLCTL_WARM"
"""With the value 0, each of a run's processes imports its libraries itself."""
_LIBRARIES = (
    *("HOME", "XDG_CACHE_HOME", "CC", "CXX", "HF_*", "TORCH_*", "PYTORCH_*", "TRITON_*"),
    *("CUDA_HOME", "CUDA_PATH", "SSL_CERT_*", "*_CA_BUNDLE", "*_PROXY", "*_proxy"),
    *("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"),
)
FABRIC = (
    *("NCCL_*", "GLOO_*", "HCCL_*", "LCCL_*", "RANK_TABLE_FILE", "NVSHMEM_*"),
    *("FI_*", "OFI_NCCL_*", "UCX_*", "UCC_*", "SHARP_*", "RDMAV_*", "IBV_*", "MLX5_*"),
)
"""The variables of the collective libraries, and of libfabric (EFA), UCX and InfiniBand beneath them."""
_SETTINGS = (
    *FABRIC,
    *stores.SETTINGS,
    *("ASCEND_*", "ATB_*", "ASDOPS_*", "ACL_*", "ACLNN_*", "TOOLCHAIN_HOME"),
    *("SOC_VERSION", "TASK_QUEUE_ENABLE", "CPU_AFFINITY_CONF", "VLLM_*", "SGLANG_*"),
)
"""The variables of the fabric, remote stores, CANN and ATB (see set_env.sh), torch_npu, vLLM and SGLang."""
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",  # browser-use
}
"""An agent's defaults, which keep its libraries from contacting their makers. LangSmith is off by itself."""
_AGENTS = (*NO_TELEMETRY, "LANGSMITH_*", "LANGCHAIN_*", "PYENV_VERSION")
"""The variables with which a shell asks for an agent's tracing, or says what `python` means."""
CREDENTIALS = ("*_TOKEN", "*_KEY")
_WITHHELD = (
    *CREDENTIALS,
    # These hold for one machine only. A run's workers may be on other machines, and are given their devices.
    *("*_VISIBLE_DEVICES", "HCCL_IF_IP", "VLLM_HOST_IP", "SGLANG_HOST_IP"),
)
_NO_HUB_KERNELS = {
    "USE_HUB_KERNELS": "NO",
    # bitsandbytes has no switch, so its kernel is mapped to a path that holds nothing.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
}
"""Without these, transformers and bitsandbytes download compiled kernels from the hub, and run them."""
_DEFAULTS = {
    **_NO_HUB_KERNELS,
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # MKL otherwise picks a kernel by the number of rows, which changes the last bits of each row.
    "MKL_CBWR": "AUTO,STRICT",
    # By default, torch's threads spin 300,000 times for a thread that has lost its core. Beside one busy
    # process on two cores, that makes a step ten times as slow as with this count.
    "GOMP_SPINCOUNT": "1000",
    # The KV cache and the trainer's activations take turns in the same memory.
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    # HCCL's ports are otherwise fixed, and two runs on a node, or two processes on an NPU, would collide.
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
    "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
}
_OVERRIDDEN_BY = {
    "GOMP_SPINCOUNT": "OMP_WAIT_POLICY",
    "PYTORCH_ALLOC_CONF": "PYTORCH_NPU_ALLOC_CONF",  # torch_npu wants only one of the two
    "HCCL_HOST_SOCKET_PORT_RANGE": "HCCL_IF_BASE_PORT",
}
"""A default is left out if the user sets this other variable for the same purpose."""


class Environment(msgspec.Struct, frozen=True):
    variables: dict[str, str]
    secrets: dict[str, str]
    interpreter: str
    format: int = 1

    def __post_init__(self) -> None:
        """Strip the line ending that a .env file from Windows leaves on a one-line secret.

        No server accepts a line ending in a header. A multi-line secret, such as a PEM key, may need its last
        one.
        """
        for name, value in self.secrets.items():
            line = value.rstrip("\r\n")
            if "\n" not in line:
                self.secrets[name] = line

    @classmethod
    def capture(
        cls, chosen: Mapping[str, str], secret_names: Iterable[str], vault: Mapping[str, str] = os.environ
    ) -> "Environment":
        """Take the variables that a run needs from this process. `chosen` is the recipe's `env.set`."""
        secrets = stores.pick_secrets(secret_names, vault)
        shell = _portable(inherited(*SYSTEM, *_LIBRARIES, *_SETTINGS, *_AGENTS, WARM))
        given = {name: value for name, value in shell.items() if name not in secrets} | dict(chosen)
        return cls(without_defaults_for(given, _DEFAULTS) | given, secrets, sys.executable)

    @classmethod
    def read(cls, path: Path) -> "Environment":
        stored = msgspec.convert(json.loads(path.read_bytes()), cls)
        # 0.1.0 did not store these defaults.
        return msgspec.structs.replace(stored, variables=_NO_HUB_KERNELS | stored.variables)

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(msgspec.structs.asdict(self), indent=1).encode())

    def with_secrets(self) -> dict[str, str]:
        """Return the variables together with the secrets."""
        return self.variables | self.secrets

    @property
    def has_secret_settings(self) -> bool:
        """Whether a library may read one of the secrets as it is imported. A token is read only when used."""
        settings = (*SYSTEM, *_LIBRARIES, *_SETTINGS, "OMP_*", "MKL_*", "TRANSFORMERS_*", "PYTHON*")
        return any(matches(name, settings) and not matches(name, _WITHHELD) for name in self.secrets)

    @property
    def redact(self) -> Redactor:
        """A function that removes the secrets from a text."""
        return redactor_of(undeclared_secrets(self.variables) | self.secrets)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def without_defaults_for(given: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Return `variables` without those of rlctl's defaults whose purpose one of the `given` serves."""
    return {
        name: value
        for name, value in variables.items()
        if _OVERRIDDEN_BY.get(name) not in given or value != _DEFAULTS[name]
    }


def matching(*patterns: str) -> dict[str, str]:
    """Return this process's variables whose names match one of the glob patterns."""
    return {name: value for name, value in os.environ.items() if matches(name, patterns)}


def _portable(variables: Mapping[str, str]) -> dict[str, str]:
    withheld = matching(*_WITHHELD)
    return {name: value for name, value in variables.items() if name not in withheld}


def toolkit_settings() -> dict[str, str]:
    """Return the variables that a daemon keeps, since it checks and starts remote clients' runs."""
    return _portable(matching(*_SETTINGS))


def inherited(*patterns: str) -> dict[str, str]:
    """Return the matching variables, and the PYTHONPATH with which a child imports this same rlctl."""
    variables = matching(*patterns)
    folders = [
        str(Path(entry).absolute()) for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry
    ]
    checkout = str(Path(__file__).parents[2])
    if sys.path[0] == checkout and checkout not in folders:  # `python -m rlctl`, in a checkout
        folders.insert(0, checkout)
    if folders:
        variables["PYTHONPATH"] = os.pathsep.join(folders)
    return variables


def python(module: str, *arguments: str, interpreter: str = sys.executable) -> list[str]:
    """Return the command that runs a module. `-P` keeps the current folder from shadowing libraries."""
    return [interpreter, "-P", "-m", module, *arguments]
