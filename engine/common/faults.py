"""Failures that are not the user's, and what each kind means for the attempt."""

import traceback

from rlctl.errors import RlctlError, describe
from rlctl.run.events import Cause, Ended
from rlctl.system.files import is_disk_full, is_storage_lost

OOM_REMEDIES = {
    "loading": "Use more devices (resources.devices_per_node), train.offload, lora.rank or a smaller model.",
    "sampling": "Lower rollout.max_response_tokens or data.max_prompt_tokens.",
    "training": "Lower rollout.max_response_tokens or data.max_prompt_tokens (for sft and dpo, "
    "data.max_example_tokens), or use more devices, train.context_parallel or train.offload. "
    'On several nodes, train.sharding = "full" needs the least memory.',
    "scoring": "Lower rollout.max_response_tokens or data.max_prompt_tokens, or use more devices. A teacher "
    "can have devices of its own, with its key devices_per_node.",
    "weight sync": "Lower rollout.bucket_mib. For a server, lower rollout.memory_share or give it devices of "
    "its own, with rollout.devices_per_node.",
    "copying weights": "Use more devices (resources.devices_per_node), train.offload or lora.rank.",
    "rewarding": "Give the reward model devices of its own, with its key devices_per_node.",
    "saving": 'Use hosts with more memory, or set checkpoint.save = "weights".',
    "tracing": "Resume with --set 'profile_steps=[]', and trace a run of shorter completions.",
}
"""What the user can do about an OOM, by phase."""


class Fault(RlctlError):
    """A failure of the machine, after which another attempt may well succeed."""

    def __init__(self, place: str, cause: str, kind: Cause, node: str = "") -> None:
        super().__init__(place, cause)
        self.args = (place, cause, kind, node)  # so that it can be unpickled in another process
        self.kind, self.node = kind, node


class WorkerDied(Fault):
    """A worker's process is gone, as opposed to its device or its connection having failed."""


class OutOfMemory(RlctlError):
    """An OOM, whose `place` is the phase. It becomes a `Fault` if there is a setting left to lower."""


class OutOfHostMemory(OutOfMemory):
    """Ray killed a worker to free its node's memory. The phase is only what the worker was doing then."""


def out_of_memory(phase: str, error: BaseException) -> OutOfMemory:
    message = error.cause if isinstance(error, RlctlError) else str(error)
    return OutOfMemory(phase, f"out of memory ({' '.join(message.split())[:300]})", OOM_REMEDIES[phase])


def ending(error: Exception) -> Ended:
    """Decide from an error whether the run is queued again, pauses or fails."""
    notes = "".join(getattr(error, "__notes__", [])).strip()
    if isinstance(error, Fault):
        return Ended("queued", str(error), notes, error.kind, error.node)
    if isinstance(error, OutOfMemory):
        return Ended("failed", str(error), notes, "out_of_memory")
    if isinstance(error, RlctlError):
        return Ended("failed", str(error), notes, "error")
    if is_disk_full(error):
        return Ended("paused", describe(error), cause="disk_full")
    trace = "".join(traceback.format_exception(error))
    if is_storage_lost(error):
        return Ended("queued", describe(error), trace, "lost_storage")
    return Ended("failed", describe(error), trace, "error")
