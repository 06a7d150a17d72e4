"""GRPO and its relatives: sample groups, compare the replies in each, and move towards the better ones."""

from statistics import fmean
from typing import Any

import torch

from rlctl.engine.algorithms.rollouts import reward_warnings, roll_out, summarise
from rlctl.engine.algorithms.updates import learning_rate, logprob_gap, summarise_updates
from rlctl.engine.algorithms.verbs import Outcome, Rollout, Update, Verbs
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.losses.advantages import advantages, overlong_penalty, token_weights
from rlctl.engine.losses.policy import PolicyLoss
from rlctl.engine.trajectory import Key, Trajectory
from rlctl.recipe import Recipe

Groups = list[list[Rollout]]


class Grpo:
    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self.state: dict[str, Any] = {"prompts_drawn": 0}

    async def step(self, verbs: Verbs, recipe: Recipe, step: int) -> Outcome:
        self._recipe = recipe
        sampled, kept = await self._sample(verbs, step)
        rollouts = self._assign_advantages(kept)
        lr = learning_rate(recipe.train, step, recipe.steps)
        metrics = summarise(sampled) | await self._train(verbs, rollouts, lr)
        metrics |= {
            "lr": lr,
            "epoch": self.state["prompts_drawn"] / len(self._prompts),
            "zero_variance_fraction": fmean(not _varies(group) for group in sampled),
        }
        if self._recipe.algorithm.resample_rounds:
            metrics |= {"groups/sampled": len(sampled), "groups/kept": len(kept)}
        return Outcome(metrics, sampled, reward_warnings(sampled))

    async def _sample(self, verbs: Verbs, step: int) -> tuple[Groups, Groups]:
        """All groups that were sampled, and those to train on."""
        recipe, settings, rollout = self._recipe, self._recipe.algorithm, self._recipe.rollout
        wanted, limit = rollout.prompts_per_step, rollout.max_response_tokens
        sampled: Groups = []
        kept: Groups = []
        for round in range(1 + settings.resample_rounds):
            order = recipe.seed if recipe.data.shuffle else None
            prompts = self._prompts.draw(self.state["prompts_drawn"], wanted, order)
            self.state["prompts_drawn"] += wanted
            key = Key(recipe.seed, "train", step, round)
            groups = await roll_out(
                verbs, prompts, key, rollout.samples_per_prompt, limit, rollout.temperature
            )
            if buffer := settings.overlong_buffer_tokens:
                for one in (one for group in groups for one in group):
                    penalty = overlong_penalty(one.trajectory.response_length, limit, buffer)
                    one.score = one.score.plus("overlong", penalty)
            sampled += groups
            kept += [group for group in groups if _varies(group) or not settings.resample_rounds]
            if len(kept) >= wanted:
                break
        return sampled, kept[:wanted]

    def _assign_advantages(self, groups: Groups) -> list[Rollout]:
        """Returns the replies to train on. One whose reward failed is left out of its group."""
        groups = [scored for group in groups if (scored := [one for one in group if not one.score.error])]
        if not groups:
            return []
        rewards = [torch.tensor([one.score.reward for one in group], dtype=torch.float64) for group in groups]
        lengths = [torch.tensor([one.trajectory.sampled_count for one in group]) for group in groups]
        rollouts = [one for group in groups for one in group]
        values = torch.cat(advantages(self._recipe.algorithm.estimator, rewards, lengths))
        for one, advantage in zip(rollouts, values.tolist(), strict=True):
            one.advantage = advantage
        return rollouts

    async def _train(self, verbs: Verbs, rollouts: list[Rollout], lr: float) -> dict[str, float]:
        settings, temperature = self._recipe.algorithm, self._recipe.rollout.temperature
        if not rollouts:  # resampling kept no group, so there is no batch to take a step on
            return summarise_updates([Update(0.0, {}, [])])
        count = min(self._recipe.train.updates_per_step, len(rollouts))
        edges = [len(rollouts) * index // count for index in range(count + 1)]
        batches = [self._mini_batch(rollouts[edges[index] : edges[index + 1]]) for index in range(count)]

        async def add_scores(model: str, name: str, batch: list[Trajectory]) -> list[Trajectory]:
            scores = await verbs.score(model, batch, temperature)
            return [one.with_arrays(**{name: score}) for one, score in zip(batch, scores, strict=True)]

        if settings.kl_coef:
            batches = [await add_scores("reference", "reference_logprob", batch) for batch in batches]
        # The first update's own forward pass is at the sampling weights; the later ones need a pass now.
        batches[1:] = [await add_scores("policy", "old_logprob", batch) for batch in batches[1:]]
        updates = [await verbs.train(batch, PolicyLoss(settings, temperature), lr) for batch in batches]

        later = [one for batch in batches[1:] for one in batch]
        old = updates[0].logprobs + [one.arrays["old_logprob"] for one in later]
        return summarise_updates(updates) | logprob_gap(batches[0] + later, old)

    def _mini_batch(self, rollouts: list[Rollout]) -> list[Trajectory]:
        """A reply that can add nothing to the gradient counts in the weights, but is not forwarded."""
        settings = self._recipe.algorithm
        lengths = [one.trajectory.sampled_count for one in rollouts]
        weights = token_weights(settings.aggregation, lengths, self._recipe.rollout.max_response_tokens)
        return [
            one.trajectory.with_arrays(advantage=one.advantage or 0.0, weight=weight)
            for one, weight in zip(rollouts, weights, strict=True)
            if one.advantage or settings.kl_coef or settings.entropy_coef
        ]


def _varies(group: list[Rollout]) -> bool:
    return len({one.score.reward for one in group if not one.score.error}) > 1
