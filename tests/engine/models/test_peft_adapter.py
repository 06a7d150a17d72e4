"""An adapter in peft's format gives the weights that peft's own merge gives, or is refused."""

import peft
import pytest
import torch

from rlctl.engine.models.files import load_tokenizer
from rlctl.engine.models.model_info import read_model_info
from rlctl.engine.models.peft_adapter import import_adapter
from rlctl.engine.models.weight_source import Overlay, WeightSource
from rlctl.errors import BadInput
from tests.support.models import load_plain

EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
}


def save_adapter(model, folder, **settings):
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    )
    adapted = peft.get_peft_model(load_plain(model), config)
    adapted.save_pretrained(folder)
    return adapted


def imported(adapter, model):
    info = read_model_info(model, None, load_tokenizer(model))
    stored = import_adapter(adapter, info, adapter / "start" / "0", "model.base")
    overlay = Overlay.of(adapter / "start" / "0", stored)
    return dict(WeightSource(info, [overlay]).parameters())


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3", {"use_rslora": True, "lora_alpha": 2.5, "target_modules": r".*\.1\..*[qv]_proj"}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3_moe", EXPERTS),
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(architecture, settings, model_of, tmp_path):
    model = model_of(architecture)
    merged = save_adapter(model, tmp_path, **settings).merge_and_unload()
    torch.testing.assert_close(imported(tmp_path, model), dict(merged.named_parameters()))


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["norm"]}, "modules_to_save")],
)
def test_an_adapter_that_is_more_than_lora_is_refused(settings, named, model, tmp_path):
    save_adapter(model, tmp_path, **settings)
    with pytest.raises(BadInput, match=named):
        imported(tmp_path, model)


def test_an_adapter_of_another_model_is_refused(model, model_of, tmp_path):
    save_adapter(model, tmp_path)
    with pytest.raises(BadInput, match=str(tmp_path)):
        imported(tmp_path, model_of("qwen3_moe"))
