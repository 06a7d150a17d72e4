"""The private names of transformers and peft that rlctl uses, because no public name does the same.

`tests/engine/models/test_library_internals.py` fails if a release drops one of them.
"""

from collections.abc import Iterable
from typing import Any


def decoder_layers(model: Any) -> list[Any]:
    """Return the modules that transformers keeps whole on one device, which are the decoder layers."""
    class_names = model._no_split_modules or ()
    # FSDP gives each module that it shards a subclass with this prefix.
    return [module for module in model.modules() if type(module).__name__.removeprefix("FSDP") in class_names]


def optional_tensor_patterns(model: Any) -> Iterable[str]:
    """Return regular expressions for the tensors that a model's files may lack."""
    return model._keys_to_ignore_on_load_missing or ()


def set_weight_conversions(model: Any, conversions: list[Any]) -> None:
    """Record which conversions loaded the model, for `revert_weight_conversion` to undo."""
    model._weight_conversions = conversions


def fused_expert_names(target: str) -> list[str]:
    """Return the names of the fused MoE parameters that peft adapts for a target such as `up_proj`."""
    from peft.utils.transformers_weight_conversion import _MOE_TARGET_MODULE_MAPPING

    return [names[target] for names in _MOE_TARGET_MODULE_MAPPING.values() if target in names]
