"""The load-balancing loss and the metrics of expert load, against the router logits of transformers."""

import math

import pytest
import torch

from tests.support import local, reference
from tests.support.models import load_plain
from tests.support.recipes import write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import refused


def router_logits(model, pairs):
    """For each completion, [layers, its tokens, experts]."""
    for prompt, response in pairs:
        output = model.model(torch.tensor([prompt + response]), output_router_logits=True)
        yield torch.stack(output.router_logits)[:, len(prompt) - 1 : -1]


def chosen_counts(logits):
    return torch.nn.functional.one_hot(logits.topk(2).indices, 4).sum((1, 2))


@pytest.mark.parametrize("accelerator", local.ACCELERATORS)
@pytest.mark.parametrize(
    ("architecture", "train"),
    [("qwen3_moe", {"micro_batch_tokens": 1}), ("qwen3_5_moe", {"gradient_checkpointing": True})],
)
def test_the_loss_adds_the_switch_transformer_term_of_each_completion(
    architecture, train, accelerator, model_of, tmp_path
):
    model, train = model_of(architecture), GRADIENT_IN_CHECKPOINT | train | {"load_balancing_coef": 3.0}
    result = local.run(write_recipe(tmp_path, model, train=train, resources={"accelerator": accelerator}))
    samples, plain = result.samples(1), load_plain(model)
    pairs = reference.pairs_of(samples)
    policy_loss, policy_gradients = reference.first_step(model, pairs, [one.reward for one in samples], 4)

    terms = []
    for logits in router_logits(plain, pairs):
        load = chosen_counts(logits) / (2 * logits.shape[1])
        terms.append(4 * (load * logits.softmax(2).mean(1)).sum(1).mean() * logits.shape[1])
    balancing = 3.0 * sum(terms) / sum(len(response) for _, response in pairs)
    expected = {
        name: policy_gradients[name] + (0 if gradient is None else gradient)
        for name, gradient in reference.gradients(plain, balancing).items()
    }
    tolerance = 1e-4 if accelerator == "cpu" else 0.3
    assert result.metrics[1]["loss"] == pytest.approx(policy_loss, abs=tolerance)
    assert result.metrics[1]["moe/balancing_loss"] == pytest.approx(balancing.item() / 3, abs=tolerance / 10)
    assert distance(result.tensors(1, "exp_avg"), expected) < tolerance
    assert distance(policy_gradients, expected) > 0.05


def test_the_metrics_describe_the_load_of_a_whole_step(model_of, tmp_path):
    model = model_of("qwen3_moe")
    result = local.run(write_recipe(tmp_path, model, train={"micro_batch_tokens": 70}))
    logits = router_logits(load_plain(model), reference.pairs_of(result.samples(1)))
    counts = sum(map(chosen_counts, logits))
    entropy = torch.distributions.Categorical(counts.float()).entropy().mean().item()
    assert {name: value for name, value in result.metrics[1].items() if "moe" in name} == pytest.approx(
        {
            "moe/entropy": entropy / math.log(4),
            "moe/max_load": (counts.max() / counts.float().mean()).item(),
            "moe/unused_fraction": (counts == 0).sum().item() / 8,
        },
        abs=1e-5,
    )


@pytest.mark.parametrize(("architecture", "cause"), [("qwen3", "not a mixture"), ("mixtral", "fallback")])
def test_the_loss_is_refused_where_it_would_do_nothing(architecture, cause, model_of, tmp_path):
    with refused("train.load_balancing_coef", cause):
        local.stage(write_recipe(tmp_path, model_of(architecture), train={"load_balancing_coef": 0.01}))
