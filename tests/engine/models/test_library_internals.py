"""Each private name of transformers and peft that rlctl uses still exists, and does what rlctl expects.

After an upgrade that fails one of these, change `engine/models/library_internals.py`.
"""

import pytest
import torch
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from rlctl.engine.models import library_internals
from rlctl.engine.models.meta_model import meta_model


@pytest.fixture
def moe(model_of):
    return meta_model(model_of("qwen3_moe"), False)


def test_transformers_has_no_split_modules(moe):
    assert library_internals.decoder_layers(moe) == list(moe.model.layers)


def test_transformers_has_keys_to_ignore_on_load_missing(moe, monkeypatch):
    monkeypatch.setattr(moe, "_keys_to_ignore_on_load_missing", {"absent"})  # this raises if the name is gone
    assert list(library_internals.optional_tensor_patterns(moe)) == ["absent"]


def test_transformers_reverts_the_weight_conversions_that_are_set(moe):
    fused = {"model.layers.0.mlp.experts.down_proj": torch.zeros(4, 48, 16)}
    library_internals.set_weight_conversions(moe, [])
    assert core_model_loading.revert_weight_conversion(moe, fused).keys() == fused.keys()
    library_internals.set_weight_conversions(moe, get_model_conversion_mapping(moe))
    assert "model.layers.0.mlp.experts.3.down_proj.weight" in core_model_loading.revert_weight_conversion(
        moe, fused
    )


def test_peft_has_moe_target_module_mapping():
    assert "gate_up_proj" in library_internals.fused_expert_names("up_proj")
