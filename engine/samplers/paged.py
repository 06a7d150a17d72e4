"""The tuned sampler: continuous batching over a paged cache, with one prefill per group.

A reply is admitted with all the pages that it could need, so it is never evicted and recomputed.
"""

from collections.abc import Iterable, Mapping
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from rlctl.engine.devices import Device
from rlctl.engine.kernels.attention import PAGE
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.vocabulary import Choice, choose
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.sizing import Tuning
from rlctl.engine.samplers.cache import PagedCache
from rlctl.engine.samplers.decoder import Decoder, Running
from rlctl.engine.trajectory import Reply, Request
from rlctl.plan import ModelPlan


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagedSampler:
    def __init__(
        self, model: LanguageModel, plan: ModelPlan, device: Device, tuning: Tuning, longest_sequence: int
    ) -> None:
        self._model, self._device, self._tuning = model, device, tuning
        self._stop_tokens = frozenset(plan.stop_tokens)
        self._longest_pages = _pages(longest_sequence)
        self._cache = PagedCache(model, plan.shape)
        self._decoder = Decoder(model, self._cache, device, tuning.batch_size, self._longest_pages)
        self._waiting: dict[int, Request] = {}
        self._running: dict[int, Running] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, requests: Mapping[int, Request]) -> None:
        self._waiting.update(requests)

    def cancel(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._waiting.pop(id, None)
            if reply := self._running.pop(id, None):
                self._cache.give_back(reply.pages)

    def release(self) -> None:
        self._waiting.clear()
        self._running.clear()
        self._cache.release()

    @torch.no_grad()
    def step(self) -> dict[int, Reply]:
        """Start the replies that there is room for, or else continue the others. Returns those that ended."""
        if not self._cache.pages:
            affordable = self._device.spare_memory() // self._cache.page_bytes
            useful = self._tuning.batch_size * self._longest_pages
            self._cache.allocate(max(self._longest_pages, min(affordable, useful)))
        if groups := self._admit():
            return self._extend([reply for group in groups for reply in group], self._prefill(groups))
        replies = list(self._running.values())
        if not replies:
            raise ValueError("a request is longer than the longest sequence that the sampler was built for")
        fewest_left = min(reply.request.max_tokens - len(reply.tokens) for reply in replies)
        count = min(self._device.tokens_between_syncs, fewest_left)
        return self._extend(replies, self._decoder.decode(replies, count))

    def _admit(self) -> list[list[Running]]:
        """Take neighbours with the same prompt together. They are split only if they could never fit."""
        groups: list[list[Running]] = []
        prefill_tokens = 0
        for (prompt, max_tokens), run in groupby(
            self._waiting.items(), key=lambda item: (item[1].prompt, item[1].max_tokens)
        ):
            members = list(islice(run, self._tuning.batch_size))
            shared = len(prompt) // PAGE
            own = max(1, _pages(len(prompt) + max_tokens - 1) - shared)
            room = min(self._tuning.batch_size - len(self._running), (self._cache.free_pages - shared) // own)
            prefill_tokens += len(prompt)
            if room < (len(members) if self._running else 1):
                break
            if groups and prefill_tokens > self._tuning.micro_batch_tokens:
                break
            members = members[:room]
            prefix = self._cache.take(shared, users=len(members))
            group = [
                Running(id, request, prefix + self._cache.take(own), request.key.uniforms(max_tokens))
                for id, request in members
            ]
            groups.append(group)
            self._running.update({reply.id: reply for reply in group})
        for group in groups:
            for reply in group:
                del self._waiting[reply.id]
        return groups

    def _prefill(self, groups: list[list[Running]]) -> Choice:
        """Each prompt is computed once. Its whole pages are shared; the rest is copied to every reply."""
        device = self._device.torch
        prompts = [group[0].request.prompt for group in groups]
        ends = np.cumsum([len(prompt) for prompt in prompts])
        sources, targets = [], []
        for group, prompt, end in zip(groups, prompts, ends, strict=True):
            for index, reply in enumerate(group):
                positions = np.arange(len(prompt) // PAGE * PAGE if index else 0, len(prompt))
                sources.append(end - len(prompt) + positions)
                targets.append(np.array(reply.pages)[positions // PAGE] * PAGE + positions % PAGE)
        rows, slots = (torch.from_numpy(np.concatenate(parts)).to(device) for parts in (sources, targets))
        packing = Packing.of([(prompt, []) for prompt in prompts], device)
        within = self._model.within(packing)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self._cache.store(layer, key[rows], value[rows], slots)
            return within(layer, query, key, value, scale)

        hidden = self._model.hidden(packing.tokens, packing.positions, attend)
        last = torch.from_numpy(np.repeat(ends - 1, [len(group) for group in groups])).to(device)
        replies = [reply for group in groups for reply in group]
        choice = choose(
            self._model.logits(hidden[last]),
            torch.tensor(
                [reply.request.temperature for reply in replies], dtype=torch.float32, device=device
            ),
            torch.tensor([reply.uniforms[0] for reply in replies], device=device),
        )
        return Choice(*(values[:, None] for values in choice))

    def _extend(self, replies: list[Running], choice: Choice) -> dict[int, Reply]:
        finished = {}
        for reply, tokens, logprobs, entropy in zip(
            replies, *(part.tolist() for part in choice), strict=True
        ):
            stop = next((index + 1 for index, token in enumerate(tokens) if token in self._stop_tokens), None)
            reply.tokens += tokens[:stop]
            reply.logprobs += logprobs[:stop]
            reply.entropy += entropy[:stop]
            if stop or len(reply.tokens) == reply.request.max_tokens:
                finished[reply.id] = Reply(
                    reply.tokens,
                    np.array(reply.logprobs, np.float32),
                    np.array(reply.entropy, np.float32),
                    "stop" if stop else "length",
                )
        self.cancel(finished)
        return finished
