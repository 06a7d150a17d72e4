"""A run with no data file, whose environment or agent makes each task from a seed."""

import pytest

from rlctl.config.load import recipe_file
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.refusals import refused

GAME = """
class Environment:
    score = 0
    def reset(self, ground_truth, extra_info, seed): return f"Seed {seed}." if seed else "0."
    def step(self, action):
        self.score = sum(action.encode()) % 7
        return "", True
    def reward(self): return self.score
"""
AGENT = {"agent": {"command": ["true"]}, "tool": None, "reward": [{"type": "agent"}]}
EVAL_ONLY = {"algorithm": {"type": "eval"}, "train": None}
EVAL_ONLY["rollout"] = {"prompts_per_step": None, "samples_per_prompt": None}


def seeded_recipe(folder, model, game=GAME, data=(), **tables):
    usual = {
        "tool": [{"type": "environment", "path": "reward.py"}],
        "reward": [{"type": "environment"}],
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 2, "max_response_tokens": 40},
        "data": {"train": None, "max_prompt_tokens": 64, **dict(data)},
    }
    return write_recipe(folder, model, game, **usual | tables)


def seeds(samples):
    return [int(sample.prompt.partition("Seed ")[2].partition(".")[0]) for sample in samples]


def test_groups_get_new_seeds_and_evaluations_the_same_ones_also_after_a_pause(model, tmp_path):
    tables = {"train": {"steps": 2}, "eval": {"max_prompts": 3}, "data": {"system": "Play."}}
    folder = local.stage(seeded_recipe(tmp_path, model, **tables))
    plan = Plan.read(folder.plan)
    assert (plan.rows, plan.eval_rows, plan.steps) == (0, 3, 2)
    assert not [note for note in plan.notes if "no effect" in note]
    first, second = local.attempt(folder, pause_after=1), local.attempt(folder)
    assert (first.state, second.state) == ("paused", "succeeded")

    trained = first.samples(1) + second.samples(2)
    assert [sample.row for sample in trained] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert seeds(trained)[::2] == seeds(trained)[1::2]
    assert len(set(seeds(trained))) == 4 and max(seeds(trained)) < 2**30
    before, after = first.samples(0, eval=True), second.samples(2, eval=True)
    assert seeds(before) == seeds(after) == [2**30, 2**30 + 1, 2**30 + 2]
    assert before[0].prompt == "<s>[system]Play.[user]Seed 1073741824.[assistant]"
    assert "epoch" not in second.metrics[2]


def test_the_algorithm_eval_plays_the_same_seeds_whatever_the_recipes_seed(model, tmp_path):
    result = local.run(seeded_recipe(tmp_path, model, **EVAL_ONLY, eval={"max_prompts": 2}, seed=7))
    assert seeds(result.samples(0, eval=True)) == [2**30, 2**30 + 1]


def test_an_empty_first_observation_is_refused_by_the_check_or_else_fails_the_run(model, tmp_path):
    with refused("tool.0", "observation"):
        local.stage(seeded_recipe(tmp_path, model, GAME.replace('"0."', "None")))
    result = local.run(seeded_recipe(tmp_path, model, GAME.replace("Seed {seed}.", " ")), may_fail=True)
    assert result.state == "failed" and "for seed " in result.end.reason and "empty" in result.end.reason


@pytest.mark.parametrize(
    ("tables", "place"),
    [
        ({"train": {"steps": None, "epochs": 2}}, "train.steps"),
        (EVAL_ONLY, "eval.max_prompts"),
        ({"eval": {"max_prompts": 2**21}}, "eval.max_prompts"),
        (AGENT | {"algorithm": {"type": "rft"}}, "algorithm.prompts_per_round"),
        ({"reward": [{"type": "environment"}, {"type": "math"}]}, "reward.1"),
        ({"eval": {"max_prompts": 2, "group_by": "level"}}, "eval.group_by"),
        ({"algorithm": {"type": "distill"}, "teacher": [{"path": "org/name", "key": "a"}]}, "teacher.0.key"),
        ({"algorithm": {"type": "sft"}}, "data.train"),
        ({"tool": [{"type": "code"}]}, "data.train"),
    ],
)
def test_a_recipe_with_no_data_needs_a_length_and_reads_no_column(tables, place, model, tmp_path):
    with refused(place):
        recipe_file.load(str(seeded_recipe(tmp_path, model, **tables)), [])
