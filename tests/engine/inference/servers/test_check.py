"""What `rlctl check` finds out about a server before anything starts."""

import sys

import pytest

from rlctl.engine.models.auto_settings import choose_memory_settings
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import refused


@pytest.fixture
def check(tmp_path, model_of):
    """The interpreter is a real one, which finds the packages that are named."""

    def check(*keys, architecture="qwen3", **versions):
        for name, version in versions.items():
            (folder := tmp_path / "site" / f"{name}-{version}.dist-info").mkdir(parents=True, exist_ok=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sys.executable} -S "$@"\n')
        python.chmod(0o700)
        rollout = {"engine": "vllm", "python": str(python), "devices_per_node": 12}
        recipe = write_recipe(tmp_path, model_of(architecture), rollout=rollout, reward=[{"type": "length"}])
        return local.plan_of(recipe, *keys)

    return check


def test_the_plan_records_the_version_in_the_named_environment(check):
    assert check(vllm="0.33.1+cpu").versions["vllm"] == "0.33.1+cpu"


def test_an_engine_that_is_missing_or_too_old_is_named(check):
    with refused("rollout.engine", "vllm", "rollout.python"):
        check(sglang="1.0")
    with refused("rollout.python", "vllm", "0.9.2", "0.33"):
        check(vllm="0.9.2")


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false", "/usr"])
def test_what_is_no_interpreter_is_refused(python, check):
    with refused("rollout.python", python):
        check(f"rollout.python={python}")


def test_a_model_is_split_only_as_its_heads_and_experts_allow(check):
    with refused("rollout.tensor_parallel", 6, 2, 3):
        check("rollout.tensor_parallel=3", vllm="1.0")
    both = "rollout.tensor_parallel=2", "rollout.expert_parallel=2"
    with refused("rollout.expert_parallel", "experts"):
        check(*both)
    assert check(*both, architecture="qwen3_moe").recipe_table["rollout"]["expert_parallel"] == 2


def test_a_draft_model_must_be_a_model(check, model, tmp_path):
    eagle = "rollout.speculation=eagle3"
    with refused("rollout.draft_model", tmp_path, "config.json"):
        check(eagle, f"rollout.draft_model={tmp_path}", vllm="1.0")
    assert check(eagle, f"rollout.draft_model={model}").draft_model == str(model)


@pytest.mark.parametrize(
    ("key", "value"), [("rollout.speculation", "ngram"), ("rollout.deterministic", "true")]
)
def test_what_sglang_cannot_do_on_a_cpu_is_refused(key, value, check):
    with refused(key, "SGLang", "CPU"):
        check("rollout.engine=sglang", f"{key}={value}", sglang="1.0")


def test_the_trainers_spare_memory_does_not_narrow_a_servers_batch(check):
    for engine, batch in (("native", 1), ("vllm", 12)):
        plan = check(f"rollout.engine={engine}", architecture="mixtral", vllm="1.0")
        assert choose_memory_settings(plan, plan.recipe, device_bytes=0).batch_size == batch
