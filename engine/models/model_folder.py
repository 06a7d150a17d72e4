"""Writes trained weights to a folder with the layout of the starting model's.

A run may hold only the text model of those files. Everything else in them, such as a vision tower or a
multi-token prediction head, is carried over, so the folder loads with every class that loaded the starting
model. MXFP4 weights are written dequantised, since quantising them again would round the training away.
"""

import json
import math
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

from rlctl.engine.models import files, quantization
from rlctl.engine.models.stored_tensors import StoredTensors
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
    layout = source.stored
    paths = layout.tensors.paths
    dtypes = _export_dtypes(layout.tensors, set(layout.unused), dtype)
    counts = Counter(paths.values())
    total_bytes = 0
    pending: dict[Path, dict[str, Tensor]] = {}
    for name, tensor in chain(_read(layout.tensors, layout.unused), layout.as_stored(source.parameters())):
        path = paths[name]
        # safetensors refuses tensors that share memory, as tied weights and the experts of a layer do.
        copy = tensor.to(dtypes[name], copy=True, memory_format=torch.contiguous_format)
        pending.setdefault(path, {})[name] = copy
        total_bytes += copy.nbytes
        if len(pending[path]) == counts[path]:
            _save(pending.pop(path), folder / path.name)
    if pending:
        raise RlctlError(str(original), f"the run gave no values for some tensors of {min(pending).name}")
    if (original / files.INDEX).exists():
        weight_map = {name: path.name for name, path in sorted(paths.items())}
        _write_json(folder / files.INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def _export_dtypes(tensors: StoredTensors, unused: set[str], dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Choose each tensor's dtype. `dtype` replaces the dtype that most of the model is stored in.

    A tensor in another dtype, such as Qwen3.5's float32 `A_log`, keeps it. If the run holds that tensor and
    `dtype` is wider, the tensor gets `dtype`, so that training is not rounded away.
    """
    stored = tensors.dtypes()
    elements: Counter[torch.dtype] = Counter()
    for name, shape in tensors.shapes.items():
        elements[stored[name]] += math.prod(shape)
    ((main_dtype, _),) = elements.most_common(1)

    def choose(name: str) -> torch.dtype:
        is_widened = name not in unused and dtype.itemsize > stored[name].itemsize
        return dtype if stored[name] == main_dtype or is_widened else stored[name]

    return {name: choose(name) for name in stored}


def _read(tensors: StoredTensors, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    with tensors.reader() as read:
        yield from ((name, read(name)) for name in names)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise RlctlError(path.name, f"it cannot be written ({error})", "Free some disk space.") from None


def write_config(original: Path, dtype: torch.dtype, folder: Path) -> None:
    """Write the starting model's `config.json`, with its dtype changed, and without any quantisation."""
    name = str(dtype).removeprefix("torch.")

    def with_dtype(table: dict[str, Any]) -> dict[str, Any]:
        parts = {key: with_dtype(value) for key, value in table.items() if isinstance(value, dict)}
        return table | parts | {key: name for key in ("dtype", "torch_dtype") if table.get(key)}

    config = with_dtype(files.read_json(original / "config.json"))
    config.pop(quantization.CONFIG_KEY, None)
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
