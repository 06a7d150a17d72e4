"""Classifies an error as an OOM, a device fault or a lost peer.

gloo and torch_npu raise plain RuntimeErrors for most of these, so the messages are all there is to go by.
"""

import errno
import re

import torch

_NO_MEMORY = re.compile(
    r"can't allocate memory|std::bad_alloc"
    # CUDA's words for error 2, as torch, Triton and NCCL quote them. Older NCCL leaves out the number.
    r"|(CUDA|CUDA error:|CUDA driver error:|\[CUDA\]:) out of memory|Cuda failure (2 )?'out of memory'"
    r"|Failed to CUDA (calloc|malloc|host alloc)"  # NCCL repeats only its last warning, which may be this
    r"|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|NPU out of memory|error code is 207001|\bEL0004\b"
    r"|\bEI0011\b|HCCL function error.*error code is 24\b"  # HCCL_E_OOM
)
_LOST_PEER = re.compile(
    r"(?i:gloo/transport|gloo connect)|HCCL function error|HCCL OP RETRY FAILED|SUSPECT REMOTE ERROR"
    r"|\bEI000[26]\b"  # HCCL waited in vain for a peer's data, or for its connection
)
# CANN's codes from 507000 are of its runtime, the driver and the chip. Those of bad arguments begin with 1.
_NPU_FAULT = re.compile(
    r"UCE ERROR|ECC ERROR|SUSPECT MEM ERROR|(HCCS|UB) LINK ERROR|FORCE STOP|error code(?: is |:)507\d{3}\b"
)


def is_device_fault(error: BaseException) -> bool:
    """Tell whether the device failed. An NPU that waited for a lost peer also reports a failed task."""
    if is_out_of_memory(error):
        return False
    return isinstance(error, torch.AcceleratorError) or bool(
        _NPU_FAULT.search(str(error)) and not is_lost_peer(error)
    )


def is_lost_peer(error: BaseException) -> bool:
    """Tell whether a collective lost a rank. torch raises one class for all NCCL failures, even an OOM."""
    if is_out_of_memory(error):
        return False
    return isinstance(error, torch.distributed.DistError) or bool(_LOST_PEER.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_MEMORY.search(str(error)):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # An OOM can spoil the capture of a CUDA graph. Ending the capture then raises another error over it.
    earlier = error.__context__
    return "previous error during capture" in str(error) and earlier is not None and is_out_of_memory(earlier)
