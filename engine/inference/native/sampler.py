"""The native sampler: continuous batching over a paged KV cache, with one prefill for each group."""

from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean

import torch
from torch.profiler import record_function

from rlctl.engine.common.trajectory import Completion, Key, Request
from rlctl.engine.devices import Device
from rlctl.engine.inference.native.kv_cache import PagedKVCache
from rlctl.engine.inference.native.model_runner import ModelRunner, PendingTokens
from rlctl.engine.inference.native.page_allocator import PageAllocator, PoolKind, size_pools
from rlctl.engine.inference.native.scheduler import Scheduler
from rlctl.engine.inference.native.speculation.drafter import Drafter
from rlctl.engine.inference.stop_strings import StopStrings
from rlctl.engine.kernels.attention import PAGE_SIZE, pages_for
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.parallel.replica import ONE_RANK, Replica
from rlctl.run.plan import ModelInfo

_FIRST_TYPICAL_LENGTH = 4096


class NativeSampler:
    def __init__(
        self,
        model: LanguageModel,
        drafter: Drafter,
        info: ModelInfo,
        device: Device,
        settings: MemorySettings,
        longest_sequence: int,
        max_sequences: int,
        memory_fraction: float,
        replica: Replica = ONE_RANK,
    ) -> None:
        """The KV cache holds at most `max_sequences`, in at most `memory_fraction` of the spare memory."""
        self._device, self._settings, self._replica = device, settings, replica
        self._max_sequences, self._memory_fraction = max_sequences, memory_fraction
        self._stop_tokens, self._stop_strings = frozenset(info.stop_tokens), StopStrings(info)
        self._is_recurrent = info.shape.is_recurrent
        self._max_pages = pages_for(longest_sequence)
        self._cache = PagedKVCache(model, replica.layers(info.shape.layers), drafter.cached_layers)
        self._runner = ModelRunner(
            model,
            drafter,
            self._cache,
            device,
            settings.batch_size,
            longest_sequence,
            info.stop_tokens,
            replica,
        )
        self._scheduler: Scheduler | None = None
        """The scheduler exists only while the KV cache is allocated."""
        self._unread: PendingTokens | None = None
        self._has_extended = False
        self._lengths = deque([min(longest_sequence // 2, _FIRST_TYPICAL_LENGTH)], maxlen=settings.batch_size)
        """The lengths of the latest sequences, by which the cache is divided. They affect no result."""

    @property
    def busy(self) -> bool:
        return bool(self._scheduler)

    def add(self, requests: Mapping[int, Request]) -> None:
        lengths = (len(request.prompt) + request.max_tokens for request in requests.values())
        if pages_for(max(lengths, default=0)) > self._max_pages:
            raise ValueError("a request is longer than the longest sequence that the sampler was built for")
        # A teacher may have taken the memory of an idle KV cache on only one stage of a pipeline.
        (is_released,) = self._replica.largest(self._scheduler is None)
        if is_released:
            self.release()
        if self._scheduler is None:
            sizes = self._pool_sizes()
            self._cache.allocate(sizes)
            pages, settings = PageAllocator(sizes), self._settings
            self._scheduler = Scheduler(pages, settings.batch_size, settings.micro_batch_tokens)
        self._scheduler.add(
            {id: request for id, request in requests.items() if self._replica.runs(request.key)}
        )

    def _pool_sizes(self) -> dict[PoolKind, int]:
        """A pipeline's stages get as many pages each, as if the largest pages were in the least memory."""
        spare, own_bytes = self._device.spare_memory(), self._cache.page_bytes
        negated_spare, *largest = self._replica.largest(-spare, *own_bytes.values())
        page_bytes = dict(zip(own_bytes, map(int, largest), strict=True))
        budget, longest = int(self._memory_fraction * -negated_spare), self._max_pages * PAGE_SIZE
        return size_pools(page_bytes, budget, self._max_sequences, longest, int(fmean(self._lengths)))

    def cancel(self, ids: Iterable[int], episodes: Iterable[Key] = ()) -> None:
        if self._scheduler is not None:
            self._scheduler.remove(ids)
            self._scheduler.evict(episodes)

    def interrupt(self) -> dict[int, Completion]:
        """End every completion where it is, and free the KV cache. An unread launch's tokens are dropped."""
        seqs = self._scheduler.unfinished if self._scheduler else []
        self.release()
        return {seq.id: seq.completion("interrupted") for seq in seqs}

    def release(self) -> None:
        self._scheduler = self._unread = None
        self._cache.release()

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        """Prefill the requests that fit, or else decode the running ones. Return the completions that ended.

        An asynchronous device gets its next launch before the last is read, so it never waits for the host.
        """
        assert self._scheduler
        pending = self._launch(self._scheduler)
        if self._device.is_async:
            pending, self._unread = self._unread, pending
        with record_function("read tokens"):
            return self._read(pending, self._scheduler) if pending else {}

    def _launch(self, scheduler: Scheduler) -> PendingTokens | None:
        """On an asynchronous device, a decode launch follows each batch of next turns, even if more wait.

        The host takes far longer to launch their prefill than the device takes to run it, so the device
        decodes meanwhile. The turns then also end at different times, and their tools overlap with decoding.
        """
        must_decode, self._has_extended = self._has_extended and self._device.is_async, False
        if not must_decode and (seqs := scheduler.schedule_extend()):
            self._has_extended = True
            with record_function("prefill"):
                return self._runner.extend(seqs)
        if not must_decode and (groups := scheduler.schedule_prefill()):
            with record_function("prefill"):
                return self._runner.prefill(groups)
        seqs, launch = scheduler.schedule_decode(self._runner.plan_decode(scheduler.running))
        with record_function("decode"):
            return self._runner.decode(seqs, launch) if seqs else None

    def _read(self, pending: PendingTokens, scheduler: Scheduler) -> dict[int, Completion]:
        finished = {}
        columns = [column.tolist() for column in pending.fetch()]
        for seq, counts, tokens, logprobs, entropy in zip(pending.seqs, *columns, strict=True):
            if seq not in scheduler:  # it was cancelled, or ended in the previous launch
                continue
            count, drafted, accepted = counts
            seq.launched -= pending.most_tokens - count
            before = len(seq.tokens)
            seq.tokens += tokens[:count]
            # The device knows no stop strings, and goes on past them.
            string_end = self._stop_strings.find_end(seq.request.stop, seq.tokens, before)
            if string_end:
                del seq.tokens[string_end:]
            seq.logprobs.extend(logprobs[: len(seq.tokens) - before])
            seq.entropy.extend(entropy[: len(seq.tokens) - before])
            seq.drafted += drafted
            seq.accepted += accepted
            stopped = string_end or seq.tokens[-1] in self._stop_tokens
            if stopped or len(seq.tokens) == seq.request.max_tokens:
                finished[seq.id] = seq.completion("stop" if stopped else "length")
                self._lengths.append(len(seq.request.prompt) + len(seq.tokens))
                # A recurrent state cannot be taken back to the stop string.
                if seq.request.may_continue and not (string_end and self._is_recurrent):
                    scheduler.cache_prefix(seq)
        scheduler.remove(finished)
        return finished
