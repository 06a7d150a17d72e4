"""The transformers fallback, for any causal LM: `generate` runs the model, and rlctl samples each token."""

from collections.abc import Iterable, Mapping
from itertools import islice, takewhile

import numpy as np
import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from rlctl.engine.common.trajectory import Completion, Key, Request
from rlctl.engine.devices import Device
from rlctl.engine.inference.stop_strings import StopStrings
from rlctl.engine.kernels.vocabulary import RowSampling, SampledTokens, sample
from rlctl.engine.models.language_model import LanguageModel
from rlctl.run.plan import ModelInfo
from rlctl.system.liveness import note_progress


class _KeyedSampler(LogitsProcessor):
    """Samples each row's token by its key, and leaves greedy search no other token to pick."""

    def __init__(self, requests: list[Request], device: torch.device, real_tokens: int | None) -> None:
        self._real_tokens = real_tokens
        uniforms = np.stack([request.uniforms for request in requests], axis=1)
        self._uniforms = torch.from_numpy(uniforms).to(device)
        self._sampling = RowSampling.of([request.sampling for request in requests], device)
        self.steps: list[SampledTokens] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # On an accelerator, `generate` may run one step past the end and discard it.
        uniforms = self._uniforms[min(len(self.steps), len(self._uniforms) - 1)]
        sampled = sample(scores[:, : self._real_tokens], self._sampling, uniforms)
        self.steps.append(sampled)
        note_progress()
        return torch.full_like(scores, -torch.inf).scatter_(1, sampled.tokens[:, None], 0.0)


class _StopAtStrings(StoppingCriteria):
    """Ends each row at its stop strings, and keeps the row's length there."""

    def __init__(self, stop_strings: StopStrings, requests: list[Request]) -> None:
        self._stop_strings, self._requests = stop_strings, requests
        self._tokens: list[list[int]] = [[] for _ in requests]
        self.ends: list[int | None] = [None] * len(requests)

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            tokens, stops = self._tokens[row], self._requests[row].stop
            tokens.append(token)
            self.ends[row] = self.ends[row] or self._stop_strings.find_end(stops, tokens, len(tokens) - 1)
        return torch.tensor([end is not None for end in self.ends], device=input_ids.device)


class FallbackSampler:
    """Batches requests in order of arrival, so that a repeated step has the same batches."""

    def __init__(self, model: LanguageModel, info: ModelInfo, device: Device, batch_size: int) -> None:
        self._model, self._device, self._batch_size = model, device, batch_size
        self._stop_tokens, self._stop_strings = info.stop_tokens, StopStrings(info)
        self._waiting: dict[int, Request] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, requests: Mapping[int, Request]) -> None:
        self._waiting.update(requests)

    def cancel(self, ids: Iterable[int], episodes: Iterable[Key] = ()) -> None:
        for id in ids:
            self._waiting.pop(id, None)

    def interrupt(self) -> dict[int, Completion]:
        """End every completion where it is."""
        waiting, self._waiting = self._waiting, {}
        return {id: Completion.not_begun() for id in waiting}

    def release(self) -> None:
        self._waiting.clear()

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        """Generate the next batch of completions to their ends."""
        first = next(iter(self._waiting.values()))
        limit, alone = first.max_tokens, first.alone
        alike = takewhile(
            lambda item: (item[1].max_tokens, item[1].alone) == (limit, alone), self._waiting.items()
        )
        batch = dict(islice(alike, 1 if alone else self._batch_size))
        self.cancel(batch)
        prompts = [request.prompt for request in batch.values()]
        width = max(map(len, prompts))
        padded = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([width - len(prompt) for prompt in prompts])[:, None]
        sampler = _KeyedSampler(list(batch.values()), self._device.torch, self._model.real_tokens)
        at_strings = _StopAtStrings(self._stop_strings, list(batch.values()))
        has_strings = any(request.stop for request in batch.values())  # they cost a wait for the device
        self._model.hf.generate(
            input_ids=padded.to(self._device.torch),
            attention_mask=mask.long().to(self._device.torch),
            generation_config=GenerationConfig(
                max_new_tokens=limit, do_sample=False, eos_token_id=self._stop_tokens or None, pad_token_id=0
            ),
            logits_processor=LogitsProcessorList([sampler]),
            stopping_criteria=StoppingCriteriaList([at_strings] if has_strings else []),
        )
        columns = zip(*sampler.steps[:limit], strict=True)
        tokens, logprobs, entropy = (torch.stack(values, dim=1).cpu().numpy() for values in columns)
        completions = {}
        for row, id in enumerate(batch):
            whole = Completion(tokens[row].tolist(), logprobs[row], entropy[row], "length", len(prompts[row]))
            ends = [*np.flatnonzero(np.isin(tokens[row], self._stop_tokens)) + 1, at_strings.ends[row]]
            first_end = min((end for end in ends if end and end <= limit), default=None)
            completions[id] = whole.stopped_at(first_end) if first_end else whole
        return completions
