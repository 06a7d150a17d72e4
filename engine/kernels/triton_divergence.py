"""The KL and Jensen-Shannon divergences over the vocabulary in Triton, with no float32 copy of the logits.

The student's log-probabilities and entropies come from the sampler's own kernels, so they have its bits. One
program sums a row's divergence in a fixed order, so that sum is deterministic and batch-invariant. One
backward kernel writes the sum of all three gradients.

With student p, teacher q and `ALPHA` as in `Jsd`, both distributions are compared with a reference r, which
is p for the forward KL, q for the reverse KL, and otherwise their mixture.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlctl.engine.kernels.triton_vocabulary import inverse_temperature, load_scaled, score_gradient, softmax

_BLOCK = 2048


@triton.jit
def _reference(student: tl.tensor, teacher: tl.tensor, ALPHA: tl.constexpr) -> Any:
    """Return log r from log p and log q."""
    if ALPHA == 0:
        reference = student
    elif ALPHA == 1:
        reference = teacher
    else:
        # The floor keeps the logarithm finite where both probabilities are 0.
        reference = tl.log(tl.maximum((1 - ALPHA) * tl.exp(student) + ALPHA * tl.exp(teacher), 1e-37))
    return reference


@triton.jit
def _divergence_kernel(
    logits: tl.tensor, temperatures: tl.tensor, real_lse: tl.tensor,
    teacher_logits: tl.tensor, teacher_temperatures: tl.tensor, teacher_lse: tl.tensor,
    student_kl: tl.tensor, divergences: tl.tensor,
    VOCAB: tl.constexpr, TEACHER_VOCAB: tl.constexpr, REAL: tl.constexpr, ALPHA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store each row's divergence, and KL(p || r) for the backward pass."""
    index = tl.program_id(0).to(tl.int64)
    row, teacher_row = logits + index * VOCAB, teacher_logits + index * TEACHER_VOCAB
    scale, teacher_scale = (
        inverse_temperature(temperatures, index),
        inverse_temperature(teacher_temperatures, index),
    )
    shift, teacher_shift = tl.load(real_lse + index), tl.load(teacher_lse + index)
    student_terms, teacher_terms = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, REAL, BLOCK):
        column = start + tl.arange(0, BLOCK)
        student = load_scaled(row, column, scale, VOCAB, REAL) - shift
        teacher = load_scaled(teacher_row, column, teacher_scale, TEACHER_VOCAB, REAL) - teacher_shift
        reference = _reference(student, teacher, ALPHA)
        if ALPHA != 0:
            student_terms += tl.exp(student) * (student - reference)
        if ALPHA != 1:
            teacher_terms += tl.exp(teacher) * (teacher - reference)
    student_sum, teacher_sum = tl.sum(student_terms), tl.sum(teacher_terms)
    tl.store(student_kl + index, student_sum)
    if ALPHA == 0:
        tl.store(divergences + index, teacher_sum)
    elif ALPHA == 1:
        tl.store(divergences + index, student_sum)
    else:
        tl.store(divergences + index, (1 - ALPHA) * student_sum + ALPHA * teacher_sum)


@triton.jit
def _divergence_backward_kernel(
    logits: tl.tensor, temperatures: tl.tensor, real_lse: tl.tensor,
    teacher_logits: tl.tensor, teacher_temperatures: tl.tensor, teacher_lse: tl.tensor,
    student_kl: tl.tensor, tokens: tl.tensor, lse: tl.tensor, entropies: tl.tensor,
    grad_logprob: tl.tensor, grad_entropy: tl.tensor, grad_divergence: tl.tensor, out: tl.tensor,
    VOCAB: tl.constexpr, TEACHER_VOCAB: tl.constexpr, REAL: tl.constexpr, ALPHA: tl.constexpr,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    index, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    column = block * BLOCK + tl.arange(0, BLOCK)
    scale, teacher_scale = (
        inverse_temperature(temperatures, index),
        inverse_temperature(teacher_temperatures, index),
    )
    scaled = load_scaled(logits + index * VOCAB, column, scale, VOCAB, VOCAB)
    teacher = load_scaled(teacher_logits + index * TEACHER_VOCAB, column, teacher_scale, TEACHER_VOCAB, REAL)
    teacher -= tl.load(teacher_lse + index)
    student = tl.where(column < REAL, scaled, -1e30) - tl.load(real_lse + index)
    if ALPHA == 0:
        slope = tl.exp(student) - tl.exp(teacher)
    else:
        slope = tl.exp(student) * (
            student - _reference(student, teacher, ALPHA) - tl.load(student_kl + index)
        )
        if ALPHA != 1:
            slope *= 1 - ALPHA
    gradient = score_gradient(scaled, column, index, tokens, lse, entropies, grad_logprob, grad_entropy)
    gradient += tl.load(grad_divergence + index) * slope
    tl.store(out + index * VOCAB + column, (gradient * scale).to(out.dtype.element_ty), mask=column < VOCAB)


class ScoresAndDivergence(torch.autograd.Function):
    """Computes what `Scores` does, then `Jsd(alpha)` and the teacher's log-probabilities of the tokens.

    Both logits are contiguous, and may have different widths. The last two results are over the first
    `real_tokens` columns only, and a token beyond those counts as the last of them.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, teacher_logits: Tensor, tokens: Tensor, temperature: float,
        teacher_temperature: float, real_tokens: int, alpha: float, overwrite: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
        rows, width = logits.shape
        temperatures = torch.full_like(tokens, temperature, dtype=torch.float32)
        teacher_temperatures = torch.full_like(temperatures, teacher_temperature)
        real = tokens.clamp(max=real_tokens - 1)
        logprobs, entropies, lse = softmax(logits, temperatures, tokens, width)
        real_lse = softmax(logits, temperatures, real, real_tokens)[2] if real_tokens < width else lse
        teacher_logprobs, _, teacher_lse = softmax(teacher_logits, teacher_temperatures, real, real_tokens)

        distributions = logits, temperatures, real_lse, teacher_logits, teacher_temperatures, teacher_lse
        student_kl, divergences = torch.empty_like(lse), torch.empty_like(lse)
        ctx.constants = width, teacher_logits.shape[1], real_tokens, alpha, _BLOCK
        _divergence_kernel[(rows,)](*distributions, student_kl, divergences, *ctx.constants, num_warps=8)
        ctx.save_for_backward(*distributions, student_kl, tokens, lse, entropies)
        ctx.mark_non_differentiable(teacher_logprobs)
        ctx.overwrite = overwrite
        return logprobs, entropies, divergences, teacher_logprobs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        logits, *saved = ctx.saved_tensors
        out = logits.detach() if ctx.overwrite else torch.empty_like(logits)
        torch.autograd.graph.increment_version(out)  # so that autograd refuses any later use of the logits
        rows, width = logits.shape
        blocks = triton.cdiv(width, _BLOCK)
        gradients = [gradient.contiguous() for gradient in grad_outputs[:3]]
        _divergence_backward_kernel[(rows * blocks,)](
            logits, *saved, *gradients, out, *ctx.constants, blocks, num_warps=4
        )
        return out, *[None] * 7
