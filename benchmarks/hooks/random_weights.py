"""Weight files that take no disk space, and the patch that draws their tensors on the device.

Such a file has a real safetensors header, followed by a hole. The header's metadata has each tensor's normal
distribution.
"""

import contextlib
import json
import math
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple


class Noise(NamedTuple):
    shape: list[int]
    mean: float
    std: float


def write(path: Path, tensors: Mapping[str, Noise]) -> None:
    index: dict[str, Any] = {"__metadata__": {"format": "pt", "noise": json.dumps(tensors)}}
    size = 0
    for name, noise in tensors.items():
        end = size + 2 * math.prod(noise.shape)
        index[name] = {"dtype": "BF16", "shape": noise.shape, "data_offsets": [size, end]}
        size = end
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)


@cache
def _distributions(path: Path) -> dict[str, Noise]:
    """Return the distribution of each of a file's tensors, or nothing if the file has real weights."""
    with path.open("rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        metadata = json.loads(file.read(size)).get("__metadata__", {})
    return {name: Noise(*fields) for name, fields in json.loads(metadata.get("noise", "{}")).items()}


def draw(path: Path, name: str) -> Any:
    """Draw a tensor, seeded by its name. It is on the GPU if this process already uses one."""
    import torch  # rlctl reads headers in processes that never import torch

    noise = _distributions(path)[name]
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.empty(noise.shape, dtype=torch.bfloat16, device=device)
    return values.normal_(noise.mean, noise.std, generator=generator)


def patch(files: Any) -> None:
    plain_reader = files.tensor_reader

    @contextlib.contextmanager
    def tensor_reader(paths: Mapping[str, Path]) -> Iterator[Callable[[str], Any]]:
        with plain_reader(paths) as read:
            yield lambda name: draw(paths[name], name) if _distributions(paths[name]) else read(name)

    files.tensor_reader = tensor_reader
