"""`data.eval` as a table of named sets."""

from statistics import fmean

import pytest

from rlctl.config.load import recipe_file
from rlctl.config.schema.metrics import with_eval_sets
from rlctl.run import events
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.recipes import SHORT, write_recipe, write_rows
from tests.support.refusals import refused

SETS = {"small": "small.jsonl", "large": ["large.jsonl"]}


def row(question, answer, **columns):
    return {"question": question, "answer": answer, "response": answer, "rejected": "no", **columns}


def recipe_with_sets(folder, model, trained=("T1", "T2", "T3"), **tables):
    write_rows(folder / "small.jsonl", [row(f"S{n}", "a b c d e f") for n in range(2)])
    write_rows(folder / "large.jsonl", [row(f"L{n}", str(n), level=n % 2) for n in range(9)])
    rows = [row(question, "1") for question in trained]
    return write_recipe(folder, model, rows=rows, data={"eval": SETS}, **tables)


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    recipe = recipe_with_sets(
        tmp_path_factory.mktemp("sets"),
        model,
        trained=("T1", "T2", "T3", "S1", "L8"),
        rollout=SHORT,
        eval={"samples_per_prompt": 2, "max_prompts": 4, "pass_score": 0.5, "group_by": "level"},
        checkpoint={"best_metric": "eval/small/reward"},
        guard=[{"metric": "eval/large/reward", "below": 2.0}],
    )
    return local.run(recipe)


def test_each_set_has_its_own_reward_and_pass_at_k(trained):
    samples, metrics = trained.samples(1, eval=True), trained.metrics[1]
    for name in SETS:
        own = [sample for sample in samples if f"[user]{name[0].upper()}" in sample.prompt]
        assert {sample.eval_set for sample in own} == {name}
        rows = {sample.row for sample in own}
        solved = {sample.row for sample in own if sample.reward >= 0.5}
        assert metrics[f"eval/{name}/reward"] == pytest.approx(fmean(sample.reward for sample in own))
        assert metrics[f"eval/{name}/pass@2"] == pytest.approx(len(solved) / len(rows))
    assert metrics["eval/reward"] == pytest.approx(fmean(sample.reward for sample in samples))


def test_max_prompts_limits_each_set_and_every_set_is_held_out(trained):
    plan = Plan.read(trained.folder.plan)
    assert (plan.eval_sets, plan.rows) == ({"small": 2, "large": 4}, 3)


def test_only_the_sets_with_a_column_are_grouped_by_it(trained):
    counts = {name: value for name, value in trained.metrics[1].items() if name.endswith("/prompts")}
    assert sum(value for name, value in counts.items() if name.startswith("eval/large/by/level/")) == 4
    assert not any(name.startswith("eval/small/") for name in counts)
    assert any("level" in note and "small" in note for note in Plan.read(trained.folder.plan).notes)


def test_a_guard_and_the_best_checkpoint_follow_one_set(trained):
    assert [alert.guard for alert in trained.of_kind(events.GuardFired)] == ["eval/large/reward"]
    for manifest in CheckpointFolder(trained.folder.checkpoints).manifests():
        metrics = trained.metrics[manifest.step]
        assert (
            manifest.score == metrics["eval/score"] == metrics["eval/small/reward"] != metrics["eval/reward"]
        )


def test_each_set_follows_the_whole_evaluation_among_the_main_metrics(trained):
    shown = with_eval_sets(["eval/reward", "kl", "loss"], trained.metrics[1])
    assert shown == ["eval/reward", "eval/large/reward", "eval/small/reward", "loss"]


@pytest.mark.parametrize(
    ("algorithm", "metric"), [("sft", "loss"), ("dpo", "loss"), ("distill", "divergence")]
)
def test_a_loss_is_for_each_set_and_for_all_what_it_is_for_a_list(
    model, model_of, tmp_path, algorithm, metric
):
    tables = {"rollout": None, "train": {"batch_size": 2}}
    if algorithm == "distill":
        tables = {"rollout": SHORT, "teacher": [{"path": str(model_of("llama"))}]}
    recipe = recipe_with_sets(tmp_path, model, algorithm={"type": algorithm}, reward=None, **tables)
    named = local.run(recipe).metrics[1]
    for name, files in {"eval/small": ["small"], "eval": ["small", "large"]}.items():
        entries = [str(tmp_path / f"{file}.jsonl") for file in files]
        listed = local.attempt(local.stage(recipe, f"data.eval={entries}")).metrics[1]
        assert named[f"{name}/{metric}"] == pytest.approx(listed[f"eval/{metric}"], rel=1e-5)
    assert named[f"eval/small/{metric}"] != pytest.approx(named[f"eval/{metric}"], rel=1e-4)


def test_sets_are_inherited_added_and_removed_with_paths_from_where_they_were_written(tmp_path, monkeypatch):
    recipe_with_sets(tmp_path, "/model")
    (tmp_path / "child").mkdir()
    child = tmp_path / "child" / "child.toml"
    child.write_text('extends = "../recipe.toml"\n[data.eval]\nsmall = []\n"math-500" = "math.jsonl"')
    monkeypatch.chdir("/")
    assert recipe_file.load(str(child), ["data.eval.aime=aime.jsonl"]).data.eval == {
        "large": [str(tmp_path / "large.jsonl")],
        "math-500": [str(tmp_path / "child" / "math.jsonl")],
        "aime": ["/aime.jsonl"],
    }


@pytest.mark.parametrize(
    ("override", "place", "named"),
    [
        ("data.eval.reward=a.jsonl", "data.eval", "eval/reward"),
        ("data.eval.a/b=a.jsonl", "data.eval", "a/b"),
        ("data.eval.web=s3://me:secret@bucket/a.jsonl", "data.eval.web", "password"),
        ('guard=[{metric="eval/smal/reward", below=0.1}]', "guard", "small, large"),
        ('guard=[{metric="eval/small/rewrad", below=0.1}]', "guard", "rewrad"),
        ("checkpoint.best_metric=eval/small/pass@4", "checkpoint.best_metric", "pass@1"),
        ("eval.group_by=topic", "small.jsonl", "topic"),
    ],
)
def test_a_name_that_would_give_no_metric_or_a_confusing_one_is_refused(
    model, tmp_path, override, place, named
):
    with refused(place, named):
        local.stage(recipe_with_sets(tmp_path, model), override)
