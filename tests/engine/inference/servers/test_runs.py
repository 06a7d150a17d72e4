"""Tiny models on the real servers, through `rlctl submit`: several replicas, split models and teachers."""

from pathlib import Path

import pytest

from tests.support import local, servers
from tests.support.models import make_model, make_vision_model
from tests.support.plays import environment, tool_recipe
from tests.support.recipes import write_recipe


@pytest.fixture
def finish(own_rlctl):
    def finish(recipe, engine, *overrides, place="rollout"):
        keys = f"{place}.engine={engine}", f"{place}.python={servers.real(engine)}"
        own_rlctl("daemon", "start", "--cpus=4")
        run = own_rlctl.submit(recipe, *keys, *overrides)
        shown = own_rlctl.json("wait", run)
        assert len(shown["attempts"]) == 1
        return own_rlctl.json("metrics", run), len([*Path(shown["dir"]).glob(f"attempts/1/*-{engine}.out")])

    return finish


@pytest.mark.vllm
def test_vllm_split_over_two_sharded_trainers_devices_samples_their_merged_lora(finish, tmp_path):
    model = make_model(tmp_path / "model", "llama", intermediate_size=128, hidden_size=192)
    recipe = write_recipe(tmp_path, model, train={"steps": 3, "lr": 1e-2}, lora={"rank": 4})
    steps, replicas = finish(recipe, "vllm", "resources.devices_per_node=2", "rollout.tensor_parallel=2")
    assert replicas == 1
    assert all(0 < step["logprob_gap/max"] < 1e-3 for step in steps)


@pytest.mark.parametrize("engine", [servers.on_real(engine) for engine in servers.ENGINES])
def test_an_moe_model_reaches_the_server_as_its_files_have_it(engine, finish, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", hidden_size=64, moe_intermediate_size=32)
    steps, _ = finish(write_recipe(tmp_path, model, train={"steps": 3, "lr": 1e-2}), engine)
    assert all(step["logprob_gap/max"] < 1e-3 for step in steps)


@pytest.mark.vllm
def test_vllm_serves_the_text_of_a_multimodal_model(finish, tmp_path):
    """vLLM's environment needs torchvision to import this architecture."""
    # On a CPU it has no linear attention in float32, and its prefix cache expects some.
    model = make_vision_model(tmp_path / "model", layer_types=["full_attention"] * 2, head_dim=256)
    recipe = write_recipe(tmp_path, model, train={"steps": 3, "lr": 1e-2})
    steps, _ = finish(recipe, "vllm", "rollout.engine_args.enable_prefix_caching=false")
    assert all(step["logprob_gap/max"] < 1e-3 for step in steps)


@pytest.mark.sglang
def test_two_replicas_of_sglang_play_episodes_ahead_and_each_keeps_its_own(finish, model, tmp_path):
    tables = {"reward": [{"type": "environment"}], "algorithm": {"correction": "truncate"}}
    recipe = tool_recipe(tmp_path, model, [environment()], train={"steps": 3}, **tables)
    keys = "rollout.devices_per_node=2", "rollout.max_staleness_steps=1"
    steps, replicas = finish(recipe, "sglang", *keys)
    assert replicas == 2
    assert max(step["staleness/max"] for step in steps) == 1
    assert all(step["logprob_gap/max"] < 1e-3 for step in steps)
    # Without its earlier turns in the cache, an episode would prefill all its tokens at least once.
    assert steps[0]["prefill_tokens"] < 12 * (steps[0]["response_tokens/mean"] + 60)


@pytest.mark.parametrize(
    ("engine", "divergence"), [servers.on_real("vllm", "top_k_kl"), servers.on_real("sglang", "k3")]
)
def test_a_teacher_in_a_server_teaches_as_a_native_one_does(
    engine, divergence, finish, model, model_of, tmp_path
):
    tables = {"algorithm": {"type": "distill", "divergence": divergence}, "data": {"eval": "rows.jsonl"}}
    recipe = write_recipe(tmp_path, model, teacher=[{"path": str(model_of("llama"))}], **tables)
    (start, first), _ = finish(recipe, engine, "teacher.0.devices_per_node=1", place="teacher.0")
    native = local.run(recipe).metrics
    for name in ("divergence", "grad_norm"):
        assert first[name] == pytest.approx(native[1][name], rel=1e-3)
    assert start["eval/divergence"] == pytest.approx(native[0]["eval/divergence"], rel=0.5)
