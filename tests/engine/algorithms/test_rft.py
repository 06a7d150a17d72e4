"""Rejection sampling: what is selected, what each round starts from, and what is never sampled twice."""

import json
from collections import Counter

import pytest
import torch

from rlctl.config.algorithms.rft import RftSettings
from rlctl.engine.algorithms.rft.selection import Candidate, Selector
from rlctl.errors import RlctlError
from rlctl.run import events
from rlctl.run.edits import RequestedEdits
from tests.support import local, reference
from tests.support.algorithms import NO_ROLLOUT, ROWS, recipe_of
from tests.support.models import load_plain
from tests.support.pure_rewards import pure
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance, distributions
from tests.support.refusals import assert_names, refused

# Ranks, as 10 x outcome + process after scaling: 5 + 1, 10 + 0.875, 0 + 0.5, 10 + 0.875, 10 + 0.625, 0 + 0.
GROUP = [("a", 1, 0.9), ("b", 2, 0.8), ("c", 0, 0.5), ("b ", 2, 0.8), ("d", 2, 0.6), ("e", 0, 0.1)]


@pytest.mark.parametrize(
    ("settings", "round", "expected"),
    [
        ({}, 1, "selected selected wrong duplicate selected wrong"),
        ({"keep_per_prompt": 2}, 1, "outranked selected wrong duplicate selected wrong"),
        ({"process_threshold": [0.6, 0.8]}, 1, "selected selected wrong duplicate doubtful wrong"),
        ({"process_threshold": [0.6, 0.8]}, 3, "selected doubtful wrong doubtful doubtful wrong"),
        ({"outcome_threshold": 1}, 1, "wrong selected wrong duplicate selected wrong"),
        ({"max_solve_rate": 0.6}, 1, "easy easy wrong easy easy wrong"),
        (
            {"max_solve_rate": 0.7, "keep_per_prompt": 1},
            1,
            "outranked selected wrong duplicate outranked wrong",
        ),
        ({"method": "dpo"}, 1, "selected selected wrong duplicate selected rejected"),
        (
            {"method": "dpo", "outcome_threshold": -1},
            1,
            "unpaired unpaired unpaired duplicate unpaired unpaired",
        ),
    ],
)
def test_selection(settings, round, expected):
    select = Selector(RftSettings(type="rft", **{"outcome_threshold": 0} | settings), round)
    group = [*(Candidate(*item) for item in GROUP), Candidate("f", 9, 9, failed=True)]
    assert select(group) == [*expected.split(), "failed"]


def test_a_text_that_was_judged_right_is_never_the_rejected_one():
    group = [Candidate("a", 1, None), Candidate("b", 0, None), Candidate("a", -1, None)]
    select = Selector(RftSettings(type="rft", method="dpo", outcome_threshold=0), 1)
    assert select(group) == ["selected", "rejected", "wrong"]


def rows_of(result, round):
    return list(map(json.loads, (result.folder.rounds / f"round-{round}.jsonl").read_text().split("\n")[:-1]))


def first_steps(result):
    return [event.step for event in result.of_kind(events.Round) if event.phase == "sample"]


class Requests:
    """Counts the completions that are asked of the samplers."""

    count = 0

    def __call__(self, method, *arguments):
        self.count += len(arguments[0]) if method == "sample" else 0


def sampled_from(model, samples):
    pairs = reference.pairs_of(samples)
    expected = reference.chosen(distributions(model, pairs), pairs)
    return torch.allclose(reference.array(samples, "sampler_logprob"), expected, atol=1e-4)


@pytest.mark.parametrize("accelerator", local.ACCELERATORS)
@pytest.mark.parametrize("name", ["rft", "rft-dpo"])
def test_rounds_leave_their_selection_as_data_that_trains_again(name, accelerator, model, model_of, tmp_path):
    tables = {"data": {"system": "Be brief."}, "resources": {"accelerator": accelerator}}
    result = local.run(recipe_of(name, tmp_path, model_of, **tables), "algorithm.keep_per_prompt=2")
    firsts, last = first_steps(result), max(result.metrics)
    assert (result.state, len(firsts), result.of_kind(events.Round)[-1].steps) == ("succeeded", 2, last)
    assert [step for step, values in result.metrics.items() if "eval/reward" in values] == [
        0,
        firsts[1] - 1,
        last,
    ]
    for round, (first, end) in enumerate(zip(firsts, [firsts[1], last + 1], strict=True), 1):
        samples, rows, metrics = result.samples(first), rows_of(result, round), result.metrics[first]
        selected = [sample for sample in samples if sample.selection == "selected"]
        assert (
            min(item.reward for item in selected) > 0.5
            and max(Counter(item.row for item in selected).values()) == 2
        )
        assert (len(samples), metrics["selection/examples"], end - first) == (
            24,
            len(rows),
            -(-len(rows) // 3),
        )
        assert [result.metrics[step]["lr"] for step in (first, end - 1)] == pytest.approx(
            [1e-3, 1e-3 / (end - first)]
        )
        for row, one in zip(rows, selected, strict=True):
            texts = [message["content"] for message in row.get("messages") or row["prompt"] + row["chosen"]]
            assert texts == ["Be brief.", ROWS[one.row - 1]["question"], one.response]
            if name == "rft-dpo":
                worst = min(
                    (other for other in samples if other.row == one.row), key=lambda other: other.reward
                )
                assert (row["rejected"][0]["content"], worst.selection) == (worst.response, "rejected")
    usable = [
        row
        for row in rows
        if all(m["content"].strip() for part in row.values() if type(part) is list for m in part)
    ]
    kind = {"type": "sft" if name == "rft" else "dpo"}
    again = write_recipe(
        tmp_path / "again", model, rows=usable, algorithm=kind, rollout=NO_ROLLOUT, reward=None
    )
    assert local.plan_of(again).rows == len(usable) > 3


@pytest.mark.parametrize("start", ["last", "first", "best"])
def test_a_round_samples_and_trains_the_model_that_was_asked_for(start, model, model_of, tmp_path):
    # 6 held-out completions, then 24 a round: the evaluation after round 1 is the best.
    code = """
        import itertools, zlib
        calls = itertools.count()
        def compute_score(solution_str, **_):
            return (30 <= next(calls) < 36) * 5 + zlib.crc32(solution_str.encode()) % 100 / 100
    """
    algorithm = {"type": "rft", "rounds": 3, "outcome_threshold": 0.5, "continue_from": start}
    algorithm["keep_truncated"] = True
    train = GRADIENT_IN_CHECKPOINT | {"steps": None, "batch_size": 99, "lr": 0.01}
    tables = {
        "algorithm": algorithm,
        "train": train,
        "data": {"eval": "rows.jsonl"},
        "checkpoint": {"keep": 9},
        "rollout": SHORT,
    }
    result = local.run(write_recipe(tmp_path, model, code, **tables))

    models = [load_plain(model), *(reference.with_weights(model, result.tensors(step)) for step in (1, 2))]
    sampler, trained = {"last": (2, 2), "first": (2, 0), "best": (1, 1)}[start]
    assert [sampled_from(item, result.samples(3)) for item in models] == [
        index == sampler for index in range(3)
    ]
    pairs = reference.pairs_of(sample for sample in result.samples(3) if sample.selection == "selected")
    loss = -reference.chosen(distributions(models[trained], pairs), pairs).mean()
    assert distance(result.tensors(3, "exp_avg"), reference.gradients(models[trained], loss)) < 1e-4
    assert {count.item() for count in result.tensors(3, "step").values()} == {1}


def test_each_rounds_dpo_reference_is_the_model_that_it_starts_from(model_of, tmp_path):
    result = local.run(
        recipe_of("rft-dpo", tmp_path, model_of, rollout=SHORT),
        "algorithm.continue_from=last",
        "train.batch_size=1",
    )
    for first in first_steps(result):
        assert abs(result.metrics[first]["dpo/margin"]) < 1e-5 < abs(result.metrics[first + 1]["dpo/margin"])


def test_samples_can_come_from_each_rows_teacher(model_of, tmp_path):
    samples = local.run(recipe_of("rft-teacher", tmp_path, model_of, rollout=SHORT)).samples(1)
    for key, architecture in (("a", "llama"), ("b", "gpt2")):
        own = [sample for sample in samples if ROWS[sample.row - 1]["data_source"] == key]
        assert len(own) == 12 and sampled_from(load_plain(model_of(architecture)), own)


@pytest.mark.parametrize(("use", "rows"), [("mix", 12), ("compete", 6)])
def test_a_rows_own_completion_is_mixed_in_or_competes(use, rows, model, tmp_path):
    code = pure(
        "compute_score = lambda solution_str, ground_truth, **_: 1 + (solution_str == ground_truth == '3')"
    )
    algorithm = {"type": "rft", "rounds": 1, "keep_per_prompt": 1, "original_replies": use}
    result = local.run(write_recipe(tmp_path, model, code, algorithm=algorithm))
    own = sorted(row["messages"][-1]["content"] for row in rows_of(result, 1) if row["finish"] == "data")
    assert (len(rows_of(result, 1)), own) == (rows, list("012345") if use == "mix" else ["3"])
    assert result.metrics[1]["reward/mean"] == 1


def test_a_round_that_selects_nothing_says_why_and_a_new_threshold_samples_nothing(model_of, tmp_path):
    rewards = [{"type": "length", "weight": -1.0}, {"type": "python", "path": "reward.py", "name": "steps"}]
    algorithm = {"process_reward": "steps", "outcome_threshold": 0, "process_threshold": [0.1, 2]}
    recipe = recipe_of("rft", tmp_path, model_of, algorithm=algorithm, reward=rewards, rollout=SHORT)
    expected, folder = local.run(recipe, "algorithm.process_threshold=[0.1, 0.4]"), local.stage(recipe)
    scores = sorted(sample.rewards["steps"] for sample in expected.samples(first_steps(expected)[1]))
    with refused("round 2", kind=RlctlError) as stop:
        local.attempt(folder)
    assert_names(stop.value.cause, 24, "doubtful", 2, f"{scores[0]:g}", f"{scores[-1]:g}")
    assert_names(stop.value.fix, "algorithm.process_threshold")

    RequestedEdits(edits=[events.Edit(0, {"algorithm.process_threshold": [0.4]}, "me", 1)]).write(
        folder.requested_edits
    )
    resumed = local.attempt(folder, before_call=(requests := Requests()))
    assert (requests.count, resumed.metrics[min(resumed.metrics)]["selection/cached"]) == (
        6,
        24,
    )  # 6 held out
    assert distance(resumed.tensors(max(resumed.metrics)), expected.tensors(max(expected.metrics))) == 0


def test_a_shared_cache_serves_only_the_same_model_settings_and_reward(model_of, tmp_path):
    tables = {"data": {"eval": None}, "rollout": {"max_response_tokens": 2}, "train": {"batch_size": 6}}
    recipe = recipe_of("rft", tmp_path, model_of, algorithm={"rounds": 1, "cache": "cache"}, **tables)

    def sampled(*overrides):
        result = local.attempt(local.stage(recipe, *overrides), before_call=(requests := Requests()))
        return requests.count, result.metrics[1]["reward/mean"]

    count, reward = sampled()
    assert (count, sampled("algorithm.outcome_threshold=0.2", "train.lr=0.1")) == (24, (0, reward))
    changes = "seed=2", "rollout.temperature=0.9", "rollout.max_response_tokens=3", "data.system=S"
    for change in (*changes, f"model.path={model_of('qwen2')}"):
        assert sampled(change)[0] == 24, change
    (tmp_path / "reward.py").write_text(pure("compute_score = lambda **_: 7"))
    assert sampled() == (0, 7)
    for file in (tmp_path / "cache").iterdir():
        file.write_bytes(file.read_bytes()[:-1] + b"!")
    assert sampled() == (24, 7)


def test_a_pause_does_not_wait_for_the_end_of_sampling(model_of, tmp_path):
    recipe = recipe_of("rft", tmp_path, model_of, algorithm={"rounds": 1}, data={"eval": None}, rollout=SHORT)
    expected, folder, requests = local.run(recipe), local.stage(recipe), Requests()
    paused = local.attempt(folder, pause_after=2, before_call=requests)
    assert (paused.state, paused.metrics, requests.count) == ("paused", {}, 12)
    resumed = local.attempt(folder, before_call=requests)
    assert requests.count == 24 and resumed.samples(1) == expected.samples(1)


def test_train_steps_ends_the_rounds_early(model_of, tmp_path):
    result = local.run(recipe_of("rft", tmp_path, model_of), "train.steps=1", "train.batch_size=1")
    assert (result.state, list(result.metrics), result.of_kind(events.Round)[-1].steps) == (
        "succeeded",
        [0, 1],
        1,
    )


def test_a_cache_that_cannot_be_written_is_refused(model_of, tmp_path):
    with refused("algorithm.cache", tmp_path / "rows.jsonl"):
        local.stage(recipe_of("rft", tmp_path, model_of, algorithm={"cache": "rows.jsonl/cache"}))
