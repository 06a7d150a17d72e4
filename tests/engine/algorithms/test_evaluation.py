"""Runs that only evaluate: pass@k, the majority vote, and figures by column."""

from collections import Counter
from statistics import fmean

import pytest

from rlctl.engine.algorithms.evaluation import majority
from rlctl.rewards.math.reward import normalized_answer
from tests.support import local
from tests.support.pure_rewards import pure
from tests.support.recipes import write_recipe
from tests.support.refusals import refused

VOTING = pure("""
    import zlib

    def compute_score(solution_str, ground_truth, **_):
        answer = zlib.crc32(solution_str.encode()) % 4
        return {"score": answer == ground_truth, "pred": answer if answer < 3 else None}
""")
ROWS = [{"question": f"Q{n}", "answer": n % 3, "meta": {"level": n % 2}, "topic": "=[/b]"} for n in range(10)]


def evaluating(folder, model, rows=ROWS, **eval):
    tables = {"algorithm": {"type": "eval"}, "data": {"train": None, "eval": "rows.jsonl"}, "train": None}
    rollout = {"prompts_per_step": None, "samples_per_prompt": None}
    return write_recipe(
        folder, model, VOTING, rows, eval={"samples_per_prompt": 5} | eval, rollout=rollout, **tables
    )


@pytest.mark.parametrize(
    ("votes", "expected"), [("aab", 1), ("abb", 0), ("abc", 1 / 3), ("aabb", 0.5), ("a  ", 1), ("  ", 0)]
)
def test_the_majority_vote_draws_lots_in_a_tie_and_counts_no_blank(votes, expected):
    assert majority([(vote.strip(), vote == "a") for vote in votes]) == expected


def test_one_number_is_one_vote_however_it_is_spelt():
    halves = r"\boxed{\frac{1}{2}}", "The answer is 0.50.", r"So \boxed{2/4}", r"\boxed{ \dfrac{1}{2} }"
    assert (
        {*map(normalized_answer, halves)},
        normalized_answer("#### 1,000"),
        normalized_answer(r"\boxed{1/0}"),
    ) == ({"1/2"}, "1000", "1/0")


def test_an_evaluation_gives_its_figures_by_column_and_saves_nothing(model, tmp_path):
    result = local.run(evaluating(tmp_path, model, group_by=["meta.level", "topic"]))
    samples, rewards = result.samples(0, eval=True), {}
    exec((tmp_path / "reward.py").read_text(), rewards)
    assert (result.state, list(result.metrics), result.folder.checkpoints.exists()) == (
        "succeeded",
        [0],
        False,
    )

    for prefix, rows in {
        "": range(10),
        "by/topic/=[/b]/": range(10),
        "by/meta.level/1/": range(1, 10, 2),
    }.items():
        groups, won = [[sample for sample in samples if sample.row == row + 1] for row in rows], []
        for row, group in zip(rows, groups, strict=True):
            votes = Counter(rewards["compute_score"](sample.response, 0)["pred"] for sample in group)
            del votes[None]
            winners = [answer for answer in votes if votes[answer] == max(votes.values())]
            won.append(winners.count(row % 3) / max(1, len(winners)))
        expected = {
            "reward": fmean(sample.reward for group in groups for sample in group),
            "pass@5": fmean(any(sample.reward for sample in group) for group in groups),
            "majority@5": fmean(won),
        }
        assert {name: result.metrics[0][f"eval/{prefix}{name}"] for name in expected} == pytest.approx(
            expected
        )
        assert 0 < expected["majority@5"] < expected["pass@5"]
    assert result.metrics[0]["eval/by/meta.level/0/prompts"] == 5


def test_a_column_that_cannot_group_is_refused(model, tmp_path):
    many = [{"question": "Q", "id": n} for n in range(201)]
    for column, rows, place, value in (
        ("id", many, "eval.group_by", 201),
        ("level", ROWS, "line 1", "missing"),
        ("meta", ROWS, "line 1", "number"),
    ):
        with refused(place, repr(column), value):
            local.stage(evaluating(tmp_path, model, rows, group_by=column))


def test_an_answer_may_be_an_integer_of_more_than_64_bits(model, tmp_path):
    code = pure(
        "def compute_score(data_source, solution_str, ground_truth, extra_info): return ground_truth % 7"
    )
    tables = {"algorithm": {"type": "eval"}, "data": {"train": None, "eval": "rows.jsonl"}, "train": None}
    tables["rollout"] = {"prompts_per_step": None, "samples_per_prompt": None}
    result = local.run(write_recipe(tmp_path, model, code, [{"question": "?", "answer": 10**30}], **tables))
    assert result.metrics[0]["eval/reward"] == 1  # 10**6 is 1 modulo 7
