"""The algorithms beyond GRPO through the command line, a real daemon and Ray."""

import asyncio
import os
import re
import signal
from pathlib import Path

import pytest

from rlctl.config.schema.guard import Guard
from rlctl.engine.devices import Device
from tests.support import local
from tests.support.algorithms import ROWS, recipe_of
from tests.support.cli import GATED_REWARD, Gate, pid_of
from tests.support.installs import append
from tests.support.models import make_classifier
from tests.support.recipes import write_recipe
from tests.support.reference import distance
from tests.support.refusals import assert_names
from tests.support.screens import opened


def weights(rlctl, run):
    shown = rlctl.show(run)
    return local.read_checkpoint(Path(shown["dir"]), shown["step"])


@pytest.mark.parametrize("name", ["rft-dpo", "distill", "sdpo", "ppo"])
def test_two_ranks_train_as_one_does(name, rlctl, installed, model_of, tmp_path, monkeypatch):
    recipe = recipe_of(name, tmp_path, model_of, train={"eps": 1e-3, "micro_batch_tokens": 80})
    if name == "distill":  # a micro-batch then has several chunks of logits, of 16 rows each
        append(installed / "rlctl/engine/devices/base.py", "Device.logits_per_chunk = 1\n")
        monkeypatch.setattr(Device, "logits_per_chunk", 1)
        run = rlctl.submit(recipe, "resources.devices_per_node=2", cwd=installed)
    else:
        run = rlctl.queue(recipe, "resources.devices_per_node=2")
    alone = local.run(recipe)
    rlctl("wait", run)
    steps = rlctl.json("metrics", run)
    assert [step.get("grad_norm", 0) for step in steps] == [
        pytest.approx(values.get("grad_norm", 0), rel=1e-3) for values in alone.metrics.values()
    ]
    assert distance(weights(rlctl, run), alone.tensors(steps[-1]["step"])) < 1e-6
    names = {name for step in steps for name in step} - {"step", "time/checkpoint"}
    page = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
    general = {
        name.removeprefix("eval/") for name in names if not re.search("reward/(parts|sources)/|@", name)
    }
    assert [name for name in general - {"reward"} if f"`{name}`" not in page] == []
    assert {Guard(metric=name, above=0.0).metric for name in names} == names


async def test_a_teacher_on_its_own_device_teaches_as_one_beside_does_and_may_die(
    rlctl, model, model_of, tmp_path
):
    gate, teacher = Gate(tmp_path / "gate"), {"path": str(model_of("llama"))}
    tables = {"algorithm": {"type": "distill"}, "train": {"steps": 3, "micro_batch_tokens": 80}}
    tables |= {"checkpoint": {"every_steps": 1}, "reward": gate.reward, "teacher": [teacher]}
    recipe = write_recipe(tmp_path, model, GATED_REWARD, **tables)
    run = rlctl.submit(recipe, "teacher.0.devices_per_node=1")
    gate.allow(1)
    gate.wait_until_held_at(2)
    os.kill(pid_of(rlctl.reach(run, checkpoints=[1]), "teacher.0"), signal.SIGKILL)
    gate.allow(9)
    rlctl("wait", run)
    assert rlctl.causes(run) == ["lost_worker", ""]
    assert "teacher.0" in rlctl.json("show", run)["attempts"][0]["reason"]
    assert distance(weights(rlctl, run), (await asyncio.to_thread(local.run, recipe)).tensors(3)) == 0

    async with opened(rlctl.home, run) as ui:
        await ui.sees("divergence")
        await ui.press("2")
        await ui.sees("step 3: 12 training completions", "▎completion")
        await ui.press("c", "c")
        await ui.sees("divergence from the teacher")


async def test_rounds_get_new_code_and_are_forked_shown_and_evaluated(rlctl, model, model_of, tmp_path):
    classifier = {
        "type": "classifier",
        "path": str(make_classifier(tmp_path / "judge", model)),
        "weight": 0.0,
    }
    recipe = recipe_of(
        "rft", tmp_path, model_of, reward=[{"type": "python", "path": "reward.py"}, classifier]
    )
    expected = await asyncio.to_thread(local.run, recipe)
    last, second = (
        max(expected.metrics),
        next(step for step, values in expected.metrics.items() if values.get("round") == 2),
    )

    run = rlctl.submit(
        recipe, "algorithm.outcome_threshold=[0.5, 1]", "reward.1.devices_per_node=1", "checkpoint.keep=9"
    )
    rlctl("wait", run, status=1)
    assert_names(rlctl.show(run)["reason"], 24, "wrong", "outcome_threshold")
    assert {sample["selection"] for sample in rlctl.json("samples", run)} == {"wrong"}
    assert "round 2/2" in rlctl("resume", run, "--set=algorithm.outcome_threshold=0.5", "--follow").stderr
    assert rlctl.json("show", run).items() >= {"step": last, "steps": last}.items()
    assert rlctl.json("metrics", run)[second]["selection/cached"] == 24
    assert distance(weights(rlctl, run), expected.tensors(last)) == 0

    rlctl.refuses("fork", run, "--set=algorithm.method=dpo", at="algorithm.method")
    changes = "--set=reward.1.devices_per_node=0", "--set=algorithm.outcome_threshold=0.5"
    fork = rlctl("fork", f"{run}@1", *changes, "--follow").stdout.strip()
    assert [step.get("selection/cached") for step in rlctl.json("metrics", fork)[second:][:1]] == [24]

    for command in ("fork", run), ("resume", run, "--steps=99"):
        rlctl.refuses(*command, at="algorithm.rounds", naming=["algorithm.rounds=3"])
    rlctl("resume", fork, "--set=rounds=3", "--follow")
    # Had it begun with these settings, it would have ended before the step that it starts from.
    late = rlctl("fork", fork, "--set=algorithm.rounds=4", "--set=train.batch_size=64", "--follow").stdout
    assert [step["round"] for step in rlctl.json("metrics", late.strip())[-2:]] == [3, 4]

    async with opened(rlctl.home, run) as ui:
        await ui.sees(f"round 2/2  step {last}/{last}", "selection/examples")
        await ui.press("4")
        await ui.sees("round 1/2, sampling", "round 2/2, training")
        await ui.press("2")
        await ui.sees("SELECTION", "selected", "wrong", "outranked")
        await ui.press("o", "o", "o", "o", "o")
        await ui.sees("6 of 24", no=["wrong", "outranked"])

    tables = {"algorithm": {"type": "eval"}, "data": {"train": None, "eval": "rows.jsonl"}, "train": None}
    tables |= {"rollout": {"prompts_per_step": None, "samples_per_prompt": None}}
    tables |= {"eval": {"temperature": 0.0, "samples_per_prompt": 2, "group_by": "data_source"}}
    evaluation = write_recipe(tmp_path / "eval", f"run:{run}@{last}", rows=ROWS, **tables)
    result = rlctl("submit", evaluation, "--follow")
    assert "eval/by/data_source/b/majority@2" in result.stderr
    rlctl("export", run, tmp_path / "export")
    exported = await asyncio.to_thread(local.run, evaluation, f"model.path={tmp_path / 'export'}")
    completions = rlctl.json("samples", result.stdout.strip(), "--eval")
    assert [sample["response"] for sample in completions] == [
        sample.response for sample in exported.samples(0, eval=True)
    ]


def test_a_run_with_no_reward_has_no_errored_samples(rlctl, model_of, tmp_path):
    recipe = recipe_of("sft", tmp_path, model_of)
    assert "learns" in rlctl("check", recipe).stdout
    result = rlctl("submit", recipe, "--follow")
    run = result.stdout.strip()
    first, *_, last = rlctl.json("metrics", run)
    assert_names(result.stderr, "3/3", f"loss {last['loss']:.3f}")
    summary = result.stderr.partition("succeeded")[2]
    assert_names(summary, *(f"{step['eval/loss']:.2f}" for step in (first, last)))
    assert (len(rlctl.json("samples", run)), rlctl.json("samples", run, "--errored")) == (3, [])
