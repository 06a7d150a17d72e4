"""A registered family gets the native kernels, as long as its description covers the model."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.devices import Device
from rlctl.engine.models import memory_estimate
from rlctl.engine.models.architectures.registry import ARCHITECTURES
from rlctl.engine.models.batches import collate
from rlctl.engine.models.files import load_tokenizer
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.model_info import read_model_info
from rlctl.engine.models.weight_source import WeightSource
from rlctl.engine.trainer.placement import Placement
from rlctl.run.events import Segment
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.models import VOCABULARY, load_plain, make_model, make_tokenizer
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # the cache knows only rlctl's own source


def info_of(folder):
    return read_model_info(folder, None, load_tokenizer(folder))


def logit_error(folder, model_type, **settings):
    """The largest difference from transformers' logits. Some families differ only in every fourth layer."""
    sizes = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 4, "head_dim": 32}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    defaults = AutoConfig.for_model(model_type)
    small = {"sliding_window": 40, "moe_intermediate_size": 8, "num_experts": 12, "num_local_experts": 12}
    sizes |= {key: value for key, value in small.items() if getattr(defaults, key, None)}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(model_type, **{"initializer_range": 0.1} | sizes | tokens | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    info, cpu = info_of(folder), torch.device("cpu")
    assert info.is_native, info.path_reason
    model = Placement(cpu, torch.float32).frozen(LanguageModel(info, Device(), "float32", exact=True))
    WeightSource(info).fill(model.base_parameters(), model.base_buffers())
    tokens = np.random.default_rng(0).integers(2, 200, 100).tolist()
    segments = [Segment("prompt", tokens[:1]), Segment("model", tokens[1:])]
    batch = collate([Trajectory(Key(1, "train", 1), segments, "length")], cpu, packed=True)
    with torch.no_grad():
        expected = load_plain(folder)(torch.tensor([tokens[:-1]])).logits[0]
        return (model.logits(model.hidden_states(batch)) - expected).abs().max()


@pytest.mark.parametrize("model_type", sorted(ARCHITECTURES.keys() - {"gemma3"}))  # see test_published.py
def test_every_registered_family_has_the_logits_of_transformers(model_type, tmp_path):
    assert logit_error(tmp_path / "model", model_type) < 1e-4


def test_gpt_oss_has_the_logits_of_transformers_when_its_activations_are_clamped(tmp_path):
    assert logit_error(tmp_path / "model", "gpt_oss", initializer_range=0.7, num_hidden_layers=1) < 1e-2


@pytest.mark.parametrize("model_type", ["granite", "ernie4_5", "smollm3"])
def test_that_comparison_fails_for_a_family_that_only_looks_like_llama(
    model_type, own_cache, tmp_path, monkeypatch
):
    monkeypatch.setitem(ARCHITECTURES, model_type, ARCHITECTURES["llama"])
    assert logit_error(tmp_path / "model", model_type) > 1e-2


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1e4, **parameters}}


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", rope("dynamic", factor=2.0), "dynamic"),
        ("llama", rope("proportional", partial_rotary_factor=0.5), "proportional"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("qwen3", {"layer_types": ["chunked_attention", "full_attention"]}, "chunked_attention"),
        ("qwen3_moe", rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("qwen3_5", {"hidden_act": "gelu_new"}, "gelu_new"),
        ("odd_qwen3_5", {}, "24"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gemma3", {"final_logit_softcapping": 5.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {}, "gpt2"),
    ],
)
def test_an_unsupported_configuration_takes_the_fallback(architecture, changes, reason, tmp_path):
    info = info_of(make_model(tmp_path / "model", architecture, **changes))
    assert not info.is_native
    assert_names(info.path_reason, reason)


@pytest.mark.parametrize(
    ("architecture", "described_as", "ignored"),
    [("qwen3", "llama", "self_attn.q_norm.weight"), ("gpt_oss", "qwen2", "self_attn.sinks")],
)
def test_a_description_that_omits_a_parameter_takes_the_fallback(
    architecture, described_as, ignored, model_of, own_cache, monkeypatch
):
    monkeypatch.setitem(ARCHITECTURES, architecture, ARCHITECTURES[described_as])
    info = info_of(model_of(architecture))
    assert not info.is_native
    assert_names(info.path_reason, ignored)


def test_the_reason_for_the_native_kernels_names_the_parts(model_of):
    reason = info_of(model_of("qwen3_5_moe")).path_reason
    assert_names(reason, "Gated DeltaNet in 1 of 2 layers", "4 experts (2 active) in every layer")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma3"])
def test_the_estimate_of_a_sequences_cache_is_what_the_sampler_allocates(
    family, model_of, tmp_path, monkeypatch
):
    monkeypatch.setattr(Device, "spare_memory", lambda self: 0)
    folder = local.stage(write_recipe(tmp_path, model_of(family), rollout={"max_response_tokens": 100}))
    sampler, plan = local.loaded_worker(folder).inference.generator.sampler("policy"), Plan.read(folder.plan)
    sampler.add({})
    allocated = sum(tensor.nbytes for layer in sampler._cache.tensors for tensor in layer)
    padding_pages = sampler._cache.page_bytes.total()
    assert 128 < plan.longest_sequence <= 192
    assert memory_estimate.cache_bytes(plan.model.shape, plan.recipe, 192) == allocated - padding_pages
