"""The kernels against plain float64 arithmetic. Triton's run on a GPU, or else in its interpreter."""

import pytest
import torch

from rlctl.engine.kernels import attention, suites, triton_vocabulary
from rlctl.engine.kernels.attention import PAGE_SIZE
from rlctl.engine.kernels.packing import Packing

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # the interpreter has no bfloat16 matmuls
TOLERANCE = 1e-2 if ON_GPU else 1e-5
SHAPES = [(6, 2, 32), (16, 8, 128), (9, 3, 64), (4, 4, 64), (28, 4, 128)] if ON_GPU else [(6, 2, 32)]
each_shape = pytest.mark.parametrize(("heads", "kv_heads", "dim"), SHAPES)


@pytest.fixture(params=[suites.triton_kernels, suites.torch_kernels], ids=["triton", "torch"])
def kernels(request):
    torch.manual_seed(0)
    return request.param(exact=True)


def noise(*shape, dtype=DTYPE):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


def assert_same_function(kernel, plain, *inputs):
    """Compare the results, and their gradients in random directions."""
    inputs = [tensor.requires_grad_() for tensor in inputs]
    actual, expected = kernel(*inputs), plain(*(tensor.double() for tensor in inputs))
    actual, expected = ((tensor,) if torch.is_tensor(tensor) else tensor for tensor in (actual, expected))
    directions = [torch.randn_like(tensor) for tensor in actual]
    gradients = (torch.autograd.grad(results, inputs, directions) for results in (actual, expected))
    for pair in (*zip(actual, expected, strict=True), *zip(*gradients, strict=True)):
        assert error(*pair) < TOLERANCE


def plain_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight


def plain_attention(qkv, kv_heads, visible):
    query, key, value = qkv.double().split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    key, value = (part.repeat_interleave(query.shape[1] // kv_heads, 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / qkv.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("width", [48, 1024, 3584] if ON_GPU else [48])
def test_fused_add_rms_norm(kernels, width):
    assert_same_function(
        lambda x, residual, weight: kernels.fused_add_rms_norm(x, residual, weight, 0.01),
        lambda x, residual, weight: (plain_norm(x + residual, weight), x + residual),
        *(noise(19, width), noise(19, width), noise(width)),
    )


def test_swiglu(kernels):
    assert_same_function(
        kernels.swiglu, lambda x: x[:, :1100] * x[:, :1100].sigmoid() * x[:, 1100:], 3 * noise(3, 2200)
    )


@each_shape
@pytest.mark.parametrize("normed", [False, True])
def test_rope_rotates_queries_and_keys_and_leaves_values(kernels, heads, kv_heads, dim, normed):
    angles = noise(19, dim // 2, dtype=torch.float32)
    cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)

    def plain(qkv, *norms):
        query, key, value = qkv.split([heads, kv_heads, kv_heads], 1)
        both = torch.cat(list(map(plain_norm, (query, key), norms)) or [query, key], 1)
        rotated = torch.complex(*both.chunk(2, 2)) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([torch.cat([rotated.real, rotated.imag], 2), value], 1)

    assert_same_function(
        lambda qkv, *norms: kernels.rope(qkv, kv_heads, cos, sin, list(norms), 0.01),
        plain,
        *(noise(19, heads + 2 * kv_heads, dim), *(noise(dim) for _ in range(2 * normed))),
    )


@each_shape
def test_attention_within_groups_that_share_their_prompts(kernels, heads, kv_heads, dim):
    """A prompt of 70 with continuations of 3 and 61, then a lone prompt of 5."""
    packing = Packing.from_groups([([0] * 70, [[0] * 3, [], [0] * 61]), ([0] * 5, [])], DEVICE)
    span = torch.tensor([0] * 70 + [1] * 3 + [2] * 61 + [3] * 5, device=DEVICE)
    visible = ((span[:, None] == span) | ((span[:, None] < 3) & (span == 0))).tril()
    assert_same_function(
        lambda qkv: kernels.train(qkv, kv_heads, packing),
        lambda qkv: plain_attention(qkv, kv_heads, visible),
        noise(139, heads + 2 * kv_heads, dim),
    )


@each_shape
@pytest.mark.parametrize("exact", [True, False])
def test_decoding_from_scattered_pages_gives_the_bits_of_training(heads, kv_heads, dim, exact):
    torch.manual_seed(0)
    kernels, length = suites.triton_kernels(exact=exact), 2000 if ON_GPU else 131
    qkv, every = noise(length, heads + 2 * kv_heads, dim), torch.arange(length, device=DEVICE)
    pages = torch.randperm(length // PAGE_SIZE + 1, device=DEVICE).int()
    cache = torch.full((len(pages) * PAGE_SIZE, 2 * kv_heads, dim), torch.nan, dtype=DTYPE, device=DEVICE)
    address = torch.tensor(cache.data_ptr(), device=DEVICE)
    kernels.store_kv(
        qkv, kv_heads, address, every, pages[every // PAGE_SIZE].long() * PAGE_SIZE + every % PAGE_SIZE
    )
    positions = every if ON_GPU else torch.tensor([0, 1, 63, 64, 65, 130])

    decoded = kernels.decode(qkv[positions], kv_heads, address, pages.repeat(len(positions), 1), positions)
    trained = kernels.train(qkv, kv_heads, Packing.from_groups([([0] * 77, [[0] * (length - 77)])], DEVICE))
    assert error(decoded, plain_attention(qkv, kv_heads, every[:, None] >= every)[positions]) < TOLERANCE
    if ON_GPU and exact:
        assert torch.equal(decoded, trained)

    prefix_lens = [1, 63, 64, length - 61]
    rows = torch.cat([every[prefix_len : prefix_len + 61] for prefix_len in prefix_lens])
    packing = Packing.from_cached(prefix_lens, [[0] * 61] * len(prefix_lens), DEVICE)
    extended = kernels.extend(qkv[rows], kv_heads, address, pages.repeat(len(prefix_lens), 1), packing)
    assert error(extended, trained[rows]) < TOLERANCE
    if ON_GPU:
        assert torch.equal(extended, trained[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (4, 4, 48)])
def test_on_a_cpu_decoding_gives_the_bits_of_training_at_every_position(heads, kv_heads, dim, dtype):
    torch.manual_seed(0)
    qkv, every = torch.randn(600, heads + 2 * kv_heads, dim).to(dtype), torch.arange(600)
    pages, cache = torch.randperm(10), torch.randn(10 * PAGE_SIZE, 2 * kv_heads, dim).to(dtype)
    attention.store_kv(qkv, kv_heads, cache, every, pages[every // PAGE_SIZE] * PAGE_SIZE + every % PAGE_SIZE)
    packing = Packing.from_groups([([0] * 77, [[0] * 523])], torch.device("cpu"))
    trained = attention.packed_exact(qkv.requires_grad_(), kv_heads, packing)
    with torch.no_grad():
        for rows in (*every.view(-1, 8).T, torch.tensor([599]), torch.tensor([0])):
            decoded = attention.paged_decode(qkv[rows], kv_heads, cache, pages.repeat(len(rows), 1), rows)
            assert torch.equal(decoded, trained[rows])


def test_fused_scores_and_their_gradient_match_plain_softmax():
    torch.manual_seed(0)
    tokens = torch.tensor([0, 9000, 4096, 17, 4095], device=DEVICE)

    def plain(logits):
        logprobs = torch.log_softmax(logits / 0.7, 1)
        return logprobs[range(5), tokens], -(logprobs.exp() * logprobs).sum(1)

    def fused(logits):
        return triton_vocabulary.Scores.apply(logits, tokens, torch.full((5,), 0.7, device=DEVICE))

    assert_same_function(fused, plain, logits := 3 * noise(5, 9001))
    assert max(map(error, fused(logits), plain(logits.double()))) < 1e-5


def test_fused_sampling_inverts_the_cdf_or_takes_the_first_likeliest_token():
    logits = torch.full((7, 9001), -torch.inf, dtype=DTYPE, device=DEVICE)
    logits[:, [3, 4096, 5000, 9000]] = 2.0
    logits[6, 3] = 1.0
    temperatures = torch.tensor([1.0, 1, 1, 1, 0.5, 0, 0], device=DEVICE)
    uniforms = torch.tensor([0.0, 0.24, 0.26, 0.6, 0.99, 0.99, 0.0], device=DEVICE)
    tokens, logprobs, entropy = triton_vocabulary.sample(logits, temperatures, uniforms)
    assert tokens.tolist() == [3, 3, 4096, 5000, 9000, 3, 4096]
    assert entropy[:6].tolist() == (-logprobs[:6]).tolist() == pytest.approx([1.386294] * 6)


def test_a_chosen_token_has_its_place_in_the_distribution_and_the_bits_of_its_score():
    torch.manual_seed(0)
    rows = 512 if ON_GPU else 8
    logits, uniforms = 3 * noise(rows, 9001), torch.rand(rows, device=DEVICE)
    temperatures = torch.full_like(uniforms, 0.7)
    tokens, *chosen = triton_vocabulary.sample(logits, temperatures, uniforms)
    assert all(map(torch.equal, chosen, triton_vocabulary.Scores.apply(logits, tokens, temperatures)))
    upto = torch.softmax(logits.double() / 0.7, 1).cumsum(1)[range(rows), tokens]
    assert ((upto - chosen[0].exp() - 1e-5 < uniforms) & (uniforms < upto + 1e-5)).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("nan_at", [7, slice(None)])
def test_a_nan_logit_gives_a_nan_logprob_and_a_real_token(nan_at):
    logits = noise(1, 100)
    logits[0, nan_at] = torch.nan
    tokens, logprobs, _ = triton_vocabulary.sample(logits, *torch.full((2, 1), 0.5, device=DEVICE))
    assert logprobs.isnan().all()
    assert 0 <= tokens.item() < 100
