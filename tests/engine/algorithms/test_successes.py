"""Which completions count as a success, for rejection sampling and for self-distillation."""

import json

import pytest

from rlctl.config.algorithms.rft import RftSettings
from rlctl.config.load import recipe_file
from rlctl.config.validate.notes import recipe_notes
from rlctl.engine.algorithms.rft.selection import Candidate, Selector
from rlctl.engine.algorithms.success import pass_mark
from rlctl.errors import RlctlError
from tests.support import local
from tests.support.pure_rewards import pure
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused

# A third of the completions are right. The others get partial credit.
ONE_IN_THREE = pure("""
    import zlib

    def compute_score(solution_str, **_):
        return 0.2 if zlib.crc32(solution_str.encode()) % 3 else 1.0
""")
ANSWER = {"type": "python", "path": "reward.py"}
FORMAT = {"type": "regex", "name": "format", "pattern": ".", "weight": 0.1}
JUDGE = {"type": "judge", "url": "http://127.0.0.1:9/v1", "model": "judge"}
RFT = {"type": "rft", "rounds": 1, "keep_per_prompt": 99}


def selected(result):
    return [sample for sample in result.samples(1) if sample.selection == "selected"]


def test_a_format_reward_beside_math_does_not_make_a_wrong_answer_right(model, tmp_path):
    rows = [{"question": f"{number}", "answer": "123456"} for number in range(3)]
    recipe = write_recipe(tmp_path, model, rows=rows, algorithm=RFT, reward=[{"type": "math"}, FORMAT])
    with refused("round 1", kind=RlctlError) as stop:
        local.run(recipe)
    assert_names(stop.value.cause, "math", "wrong", 1)


@pytest.mark.parametrize("rewards", [[ANSWER, FORMAT], [FORMAT, ANSWER | {"weight": 0.5}]])
def test_exactly_the_right_and_finished_completions_are_selected(rewards, model, tmp_path):
    tables = {"algorithm": RFT, "reward": rewards, "rollout": {"samples_per_prompt": 8}}
    result = local.run(write_recipe(tmp_path, model, ONE_IN_THREE, **tables))
    kinds = {(sample.rewards["python"], sample.finish, sample.selection) for sample in result.samples(1)}
    assert {kind for kind in kinds if kind[2] != "duplicate"} == {
        (1.0, "stop", "selected"),
        (0.2, "stop", "wrong"),
        (1.0, "length", "truncated"),
        (0.2, "length", "truncated"),
    }
    rows = (result.folder.rounds / "round-1.jsonl").read_text().split("\n")[:-1]
    assert {json.loads(row)["finish"] for row in rows} == {"stop"}


def test_a_round_of_truncated_completions_names_the_limit_and_can_be_kept(model, tmp_path):
    tables = {"algorithm": RFT, "rollout": {"max_response_tokens": 1, "temperature": 0.001}}
    recipe = write_recipe(tmp_path, model, pure("compute_score = lambda **_: 1"), **tables)
    with refused("round 1", 24, "truncated", kind=RlctlError) as stop:
        local.run(recipe)
    assert "rollout.max_response_tokens" in stop.value.fix
    kept = selected(local.run(recipe, "algorithm.keep_truncated=true"))
    assert {sample.finish for sample in kept} == {"length"}


def test_of_two_python_rewards_the_one_with_the_larger_weight_decides(tmp_path):
    rewards = [ANSWER | {"name": "format", "weight": 0.1}, ANSWER]
    assert verdicts(tmp_path, rewards, [(1, 0), (0, 1)]) == "wrong selected"


def verdicts(tmp_path, rewards, scores, *overrides):
    """Of one prompt's finished completions. Each has a score from each reward."""
    path = write_recipe(tmp_path, "org/model", algorithm={"type": "rft"}, reward=rewards)
    recipe = recipe_file.load(str(path), overrides)
    mark, group = pass_mark(recipe, recipe.algorithm.process_reward_name(recipe)), []
    for index, row in enumerate(scores):
        total = sum(reward.weight * score for reward, score in zip(recipe.reward, row, strict=True))
        deciding = row[recipe.reward_names.index(mark.reward)] if mark else None
        group.append(Candidate(str(index), total, None, deciding=deciding))
    return " ".join(Selector(recipe.algorithm, 1, mark)(group))


@pytest.mark.parametrize(
    ("rewards", "scores", "expected"),
    [
        ([{"type": "code"}], [[1], [0.9], [0]], "selected wrong wrong"),
        ([{"type": "math"}, {"type": "length"}], [[1, -1], [0, 0]], "selected wrong"),
        ([JUDGE, {"type": "math"}], [[0.4, 1], [1, 0]], "selected wrong"),
        ([{"type": "math", "weight": 0.0}, JUDGE], [[0, 0.9], [1, 0.2]], "selected wrong"),
        ([JUDGE, FORMAT], [[0.9, 0], [0.7, 1], [0.5, 1], [0.1, 1]], "selected selected wrong wrong"),
        ([JUDGE], [[0.3], [0.1]], "wrong wrong"),
        ([{"type": "classifier", "path": "org/rm", "label": "good"}], [[0.98], [0.2]], "selected wrong"),
        ([{"type": "classifier", "path": "org/rm"}], [[-3], [-4], [-9]], "selected selected wrong"),
        ([{"type": "classifier", "path": "org/rm"}], [[9], [4], [3]], "selected wrong wrong"),
        ([{"type": "classifier", "path": "org/rm"}], [[0.1]] * 3, "selected selected selected"),
        (
            [{"type": "classifier", "path": "org/rm", "label": "toxic", "weight": -1.0}],
            [[0.9], [0.1]],
            "wrong selected",
        ),
    ],
)
def test_each_kind_of_reward_has_its_own_notion_of_right(rewards, scores, expected, tmp_path):
    assert verdicts(tmp_path, rewards, scores) == expected


@pytest.mark.parametrize("override", ["eval.pass_score=0.8", "algorithm.outcome_threshold=0.75"])
def test_a_stated_mark_is_honoured(override, tmp_path):
    assert verdicts(tmp_path, [JUDGE], [[0.8], [0.7]], override) == "selected wrong"
    assert recipe_notes(recipe_file.load(str(tmp_path / "recipe.toml"), [override])) == []


def test_dpo_never_rejects_a_truncated_completion():
    group = [Candidate("a", 1, None), Candidate("b", 0, None), Candidate("c", -1, None, truncated=True)]
    select = Selector(RftSettings(type="rft", method="dpo", outcome_threshold=0.5), 1)
    assert select(group) == ["selected", "rejected", "truncated"]


@pytest.mark.parametrize(
    "rewards", [[ANSWER, FORMAT | {"weight": 0.9}], [ANSWER | {"weight": 0.5}, {"type": "length"}]]
)
def test_self_distillation_shows_only_a_right_and_finished_peer(rewards, model, tmp_path):
    tables = {"algorithm": {"type": "sdpo"}, "reward": rewards, "rollout": {"prompts_per_step": 6}}
    result = local.run(write_recipe(tmp_path, model, ONE_IN_THREE, **tables))
    samples = result.samples(1)
    right = [sample for sample in samples if sample.rewards["python"] == 1 and sample.response.strip()]

    def share_with_a_peer(peers):
        shown = [
            any(peer.group == sample.group and peer is not sample for peer in peers) for sample in samples
        ]
        return sum(shown) / len(samples)

    finished = [sample for sample in right if sample.finish == "stop"]
    assert 0 < result.metrics[1]["sdpo/solution"] == share_with_a_peer(finished) < share_with_a_peer(right)
