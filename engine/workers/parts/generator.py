"""Generation on one device: a sampler for each model, and the memory of the samplers' KV caches."""

import time
from collections.abc import Sequence

from rlctl.engine.common.trajectory import Completion, Key, Request
from rlctl.engine.inference.fallback_sampler import FallbackSampler
from rlctl.engine.inference.native.sampler import NativeSampler
from rlctl.engine.inference.native.speculation.choice import build_drafter
from rlctl.engine.models import memory_estimate
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.engine.workers.parts.policy import Policy


class Generator:
    _settings: MemorySettings

    def __init__(self, loader: ModelLoader, policy: Policy, model_names: Sequence[str]) -> None:
        self._loader, self._policy = loader, policy
        self._teacher_count = len([name for name in model_names if name.startswith("teacher.")])
        self._samplers: dict[str, NativeSampler | FallbackSampler] = {}
        self._resized: set[str] = set()
        """The samplers that were built for an earlier batch size."""

    def configure(self, settings: MemorySettings) -> None:
        if self._samplers and settings.batch_size != self._settings.batch_size:
            self._resized = set(self._samplers)
        self._settings = settings
        self._drop_resized()

    def _drop_resized(self) -> None:
        """A sampler that works ahead of the trainers first finishes the completions that it has."""
        for name in [name for name in self._resized if not self._samplers[name].busy]:
            del self._samplers[name]
            self._resized.remove(name)

    def drop_samplers(self) -> None:
        self._samplers.clear()
        self._resized.clear()

    def sampler(self, name: str) -> NativeSampler | FallbackSampler:
        """Return a model's sampler, which is built on first use."""
        if name in self._samplers:
            return self._samplers[name]
        loader, plan, settings = self._loader, self._loader.plan, self._settings
        info, model = loader.model_info(name), loader.models.on_device(name)
        if info.is_native:
            longest = plan.longest_prompt_tokens + loader.recipe.longest_response_tokens
            cached = settings.batch_size
            if loader.recipe.plays_episodes:
                cached = memory_estimate.max_completions(plan)
            share = 1.0 if name == "policy" else 1 / self._teacher_count  # teachers generate at the same time
            drafter = build_drafter(plan, info, model, loader.device, settings.batch_size)
            self._samplers[name] = NativeSampler(
                model, drafter, info, loader.device, settings, longest, cached, share, loader.replica(name)
            )
        else:
            runs_ahead = name == "policy" and loader.recipe.rollout.max_staleness_steps > 0
            self._samplers[name] = FallbackSampler(
                model, info, loader.device, settings.batch_size, interruptible=runs_ahead
            )
        return self._samplers[name]

    def generate(
        self,
        model: str,
        requests: dict[int, Request],
        cancelled: list[int],
        ended: Sequence[Key],
        seconds: float,
        interrupt: bool = False,
    ) -> dict[int, Completion]:
        """Run a model's sampler for about `seconds`. The other arguments are those of `Worker.sample`."""
        deadline = time.monotonic() + seconds
        self._drop_resized()
        sampler = self.sampler(model)
        self.release_idle(keep=model)
        sampler.cancel((), ended)
        sampler.add(requests)
        sampler.cancel(cancelled)
        completions = sampler.interrupt() if interrupt else {}
        replica = self._loader.replica(model)
        with replica.forward_passes():
            while sampler.busy and replica.largest(time.monotonic() - deadline)[0] < 0:
                completions |= sampler.step()
        return completions if replica.reports else {}

    def release_idle(self, keep: str) -> None:
        """Free the KV caches of the other models' samplers that have nothing to do."""
        for name, sampler in self._samplers.items():
            if name != keep and not sampler.busy:
                sampler.release()

    def release(self) -> None:
        """Free the KV caches and unmerge a LoRA adapter, before any work on the device but generation."""
        for sampler in self._samplers.values():
            sampler.release()
        self._policy.set_sampling(False)
