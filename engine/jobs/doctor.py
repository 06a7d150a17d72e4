"""The checks of `rlctl doctor` that load torch or try the sandbox. Neither check imports the other's code."""

import warnings
from contextlib import closing

from rlctl.errors import BadInput


def run(part: str, accelerator: str) -> str:
    return _try_sandbox() if part == "sandbox" else _try_torch(accelerator)


def _try_sandbox() -> str:
    from rlctl.config.schema.tool import Sandbox
    from rlctl.engine.sandbox.service import SandboxService

    with closing(SandboxService(Sandbox())) as sandbox:
        return sandbox.require()


def _try_torch(accelerator: str) -> str:
    """Check that torch supports the accelerator. This takes no device, so it is safe beside a run."""
    import torch

    from rlctl.engine.devices import torch_supports

    name = f"torch {torch.__version__}"
    if not torch_supports(accelerator):
        cause = "the driver sees GPUs, but this build has no CUDA"
        raise BadInput(name, cause, "Install a CUDA build of torch in its place.")
    with warnings.catch_warnings(record=True) as reasons:  # torch says why only in a warning
        warnings.simplefilter("always")
        if accelerator == "gpu" and not torch.cuda.is_available():
            reason = f" ({str(reasons[-1].message)[:300]})" if reasons else ""
            raise BadInput(
                name,
                f"the driver sees GPUs, but CUDA does not start{reason}",
                "Upgrade the driver, or install a torch built for the CUDA version that nvidia-smi shows.",
            )
    return name
