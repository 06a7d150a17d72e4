"""Each kind of plug-in with PPO, distillation and self-play. GRPO's tests are in test_plugin.py."""

import statistics

import pytest

from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.load import recipe_file
from rlctl.engine.algorithms.base import Algorithm
from rlctl.engine.algorithms.policy_gradient import PolicyGradient
from rlctl.engine.algorithms.registry import algorithm_class
from tests.support import local
from tests.support.models import make_model
from tests.support.plays import script, selfplay_recipe
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import distance
from tests.support.refusals import refused

PLUGIN = """
import torch

def normalized(rewards):
    if (rewards == rewards[0]).all():
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)

def median(rewards):
    return rewards - rewards.quantile(0.5)

def clipped(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)
    return torch.where(clipped > unclipped, clipped, unclipped)

def with_sft(logprobs, old_logprobs, advantages):
    return {"loss": clipped(logprobs, old_logprobs, advantages) - logprobs, "advantage": advantages}

def constant(logprobs):
    return 0 * logprobs + 1

async def grpo(run):
    for group in await run.sample(run.prompts()):
        rewards = torch.tensor([completion.reward for completion in group], dtype=torch.float64)
        for completion, advantage in zip(group, normalized(rewards).tolist()):
            completion.advantage = advantage

async def all_at_zero(run):
    for group in await run.sample(run.prompts()):
        for completion in group:
            completion.advantage = 0

async def best_only(run):
    run.state["calls"] = run.state.get("calls", 0) + 1
    for group in await run.sample(run.prompts()):
        max(group, key=lambda completion: completion.reward).advantage = run.state["calls"]

async def none_at_first(run):
    await (run.sample(run.prompts()) if run.step == 1 else best_only(run))
"""
ALGORITHMS = {
    "grpo": {"type": "grpo"},
    "ppo": {"type": "ppo", "critic_lr": 1e-2},
    "distill": {"type": "distill"},
    "distill-rewards": {"type": "distill", "task_rewards": True},
    "distill-k1": {"type": "distill", "divergence": "k1"},
}


@pytest.fixture
def recipe(model, model_of, tmp_path, monkeypatch):
    """Writes a recipe of two steps for an algorithm, with the named functions of `PLUGIN`."""

    def write(name, **functions):
        folder = tmp_path / "-".join([name, *functions.values()])
        tables = {
            "train": {"steps": 2, "updates_per_step": 2, "lr": 0.01},
            "checkpoint": {"every_steps": 1},
            "plugin": {"path": "mine.py", **functions} if functions else None,
        }
        if name == "selfplay":
            answers = ["```output\n7\n```", "```output\n8\n```", "No idea."]
            script(monkeypatch, lambda request: answers[(request.key.prompt + request.key.sample) % 3])
            long_context = make_model(tmp_path / "model", max_position_embeddings=2048)
            tables["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 2, "max_response_tokens": 24}
            path = selfplay_recipe(folder, long_context, {"task_types": ["deduction"]}, **tables)
        else:
            if name.startswith("distill"):
                tables["teacher"] = [{"path": str(model_of("llama"))}]
            tables |= {"algorithm": ALGORITHMS[name], "rollout": SHORT, "data": {"max_prompt_tokens": 100}}
            path = write_recipe(folder, model, **tables)
        (folder / "mine.py").write_text(PLUGIN)
        return path

    return write


def policy_weights(result, like):
    weights = result.tensors(2)
    return {name: weights[name] for name in like.tensors(2)}


def run_and_resume(path):
    """Run a recipe, and check that a run which crashes in step 2 ends with the same weights."""
    unbroken, folder = local.run(path), local.stage(path)
    local.crash(folder, after=2)
    resumed = local.attempt(folder)
    assert list(resumed.metrics) == [2]
    assert distance(resumed.tensors(2), unbroken.tensors(2)) == 0
    return unbroken


@pytest.mark.parametrize("settings", ALGORITHM_TYPES.values(), ids=ALGORITHM_TYPES)
def test_every_declaration_names_a_class_that_takes_plugins_if_it_says_so(settings):
    implementation = algorithm_class(settings)
    assert issubclass(implementation, Algorithm)
    assert issubclass(implementation, PolicyGradient) or not settings.takes_plugins
    assert {*settings.editable_keys, *settings.fixed_keys, *settings.length_keys} <= set(
        settings.model_fields
    )


@pytest.mark.parametrize(
    ("name", "kind", "restated", "other"),
    [
        ("ppo", "loss", "clipped", "with_sft"),
        ("distill-rewards", "advantage", "normalized", "median"),
        ("distill-rewards", "loss", "clipped", "with_sft"),
        ("distill-rewards", "step", "grpo", "best_only"),
        ("distill-k1", "loss", "clipped", "with_sft"),
        ("distill", "step", "all_at_zero", "grpo"),
        pytest.param("selfplay", "advantage", "normalized", "median", marks=pytest.mark.landlock),
        pytest.param("selfplay", "loss", "clipped", "with_sft", marks=pytest.mark.landlock),
    ],
)
def test_restating_the_built_in_trains_the_same_bits_and_another_plugin_does_not(
    name, kind, restated, other, recipe
):
    built_in = local.run(recipe(name)).tensors(2)
    assert distance(local.run(recipe(name, **{kind: restated})).tensors(2), built_in) == 0
    assert distance(run_and_resume(recipe(name, **{kind: other})).tensors(2), built_in) > 0


@pytest.mark.parametrize("functions", [{"advantage": "normalized"}, {"step": "grpo"}])
def test_with_grpos_advantages_ppos_policy_trains_as_in_grpo_and_its_critic_as_in_ppo(functions, recipe):
    # With a plug-in loss, GRPO too forwards the completions whose advantage is 0, and so rounds like PPO.
    grpo, ppo = local.run(recipe("grpo", loss="clipped")), local.run(recipe("ppo"))
    result = run_and_resume(recipe("ppo", **functions))
    assert distance(policy_weights(result, grpo), grpo.tensors(2)) == 0
    assert distance(policy_weights(ppo, grpo), grpo.tensors(2)) > 0
    for name in ("critic/loss", "critic/grad_norm"):
        assert result.metrics[1][name] == ppo.metrics[1][name] > 0


@pytest.mark.parametrize(("name", "metric"), [("ppo", "critic/loss"), ("distill", "divergence")])
def test_only_the_completions_that_a_step_chose_are_trained_on(name, metric, recipe):
    result = local.run(recipe(name, step="none_at_first"))
    assert result.metrics[1]["trained_tokens"] == 0 and metric not in result.metrics[1]
    chosen = [sample for sample in result.samples(2) if sample.advantage is not None]
    assert len(chosen) == 3 and result.metrics[2][metric] > 0
    assert result.metrics[2]["trained_tokens"] == sum(sample.response_tokens for sample in chosen)


@pytest.mark.parametrize(("name", "other_terms"), [("distill-k1", 0), ("distill-rewards", 1)])
def test_distillation_adds_a_plugins_loss_only_for_the_policy_loss_that_it_has(name, other_terms, recipe):
    metrics = local.run(recipe(name, loss="constant"), "train.updates_per_step=1").metrics[1]
    assert metrics["loss"] == pytest.approx(1 + other_terms * metrics["divergence"], rel=1e-4)


@pytest.mark.landlock
def test_a_group_in_selfplay_is_a_task_type_and_role(recipe):
    samples = local.run(recipe("selfplay", advantage="median")).samples(1)
    for role in ("deduction proposer", "deduction solver"):
        group = [sample for sample in samples if sample.label == role]
        baseline = statistics.median(sample.reward for sample in group)
        assert len(group) == 4
        assert [sample.advantage for sample in group] == [sample.reward - baseline for sample in group]


@pytest.mark.parametrize(
    ("name", "kind", "value"),
    [
        ("selfplay", "step", "rows"),
        ("distill", "advantage", "algorithm.task_rewards"),
        ("distill-k1", "advantage", "algorithm.task_rewards"),
        ("distill", "loss", "algorithm.policy_gradient"),
    ],
)
def test_a_function_that_would_never_be_called_is_refused(name, kind, value, recipe):
    with refused(f"plugin.{kind}", value):
        recipe_file.load(str(recipe(name, **{kind: "f"})), [])


def test_all_four_policy_gradient_algorithms_take_plugins():
    assert all(ALGORITHM_TYPES[name].takes_plugins for name in ("grpo", "ppo", "distill", "selfplay"))
