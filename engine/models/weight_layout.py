"""Between a model's safetensors files and its transformers module, a tensor at a time and in both directions.

The two can differ in names and layout: files have a matrix for each expert, and the module one tensor for
all. transformers' rules say how. Its own loader applies them only to fill a whole model.
"""

import copy
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping

from rlctl.engine.models import files
from rlctl.engine.models.meta_model import meta_model
from rlctl.errors import BadInput, RlctlError, describe

Named = Iterator[tuple[str, Tensor]]
_WHOLE_MODEL = "Use a whole causal language model, with its own config.json."


@dataclass
class _Group:
    """Stored tensors that together make one or more of the module's."""

    first: str
    converter: Any
    patterns: dict[str, str | None] = field(default_factory=dict)
    """For each stored name, the converter's pattern that it matches."""
    names: list[str] = field(default_factory=list)


class WeightLayout:
    def __init__(self, folder: Path, trusted: bool) -> None:
        """It reads only the files' headers, and refuses a model whose tensors are not all there."""
        self._folder = folder
        self._model = meta_model(folder, trusted)
        self._shapes = files.stored_shapes(folder)
        self._wanted: dict[str, Tensor] = self._model.state_dict(keep_vars=True)
        firsts = {id(tensor): name for name, tensor in reversed(self._wanted.items())}
        self._own_name = {name: firsts[id(tensor)] for name, tensor in self._wanted.items()}
        """A tied weight goes by the first of its names, as in `named_parameters`."""
        self.parameters = {name: one.shape for name, one in self._model.named_parameters()}
        self._groups = self._find_groups()
        self._check()

    @property
    def unused(self) -> list[str]:
        """The stored tensors that `as_stored` does not give: those that the module has no place for, such as
        a vision tower's, and integer buffers."""
        floats = (group for group in self._groups if self._wanted[group.first].is_floating_point())
        used = {key for group in floats for key in group.patterns}
        return [key for key in self._shapes if key not in used]

    def _find_groups(self) -> list[_Group]:
        transforms, groups = get_model_conversion_mapping(self._model), dict[str, _Group]()
        renamings = [one for one in transforms if isinstance(one, rules.WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, rules.WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        context = self._model.base_model_prefix, self._wanted
        for key in sorted(self._shapes, key=rules.dot_natural_key):
            name, pattern = rules.rename_source_key(key, renamings, converters, *context)
            if name not in self._wanted and key in self._wanted:
                name, pattern = key, None
            if name in self._wanted:
                group = groups.setdefault(name, _Group(name, by_pattern[pattern] if pattern else None))
                group.patterns[key] = pattern
        self._model._weight_conversions = [one for one in transforms if one.was_used()]
        return list(groups.values())

    def _convert(self, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if not group.converter:
            return {group.first: read(next(iter(group.patterns)))}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.patterns.items():
            converter.add_tensor(group.first, key, pattern, read(key))
        made = converter.convert(group.first, model=self._model, config=self._model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

    def _check(self) -> None:
        found: dict[str, list[int]] = {}
        for group in self._groups:
            try:
                made = self._convert(group, lambda key: torch.empty(self._shapes[key], device="meta"))
            except Exception as error:  # such as experts of unequal sizes
                cause = f"the weights do not make {group.first} ({describe(error)[:200]})"
                raise BadInput("model.path", cause, _WHOLE_MODEL) from None
            group.names = [name for name in made if name in self._wanted]
            found |= {self._own_name[name]: list(made[name].shape) for name in group.names}
        optional = self._model._keys_to_ignore_on_load_missing or ()
        for name in dict.fromkeys(self._own_name.values()):
            wanted, shape = self._wanted[name], found.get(name, "missing")
            is_buffer = not isinstance(wanted, torch.nn.Parameter)
            if name not in found and is_buffer and any(re.search(one, name) for one in optional):
                continue
            if shape != list(wanted.shape):
                cause = f"config.json asks for {name} of shape {list(wanted.shape)}, and in the weights it is"
                raise BadInput("model.path", f"{cause} {shape}", _WHOLE_MODEL)

    def read(self, names: Container[str]) -> Named:
        """Some of the module's tensors, in the files' dtype. One that needs no conversion is only mapped."""
        homes, sources = files.homes(self._folder), dict[str, tuple[_Group, str]]()

        def convert(group: _Group) -> dict[str, Tensor]:
            with files.reading(homes) as read:
                return self._convert(group, read)

        for group in self._groups:
            wanted = [name for name in group.names if self._own_name[name] in names]
            made = convert(group) if wanted else {}
            for name in wanted:
                source, twin = sources.setdefault(self._own_name[name], (group, name))
                if twin == name:
                    yield self._own_name[name], made.pop(name)
                elif not torch.equal(convert(source)[twin], made.pop(name)):
                    cause = f"config.json ties {name} to {twin}, and in the weights they differ"
                    raise BadInput(str(self._folder), cause, "Set its tie_word_embeddings to false.")

    def as_stored(self, parameters: Iterable[tuple[str, Tensor]]) -> Named:
        """From all of the module's parameters to what the files would hold, stored buffers included."""
        groups: dict[str, list[_Group]] = {}
        for group in self._groups:
            for name in group.names:
                groups.setdefault(self._own_name[name], []).append(group)
        buffers = {name for name, one in self._model.named_buffers() if one.is_floating_point()}
        waiting: dict[str, dict[str, Tensor]] = {}
        for tensors in (parameters, ((name, one.float()) for name, one in self.read(buffers))):
            for name, tensor in tensors:
                for group in groups[name]:
                    parts = waiting.setdefault(group.first, {})
                    parts |= {one: tensor for one in group.names if self._own_name[one] == name}
                    if len(parts) == len(group.names):
                        yield from self._revert(group, waiting.pop(group.first)).items()

    def _revert(self, group: _Group, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        if not group.converter:
            return {next(iter(group.patterns)): parts[group.first]}
        reverted: dict[str, Tensor] = rules.revert_weight_conversion(self._model, parts)
        if reverted.keys() != group.patterns.keys():
            raise RlctlError(
                str(self._folder),
                f"transformers cannot turn {group.first} back into {next(iter(group.patterns))}",
                "Load the model with transformers, save it anew, and use that folder.",
            )
        return reverted
