"""By default the loss is corrected for a sampler that is not exact, and is untouched for one that is."""

import json
import math

import pytest
import torch

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.config.algorithms.ppo import PpoSettings
from rlctl.config.algorithms.sdpo import SdpoSettings
from rlctl.config.algorithms.selfplay import SelfPlaySettings
from rlctl.config.load import recipe_file
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.losses.distillation import DistillLoss, SdpoLoss
from rlctl.engine.losses.policy import PolicyLoss
from rlctl.run.edits import recipe_with
from rlctl.run.plan import Plan
from tests.convert.test_miles import LEAST as MILES
from tests.convert.test_verl import GRPO as VERL
from tests.support import launches, local
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance

LOSSES = {
    "grpo": lambda **keys: PolicyLoss(GrpoSettings(**keys), Sampling()),
    "gspo": lambda **keys: PolicyLoss(GrpoSettings(loss="gspo", **keys), Sampling()),
    "cispo": lambda **keys: PolicyLoss(GrpoSettings(loss="cispo", **keys), Sampling()),
    "ppo": lambda **keys: PolicyLoss(PpoSettings(type="ppo", **keys), Sampling()),
    "selfplay": lambda **keys: PolicyLoss(SelfPlaySettings(type="selfplay", **keys), Sampling()),
    "distill": lambda **keys: DistillLoss(
        DistillSettings(type="distill", divergence="k1", **keys), Sampling()
    ),
    "sdpo": lambda **keys: SdpoLoss(SdpoSettings(type="sdpo", **keys), Sampling()),
}


def gradient(loss, gaps):
    """For three tokens whose log-probability in the trainer is above the sampler's by `gaps`."""
    logprobs = torch.full((3,), -1.0, requires_grad=True)
    arrays = {
        "sampler_logprob": -1 - torch.tensor(gaps),
        "teacher_logprob": torch.full((3,), -3.0),
        "divergence": logprobs.square(),
        "advantage": torch.ones(3),
        "weight": torch.ones(3),
        "sequence": torch.arange(3),
    }
    loss(logprobs, torch.zeros(3), arrays)["loss"].backward()
    return logprobs.grad


@pytest.mark.parametrize("name", LOSSES)
def test_each_token_is_weighed_by_its_truncated_ratio_unless_the_recipe_says_none(name):
    gaps = [math.log(1.5), math.log(3), math.log(0.25)]
    on_policy = gradient(LOSSES[name](), [0.0] * 3)
    assert (gradient(LOSSES[name](), gaps) / on_policy).tolist() == pytest.approx([1.5, 2, 0.25])
    assert torch.equal(gradient(LOSSES[name](correction="none"), gaps), on_policy)


@pytest.mark.parametrize("name", LOSSES)
def test_a_gap_of_float32_rounding_leaves_the_gradient_bit_for_bit(name):
    gaps = [0.0, 1e-5, -2e-4]
    assert torch.equal(gradient(LOSSES[name](), gaps), gradient(LOSSES[name](correction="none"), gaps))


@pytest.mark.parametrize(
    ("architecture", "overrides", "is_corrected"),
    [
        ("qwen3", ["rollout.true_on_policy=true", "train.updates_per_step=2"], False),
        ("gpt2", [], False),
        ("gpt2", ["model.dtype=bfloat16"], True),
        ("qwen3", ["model.dtype=bfloat16", "rollout.true_on_policy=false"], True),
    ],
)
def test_a_run_is_corrected_only_where_its_sampler_differs(
    architecture, overrides, is_corrected, model_of, tmp_path
):
    recipe = write_recipe(tmp_path, model_of(architecture), rollout=SHORT, train=GRADIENT_IN_CHECKPOINT)
    default, uncorrected = (
        local.run(recipe, *overrides, *more) for more in ([], ["algorithm.correction=none"])
    )
    assert (default.metrics[1]["logprob_gap/max"] > 1e-3) == is_corrected
    assert (distance(default.tensors(1, "exp_avg"), uncorrected.tensors(1, "exp_avg")) > 0) == is_corrected


@pytest.mark.parametrize(("argument", "is_corrected"), [("sampler_logprobs", False), ("entropy", True)])
def test_a_plug_in_that_reads_the_samplers_logprobs_is_not_corrected_twice(
    argument, is_corrected, model, tmp_path
):
    (tmp_path / "own.py").write_text(
        f"def loss(logprobs, advantages, {argument}): return -advantages * logprobs"
    )
    result = local.run(write_recipe(tmp_path, model, plugin={"path": "own.py", "loss": "loss"}))
    assert ("correction_weight" in result.metrics[1]) == is_corrected


@pytest.mark.parametrize(
    ("algorithm", "key", "today", "stored"),
    [("sdpo", "correction", "auto", "none"), ("rft", "keep_truncated", False, True)],
)
def test_a_plan_from_before_a_key_existed_keeps_its_meaning(algorithm, key, today, stored, model, tmp_path):
    path = local.stage(write_recipe(tmp_path, model, algorithm={"type": algorithm})).plan
    assert Plan.read(path).recipe_table["algorithm"][key] == today
    fields = json.loads(path.read_text())
    del fields["recipe"]["algorithm"][key]
    path.write_text(json.dumps(fields))
    assert getattr(recipe_with(Plan.read(path), []).algorithm, key) == stored


def test_stale_steps_need_no_key_to_be_corrected(model, tmp_path):
    rollout = {"devices_per_node": 1, "max_staleness_steps": 1}
    result = local.run(write_recipe(tmp_path, model, rollout=rollout, train={"steps": 2, "lr": 1e-2}))
    assert result.metrics[1]["correction_weight"] == 1 != result.metrics[2]["correction_weight"]


@pytest.mark.parametrize("name", ["code-tools", "agent-distill"])
def test_the_shipped_recipes_that_sample_in_a_server_are_corrected(name):
    assert recipe_file.load(name).algorithm.correction == "auto"


def test_a_converted_script_that_asks_for_no_correction_gets_none():
    assert launches.converted("verl", *VERL).keys["algorithm.correction"] == "none"
    assert launches.converted("miles", *MILES.split()).keys["algorithm.correction"] == "none"
