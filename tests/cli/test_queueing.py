"""Priorities, chains of runs, sweeps, live edits, forks, and freeing disk."""

from pathlib import Path

import pytest

from rlctl.config.load import sweeps
from tests.support import local
from tests.support.cli import GATED_REWARD, Gate, until, without_timings
from tests.support.recipes import write_recipe
from tests.support.reference import distance
from tests.support.refusals import assert_names, refused


def weights(shown, step):
    return local.read_checkpoint(Path(shown["dir"]), step)


def test_a_raised_priority_preempts_by_checkpoint_and_edits_and_more_steps_are_taken(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    low = rlctl.queue(
        write_recipe(tmp_path / "low", model, GATED_REWARD, reward=gate.reward, train={"steps": 3})
    )
    high = rlctl("submit", write_recipe(tmp_path / "high", model), "--priority=-3").stdout.strip()
    gate.wait_until_held_at(1)
    rlctl.reach(low, state="running")
    assert_names(rlctl.reach(high, priority=-3)["reason"], "CPU", 2, 1)

    for values, place, naming in [
        (["seed=2"], "seed", ["rlctl fork"]),
        (["lr=-1"], "train.lr", []),
        (["lr=0.5", "min_lr=0.6"], "train.min_lr", ["train.lr", 0.5]),
        (["priority=high"], "priority", ["high", 1000]),
        (["lr=0.5", "--at=4"], "--at", [2, 3]),
        ([], "set", [f"rlctl set {low}"]),
    ]:
        rlctl.refuses("set", low, *values, at=place, naming=naming)
    rlctl.refuses("resume", low, "--set=resources.cpus=2", at=low, naming=["running", f"rlctl pause {low}"])
    assert rlctl.json("set", low, "lr=0.002")["pending_edits"][0]["values"] == {"train.lr": 0.002}
    rlctl("set", low, "train.lr=0.003", "--at=3")
    rlctl("pin", f"{low}@2")
    rlctl("set", high, "priority=1")
    until(Path(rlctl.json("show", low)["dir"], "attempts", "1", "pause").exists)
    gate.allow(100)

    shown, (preempting,) = rlctl.json("wait", low), rlctl.json("wait", high)["attempts"]
    assert rlctl.causes(low) == ["preempted", ""]
    assert high in shown["attempts"][0]["reason"]
    assert shown["attempts"][0]["ended_at"] <= preempting["started_at"]
    assert (shown["seconds"]["redone"], [edit["step"] for edit in shown["edits"]]) == (0, [2, 3])

    rlctl.refuses("resume", low, at=low, naming=["--steps"])
    rlctl("resume", low, "--steps=5", "--set=checkpoint.keep=1", "--follow")
    assert [step["lr"] for step in rlctl.json("metrics", low)] == [0.001, 0.002, 0.003, 0.003, 0.003]
    assert rlctl.json("show", low).items() >= {"step": 5, "steps": 5, "checkpoints": [2, 5]}.items()
    rlctl("pin", f"{low}@2", "--remove")
    assert [item["name"] for item in rlctl.json("prune", low)] == ["step-000002"]


def test_a_chain_is_queued_at_once_and_each_run_starts_from_its_parents_weights(rlctl, model, tmp_path):
    gate = Gate(tmp_path / "gate")
    tables = {"data": {"eval": "rows.jsonl"}, "eval": {"every_steps": 1}, "train": {"steps": 4, "lr": 0.05}}
    checkpoint = {"save": "off"}  # only what the child needs is saved
    recipe = write_recipe(
        tmp_path / "a", model, GATED_REWARD, reward=gate.reward, checkpoint=checkpoint, **tables
    )
    parent = rlctl.queue(recipe, "name=parent")
    rlctl("cancel", parent)
    recipe = write_recipe(tmp_path / "b", "run:parent@best", train={"lr": 0.0}, algorithm={"kl_coef": 1.0})
    rlctl.refuses("submit", recipe, at="model.path", naming=[f"--after {parent}"])
    child = rlctl("submit", recipe, "--after=parent").stdout.strip()
    assert_names(rlctl.show(child)["reason"], "parent", parent, "cancelled")
    rlctl.refuses("rm", parent, at=parent, naming=[child])

    rlctl("resume", parent)
    reason = rlctl.show(child)["reason"]
    assert parent in reason and "cancelled" not in reason
    gate.allow(100)
    shown = rlctl.json("wait", child)
    _, best = max((step["eval/reward"], step["step"]) for step in rlctl.json("metrics", parent)[1:])
    assert rlctl.json("show", parent)["checkpoints"] == [best]
    assert distance(weights(shown, 1), weights(rlctl.json("show", parent), best)) == 0
    assert rlctl.json("metrics", child)[0]["kl"] == pytest.approx(0, abs=1e-9)  # they are its reference too
    rlctl.refuses("fork", parent, at=parent, naming=[f"run:{parent}@{best}"])
    rlctl("rm", parent)
    assert Path(shown["dir"], "start", "weights-0.safetensors").exists()


def test_a_failed_parent_holds_a_whole_sweep_with_the_reason(rlctl, model, tmp_path):
    parent = rlctl.queue(write_recipe(tmp_path / "a", model), "env.set.PYTHONHOME=/nowhere")
    failure = rlctl.json("wait", parent, status=1)["reason"]
    assert rlctl.causes(parent) == ["error"]
    assert_names(failure, "driver", "status 1")
    recipe, before = write_recipe(tmp_path / "b", model, name="s"), len(rlctl.json("ls"))
    rlctl.refuses("submit", recipe, "--sweep=train.lr=0.1,-1", at="--set train.lr")
    rlctl.refuses("submit", recipe, "--sweep=resources.nodes=9,1", at="resources", naming=["nodes", 9, 1])
    assert len(rlctl.json("ls")) == before

    runs = rlctl.json("submit", recipe, f"--after={parent}", "--sweep=train.lr=0.1,0.2")
    assert [(run["name"], run["recipe"]["train"]["lr"]) for run in runs] == [
        ("s-lr-0.1", 0.1),
        ("s-lr-0.2", 0.2),
    ]
    for run in runs:
        assert run["state"] == "queued"
        assert_names(run["reason"], parent, "failed", failure)
        rlctl.refuses("rm", run["id"], at=run["id"], naming=["rlctl cancel"])
        rlctl("cancel", run["id"])
    rlctl("rm", parent, *(run["id"] for run in runs))
    assert len(rlctl.json("ls")) == before - 1
    assert not any(Path(run["dir"]).exists() for run in runs)


def test_sweeps_multiply_and_split_only_at_their_own_commas(model, tmp_path):
    recipe = str(write_recipe(tmp_path, model, name="s"))
    loaded = sweeps.load(
        recipe, [], ["train.betas=[0.9, 0.99],[0.5,0.5]", """data.system="a, b",it's,'c,d'"""]
    )
    assert [(item.train.betas[0], item.data.system) for item in loaded] == [
        (beta, system) for beta in (0.9, 0.5) for system in ("a, b", "it's", "c,d")
    ]
    assert [item.name for item in loaded] == [f"s-{number}" for number in range(1, 7)]
    for bad in (["seed"], ["seed=1,"], ["seed=1", "seed=2"], [f"{key}=1,2,3,4,5,6,7" for key in "abc"]):
        with refused("--sweep"):
            sweeps.load(recipe, [], bad)


def test_a_fork_goes_on_as_its_parent_did_and_can_be_pruned_and_removed_alone(rlctl, finished):
    parent = rlctl.json("show", finished.id)
    for arguments, place, naming in [
        ([f"{finished.id}@7"], f"{finished.id}@7", ["15, 20"]),
        ([finished.id], "train.steps", [20, "train.steps=40"]),
        ([f"{finished.id}@15", "--set=data.system=other"], "--set data", [f"run:{finished.id}@15"]),
        (
            [f"{finished.id}@15", "--set=checkpoint.best_metric=eval/pass@1"],
            "--set checkpoint.best_metric",
            [],
        ),
        (
            [f"{finished.id}@15", "--set=rollout.max_response_tokens=999999"],
            "rollout.max_response_tokens",
            [999999],
        ),
    ]:
        rlctl.refuses("fork", *arguments, at=place, naming=naming)
    fork = rlctl(
        "fork", f"{finished.id}@15", "--set=checkpoint.every_steps=1", "--set=checkpoint.keep=9", "--follow"
    ).stdout.strip()
    shown = rlctl.json("show", fork)
    assert (shown["name"], shown["checkpoints"]) == ("letters-fork", [15, 16, 17, 18, 19, 20])
    assert distance(weights(shown, 20), weights(parent, 20)) == 0
    assert without_timings(rlctl.json("metrics", fork)) == without_timings(rlctl.json("metrics", finished.id))

    def disk():
        return next(run["disk_bytes"] for run in rlctl.json("ls", "--disk") if run["id"] == fork)

    rlctl("pin", f"{fork}@17")
    before, planned = disk(), rlctl.json("prune", fork, "--keep=2", "--dry-run")
    assert [item["name"] for item in planned] == ["step-000015", "step-000016", "step-000018"]
    assert disk() == before
    assert rlctl.json("prune", fork, "--keep=2") == planned
    assert before - disk() == sum(item["bytes"] for item in planned)
    rlctl("prune", fork, "--keep=0", "--all")
    assert rlctl.json("show", fork)["checkpoints"] == [17]
    assert "DISK" in rlctl("ls", "--disk").stdout

    rlctl("rm", fork)
    rlctl("show", fork, status=2)
    assert not Path(shown["dir"]).exists()
    assert distance(weights(parent, 15), weights(parent, 20)) > 0  # the parent has all that it had
