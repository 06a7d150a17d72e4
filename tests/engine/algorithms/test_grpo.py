"""Whole steps of GRPO and its variants, from a recipe, in one process."""

import pytest
import torch

from rlctl.engine.algorithms.reward_errors import TooManyRewardErrors
from rlctl.run import events
from tests.support import local, reference
from tests.support.models import load_plain
from tests.support.pure_rewards import pure
from tests.support.recipes import SHORT, write_recipe
from tests.support.refusals import assert_names, refused

# Rows 1 and 4 (answers 0 and 3) always score the same; the others vary.
SOME_FLAT = pure("""
    import zlib

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return 1.0 if int(ground_truth) % 3 == 0 else zlib.crc32(solution_str.encode()) / 2**32
""")


def plain_surrogate(kind, logprobs, old, advantage, mask):
    ratio = (logprobs - old).exp()
    if kind == "gspo":
        ratio = (((logprobs - old) * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)).exp()
    clipped = ratio.clamp(0.95, 1.1)
    if kind == "cispo":
        return -clipped.detach() * advantage * logprobs
    losses = -torch.minimum(ratio * advantage, clipped * advantage)
    return torch.where(advantage < 0, torch.minimum(losses, -1.2 * advantage), losses).expand_as(mask)


@pytest.mark.parametrize(
    ("kind", "aggregation"), [("clip", "token_mean"), ("gspo", "sequence_mean"), ("cispo", "constant")]
)
def test_two_steps_of_mini_batches_equal_a_plain_training_loop(kind, aggregation, model, tmp_path):
    algorithm = {
        "loss": kind,
        "aggregation": aggregation,
        "clip_low": 0.05,
        "clip_high": 0.1,
        "dual_clip": 1.2,
    }
    algorithm |= {"kl_coef": 0.3, "entropy_coef": 0.02, "estimator": "rloo", "correction": "truncate"}
    train = {"steps": 2, "updates_per_step": 3, "lr": 0.02, "warmup_steps": 2, "weight_decay": 0.1}
    train |= {"eps": 1e-3, "max_grad_norm": 0.2, "micro_batch_tokens": 70}
    result = local.run(
        write_recipe(tmp_path, model, algorithm=algorithm, train=train, rollout={"temperature": 0.8})
    )

    policy, start = load_plain(model), load_plain(model)
    optimizer = torch.optim.AdamW(policy.parameters(), eps=1e-3, weight_decay=0.1)
    for step, lr in ((1, 0.01), (2, 0.02)):
        optimizer.param_groups[0]["lr"], batches, losses = lr, [], []
        for group in (result.samples(step)[first : first + 4] for first in (0, 4, 8)):
            pairs = [(sample.segments[0].tokens, sample.segments[1].tokens) for sample in group]
            rewards = torch.tensor([[sample.reward] for sample in group])
            with torch.no_grad():
                old, anchor = (
                    reference.logprobs_and_entropy(each, pairs, 0.8)[0] for each in (policy, start)
                )
            batches.append((pairs, rewards - (rewards.sum() - rewards) / 3, old, anchor))
        for pairs, advantage, old, anchor in batches:
            logprobs, entropy, mask = reference.logprobs_and_entropy(policy, pairs, 0.8)
            k3 = ((anchor - logprobs).exp() - (anchor - logprobs) - 1).clamp(max=10)
            per_token = plain_surrogate(kind, logprobs, old, advantage, mask) + 0.3 * k3 - 0.02 * entropy
            losses.append(reference.aggregate(per_token, mask, aggregation, limit=12))
            optimizer.zero_grad()
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.2)
            optimizer.step()
        assert result.metrics[step]["loss"] == pytest.approx(sum(losses).item() / 3, abs=1e-4)
        assert result.metrics[step]["logprob_gap/tokens"] == sum(
            sample.response_tokens for sample in result.samples(step)
        )
        assert result.metrics[step]["logprob_gap/max"] < 1e-4

    before, found = dict(start.named_parameters()), result.tensors(2)
    moved = {name: weight - before[name] for name, weight in policy.named_parameters()}
    assert reference.distance({name: found[name] - before[name] for name in found}, moved) < 2e-3
    assert result.metrics[1]["clip_fraction"] + result.metrics[2]["clip_fraction"] > 0


@pytest.mark.parametrize("estimator", ["reinforce", "reinforce++"])
def test_one_sample_per_prompt_learns_with_an_estimator_that_needs_no_group(estimator, model, tmp_path):
    result = local.run(
        write_recipe(tmp_path, model, algorithm={"estimator": estimator}, rollout={"samples_per_prompt": 1})
    )
    assert len({sample.advantage for sample in result.samples(1)}) == 3
    assert result.metrics[1]["grad_norm"] > 0


def test_resampling_replaces_groups_of_equal_reward(model, tmp_path):
    tables = {"algorithm": {"resample_rounds": 5}, "data": {"shuffle": False}, "train": {"steps": 2}}
    result = local.run(write_recipe(tmp_path, model, SOME_FLAT, rollout=SHORT, **tables))
    assert [sample.row for sample in result.samples(1)[::4]] == [1, 2, 3, 4, 5, 6]
    assert [sample.row for sample in result.samples(1)[::4] if sample.advantage is not None] == [2, 3, 5]
    assert result.metrics[2].items() >= {"groups/sampled": 6, "groups/kept": 3, "epoch": 2}.items()


def test_a_step_with_nothing_to_learn_from_ends_and_has_no_gap(model, tmp_path):
    code = "def compute_score(**_):\n    return 1\n"
    result = local.run(
        write_recipe(
            tmp_path,
            model,
            code,
            algorithm={"resample_rounds": 1},
            guard=[{"name": "nothing-trained", "steps": 1}],
        ),
        "train.weight_decay=1",
        "train.steps=2",
        "checkpoint.every_steps=1",
        may_fail=True,
    )
    (fired,) = result.of_kind(events.GuardFired)
    assert (fired.step, fired.guard) == (1, "nothing-trained")
    assert_names(fired.text, "trained_tokens", 1)
    assert_names(result.log, fired.guard, fired.text)
    assert reference.distance(result.tensors(1), dict(load_plain(model).named_parameters())) == 0
    assert (
        result.metrics[1].items()
        >= {"groups/sampled": 6, "groups/kept": 0, "loss": 0, "grad_norm": 0}.items()
    )
    assert "logprob_gap/max" not in result.metrics[1]


def test_rewards_are_summed_by_weight_with_the_length_penalty(model, tmp_path):
    rewards = [
        {"type": "length", "weight": 3.0},
        {"type": "regex", "pattern": ".*", "name": "ended", "finished_only": True},
    ]
    result = local.run(write_recipe(tmp_path, model, reward=rewards, algorithm={"overlong_buffer_tokens": 4}))
    assert {sample.finish for sample in result.samples(1)} == {"stop", "length"}
    for one in result.samples(1):
        length = len(one.segments[1].tokens)
        parts = {"length": -length / 12, "ended": one.finish == "stop", "overlong": -max(0, length - 8) / 4}
        assert one.rewards == pytest.approx({name: float(value) for name, value in parts.items()})
        assert one.reward == pytest.approx(3 * parts["length"] + parts["ended"] + parts["overlong"])
    assert result.metrics[1]["truncated_fraction"] == pytest.approx(
        1 - result.metrics[1]["reward/parts/ended"]
    )


@pytest.mark.parametrize("failure", ["None", "float('nan')"])
def test_a_failed_reward_is_counted_apart_and_its_group_still_learns(failure, model, tmp_path):
    code = f"""
        import itertools
        rewards = itertools.cycle([1, 0, {failure}, 1])

        def compute_score(**_):
            return next(rewards)
    """
    result = local.run(write_recipe(tmp_path, model, code, rollout={"prompts_per_step": 1}), may_fail=True)
    third = 3**-0.5
    found = sorted((sample.reward, sample.advantage) for sample in result.samples(1) if not sample.error)
    assert [advantage for _, advantage in found] == pytest.approx([-2 * third, third, third], abs=1e-5)
    assert [(sample.reward, sample.advantage) for sample in result.samples(1) if sample.error] == [
        (None, None)
    ]
    assert (result.metrics[1]["reward/errors"], result.metrics[1]["reward/mean"]) == (1, pytest.approx(2 / 3))
    assert 0 < result.metrics[1]["grad_norm"] < float("inf")
    (warning,) = (log for log in result.of_kind(events.Log) if log.level == "warning")
    assert_names(warning.text, 1, 4, *(sample.error for sample in result.samples(1) if sample.error))


def test_a_run_that_has_diverged_fails(model, tmp_path):
    code = "import itertools\ncalls = itertools.count()\ncompute_score = lambda **_: next(calls) % 3"
    result = local.run(write_recipe(tmp_path, model, code, rollout=SHORT, train={"steps": 9, "lr": 1e30}))
    assert (result.state, result.end.cause) == ("failed", "guard")
    assert_names(result.end.reason, "diverged", "skipped_updates")
    assert all(weight.isfinite().all() for weight in result.tensors(max(result.metrics)).values())


def test_a_reward_that_always_raises_stops_the_run(model, tmp_path):
    code = "compute_score = lambda solution_str, ground_truth, **_: 1 / (solution_str == ground_truth)"
    with refused(("reward", "step 1"), 12, "ZeroDivisionError", kind=TooManyRewardErrors):
        local.run(write_recipe(tmp_path, model, code))


def test_evaluation_gives_pass_at_k_and_does_not_disturb_training(model, tmp_path):
    recipe = write_recipe(tmp_path, model, rollout=SHORT, train={"steps": 3}, data={"eval": "rows.jsonl"})
    settings = "eval.every_steps=2", "eval.samples_per_prompt=3", "eval.pass_score=0.8", "eval.max_prompts=5"
    result, without = local.run(recipe, *settings), local.run(recipe, "data.eval=[]")
    assert [step for step, values in result.metrics.items() if "eval/reward" in values] == [0, 2, 3]
    passed = (
        torch.tensor([sample.reward >= 0.8 for sample in result.samples(2, eval=True)]).view(5, 3).float()
    )
    assert result.metrics[2]["eval/pass@1"] == pytest.approx(passed.mean().item())
    assert result.metrics[2]["eval/pass@3"] == pytest.approx(passed.amax(1).mean().item())
    assert (
        result.metrics[2]["eval/pass@1"]
        < result.metrics[2]["eval/pass@2"]
        <= result.metrics[2]["eval/pass@3"]
    )
    assert reference.distance(result.tensors(3), without.tensors(3)) == 0


def test_greedy_evaluation_gives_the_same_completion_each_time(model, tmp_path):
    tables = {"data": {"eval": "rows.jsonl"}, "eval": {"temperature": 0.0, "samples_per_prompt": 2}}
    completions = [
        sample.segments[1].tokens
        for sample in local.run(write_recipe(tmp_path, model, **tables)).samples(0, eval=True)
    ]
    assert completions[::2] == completions[1::2]


def test_each_epoch_has_every_row_once_in_a_new_order(model, tmp_path):
    result = local.run(
        write_recipe(
            tmp_path, model, train={"steps": None, "epochs": 2}, rollout=SHORT | {"prompts_per_step": 4}
        )
    )
    rows = [sample.row for step in (1, 2, 3) for sample in result.samples(step)[::4]]
    assert list(result.metrics) == [1, 2, 3]
    assert sorted(rows[:6]) == sorted(rows[6:]) == [1, 2, 3, 4, 5, 6]
    assert rows[:6] != rows[6:]
