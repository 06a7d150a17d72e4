"""From a run's plan to how one of its servers starts."""

from pathlib import Path

from rlctl.config.algorithms.distill import DistillSettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.config.schema.teacher import Teacher
from rlctl.engine.inference.servers.backend import Launch
from rlctl.engine.models import memory_estimate
from rlctl.run.plan import Plan
from rlctl.system import machine

_CPU_CACHE_SHARE = 0.25  # of what it may take: on a CPU the weights are not counted against that


def _settings(recipe: Recipe, pool: str) -> Engine:
    settings = recipe.pools[pool]
    assert isinstance(settings, Engine)
    return settings


def describe(plan: Plan, recipe: Recipe, pool: str, folder: Path) -> Launch:
    settings, model, algorithm = _settings(recipe, pool), plan.scorers.get(pool, plan.model), recipe.algorithm
    teaches = isinstance(settings, Teacher)
    longest = plan.longest_prompt_tokens + recipe.rollout.max_response_tokens
    batch_size = min(recipe.rollout.max_batch_size, memory_estimate.max_completions(plan))
    token_bytes = memory_estimate.cache_bytes(model.shape, recipe)
    room = _CPU_CACHE_SHARE * settings.share * machine.memory_bytes("cpu") / recipe.workers_per_node
    top_k = (
        algorithm.top_k * (algorithm.divergence == "top_k_kl")
        if teaches and isinstance(algorithm, DistillSettings)
        else 0
    )
    return Launch(
        settings=settings,
        model=model.folder,
        dtype=recipe.model.dtype,
        accelerator=recipe.resources.accelerator,
        trust_remote_code=model.trusted,
        longest=longest,
        batch_size=batch_size,
        cache_tokens=max(longest, min(batch_size * (longest + 128), int(room / token_bytes))),
        token_bytes=token_bytes,
        top_k=min(top_k, model.shape.vocabulary),
        draft_model=None if teaches else plan.draft_model,
        stop_tokens=model.stop_tokens,
        banned_tokens=range(plan.real_tokens, model.shape.vocabulary) if teaches else range(0),
        folder=folder,
    )


def variables(plan: Plan, recipe: Recipe, pool: str) -> dict[str, str]:
    """Each of its ranks has a device's share of the cores."""
    return {"OMP_NUM_THREADS": str(plan.demand.each.cpus // recipe.workers_per_node)}
