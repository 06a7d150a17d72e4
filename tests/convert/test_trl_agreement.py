"""Converted recipes compute what TRL's own commands did, on the same files and completions.

`trl_runs/record.py` recorded TRL's side. With `-s`, each case prints its largest differences.
"""

import contextlib
import json
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlctl.engine.common.trajectory import Key
from rlctl.engine.trainer.adamw import AdamW
from rlctl.rewards.trl_builtin import TrlReward
from rlctl.rewards.types import Origin, RewardInput, TrlForm, Truth
from tests.convert.trl_runs.cases import ANSWERS, CASES, GROUP, HERE, LENGTHS, flat, write_files
from tests.support import launches, local
from tests.support.models import EOS

RECORDED = json.loads((HERE / "recorded.json").read_text())
WEIGHTS = {"letters": 2, "length": 0.5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("trl")
    write_files(path)
    return path


def written(folder, name, command):
    with contextlib.chdir(folder):
        (folder / f"{name}.toml").write_text(launches.converted("trl", *command.split()).text)
    return folder / f"{name}.toml"


def run_converted(folder, name):
    """Run a case's recipe with the random numbers that give TRL's tokens. Also return each update."""
    updates, step = [], AdamW.step

    def uniforms(key, count):
        recorded = RECORDED[name]["steps"][key.step - 1]["uniforms"][key.prompt * GROUP + key.sample]
        return np.resize(np.float32(recorded), count)

    def observed_step(optimizer, lr, scale):
        updates.append((lr, flat(optimizer._gradients()) * scale))
        step(optimizer, lr, scale)

    with mock.patch.object(Key, "uniforms", uniforms), mock.patch.object(AdamW, "step", observed_step):
        return local.run(written(folder, name, CASES[name])), updates


def sample_differences(samples, recorded):
    """Check that the tokens are TRL's, and return the largest differences in rewards and advantages."""
    assert [sample.segments[0].tokens for sample in samples] == recorded["prompts"]
    assert [sample.segments[1].tokens for sample in samples] == recorded["tokens"]
    rewards = []
    for sample, values in zip(samples, recorded["rewards"], strict=True):
        parts = {name: value for name, value in zip(WEIGHTS, values, strict=True) if value is not None}
        assert sample.rewards.keys() == parts.keys()
        rewards += [sample.rewards[name] - value for name, value in parts.items()]
        rewards.append((sample.reward or 0) - sum(WEIGHTS[name] * value for name, value in parts.items()))
    advantages = np.array([sample.advantage for sample in samples]) - recorded["advantages"]
    return np.abs(rewards).max(), np.abs(advantages).max()


def constant_of_masked(step):
    """TRL's rloo reports a loss with minus the advantage of each masked completion, with no gradient."""
    pairs = zip(step["advantages"], step["tokens"], strict=True)
    return np.mean([-advantage * (tokens[-1] != EOS) for advantage, tokens in pairs])


@pytest.mark.parametrize("name", CASES)
def test_rewards_advantages_loss_and_gradients_are_those_of_trl(name, folder):
    recorded, expected_gradients = RECORDED[name], load_file(HERE / "gradients.safetensors")[name]
    result, updates = run_converted(folder, name)
    assert result.state == "succeeded"
    assert [lr for lr, _ in updates] == pytest.approx([one["learning_rate"] for one in recorded["updates"]])

    by_step = [sample_differences(result.samples(n), step) for n, step in enumerate(recorded["steps"], 1)]
    largest = dict(zip(("reward", "advantage"), np.max(by_step or [(0, 0)], axis=0), strict=True))
    steps = [metrics for metrics in result.metrics.values() if "loss" in metrics]
    for metric in ("loss", "grad_norm"):  # rlctl reports the mean over a step's updates
        expected = np.reshape([one[metric] for one in recorded["updates"]], (len(steps), -1)).mean(1)
        if (name, metric) == ("rloo", "loss"):
            expected -= [constant_of_masked(step) for step in recorded["steps"]]
        largest[metric] = np.abs([step[metric] for step in steps] - expected).max()
    gradients = torch.stack([gradient for _, gradient in updates])
    largest["gradient"] = (
        (gradients - expected_gradients).norm(dim=1) / expected_gradients.norm(dim=1)
    ).max()
    print(name, {key: f"{value:.1e}" for key, value in largest.items()})
    assert max(largest.values()) < 2e-5, largest


@pytest.mark.parametrize("name", ["grpo", "dapo", "dr_grpo"])
def test_the_recording_has_the_hard_cases(name):
    steps, updates = RECORDED[name]["steps"], RECORDED[name]["updates"]
    rewards = [values for step in steps for values in step["rewards"]]
    assert [None, None] in rewards and any(None not in values for values in rewards)
    assert all(values == rewards[GROUP] for values in rewards[GROUP : 2 * GROUP])
    assert any(len(tokens) == 10 and tokens[-1] != EOS for step in steps for tokens in step["tokens"])
    assert any(update["clipped"] > 0.05 for update in updates)


def test_a_reward_in_a_package_can_import_its_package_as_under_trl(folder):
    (folder / "my_lib").mkdir()
    (folder / "my_lib/__init__.py").write_text("SCORE = 3")
    (folder / "my_lib/types.py").write_text("from my_lib import SCORE")
    source = "from .types import SCORE\ndef three(completions): return [SCORE] * len(completions)"
    (folder / "my_lib/rewards.py").write_text(source)
    flags = "--reward_funcs my_lib.rewards.three think_format_reward"
    assert local.plan_of(written(folder, "package", f"{CASES['grpo']} {flags}")).trial_reward == 2 * 3


@pytest.mark.parametrize("name", RECORDED["built_in"])
def test_a_built_in_reward_gives_the_scores_of_trl(name):
    def sample(text, solution, length):
        form = TrlForm([{"role": "assistant", "content": text}], [0] * length, ["solution"], {})
        return RewardInput(
            text, Truth(None, None, None), origin=Origin(fields={"solution": solution}), trl=form
        )

    cases = (
        [("", "", length) for length in LENGTHS] if "overlong" in name else [(*pair, 1) for pair in ANSWERS]
    )
    score = TrlReward(type="trl", function=name).build(16)
    assert [score(sample(*case)).value for case in cases] == RECORDED["built_in"][name]
