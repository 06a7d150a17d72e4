"""The tuned sampler: continuous batching over a paged cache, with one prefill per group."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch.profiler import record_function

from rlctl.engine.common.trajectory import Completion, Key, Request
from rlctl.engine.devices import Device
from rlctl.engine.inference.native.kv_cache import PagedKVCache
from rlctl.engine.inference.native.model_runner import Burst, ModelRunner
from rlctl.engine.inference.native.scheduler import Scheduler, pages_for
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.run.plan import ModelInfo


class NativeSampler:
    def __init__(
        self,
        model: LanguageModel,
        plan: ModelInfo,
        device: Device,
        tuning: MemorySettings,
        longest_sequence: int,
        sequences: int,
        share: float,
    ) -> None:
        """Its cache holds at most so many `sequences`, in at most this `share` of the spare memory."""
        self._device, self._tuning, self._sequences, self._share = device, tuning, sequences, share
        self._stop_tokens = frozenset(plan.stop_tokens)
        self._longest_pages = pages_for(longest_sequence)
        self._cache = PagedKVCache(model, plan.shape)
        self._decoder = ModelRunner(model, self._cache, device, tuning.batch_size, self._longest_pages)
        self._scheduler: Scheduler | None = None
        """There is one for as long as the cache has memory."""
        self._unread: Burst | None = None

    @property
    def busy(self) -> bool:
        return bool(self._scheduler)

    def add(self, requests: Mapping[int, Request]) -> None:
        if any(
            pages_for(len(one.prompt) + one.max_tokens) > self._longest_pages for one in requests.values()
        ):
            raise ValueError("a request is longer than the longest sequence that the sampler was built for")
        if self._scheduler is None:
            affordable = int(self._share * self._device.spare_memory()) // self._cache.page_bytes
            useful = self._sequences * (self._longest_pages + 1)
            self._cache.allocate(pages := max(self._longest_pages, min(affordable, useful)))
            self._scheduler = Scheduler(pages, self._tuning.batch_size, self._tuning.micro_batch_tokens)
        self._scheduler.add(requests)

    def cancel(self, ids: Iterable[int], episodes: Iterable[Key] = ()) -> None:
        if self._scheduler is not None:
            self._scheduler.remove(ids)
            self._scheduler.forget(episodes)

    def release(self) -> None:
        self._scheduler = self._unread = None
        self._cache.release()

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        """Start the replies that there is room for, or else continue the others. Returns those that ended.

        A device that runs ahead gets its next burst before the last is read, so it never waits for the host.
        """
        assert self._scheduler
        burst = self._launch(self._scheduler)
        if self._device.runs_ahead:
            burst, self._unread = self._unread, burst
        with record_function("read tokens"):
            return self._read(burst, self._scheduler) if burst else {}

    def _launch(self, scheduler: Scheduler) -> Burst | None:
        if drafts := scheduler.resume():
            with record_function("prefill"):
                return self._decoder.extend(drafts)
        if groups := scheduler.admit():
            with record_function("prefill"):
                return self._decoder.prefill(groups)
        drafts, count = scheduler.advance(self._device.tokens_per_burst)
        with record_function("decode"):
            return self._decoder.decode(drafts, count, self._unread) if drafts else None

    def _read(self, burst: Burst, scheduler: Scheduler) -> dict[int, Completion]:
        finished = {}
        for draft, tokens, logprobs, entropy in zip(
            burst.drafts, *(part.tolist() for part in burst.fetch()), strict=True
        ):
            if draft not in scheduler:  # it was cancelled, or ended in the burst before
                continue
            stop = next((index + 1 for index, token in enumerate(tokens) if token in self._stop_tokens), None)
            draft.tokens += tokens[:stop]
            draft.logprobs += logprobs[:stop]
            draft.entropy += entropy[:stop]
            if stop or len(draft.tokens) == draft.request.max_tokens:
                finished[draft.id] = Completion(
                    draft.tokens,
                    np.array(draft.logprobs, np.float32),
                    np.array(draft.entropy, np.float32),
                    "stop" if stop else "length",
                    draft.prefilled,
                )
                if stop and draft.request.goes_on:
                    scheduler.park(draft)
        scheduler.remove(finished)
        return finished
