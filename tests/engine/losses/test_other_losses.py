"""The losses beyond the policy gradient, against numbers worked on paper and numbers recorded from TRL."""

import math

import pytest
import torch

from rlctl.config.algorithms.sdpo import SdpoSettings
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.losses.advantages import gae
from rlctl.engine.losses.distillation import SdpoLoss
from rlctl.engine.losses.divergences import Jsd, TopKl
from rlctl.engine.losses.supervised import DpoLoss, ValueLoss


@pytest.mark.parametrize(
    ("alpha", "loss", "gradient"),
    [
        (0, 2.457247, [-0.122988, 0.020452]),
        (0.1, 0.153947, [-0.006920, -0.000097]),
        (0.5, 0.331385, [-0.009757, -0.006854]),
        (0.9, 0.124732, [-0.002732, -0.004696]),
        (1, 1.519978, [-0.029616, -0.062980]),
    ],
)
def test_jsd_equals_trls(alpha, loss, gradient):
    """Recorded from `GKDTrainer.generalized_jsd_loss` of TRL 1.20.0, whose `beta` is alpha."""
    own = (3 * torch.arange(24.0).sin()).view(4, 6).requires_grad_()
    teacher = (2 * (0.7 * torch.arange(24.0)).cos()).view(4, 6)
    (found := Jsd(alpha)(own.log_softmax(1), teacher.log_softmax(1)).mean()).backward()
    assert [found.item(), *own.grad[0, :2].tolist()] == pytest.approx([loss, *gradient], abs=2e-6)


def test_dpo_equals_trls():
    """Recorded from `DPOTrainer._compute_loss` of TRL 1.20.0. Its rows are the chosen, then the rejected."""
    own = (-1 - torch.arange(12.0).sin()).view(4, 3).requires_grad_()
    reference = (-1 - (2 * torch.arange(12.0)).cos()).view(4, 3)
    mask, pairs = torch.tensor([[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1, 1]]).bool(), [0, 2, 1, 3]
    arrays = {"reference_logprob": reference[pairs][mask[pairs]], "sequence": mask[pairs].nonzero()[:, 0]}
    sums = DpoLoss(0.3, 2)(own[pairs][mask[pairs]], None, arrays)
    sums["loss"].backward()
    expected = {"loss": 0.936666, "dpo/accuracy": 0, "dpo/margin": -0.420729}
    expected |= {"dpo/chosen": -0.150226, "dpo/rejected": 0.270503}
    assert {name: value.item() for name, value in sums.items()} == pytest.approx(expected, abs=2e-6)
    assert own.grad[:, 0].tolist() == pytest.approx([-0.101124, -0.079285, 0.101124, 0.079285], abs=2e-6)


OWN, TEACHER = torch.tensor([[0.5, 0.3, 0.199, 0.001]]).log(), torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()


def test_the_top_k_kl_takes_the_teachers_tokens_with_a_floor():
    expected = 0.4 * (math.log(0.4) + 5) + 0.3 * math.log(0.3 / 0.199)
    assert TopKl(2, -5)(OWN, TEACHER).item() == pytest.approx(expected)


def test_the_cut_jsd_takes_the_models_tokens_and_a_bucket_for_the_rest():
    expected = 0.5 * math.log(5) + 0.3 * math.log(1.5) + 0.2 * math.log(0.2 / 0.7)
    assert Jsd(1, top_k=2)(OWN, TEACHER).item() == pytest.approx(expected)


def test_a_rest_too_small_to_subtract_keeps_the_gradient_finite():
    logits = torch.tensor([[90.0, 0, -90, -90]], requires_grad=True)
    (found := Jsd(0, top_k=2)(logits.log_softmax(1), TEACHER)).backward()
    assert found.item() == pytest.approx(
        0.1 * math.log(0.1) + 0.2 * (math.log(0.2) + 90) + 0.7 * (math.log(0.35) + 180)
    )
    assert logits.grad[0].tolist() == pytest.approx([0.9, -0.2, -0.35, -0.35], abs=1e-4)


def test_self_distillation_weighs_by_a_capped_ratio_that_has_no_gradient():
    logprobs, divergence = torch.zeros(2, requires_grad=True), torch.tensor([1.0, 10.0], requires_grad=True)
    arrays = {
        "old_logprob": -torch.tensor([0.5, 3.0]).log(),
        "sampler_logprob": -torch.tensor([0.5, 3.0]).log(),
        "weight": torch.full((2,), 0.5),
        "divergence": divergence,
    }
    (loss := SdpoLoss(SdpoSettings(type="sdpo"), Sampling())(logprobs, None, arrays)["loss"]).backward()
    assert (loss.item(), divergence.grad.tolist(), logprobs.grad) == (10.25, [0.25, 1], None)


def test_gae():
    # The errors are 0 + 0.5 x 4 - 1 = 1, then 0 + 0.5 x 2 - 4 = -3, then 6 - 2 = 4. A quarter carries back.
    assert gae(torch.tensor([0.0, 0, 6]), torch.tensor([1.0, 4, 2]), 0.5, 0.5).tolist() == [0.5, -2, 4]


def test_the_value_loss_is_the_worse_of_the_free_and_the_clipped():
    values = torch.tensor([0.25, 1.5, -1.0], requires_grad=True)
    arrays = {"value": torch.zeros(3), "return": torch.full((3,), 2.0), "weight": torch.ones(3)}
    (loss := ValueLoss(0.5)(values, None, arrays)["loss"]).backward()
    assert (loss.item(), values.grad.tolist()) == ((1.75**2 + 1.5**2 + 3**2) / 2, [-1.75, 0, -3])
