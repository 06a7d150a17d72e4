"""Converts between a model's safetensors files and its transformers module, a tensor at a time.

The two can differ in names and layout: files have a matrix for each expert, and the module has one tensor for
all. transformers has rules for that, but its loader applies them only to fill an entire model.
"""

import copy
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from rlctl.engine.models import library_internals, quantization
from rlctl.engine.models.meta_model import meta_model
from rlctl.engine.models.stored_tensors import StoredTensors
from rlctl.errors import BadInput, RlctlError, describe

NamedTensors = Iterator[tuple[str, Tensor]]
_FIX = "Use a complete causal language model, with its own config.json."


@dataclass
class _Group:
    """Stored tensors that together make one or more of the module's tensors."""

    first: str
    converter: Any
    patterns: dict[str, str | None] = field(default_factory=dict)
    """For each stored name, the converter's pattern that it matches."""
    names: list[str] = field(default_factory=list)


class WeightLayout:
    def __init__(self, folder: Path, trusted: bool) -> None:
        """Read the files' headers, and refuse a model that lacks any of its tensors."""
        self._folder = folder
        self._model = meta_model(folder, trusted)
        self.tensors = StoredTensors(folder)
        self._shapes = self.tensors.shapes
        self._state_dict: dict[str, Tensor] = self._model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(self._state_dict.items())}
        self._canonical = {name: first_names[id(tensor)] for name, tensor in self._state_dict.items()}
        """The name of each tensor. A tied weight goes by the first of its names, as in `named_parameters`."""
        self.parameters = {name: parameter.shape for name, parameter in self._model.named_parameters()}
        self._groups = self._find_groups()
        if self.transposed & self.bnb_weights.keys():
            cause = "bitsandbytes has stored this architecture's weights transposed"
            raise BadInput("model.path", cause, "Use the unquantised model, with model.quantization.")
        self._check()

    @cached_property
    def transposed(self) -> set[str]:
        """The linear weights that are [in, out]."""
        return {f"{path}.weight" for path, layer in self._model.named_modules() if isinstance(layer, Conv1D)}

    @cached_property
    def bnb_weights(self) -> dict[str, str]:
        """The stored name of each parameter that is stored in a format of bitsandbytes."""
        keys = {group.first: next(iter(group.patterns)) for group in self._groups if not group.converter}
        return {name: key for name, key in keys.items() if key in self.tensors.bnb_parts}

    @cached_property
    def quantisable(self) -> set[str]:
        """The weights that a run can keep quantised. Files that are quantised have made that choice."""
        linear = set(quantization.linear_weights(self._model))
        return linear & self.bnb_weights.keys() if self.tensors.bnb_parts else linear

    @property
    def unused(self) -> list[str]:
        """The stored tensors that `as_stored` omits, such as integer buffers and a vision tower's weights."""
        floats = (group for group in self._groups if self._state_dict[group.first].is_floating_point())
        used = {key for group in floats for key in group.patterns}
        return [key for key in self._shapes if key not in used]

    @property
    def parameters_by_file(self) -> list[str]:
        """The parameters' names in the order of their files, so that an export holds few files at once."""
        names = (self._canonical[name] for group in self._groups_by_file() for name in group.names)
        return [name for name in dict.fromkeys(names) if name in self.parameters]

    def _groups_by_file(self) -> list[_Group]:
        return sorted(self._groups, key=lambda group: min(self.tensors.paths[key] for key in group.patterns))

    def _find_groups(self) -> list[_Group]:
        transforms = get_model_conversion_mapping(self._model)
        groups: dict[str, _Group] = {}
        renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        context = self._model.base_model_prefix, self._state_dict
        for key in sorted(self._shapes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, *context)
            if name not in self._state_dict and key in self._state_dict:
                name, pattern = key, None
            if name in self._state_dict:
                group = groups.setdefault(name, _Group(name, by_pattern[pattern] if pattern else None))
                group.patterns[key] = pattern
        used = [transform for transform in transforms if transform.was_used()]
        library_internals.set_weight_conversions(self._model, used)
        return list(groups.values())

    def _convert(self, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if not group.converter:
            return {group.first: read(next(iter(group.patterns)))}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.patterns.items():
            converter.add_tensor(group.first, key, pattern, read(key))
        converted = converter.convert(group.first, model=self._model, config=self._model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}

    def _check(self) -> None:
        shapes: dict[str, list[int]] = {}
        for group in self._groups:
            try:
                converted = self._convert(group, lambda key: torch.empty(self._shapes[key], device="meta"))
            except Exception as error:  # such as experts of unequal sizes
                cause = f"the weights do not make {group.first} ({describe(error)[:200]})"
                raise BadInput("model.path", cause, _FIX) from None
            group.names = [name for name in converted if name in self._state_dict]
            shapes |= {self._canonical[name]: list(converted[name].shape) for name in group.names}
        optional = library_internals.optional_tensor_patterns(self._model)
        for name in dict.fromkeys(self._canonical.values()):
            tensor = self._state_dict[name]
            shape = shapes.get(name, "missing")
            is_buffer = not isinstance(tensor, torch.nn.Parameter)
            if name not in shapes and is_buffer and any(re.search(pattern, name) for pattern in optional):
                continue
            if shape != list(tensor.shape):
                cause = f"config.json asks for {name} of shape {list(tensor.shape)}, and in the weights it is"
                raise BadInput("model.path", f"{cause} {shape}", _FIX)

    def read(self, names: Container[str]) -> NamedTensors:
        """Yield the named tensors in the files' dtype. A tensor that needs no conversion is memory-mapped."""
        sources: dict[str, tuple[_Group, str]] = {}

        def convert(group: _Group) -> dict[str, Tensor]:
            with self.tensors.reader() as read:
                return self._convert(group, read)

        for group in self._groups_by_file():
            wanted = [name for name in group.names if self._canonical[name] in names]
            converted = convert(group) if wanted else {}
            for name in wanted:
                source, tied_name = sources.setdefault(self._canonical[name], (group, name))
                if tied_name == name:
                    yield self._canonical[name], converted.pop(name)
                elif not torch.equal(convert(source)[tied_name], converted.pop(name)):
                    cause = f"config.json ties {name} to {tied_name}, and in the weights they differ"
                    raise BadInput(str(self._folder), cause, "Set its tie_word_embeddings to false.")

    def as_stored(self, parameters: Iterable[tuple[str, Tensor]]) -> NamedTensors:
        """Convert all of the module's parameters to the files' layout, and add the stored buffers.

        A quantised weight stays dequantised, under its name without a suffix.
        """
        groups: dict[str, list[_Group]] = {}
        for group in self._groups:
            for name in group.names:
                groups.setdefault(self._canonical[name], []).append(group)
        buffers = {name for name, buffer in self._model.named_buffers() if buffer.is_floating_point()}
        pending: dict[str, dict[str, Tensor]] = {}
        float_buffers = ((name, buffer.float()) for name, buffer in self.read(buffers))
        for name, tensor in chain(parameters, float_buffers):
            for group in groups[name]:
                parts = pending.setdefault(group.first, {})
                parts |= {alias: tensor for alias in group.names if self._canonical[alias] == name}
                if len(parts) == len(group.names):
                    yield from self._revert(group, pending.pop(group.first)).items()

    def _revert(self, group: _Group, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        if not group.converter:
            return {next(iter(group.patterns)): parts[group.first]}
        reverted: dict[str, Tensor] = loading.revert_weight_conversion(self._model, parts)
        if reverted.keys() != group.patterns.keys():
            raise RlctlError(
                str(self._folder),
                f"transformers cannot turn {group.first} back into {next(iter(group.patterns))}",
                "Load the model with transformers, save it again, and use that folder.",
            )
        return reverted
