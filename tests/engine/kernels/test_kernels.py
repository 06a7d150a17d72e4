"""The kernels against plain float64 arithmetic. Triton's run on a GPU, or else in its interpreter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlctl.engine import devices
from rlctl.engine.kernels import (
    attention,
    matmul,
    split_kv,
    suites,
    triton_attention,
    triton_attention_backward,
    triton_paged_attention,
    triton_tma,
    triton_vocabulary,
)
from rlctl.engine.kernels.activations import Glu
from rlctl.engine.kernels.attention import PAGE_SIZE, AttentionSettings, DecodeLayout
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.rowwise import NormSettings

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # the interpreter has no bfloat16 matmuls
TOLERANCE = 1e-2 if ON_GPU else 1e-5
SHAPES = [(6, 2, 32), (16, 8, 128), (9, 3, 64), (4, 4, 64), (28, 4, 128)] if ON_GPU else [(6, 2, 32)]
VARIANTS = [(*shape, None, False) for shape in SHAPES] + [(4, 1, 32, 20, False), (6, 2, 32, 65, True)]
if ON_GPU:  # Gemma 3 1B, Qwen3.5 and gpt-oss
    VARIANTS += [(4, 1, 256, 100, False), (8, 2, 256, None, False), (64, 8, 64, 128, True)]
each_variant = pytest.mark.parametrize(("heads", "kv_heads", "dim", "window", "has_sinks"), VARIANTS)


@pytest.fixture(params=["triton", "torch"])
def kernels(request):
    torch.manual_seed(0)
    return suites.triton_kernels() if request.param == "triton" else suites.torch_kernels(exact=True)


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


def plain_attention(qkv, kv_heads, visible, sinks=None):
    query, key, value = qkv.double().split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    key, value = (part.repeat_interleave(query.shape[1] // kv_heads, 1) for part in (key, value))
    weights = (torch.einsum("qhd,khd->hqk", query, key) * 0.1).exp() * visible
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def within(window, positions):
    distance = positions[:, None] - positions
    return (distance >= 0) & (distance < (window or torch.inf))


@pytest.mark.parametrize("width", [48, 1024, 3584] if ON_GPU else [48])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm_with_and_without_the_residual(kernels, width, offset):
    settings = NormSettings(0.01, offset)
    assert_same_function(
        lambda x, residual, weight: kernels.fused_add_rms_norm(x, residual, weight, settings),
        lambda x, residual, weight: (plain_norm(x + residual, weight + offset), x + residual),
        *(noise(19, width), noise(19, width), noise(width)),
    )
    assert_same_function(
        lambda x, weight: kernels.rms_norm(x, weight, settings),
        lambda x, weight: plain_norm(x, weight + offset),
        *(noise(19, width), noise(width)),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(72, 40), (1024, 3072), (6912, 1152), (1152, 13_824)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_matmul_of_few_rows_has_the_bits_of_a_large_one(inputs, outputs, has_bias):
    torch.manual_seed(0)
    devices.Cuda(exact=True)
    rows, weight, biases = noise(4096, inputs), noise(outputs, inputs), [noise(outputs)] * has_bias
    large = matmul.matmul(rows, [weight], biases, tiled=False)
    assert error(large, rows.double() @ weight.double().T + sum(biases)) < TOLERANCE
    for count in (1, 16, 65, 256, 512):
        assert torch.equal(matmul.matmul(rows[:count], [weight], biases, tiled=False), large[:count])


@pytest.mark.parametrize("dim", [32, 256])
def test_each_query_head_is_separated_from_its_output_gate(kernels, dim):
    assert_same_function(
        lambda x: kernels.split_gate(x, 3),
        lambda x: (x[:, [0, 2, 4, 6, 7, 8, 9]], x[:, [1, 3, 5]]),
        noise(5, 10, dim),
    )


def clamped_swiglu(x):
    gate, up = x[:, ::2].clamp(max=2.5), x[:, 1::2].clamp(-2.5, 2.5)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


@pytest.mark.parametrize(
    ("form", "plain"),
    [
        (Glu(), lambda x: x[:, :1100] * x[:, :1100].sigmoid() * x[:, 1100:]),
        (Glu(is_gelu=True), lambda x: F.gelu(x[:, :1100], approximate="tanh") * x[:, 1100:]),
        (Glu(alpha=1.702, limit=2.5, up_offset=1.0, interleaved=True), clamped_swiglu),
    ],
    ids=["swiglu", "geglu", "clamped"],
)
def test_gated_activations(kernels, form, plain):
    assert_same_function(lambda x: kernels.glu(x, form), plain, 3 * noise(3, 2200))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [*SHAPES, (8, 2, 256)])
@pytest.mark.parametrize(("normed", "offset", "fraction"), [(False, 0, 1), (True, 0, 1), (True, 1, 0.25)])
def test_rope_rotates_queries_and_keys_and_leaves_values(
    kernels, heads, kv_heads, dim, normed, offset, fraction
):
    pairs = int(dim * fraction) // 2
    angles = noise(19, pairs, dtype=torch.float32)

    def plain(qkv, *norms):
        query, key, value = qkv.split([heads, kv_heads, kv_heads], 1)
        scales = [weight + offset for weight in norms]
        both = torch.cat(list(map(plain_norm, (query, key), scales)) or [query, key], 1)
        rotated = (
            torch.complex(*both[..., : 2 * pairs].chunk(2, 2)) * torch.exp(1j * angles.double())[:, None]
        )
        return torch.cat([torch.cat([rotated.real, rotated.imag, both[..., 2 * pairs :]], 2), value], 1)

    settings = NormSettings(0.01, float(offset))
    assert_same_function(
        lambda qkv, *norms: kernels.rope(qkv, kv_heads, angles.cos(), angles.sin(), list(norms), settings),
        plain,
        *(noise(19, heads + 2 * kv_heads, dim), *(noise(dim) for _ in range(2 * normed))),
    )


@each_variant
def test_attention_within_groups_that_share_their_prompts(kernels, heads, kv_heads, dim, window, has_sinks):
    """A prompt of 100 with continuations of 3 and 61, then a lone prompt of 5."""
    packing = Packing.from_groups([([0] * 100, [[0] * 3, [], [0] * 61]), ([0] * 5, [])], DEVICE)
    span = torch.tensor([0] * 100 + [1] * 3 + [2] * 61 + [3] * 5, device=DEVICE)
    visible = ((span[:, None] == span) | ((span[:, None] < 3) & (span == 0))) & within(
        window, packing.positions
    )
    assert_same_function(
        lambda qkv, *sinks: kernels.attention.train(
            qkv, AttentionSettings(kv_heads, 0.1, window, *sinks), packing
        ),
        lambda qkv, *sinks: plain_attention(qkv, kv_heads, visible, *sinks),
        *(noise(169, heads + 2 * kv_heads, dim), *[2 + noise(heads)] * has_sinks),
    )


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window", "has_sinks"), VARIANTS[len(SHAPES) :])
def test_attention_when_many_rows_share_few_prompts(heads, kv_heads, dim, window, has_sinks):
    """The backward pass splits the rows that attend to such a prompt between several programs."""
    torch.manual_seed(0)
    groups = (
        [([0] * 66, [[0] * 110] * 10), ([0] * 3, [[0] * 60]), ([0] * 5, [])]
        if ON_GPU
        else [([0] * 9, [[0] * 50] * 5)]
    )
    packing = Packing.from_groups(groups, DEVICE)
    assert triton_attention_backward._splits(packing, kv_heads, 128 if dim > 128 else 64)[1] >= 4
    visible = torch.zeros(2 * packing.tokens.shape, dtype=torch.bool, device=DEVICE)
    for span in packing.spans:
        visible[span.first_row : span.visible_end, span.first_row : span.first_row + span.length] = True
    train = suites.triton_kernels().attention.train
    assert_same_function(
        lambda qkv, *sinks: train(qkv, AttentionSettings(kv_heads, 0.1, window, *sinks), packing),
        lambda qkv, *sinks: plain_attention(
            qkv, kv_heads, visible & within(window, packing.positions), *sinks
        ),
        *(noise(len(visible), heads + 2 * kv_heads, dim), *[2 + noise(heads)] * has_sinks),
    )


def behind_the_window_freed(pages, positions, window):
    """A page table for each position, with page 0 in place of the pages that it no longer reads."""
    last_keys = torch.arange(1, len(pages) + 1, device=pages.device) * PAGE_SIZE - 1
    return pages * (last_keys > positions[:, None] - (window or torch.inf))


def decode(qkv, settings, address, page_table, positions, prefix_len=0):
    """Run Triton's decode kernels on one group of sequences. `positions` is [sequences, tokens].

    A tile gets one segment too many, as it can in a draft model, and so takes two passes.
    """
    first, (_, heads, dim) = positions[:, 0].cpu().numpy(), qkv.shape
    last = np.minimum(np.maximum(first, prefix_len) + 70, page_table.shape[1] * PAGE_SIZE - 1)
    seqs = split_kv.DecodedSequences(first, last, np.zeros_like(first), np.full_like(first, prefix_len))
    lanes, segments = triton_paged_attention.schedule_sizes(
        heads - 2 * settings.kv_heads, settings.kv_heads, dim, positions.shape[1]
    )
    schedule = split_kv.schedule(seqs, page_table.cpu().numpy(), settings.window, lanes, segments + 1)
    partials = torch.full((split_kv.splits_for(last.max() + 1), *qkv.shape), torch.nan, device=DEVICE)
    tables = [*(torch.from_numpy(table).to(DEVICE) for table in schedule), partials]
    addresses = torch.tensor([table.data_ptr() for table in tables], device=DEVICE)
    layout = DecodeLayout(page_table, positions, positions.amax(1), addresses, lanes)
    return suites.triton_kernels().attention.decode(qkv, settings, address, layout)


@pytest.fixture
def short_splits(monkeypatch):
    """The interpreter is too slow for sequences that have several splits of the real size."""
    if not ON_GPU:
        for module in (split_kv, triton_attention, triton_paged_attention):
            monkeypatch.setattr(module, "SPLIT_SIZE", PAGE_SIZE)


@each_variant
@pytest.mark.parametrize("has_tma", [True, False] if ON_GPU else [None])
def test_decoding_from_scattered_pages_gives_the_bits_of_training(
    heads, kv_heads, dim, window, has_sinks, has_tma, short_splits, monkeypatch
):
    monkeypatch.setattr(triton_tma, "is_hopper_or_later", lambda: has_tma if ON_GPU else not has_sinks)
    torch.manual_seed(0)
    kernels, length = suites.triton_kernels().attention, 2300 if ON_GPU else 161
    settings = AttentionSettings(kv_heads, 0.1, window, 2 + noise(heads) if has_sinks else None)
    qkv, every = noise(length, heads + 2 * kv_heads, dim), torch.arange(length, device=DEVICE)
    pages = 1 + torch.randperm(length // PAGE_SIZE + 1, device=DEVICE).int()
    cache = noise((len(pages) + 1) * PAGE_SIZE, 2 * kv_heads, dim).fill_(torch.nan)
    address = torch.tensor(cache.data_ptr(), device=DEVICE)
    slots = pages[every // PAGE_SIZE].long() * PAGE_SIZE + every % PAGE_SIZE
    kernels.store_kv(qkv, kv_heads, address, every, slots)
    trained = kernels.train(qkv, settings, Packing.from_groups([([0] * 77, [[0] * (length - 77)])], DEVICE))
    assert error(trained, plain_attention(qkv, kv_heads, within(window, every), settings.sinks)) < TOLERANCE

    single = every if ON_GPU else torch.tensor([0, 63, 64, 83, 128, 160])
    prompt_len = length * 2 // 3
    with_drafts = every[prompt_len : -7 : 5 if ON_GPU else 17, None] + every[:8]
    with_drafts[0], with_drafts[1, 3:] = -1, -1  # a sequence that has ended, and one that is about to
    for positions, prefix_len in ((single[:, None], 0), (with_drafts, prompt_len)):
        rows = positions.flatten()
        page_table = behind_the_window_freed(pages, positions[:, 0], window).int()
        decoded = decode(qkv[rows], settings, address, page_table, positions, prefix_len)
        assert not decoded[rows < 0].any()
        assert error(decoded[rows >= 0], trained[rows[rows >= 0]]) < TOLERANCE
        if ON_GPU:
            assert torch.equal(decoded[rows >= 0], trained[rows[rows >= 0]])

    prefix_lens = [1, 63, 64, length - 61]
    rows = torch.cat([every[prefix_len : prefix_len + 61] for prefix_len in prefix_lens])
    packing = Packing.from_cached(prefix_lens, [[0] * 61] * len(prefix_lens), DEVICE)
    page_table = behind_the_window_freed(pages, every[prefix_lens], window)
    extended = kernels.extend(qkv[rows], settings, address, page_table, packing)
    assert error(extended, trained[rows]) < TOLERANCE
    if ON_GPU:
        assert torch.equal(extended, trained[rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "has_sinks"),
    [(9, 3, 64, None, False), (4, 4, 48, None, False), (4, 1, 256, 100, False), (8, 2, 64, 128, True)],
)
def test_on_a_cpu_decoding_gives_the_bits_of_training_at_every_position(
    heads, kv_heads, dim, window, has_sinks, dtype
):
    torch.manual_seed(0)
    settings = AttentionSettings(kv_heads, 0.1, window, torch.randn(heads).to(dtype) if has_sinks else None)
    qkv, every = torch.randn(600, heads + 2 * kv_heads, dim).to(dtype), torch.arange(600)
    pages, cache = 1 + torch.randperm(10), torch.randn(11 * PAGE_SIZE, 2 * kv_heads, dim).to(dtype)
    attention.store_kv(qkv, kv_heads, cache, every, pages[every // PAGE_SIZE] * PAGE_SIZE + every % PAGE_SIZE)
    packing = Packing.from_groups([([0] * 77, [[0] * 523])], torch.device("cpu"))
    trained = attention.packed_exact(qkv.requires_grad_(), settings, packing)
    with torch.no_grad():
        for rows in (*every.view(-1, 8).T, torch.tensor([599]), torch.tensor([0])):
            layout = DecodeLayout(behind_the_window_freed(pages, rows, window), rows[:, None], None, None, 0)
            assert torch.equal(attention.paged_decode(qkv[rows], settings, cache, layout), trained[rows])


def test_on_a_cpu_whose_blocks_round_differently_training_attends_token_by_token(monkeypatch):
    block, probe = attention._block, attention._blocks_match_decoding.__wrapped__
    monkeypatch.setattr(attention, "_blocks_match_decoding", probe)
    monkeypatch.setattr(
        attention,
        "_block",
        lambda queries, *rest: block(queries, *rest) * (1 + 1e-6 * (queries.shape[1] == 8)),
    )
    torch.manual_seed(0)
    qkv, settings = torch.randn(8, 8, 16), AttentionSettings(2, 0.1)
    trained = attention.packed_exact(qkv, settings, Packing.from_groups([([0] * 8, [])], qkv.device))
    cache = F.pad(qkv[:, 4:], (0, 0, 0, 0, 0, PAGE_SIZE - 8))
    layout = DecodeLayout(torch.zeros(1, 1, dtype=torch.int64), torch.arange(8)[None], None, None, 0)
    assert torch.equal(attention.paged_decode(qkv, settings, cache, layout), trained)


@pytest.mark.parametrize("overwrite", [False, True])
def test_fused_scores_and_their_gradient_match_plain_softmax(overwrite):
    torch.manual_seed(0)
    tokens = torch.tensor([0, 9000, 4096, 17, 4095], device=DEVICE)

    def plain(logits):
        logprobs = torch.log_softmax(logits / 0.7, 1)
        return logprobs[range(5), tokens], -(logprobs.exp() * logprobs).sum(1)

    def fused(logits):
        return triton_vocabulary.Scores.apply(
            logits.clone(), tokens, torch.full((5,), 0.7, device=DEVICE), overwrite
        )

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
    assert all(map(torch.equal, chosen, triton_vocabulary.Scores.apply(logits, tokens, temperatures, False)))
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
