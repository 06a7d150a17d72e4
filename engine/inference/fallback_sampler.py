"""The transformers fallback, for any causal LM: `generate` runs the model, and rlctl samples each token."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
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

from rlctl.engine.common.trajectory import Completion, Finish, Key, Request
from rlctl.engine.devices import Device
from rlctl.engine.inference.stop_strings import StopStrings
from rlctl.engine.kernels.vocabulary import RowSampling, SampledTokens, sample
from rlctl.engine.models.language_model import LanguageModel
from rlctl.run.plan import ModelInfo
from rlctl.system.liveness import note_progress

_WAIT_SECONDS = 0.01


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
    """Ends each row at its stop strings, and keeps the number of the row's new tokens there."""

    def __init__(self, stop_strings: StopStrings, requests: list[Request]) -> None:
        self._stop_strings, self._requests = stop_strings, requests
        self._tokens = [[*request.resumed] for request in requests]
        self.ends: list[int | None] = [None] * len(requests)

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        for row, token in enumerate(input_ids[:, -1].tolist()):
            tokens, request = self._tokens[row], self._requests[row]
            tokens.append(token)
            if not self.ends[row] and self._stop_strings.find_end(request.stop, tokens, len(tokens) - 1):
                self.ends[row] = len(tokens) - len(request.resumed)
        return torch.tensor([end is not None for end in self.ends], device=input_ids.device)


class _StopOnRequest(StoppingCriteria):
    """Ends all rows once another thread has set `is_wanted`."""

    def __init__(self) -> None:
        self.is_wanted = False
        self.width: int | None = None
        """The width of the batch, with its prompts, when this ended the rows."""

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        if self.is_wanted and self.width is None:
            self.width = input_ids.shape[1]
        return input_ids.new_full((len(input_ids),), self.width is not None, dtype=torch.bool)


def _batch_kind(request: Request) -> tuple[int, bool]:
    return request.max_tokens - len(request.resumed), request.alone


class FallbackSampler:
    """Batches requests in order of arrival, so that a repeated step has the same batches."""

    def __init__(
        self, model: LanguageModel, info: ModelInfo, device: Device, batch_size: int, *, interruptible: bool
    ) -> None:
        """`generate` returns only when its batch ends, so an interruptible sampler runs it in a thread."""
        self._model, self._device, self._batch_size = model, device, batch_size
        self._stop_tokens, self._stop_strings = info.stop_tokens, StopStrings(info)
        self._waiting: dict[int, Request] = {}
        self._thread = ThreadPoolExecutor(1, "generate", device.make_current) if interruptible else None
        self._running: Future[dict[int, Completion]] | None = None
        self._interruption = _StopOnRequest()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, requests: Mapping[int, Request]) -> None:
        self._waiting.update(requests)

    def cancel(self, ids: Iterable[int], episodes: Iterable[Key] = ()) -> None:
        for id in ids:
            self._waiting.pop(id, None)

    def interrupt(self) -> dict[int, Completion]:
        """End every completion where it is."""
        self._interruption.is_wanted = True
        running, waiting = self._running, self._waiting
        self._running, self._waiting = None, {}
        return (running.result() if running else {}) | {id: Completion.not_begun() for id in waiting}

    def release(self) -> None:
        self.interrupt()

    def step(self) -> dict[int, Completion]:
        """Generate the next batch of completions to their ends, or wait a moment for the thread that does."""
        if not self._running:
            kind = _batch_kind(first := next(iter(self._waiting.values())))
            alike = takewhile(lambda item: _batch_kind(item[1]) == kind, self._waiting.items())
            batch = dict(islice(alike, 1 if first.alone else self._batch_size))
            self.cancel(batch)
            self._interruption = _StopOnRequest()
            if not self._thread:
                return self._generate(batch)
            self._running = self._thread.submit(self._generate, batch)
        if not wait([self._running], _WAIT_SECONDS).done:
            return {}
        finished, self._running = self._running, None
        return finished.result()

    @torch.no_grad()
    def _generate(self, batch: dict[int, Request]) -> dict[int, Completion]:
        requests = [request.continuation for request in batch.values()]
        prompts, limit = [request.prompt for request in requests], requests[0].max_tokens
        width = max(map(len, prompts))
        padded = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([width - len(prompt) for prompt in prompts])[:, None]
        sampler = _KeyedSampler(requests, self._device.torch, self._model.real_tokens)
        at_strings = _StopAtStrings(self._stop_strings, list(batch.values()))
        criteria = StoppingCriteriaList([self._interruption])
        if any(request.stop for request in requests):  # they cost a wait for the device
            criteria.append(at_strings)
        self._model.hf.generate(
            input_ids=padded.to(self._device.torch),
            attention_mask=mask.long().to(self._device.torch),
            generation_config=GenerationConfig(
                max_new_tokens=limit, do_sample=False, eos_token_id=self._stop_tokens or None, pad_token_id=0
            ),
            logits_processor=LogitsProcessorList([sampler]),
            stopping_criteria=criteria,
        )
        length = min(limit, self._interruption.width - width) if self._interruption.width else limit
        columns = zip(*sampler.steps[:length], strict=True)
        tokens, logprobs, entropy = (torch.stack(values, dim=1).cpu().numpy() for values in columns)
        finish: Finish = "length" if length == limit else "interrupted"
        completions = {}
        for row, id in enumerate(batch):
            whole = Completion(tokens[row].tolist(), logprobs[row], entropy[row], finish, len(prompts[row]))
            ends = [*np.flatnonzero(np.isin(tokens[row], self._stop_tokens)) + 1, at_strings.ends[row]]
            first_end = min((end for end in ends if end and end <= length), default=None)
            completions[id] = whole.stopped_at(first_end) if first_end else whole
        return completions
