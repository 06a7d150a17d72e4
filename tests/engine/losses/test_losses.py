"""Advantages and losses against numbers worked on paper."""

import math

import pytest
import torch

from rlctl.config.algorithms.grpo import GrpoSettings
from rlctl.config.schema.sampling import Sampling
from rlctl.config.schema.train import Train
from rlctl.engine.algorithms.evaluation import pass_at
from rlctl.engine.algorithms.logprob_gap import logprob_gap
from rlctl.engine.algorithms.schedule import learning_rate
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.losses.advantages import advantages, overlong_penalty, token_weights
from rlctl.engine.losses.policy import PolicyLoss, kl
from rlctl.run.events import Segment


def loss_and_gradient(ratios, advantage, sequence=None, arrays=(), **settings):
    """Every token has weight 1, and log-probability -1."""
    logprobs = torch.full((len(ratios),), -1.0, requires_grad=True)
    given = {
        "old_logprob": -1 - torch.tensor(ratios).log(),
        "sampler_logprob": -1 - torch.tensor(ratios).log(),
        "advantage": torch.tensor(advantage),
        "weight": torch.ones(len(ratios)),
        "sequence": torch.tensor(sequence or range(len(ratios))),
    } | {name: torch.tensor(values) for name, values in dict(arrays).items()}
    terms = PolicyLoss(GrpoSettings(**settings), Sampling())(logprobs, torch.full((len(ratios),), 3.0), given)
    terms["loss"].backward()
    return pytest.approx(terms["loss"].item(), abs=1e-5), pytest.approx(logprobs.grad.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("grpo", [1.5, -0.5, -0.5, -0.5]),
        ("dr_grpo", [0.75, -0.25, -0.25, -0.25]),
        ("rloo", [1, -1 / 3, -1 / 3, -1 / 3]),
        ("reinforce", [1, 0, 0, 0]),
        # Three tokens of 1 and six of 0: the mean is 1/3, and the deviation 1/2.
        ("reinforce++", [4 / 3, -2 / 3, -2 / 3, -2 / 3]),
    ],
)
def test_advantages(estimator, expected):
    found = advantages_of(estimator, [[(1.0, 3), (0.0, 1), (0.0, 2), (0.0, 3)]])
    assert found == pytest.approx(expected, abs=1e-5)


def advantages_of(estimator, groups):
    """Of completions given as (reward, length). All of a completion's tokens have the same."""
    rewards = [
        [torch.tensor([0] * (n - 1) + [r], dtype=torch.float64) for r, n in sample] for sample in groups
    ]
    return [completion.unique().item() for completion in advantages(estimator, rewards)]


@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "rloo", "reinforce++"])
@pytest.mark.parametrize("size", [1, 3])
def test_equal_rewards_have_an_advantage_of_exactly_zero(estimator, size):
    assert advantages_of(estimator, [[(0.1, 1)] * size]) == [0] * size


def test_reinforce_plus_plus_compares_across_prompts():
    assert advantages_of("reinforce++", [[(1.0, 1)], [(3.0, 1)]]) == pytest.approx([-(0.5**0.5), 0.5**0.5])


def test_reinforce_plus_plus_gives_a_token_only_what_comes_from_it_on():
    (found,) = advantages("reinforce++", [[torch.tensor([-2.0, -2.0, 5.0])]])  # to go: 1, 3 and 5
    assert found.tolist() == pytest.approx([-1, 0, 1])


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token_mean", [1 / 4] * 2),
        ("sequence_mean", [1 / 2, 1 / 6]),
        ("sequence_sum", [1 / 2] * 2),
        ("constant", [1 / 20] * 2),
    ],
)
def test_aggregations(aggregation, expected):
    assert token_weights(aggregation, [1, 3], max_tokens=10) == expected


def test_the_clip_is_asymmetric_and_stops_the_gradient_only_in_the_direction_of_gain():
    found = loss_and_gradient([1.25, 1.5, 0.5, 0.5, 1.5], [1.0, 1, 1, -1, -1], clip_low=0.2, clip_high=0.28)
    assert found == (-1.25 - 1.28 - 0.5 + 0.8 + 1.5, [-1.25, 0, -0.5, 0, 1.5])


def test_the_dual_clip_caps_a_large_ratio_with_a_negative_advantage():
    assert loss_and_gradient([5.0, 2.0], [-2.0, -2.0]) == (10 + 4, [10, 4])
    assert loss_and_gradient([5.0, 2.0, 5.0], [-2.0, -2.0, 1.0], dual_clip=3.0) == (6 + 4 - 1.2, [0, 4, 0])


def test_gspo_clips_whole_sequences_by_their_mean_ratio():
    # The geometric means are 1.1, which is inside the clip, and 2, which is not.
    found = loss_and_gradient([2.42, 0.5, 4.0, 1.0], [1.0] * 4, [0, 0, 1, 1], loss="gspo", clip_high=0.2)
    assert found == (-2 * 1.1 - 2 * 1.2, [-1.1, -1.1, 0, 0])


def test_cispo_clips_the_weight_and_keeps_the_gradient():
    assert loss_and_gradient([3.0, 0.9], [2.0, -1.0], loss="cispo") == (1.2 * 2 - 0.9, [-2.4, 0.9])


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("k1", [0.5, -30]), ("abs", [0.5, 30]), ("k2", [0.125, 450]), ("k3", [0.106531, 10])],
)
def test_kl_estimators(estimator, expected):
    assert kl(estimator, torch.tensor([0.5, -30])).tolist() == pytest.approx(expected, abs=1e-6)


def test_kl_is_added_and_entropy_subtracted():
    settings = {"kl_coef": 0.1, "kl_estimator": "k2", "entropy_coef": 0.01}
    assert loss_and_gradient([1.0], [0.0], arrays={"reference_logprob": [-3.0]}, **settings) == (
        0.2 - 0.03,
        [0.2],
    )


@pytest.mark.parametrize(
    ("correction", "level", "weights"),
    [
        ("truncate", "token", [1.5, 2, 0.25]),
        ("mask", "token", [1.5, 0, 0]),
        ("truncate", "sequence", [1.5, 0.75, 0.75]),
        ("mask", "sequence", [1.5, 0.75, 0.75]),
    ],
)
def test_sampler_correction(correction, level, weights):
    arrays = {"sampler_logprob": [-1 - math.log(ratio) for ratio in (1.5, 3, 0.25)]}
    found = loss_and_gradient(
        [1.0] * 3, [-1.0] * 3, [0, 1, 1], arrays, correction=correction, correction_level=level
    )
    assert found == (sum(weights), weights)


def test_the_length_penalty_grows_over_the_buffer():
    assert [overlong_penalty(length, 100, 20) for length in (10, 80, 85, 100)] == [0, 0, -0.25, -1]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.7, 0.4]),
        ("cosine", [0.5, 1, 1, 0.775, 0.325]),
    ],
)
def test_learning_rate_schedules(schedule, expected):
    settings = Train(lr=1.0, min_lr=0.1, warmup_steps=2, schedule=schedule)
    assert [learning_rate(settings, step, 5) for step in range(1, 6)] == pytest.approx(expected)


def test_pass_at_k():
    assert [pass_at(k, samples=4, passed=1) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert pass_at(2, samples=4, passed=0) == 0


def test_the_gap_keeps_a_nan_and_is_absent_with_no_tokens():
    one = Trajectory(Key(1, "train", 1), [Segment("prompt", [1]), Segment("model", [2, 3])], "stop")
    gap = logprob_gap([one.with_arrays(sampler_logprob=-1)], [torch.tensor([-1, math.nan]).numpy()])
    assert math.isnan(gap["logprob_gap/max"])
    assert logprob_gap([], []) == {}
