"""The Triton kernels against plain float64 arithmetic: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from rlctl.engine.kernels import triton_attention, triton_vocabulary, vocabulary
from rlctl.engine.kernels.attention import PAGE
from rlctl.engine.kernels.packing import Packing

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # the interpreter has no bfloat16 products
TOLERANCE = 1e-2 if ON_GPU else 1e-5
SHAPES = [(6, 2, 32), (16, 8, 128), (9, 3, 64)] if ON_GPU else [(6, 2, 32)]


def noise(*shape, dtype=DTYPE):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def plain_attention(query, key, value, visible):
    group = query.shape[1] // key.shape[1]
    key, value = (part.double().repeat_interleave(group, 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * 0.2
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def shared_prompts():
    """A prompt of 70 with continuations of 3 and 61, then a lone prompt of 5; and what each row may see."""
    packing = Packing.of([([0] * 70, [[0] * 3, [], [0] * 61]), ([0] * 5, [])], DEVICE)
    span = torch.tensor([0] * 70 + [1] * 3 + [2] * 61 + [3] * 5, device=DEVICE)
    related = (span[:, None] == span) | ((span[:, None] < 3) & (span == 0))
    return packing, related.tril()


@pytest.mark.parametrize(("heads", "key_heads", "dim"), SHAPES)
def test_packed_attention_matches_plain_attention(heads, key_heads, dim):
    torch.manual_seed(0)
    packing, visible = shared_prompts()
    inputs = [noise(139, count, dim).requires_grad_() for count in (heads, key_heads, key_heads)]
    query, key, value = inputs
    out = triton_attention.packed(query, key[packing.key_rows], value[packing.key_rows], packing, 0.2)
    expected = plain_attention(*inputs, visible)
    assert error(out, expected) < TOLERANCE
    if ON_GPU:  # the backward pass is torch's flash attention
        direction = noise(*out.shape)
        pairs = zip(
            *(torch.autograd.grad(result, inputs, direction) for result in (out, expected)), strict=True
        )
        assert max(error(found, wanted.double()) for found, wanted in pairs) < 2e-2


@pytest.mark.parametrize(("heads", "key_heads", "dim"), SHAPES)
def test_decoding_from_scattered_pages_gives_the_bits_of_packed_attention(heads, key_heads, dim):
    torch.manual_seed(0)
    length = 2000 if ON_GPU else 131
    query, key, value = (noise(length, count, dim) for count in (heads, key_heads, key_heads))
    pages = torch.randperm(length // PAGE + 1, device=DEVICE).int()
    cache = torch.full((len(pages) * PAGE, 2, key_heads, dim), torch.nan, dtype=DTYPE, device=DEVICE)
    address, every = torch.tensor(cache.data_ptr(), device=DEVICE), torch.arange(length, device=DEVICE)
    triton_attention.store(key, value, address, pages[every // PAGE] * PAGE + every % PAGE)
    positions = every if ON_GPU else torch.tensor([0, 1, 63, 64, 65, 130])

    decoded = triton_attention.paged(
        query[positions], address, pages.repeat(len(positions), 1), positions, key_heads, 0.2
    )
    packed = triton_attention.packed(query, key, value, Packing.of([([0] * length, [])], DEVICE), 0.2)
    assert error(decoded, plain_attention(query, key, value, every[:, None] >= every)[positions]) < TOLERANCE
    assert (
        torch.equal(decoded, packed[positions])
        if ON_GPU
        else error(decoded, packed[positions].double()) < 1e-6
    )


def test_fused_scores_and_their_gradient_match_plain_softmax():
    torch.manual_seed(0)
    logits = (3 * noise(5, 9001)).requires_grad_()
    tokens, directions = (
        torch.tensor([0, 9000, 4096, 17, 4095], device=DEVICE),
        noise(2, 5, dtype=torch.float32),
    )
    found = triton_vocabulary.Scores.apply(logits, tokens, torch.full((5,), 1 / 0.7, device=DEVICE))
    plain = torch.log_softmax(logits.double() / 0.7, 1)
    expected = plain[range(5), tokens], -(plain.exp() * plain).sum(1)
    assert max(map(error, found, expected)) < 1e-5
    (gradient,), (wanted,) = (
        torch.autograd.grad(both, logits, list(directions)) for both in (found, expected)
    )
    assert error(gradient, wanted.double()) < TOLERANCE


def test_fused_choice_inverts_the_distribution():
    logits = torch.full((5, 9001), -torch.inf, dtype=DTYPE, device=DEVICE)
    logits[:, [3, 4096, 5000, 9000]] = 2.0
    scales, uniforms = torch.ones(5, device=DEVICE), torch.tensor([0.0, 0.24, 0.26, 0.6, 0.99], device=DEVICE)
    normalisers, entropy = triton_vocabulary.normalise(logits, scales)
    assert triton_vocabulary.invert(logits, scales, normalisers, uniforms).tolist() == [
        3,
        3,
        4096,
        5000,
        9000,
    ]
    assert entropy.tolist() == pytest.approx([1.386294] * 5)


def test_a_nan_logit_gives_a_nan_logprob_and_a_real_token():
    logits = noise(1, 100)
    logits[0, 7] = torch.nan
    choice = vocabulary.choose(logits, torch.ones(1, device=DEVICE), torch.full((1,), 0.5, device=DEVICE))
    assert choice.logprobs.isnan().all()
    assert 0 <= choice.tokens.item() < 100
