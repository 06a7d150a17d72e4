"""The least work that a step needs, and the rates at which this machine's device can do that work."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch


class Rates(NamedTuple):
    bytes_per_s: float
    """Of a large copy, read and written."""
    flops_per_s: float
    """Of a large matmul, which on a GPU is in bfloat16."""


def _gpu_seconds(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _cpu_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_rates() -> Rates:
    """Take the best of many short runs: the floor is what the card can do, before it slows down from heat."""
    if torch.cuda.is_available():
        device, seconds, count, side, dtype = "cuda", _gpu_seconds, 2**30, 8192, torch.bfloat16
    else:
        device, seconds, count, side, dtype = "cpu", _cpu_seconds, 2**24, 512, torch.float32
    source = torch.randn(count, device=device)
    target = torch.empty_like(source)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    copy = min(seconds(lambda: target.copy_(source)) for _ in range(20))
    matmul = min(seconds(lambda: left @ right) for _ in range(20))
    return Rates(2 * source.nbytes / copy, 2 * side**3 / matmul)


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model that its floor depends on."""

    dense_parameters: int
    """The parameters that every token multiplies by. An embedding that is only looked up is left out."""
    windows: tuple[float, ...]
    """The window of each softmax attention layer, which is infinite for full attention."""
    query_width: int
    kv_width: int
    state: int = 0
    """The elements of a sequence's recurrent state, over all layers."""
    expert_parameters: int = 0
    """The parameters of one routed expert, over all layers."""
    experts: int = 0
    active_experts: int = 0

    @classmethod
    def of(cls, model: Any) -> "Sizes":
        config = model.config
        counts = {name: parameter.numel() for name, parameter in model.named_parameters()}
        routed = sum(count for name, count in counts.items() if ".experts." in name)
        looked_up = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.numel()
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        softmax = [kind for kind in kinds if kind != "linear_attention"]
        state = 0
        if "linear_attention" in kinds:
            head = config.linear_key_head_dim * config.linear_value_head_dim
            state = kinds.count("linear_attention") * config.linear_num_value_heads * head
        return cls(
            dense_parameters=sum(counts.values()) - routed - looked_up,
            windows=tuple(
                config.sliding_window if kind == "sliding_attention" else np.inf for kind in softmax
            ),
            query_width=config.num_attention_heads * config.head_dim,
            kv_width=config.num_key_value_heads * config.head_dim,
            state=state,
            expert_parameters=routed // config.num_experts if routed else 0,
            experts=config.num_experts if routed else 0,
            active_experts=config.num_experts_per_tok if routed else 0,
        )


def _pairs(tokens: Any, window: float) -> Any:
    """Count the pairs of a query and a key in sequences of so many tokens, as the area under a curve."""
    growing = np.minimum(tokens, window)
    return growing**2 / 2 + growing * (tokens - growing)


def _experts_read(sizes: Sizes, lengths: np.ndarray, entropy: float) -> float:
    """Return the expected number of distinct experts that a layer reads, summed over the decoding steps.

    Each token is taken to choose uniformly among the effective number of experts, `experts ** entropy`.
    """
    effective = max(sizes.experts**entropy, sizes.active_experts)
    running = (lengths.reshape(-1, 1) > np.arange(lengths.max())).sum(0)
    return float((effective * (1 - (1 - sizes.active_experts / effective) ** running)).sum())


def decoding_bytes(sizes: Sizes, prompt: int, lengths: np.ndarray, entropy: float = 1.0) -> float:
    """Return the bytes that decoding must read. A prompt's keys count once per group.

    `lengths` has the completions' lengths, as [prompts, samples], and `entropy` is the metric `moe/entropy`.
    """
    weights = sizes.dense_parameters * float(lengths.max())
    if sizes.experts:
        weights += sizes.expert_parameters * _experts_read(sizes, lengths, entropy)
    longest, keys = lengths.max(1), 0.0
    for window in sizes.windows:
        in_prompt = _pairs(prompt + longest, window) - _pairs(prompt, window) - _pairs(longest, window)
        keys += in_prompt.sum() + _pairs(lengths, window).sum()
    return float(2 * (weights + keys * 2 * sizes.kv_width) + 4 * sizes.state * lengths.sum())


def training_flops(sizes: Sizes, prompt: int, lengths: np.ndarray, *, frozen: bool = False) -> float:
    """Return training's arithmetic. A prompt counts once per group, and a frozen weight needs no gradient."""
    prompts, pairs = len(lengths), 0.0
    for window in sizes.windows:
        in_prompt = _pairs(prompt, window)
        pairs += prompts * in_prompt + (_pairs(prompt + lengths, window) - in_prompt).sum()
    active = sizes.dense_parameters + sizes.active_experts * sizes.expert_parameters
    # The delta rule multiplies by its state three times, and a backward pass costs two forward passes.
    per_token = (4 if frozen else 6) * active + 18 * sizes.state
    return float(per_token * float(prompts * prompt + lengths.sum()) + 12 * pairs * sizes.query_width)


class EpisodeWork(NamedTuple):
    decoding_bytes: float
    prefill_flops: float


def episode_work(
    sizes: Sizes, lm_head: int, prompt: int, batch: tuple[int, int], segments: list[int]
) -> EpisodeWork:
    """Return what sampling must do for episodes that all have the same turns, as [prompts, samples].

    `segments` has the lengths of the model's turns and of the observations between them. Each token of a turn
    is decoded. A prompt is prefilled once per group, and an observation once. A prefilled token needs no
    logits, so the `lm_head` parameters are left out of its arithmetic.
    """
    body = replace(sizes, dense_parameters=sizes.dense_parameters - lm_head)
    lengths = [np.full(batch, length) for length in np.cumsum([0, *segments])]
    read = np.diff([decoding_bytes(sizes, prompt, length) for length in lengths])
    # A forward pass is a third of training's arithmetic.
    flops = np.diff([training_flops(body, prompt, length) / 3 for length in lengths], prepend=0)
    return EpisodeWork(float(read[::2].sum()), float(flops[::2].sum()))
