"""Writes trained weights to a folder with the layout of the starting model's.

A run may hold only the text model of those files. Everything else in them, such as a vision tower or a
multi-token prediction head, is carried over, so the folder loads with every class that loaded the starting
model.
"""

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rlctl.engine.models import files
from rlctl.engine.models.weight_source import WeightSource
from rlctl.errors import RlctlError

_PROCESSOR_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def write_weights(source: WeightSource, original: Path, dtype: torch.dtype, folder: Path) -> None:
    """Write each tensor under its original name and file. A file is written once its tensors are ready."""
    paths = files.tensor_files(original)
    parameters = ((name, weight.to(dtype)) for name, weight in source.parameters())
    unused = _unused_tensors(paths, source.stored.unused, dtype)
    counts = Counter(paths.values())
    total_bytes = 0
    pending: dict[Path, dict[str, Tensor]] = {}
    for name, tensor in chain(unused, source.stored.as_stored(parameters)):
        path = paths[name]
        # safetensors refuses tensors that share memory, as tied weights and the experts of a layer do.
        pending.setdefault(path, {})[name] = tensor.clone(memory_format=torch.contiguous_format)
        total_bytes += tensor.nbytes
        if len(pending[path]) == counts[path]:
            _save(pending.pop(path), folder / path.name)
    if pending:
        raise RlctlError(str(original), f"the run gave no values for some tensors of {min(pending).name}")
    if (original / files.INDEX).exists():
        weight_map = {name: path.name for name, path in sorted(paths.items())}
        _write_json(folder / files.INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def _unused_tensors(
    paths: dict[str, Path], names: Iterable[str], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that the run does not hold, cast to `dtype` if they are in the model's main dtype.

    Other tensors, such as a router's float32 bias, keep their dtype.
    """
    with files.tensor_reader(paths) as read:
        elements: Counter[torch.dtype] = Counter()
        for tensor in map(read, paths):  # this maps the tensors, and reads none
            elements[tensor.dtype] += tensor.numel()
        ((main_dtype, _),) = elements.most_common(1)
        for name in names:
            tensor = read(name)
            yield name, tensor.to(dtype) if tensor.dtype == main_dtype else tensor


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise RlctlError(path.name, f"it cannot be written ({error})", "Free some disk space.") from None


def write_config(original: Path, dtype: torch.dtype, folder: Path) -> None:
    """Write the starting model's `config.json`, with only its dtype changed."""
    name = str(dtype).removeprefix("torch.")

    def with_dtype(table: dict[str, Any]) -> dict[str, Any]:
        parts = {key: with_dtype(value) for key, value in table.items() if isinstance(value, dict)}
        return table | parts | {key: name for key in ("dtype", "torch_dtype") if table.get(key)}

    config = with_dtype(files.read_json(original / "config.json"))
    _write_json(folder / "config.json", config if config.get("torch_dtype") else config | {"dtype": name})


def copy_processor(original: Path, folder: Path) -> None:
    """Copy the processor's settings, without its chat templates, which it would prefer to the tokenizer's."""
    for name in _PROCESSOR_CONFIGS:
        if settings := files.read_json(original / name):
            if settings.pop("chat_template", None) is None:
                shutil.copyfile(original / name, folder / name)
            else:
                _write_json(folder / name, settings)


def _write_json(path: Path, table: dict[str, Any]) -> None:
    path.write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")
