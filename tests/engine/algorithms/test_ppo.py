"""PPO, and the KL term in the reward, against plain training loops."""

import pytest
import torch

from tests.support import local, reference
from tests.support.models import load_plain
from tests.support.recipes import write_recipe
from tests.support.reference import distance, distributions
from tests.support.refusals import refused


def logprobs_of(model, pair):
    return reference.chosen(distributions(model, [pair]), [pair])


def values_of(critic, pairs):
    states = [
        critic.base_model(torch.tensor([p + r])).last_hidden_state[0, len(p) - 1 : -1] for p, r in pairs
    ]
    return critic.value_head(torch.cat(states))[:, 0]


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_three_steps_equal_a_plain_training_loop(architecture, model_of, tmp_path):
    settings = {"type": "ppo", "gamma": 0.9, "gae_lambda": 0.8, "kl_coef": 0.5, "critic_lr": 0.01}
    settings |= {"critic_warmup_steps": 1}
    train, model = {"steps": 3, "lr": 0.01, "eps": 1e-3, "micro_batch_tokens": 90}, model_of(architecture)
    result = local.run(write_recipe(tmp_path, model, algorithm=settings, train=train))

    policy, start, critic = (load_plain(model) for _ in range(3))
    critic.value_head = torch.nn.Linear(48, 1)
    critic.value_head.weight.data *= 0
    critic.value_head.bias.data *= 0
    optimizers = {
        item: torch.optim.AdamW(item.parameters(), 0.01, eps=1e-3, weight_decay=0)
        for item in (policy, critic)
    }

    def update(model, loss):
        reference.gradients(model, loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers[model].step()
        return pytest.approx(loss.item(), abs=1e-4)

    for step in (1, 2, 3):
        pairs, gains, divergences = reference.pairs_of(result.samples(step)), [], []
        for pair, one in zip(pairs, result.samples(step), strict=True):
            divergences += (gaps := (logprobs_of(policy, pair) - logprobs_of(start, pair)).tolist())
            rewards, values, later = (
                [-0.5 * gap for gap in gaps],
                [*values_of(critic, [pair]).tolist(), 0],
                [0],
            )
            rewards[-1] += one.reward
            for at in reversed(range(len(rewards))):
                later.insert(0, rewards[at] + 0.9 * values[at + 1] - values[at] + 0.9 * 0.8 * later[0])
            gains += later[:-1]
        gains, values, found = torch.tensor(gains), values_of(critic, pairs), result.metrics[step]
        assert found["kl"] == pytest.approx(sum(divergences) / len(gains), abs=1e-4)
        assert found["critic/loss"] == update(critic, ((values - values.detach() - gains) ** 2 / 2).mean())
        if step > 1:
            now = torch.cat([logprobs_of(policy, pair) for pair in pairs])
            update(policy, -((gains - gains.mean()) / gains.std() * (now - now.detach()).exp()).mean())

    before, after = dict(start.named_parameters()), result.tensors(3)
    moved = {name: weight - before[name] for name, weight in policy.named_parameters()}
    assert distance({name: after[name] - before[name] for name in after}, moved) < 5e-3
    assert "grad_norm" not in result.metrics[1] and result.metrics[3]["kl"] > 0


def test_in_grpo_the_kl_term_can_be_taken_from_the_reward(model, tmp_path):
    algorithm, train = {"kl_coef": 0.2, "kl_in": "reward"}, reference.GRADIENT_IN_CHECKPOINT | {"steps": 2}
    result = local.run(
        write_recipe(tmp_path, model, algorithm=algorithm, train=train, checkpoint={"every_steps": 1})
    )
    policy, pairs = reference.with_weights(model, result.tensors(1)), reference.pairs_of(result.samples(2))
    penalties = [
        0.2 * (logprobs_of(policy, item) - logprobs_of(load_plain(model), item)).sum().item()
        for item in pairs
    ]
    rewards = [one.reward - penalty for one, penalty in zip(result.samples(2), penalties, strict=True)]
    policy.save_pretrained(tmp_path / "after")
    _, expected = reference.first_step(tmp_path / "after", pairs, rewards, 4)
    assert max(map(abs, penalties)) > 0.05
    assert distance(result.tensors(2, "exp_avg"), expected) < 1e-3


def test_a_warm_up_as_long_as_the_epochs_is_refused(model, tmp_path):
    tables = {"algorithm": {"type": "ppo", "critic_warmup_steps": 2}, "train": {"steps": None}}
    with refused("algorithm.critic_warmup_steps"):
        local.stage(write_recipe(tmp_path, model, **tables))
