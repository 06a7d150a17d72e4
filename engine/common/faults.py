"""Failures that are not the user's, and what each kind means for the attempt."""

import traceback

from rlctl.errors import RlctlError, describe
from rlctl.run.events import Cause, Ended
from rlctl.system.files import is_disk_full, is_storage_lost

REMEDIES = {
    "loading": "Use more devices (resources.devices_per_node), train.offload, lora.rank or a smaller model.",
    "sampling": "Lower rollout.max_response_tokens or data.max_prompt_tokens.",
    "training": "Lower rollout.max_response_tokens or data.max_prompt_tokens (for sft and dpo, "
    "data.max_example_tokens), or use more devices or train.offload.",
    "scoring": "Lower rollout.max_response_tokens or data.max_prompt_tokens, or use more devices. A teacher "
    "can have devices of its own, with its key devices_per_node.",
    "weight sync": "Lower rollout.bucket_mib. For a server, lower rollout.memory_share or give it devices of "
    "its own, with rollout.devices_per_node.",
    "copying weights": "Use more devices (resources.devices_per_node), train.offload or lora.rank.",
    "rewarding": "Give the reward model devices of its own, with its key devices_per_node.",
    "saving": 'Use hosts with more memory, or set checkpoint.save = "weights".',
    "tracing": "Resume with --set 'profile_steps=[]', and trace a run of shorter replies.",
}
"""For running out of memory, by phase."""
_METHODS = {
    "sampling": ("sample", "wake", "sleep"),
    "training": ("train",),
    "scoring": ("score", "states", "head"),
    "weight sync": ("pack", "take", "open", "close", "reload"),
    "copying weights": ("update_ema", "restart", "fingerprint", "step_aside"),
    "rewarding": ("grade",),
    "saving": ("begin_save", "saved"),
    "tracing": ("begin_trace", "end_trace"),
}


def phase_of(method: str) -> str:
    """The phase that a call of a worker's method belongs to."""
    return next((phase for phase, methods in _METHODS.items() if method in methods), "loading")


class Fault(RlctlError):
    """Another attempt may well succeed."""

    def __init__(self, place: str, cause: str, kind: Cause, node: str = "") -> None:
        super().__init__(place, cause)
        self.args = (place, cause, kind, node)  # for it to be rebuilt in another process
        self.kind, self.node = kind, node


class WorkerDied(Fault):
    """A worker's process is gone, as opposed to its device or its connection having failed."""


class OutOfMemory(RlctlError):
    """`place` is the phase. It becomes a `Fault` if there is a setting left to lower."""


class OutOfHostMemory(OutOfMemory):
    """A worker was ended for its node's memory. The phase is only what it was doing then."""


def out_of_memory(phase: str, error: BaseException) -> OutOfMemory:
    said = error.cause if isinstance(error, RlctlError) else str(error)
    return OutOfMemory(phase, f"out of memory ({' '.join(said.split())[:300]})", REMEDIES[phase])


def ending(error: Exception) -> Ended:
    notes = "".join(getattr(error, "__notes__", [])).strip()
    if isinstance(error, Fault):
        return Ended("queued", str(error), notes, error.kind, error.node)
    if isinstance(error, RlctlError):
        return Ended(
            "failed", str(error), notes, "out_of_memory" if isinstance(error, OutOfMemory) else "error"
        )
    if is_disk_full(error):
        return Ended("paused", describe(error), cause="disk_full")
    trace = "".join(traceback.format_exception(error))
    if is_storage_lost(error):
        return Ended("queued", describe(error), trace, "lost_storage")
    return Ended("failed", describe(error), trace, "error")
