"""Derives from a run's plan how one of its servers starts."""

from dataclasses import dataclass
from pathlib import Path

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.config.schema.rollout import Rollout
from rlctl.config.schema.teacher import Teacher
from rlctl.engine.inference.servers.memory import fitting_states
from rlctl.engine.models import memory_estimate
from rlctl.run.plan import Plan
from rlctl.system import machine

_CPU_CACHE_SHARE = 0.25  # of the server's memory share, against which a CPU does not count the weights


@dataclass(frozen=True)
class ServerConfig:
    settings: Engine
    model: str
    dtype: str
    accelerator: str
    threads: int
    """For each of the server's ranks, which has one device's share of the cores."""
    trust_remote_code: bool
    max_sequence_tokens: int
    batch_size: int
    fitting_states: int | None
    """How many sequences' recurrent states the cache holds, if the model has such a state."""
    cpu_cache_tokens: int
    """The size of the KV cache on a CPU, whose memory is not the server's to fill."""
    cache_bytes_per_token: int
    top_k: int
    """How many top log-probabilities are asked for at each position."""
    draft_model: str | None
    stop_tokens: list[int]
    banned_tokens: range
    folder: Path
    """A private folder, for this server alone."""

    @property
    def rollout(self) -> Rollout:
        """The rollout settings, for which a teacher has the defaults."""
        return self.settings if isinstance(self.settings, Rollout) else Rollout()


def server_config(plan: Plan, recipe: Recipe, pool: str, folder: Path) -> ServerConfig:
    settings = recipe.pools[pool]
    assert isinstance(settings, Engine)
    model = plan.scorers.get(pool, plan.model)
    is_teacher = isinstance(settings, Teacher)
    longest = plan.longest_prompt_tokens + recipe.longest_response_tokens
    batch_size = min(recipe.rollout.max_batch_size, memory_estimate.max_completions(plan))
    token_bytes = memory_estimate.server_token_bytes(model.shape, recipe)
    cache_bytes = (
        _CPU_CACHE_SHARE
        * settings.resolved_memory_share
        * machine.memory_bytes("cpu")
        / recipe.workers_per_node
    )
    top_k = 0
    if (
        is_teacher
        and isinstance(recipe.algorithm, DistillSettings)
        and recipe.algorithm.divergence == "top_k_kl"
    ):
        top_k = min(recipe.algorithm.top_k, model.shape.vocabulary)
    return ServerConfig(
        settings=settings,
        model=model.folder,
        dtype=recipe.model.dtype,
        accelerator=recipe.resources.accelerator,
        threads=plan.demand.each.cpus // recipe.workers_per_node,
        trust_remote_code=model.trusted,
        max_sequence_tokens=longest,
        batch_size=batch_size,
        fitting_states=fitting_states(settings, model.shape, recipe),
        cpu_cache_tokens=max(longest, min(batch_size * (longest + 128), int(cache_bytes / token_bytes))),
        cache_bytes_per_token=token_bytes,
        top_k=top_k,
        draft_model=None if is_teacher else plan.draft_model,
        stop_tokens=model.stop_tokens,
        banned_tokens=range(plan.real_tokens, model.shape.vocabulary) if is_teacher else range(0),
        folder=folder,
    )
