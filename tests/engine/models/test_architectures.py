"""A registered family gets the native kernels, as long as its description covers the model."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.devices import Device
from rlctl.engine.models import memory_estimate
from rlctl.engine.models.architectures.base import Architecture, LayerSpec
from rlctl.engine.models.architectures.parts import Attention, SwiGLU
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
from tests.support.models import NATIVE, VOCABULARY, load_plain, make_model, make_tokenizer
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names

# This is all that the file of a new dense family holds.
MISTRAL = Architecture(
    model_class="MistralForCausalLM",
    layer_types={"full_attention": LayerSpec(mixer=Attention(), feed_forward=SwiGLU())},
    check_config=lambda config: "it uses sliding-window attention" if config.sliding_window else "",
)


@pytest.fixture
def with_mistral(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # the cache knows only rlctl's own source
    monkeypatch.setitem(ARCHITECTURES, "mistral", MISTRAL)


def info_of(folder):
    return read_model_info(folder, None, load_tokenizer(folder))


def test_a_new_dense_family_trains_with_no_gap(with_mistral, tmp_path):
    model = make_model(tmp_path / "model", "sliding_mistral", sliding_window=None)
    rollout = {"true_on_policy": True, "max_response_tokens": 70}
    result = local.run(write_recipe(tmp_path, model, rollout=rollout, train={"steps": 2, "lr": 1e-2}))
    assert Plan.read(result.folder.plan).model.is_native
    assert [result.metrics[step]["logprob_gap/max"] for step in (1, 2)] == [0.0, 0.0]
    assert result.metrics[1]["grad_norm"] > 0


def logit_error(folder, model_type, **settings):
    """The largest difference from transformers' logits. Some families differ only in every fourth layer."""
    sizes = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 4, "head_dim": 32}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(model_type, initializer_range=0.1, **sizes | tokens | settings)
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


@pytest.mark.parametrize("model_type", sorted({*ARCHITECTURES, "mistral"}))
def test_every_registered_family_has_the_logits_of_transformers(model_type, with_mistral, tmp_path):
    assert logit_error(tmp_path / "model", model_type, sliding_window=None) < 1e-4


@pytest.mark.parametrize("family", ["Granite", "Ernie4_5", "SmolLM3"])
def test_that_comparison_fails_for_a_family_that_only_looks_like_llama(
    family, with_mistral, tmp_path, monkeypatch
):
    lookalike = ARCHITECTURES["llama"]._replace(model_class=f"{family}ForCausalLM")
    monkeypatch.setitem(ARCHITECTURES, family.lower(), lookalike)
    assert logit_error(tmp_path / "model", family.lower()) > 1e-2


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [
        ("sliding_mistral", {}, "sliding-window"),
        ("sliding_qwen3", {}, "sliding-window"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ("gpt2", {}, "gpt2"),
    ],
)
def test_an_unsupported_configuration_takes_the_fallback(
    architecture, changes, reason, with_mistral, tmp_path
):
    info = info_of(make_model(tmp_path / "model", architecture, **changes))
    assert not info.is_native
    assert_names(info.path_reason, reason)


def test_a_description_that_omits_a_module_takes_the_fallback(model_of, with_mistral, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "qwen3", ARCHITECTURES["llama"])
    info = info_of(model_of("qwen3"))
    assert not info.is_native
    assert_names(info.path_reason, "self_attn.q_norm.weight")


@pytest.mark.parametrize("family", NATIVE)
def test_the_memory_estimate_reads_the_architecture(family, model_of, tmp_path, monkeypatch):
    class ValuesOnly(Attention):
        def kv_cache_shape(self, shape):
            return shape.kv_heads, shape.head_dim

    plan = local.plan_of(write_recipe(tmp_path, model_of(family)))
    arguments = plan.model.shape, plan.recipe, plan.model.architecture
    assert memory_estimate.kv_cache_bytes(*arguments) == 1024  # 2 layers, 2 + 2 heads of 32, in float32
    halved = ARCHITECTURES[family]._replace(layer_types={"full_attention": LayerSpec(ValuesOnly(), SwiGLU())})
    monkeypatch.setitem(ARCHITECTURES, family, halved)
    assert memory_estimate.kv_cache_bytes(*arguments) == 512
