"""The Gated DeltaNet kernels against transformers. Triton's run on a GPU, or else in its interpreter."""

import itertools

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5TextConfig

from rlctl.engine.kernels.delta_net import torch_ops, triton_ops
from rlctl.engine.kernels.delta_net.inputs import DeltaNetSizes, DeltaNetState, DeltaNetWeights
from rlctl.engine.kernels.packing import Packing

ON_GPU = torch.cuda.is_available()
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if ON_GPU else CPU
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # the interpreter has no bfloat16 matmuls
ODD_SIZES = DeltaNetSizes(key_heads=3, value_heads=6, key_dim=11, value_dim=7, taps=3)
TRITON_SIZES = [DeltaNetSizes(1, 2, 32, 16, 4)]
if ON_GPU:
    TRITON_SIZES += [DeltaNetSizes(16, 16, 128, 128, 4), DeltaNetSizes(16, 32, 128, 128, 4)]
    TRITON_SIZES += [DeltaNetSizes(2, 4, 16, 16, 4), DeltaNetSizes(2, 2, 64, 64, 3)]
each_case = pytest.mark.parametrize(
    ("ops", "sizes", "device", "dtype"),
    [
        pytest.param(torch_ops, ODD_SIZES, CPU, torch.float32, id="torch-float32"),
        pytest.param(torch_ops, ODD_SIZES, CPU, torch.bfloat16, id="torch-bfloat16"),
        *(
            pytest.param(triton_ops, sizes, DEVICE, DTYPE, id=f"triton-{sizes.value_heads}x{sizes.value_dim}")
            for sizes in TRITON_SIZES
        ),
    ],
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_weights(sizes, device, dtype, decay_rate=0.05):
    tensors = (
        0.5 * torch.randn(sizes.channels, sizes.taps),
        (decay_rate * (0.5 + torch.rand(sizes.value_heads))).log(),
        torch.randn(sizes.value_heads),
        1 + 0.3 * torch.randn(sizes.value_dim),
    )
    return DeltaNetWeights(*(tensor.to(device, dtype) for tensor in tensors), 1e-5, sizes.key_heads)


def random_rows(count, sizes, device, dtype):
    return torch.randn(count, sizes.channels + sizes.out_width + 2 * sizes.value_heads).to(device, dtype)


def pack(groups, device):
    """A group is the length of a prompt, followed by those of its continuations."""
    return Packing.from_groups([([0] * prompt, [[0] * n for n in rest]) for prompt, *rest in groups], device)


def sequence_rows(span):
    """The rows of a span's prompt, followed by its own rows."""
    prompt = range(span.prompt_row, span.prompt_row + span.prefix_len)
    return [*prompt, *range(span.first_row, span.first_row + span.length)]


class Columns(torch.nn.Module):
    def __init__(self, start, end):
        super().__init__()
        self.columns = slice(start, end)

    def forward(self, x):
        return x[..., self.columns]


def transformers_layer(weights):
    """Transformers' layer on a CPU in float32, whose projections only select columns of the input."""
    sizes = weights.sizes
    config = Qwen3_5TextConfig(
        hidden_size=8,
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        linear_num_key_heads=sizes.key_heads,
        linear_num_value_heads=sizes.value_heads,
        linear_key_head_dim=sizes.key_dim,
        linear_value_head_dim=sizes.value_dim,
        linear_conv_kernel_dim=sizes.taps,
        rms_norm_eps=weights.eps,
    )
    layer = modeling_qwen3_5.Qwen3_5GatedDeltaNet(config, 0)
    edges = itertools.accumulate([0, sizes.channels, sizes.out_width, sizes.value_heads, sizes.value_heads])
    layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a = itertools.starmap(
        Columns, itertools.pairwise(edges)
    )
    layer.out_proj = torch.nn.Identity()
    parameters = [layer.conv1d.weight, layer.A_log, layer.dt_bias, layer.norm.weight]
    for parameter, value in zip(parameters, weights.parameters(), strict=True):
        parameter.data.copy_(value.detach().view_as(parameter))
    return layer, parameters


def error(actual, expected):
    return ((actual.cpu().float().view_as(expected) - expected).norm() / expected.norm()).item()


@each_case
@pytest.mark.parametrize(
    ("groups", "decay_rate"),
    [
        pytest.param([(67, 3, 66)], 0.02, id="across chunks"),
        pytest.param([(1, 1, 4), (2, 2), (3,)], 0.3, id="shorter than the convolution"),
        pytest.param([(9, 30)], 12.0, id="strong decay"),
    ],
)
def test_results_and_gradients_match_transformers(ops, sizes, device, dtype, groups, decay_rate):
    packing, weights = pack(groups, device), random_weights(sizes, device, dtype, decay_rate)
    projected = random_rows(len(packing.tokens), sizes, device, dtype)
    inputs = [tensor.requires_grad_() for tensor in (projected, *weights.parameters())]
    out = ops.packed(projected, weights, packing)
    direction = torch.randn_like(out, device=CPU).to(device)
    actual = torch.autograd.grad(out, inputs, direction)

    layer, parameters = transformers_layer(weights)
    rows = projected.detach().cpu().float().requires_grad_()
    expected_out = torch.cat([layer(rows[None, sequence_rows(s)])[0, s.prefix_len :] for s in packing.spans])
    expected = torch.autograd.grad(expected_out, [rows, *parameters], direction.cpu().float())

    widths = [sizes.key_heads * sizes.key_dim] * 2 + [sizes.out_width] * 2 + [sizes.value_heads] * 2
    names = ["out", "query", "key", "value", "gate", "beta", "decay", "conv", "a_log", "dt_bias", "norm"]
    pairs = zip(
        (out, *actual[0].split(widths, 1), *actual[1:]),
        (expected_out, *expected[0].split(widths, 1), *expected[1:]),
        strict=True,
    )
    errors = {name: error(*pair) for name, pair in zip(names, pairs, strict=True)}
    assert all(value < (3e-2 if dtype == torch.bfloat16 else 1e-3) for value in errors.values()), errors


@pytest.mark.gpu
@pytest.mark.parametrize("distinct_tokens", [1, 3, 8192])
def test_rounding_to_bfloat16_does_not_build_up_in_a_long_sequence(distinct_tokens):
    """The state hardly decays. A repeated token makes a chunk's keys parallel, which is hardest to solve."""
    sizes = DeltaNetSizes(2, 2, 128, 128, 4)
    weights = random_weights(sizes, DEVICE, DTYPE, decay_rate=1e-4)
    projected = random_rows(distinct_tokens, sizes, DEVICE, DTYPE)[torch.arange(8192) % distinct_tokens]
    out = triton_ops.packed(projected, weights, pack([(8192,)], DEVICE))
    with torch.no_grad():
        expected = transformers_layer(weights)[0](projected.cpu().float()[None])[0]
    assert error(out[-512:], expected[-512:]) < 1e-2


@each_case
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_in_the_decay_reaches_the_result(ops, sizes, device, dtype):
    weights = random_weights(sizes, device, dtype, decay_rate=torch.nan)
    assert ops.packed(random_rows(3, sizes, device, dtype), weights, pack([(3,)], device)).isnan().all()


@each_case
def test_frozen_parameters_leave_the_gradient_of_the_input_unchanged(ops, sizes, device, dtype):
    packing, weights = pack([(9,)], device), random_weights(sizes, device, dtype)
    projected = random_rows(9, sizes, device, dtype).requires_grad_()
    (frozen,) = torch.autograd.grad(ops.packed(projected, weights, packing).sum(), projected)
    for parameter in weights.parameters():
        parameter.requires_grad_()
    (trained,) = torch.autograd.grad(ops.packed(projected, weights, packing).sum(), projected)
    assert error(frozen, trained.cpu().float()) < (3e-3 if dtype == torch.bfloat16 else 1e-6)


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@each_case
@pytest.mark.usefixtures("two_threads")
def test_training_prefill_and_decoding_give_the_same_bits(ops, sizes, device, dtype):
    """Each sequence is cut in four: a prefill, a prefill from that state, decoding, and a last prefill."""
    long, prefilled, decoded = (19, 11, 6) if ops is triton_ops and not ON_GPU else (301, 2, 20)
    packing, weights = pack([(2, 38, long), (23,), (5, 13)], device), random_weights(sizes, device, dtype)
    projected = random_rows(len(packing.tokens), sizes, device, dtype)
    expected, _ = ops.prefill(projected, weights, packing, None)
    assert torch.equal(ops.packed(projected, weights, packing), expected)

    sequences, done = [sequence_rows(packing.spans[entry]) for entry in (1, 2, 3, 5)], [0] * 4

    def next_rows(counts):
        pieces = [rows[start:][:count] for rows, start, count in zip(sequences, done, counts, strict=True)]
        done[:] = (start + len(piece) for start, piece in zip(done, pieces, strict=True))
        return pieces

    def prefill(counts, state):
        prefix_lens, pieces = list(done), next_rows(counts)
        packing = Packing.from_cached(prefix_lens, pieces, device) if state else pack(zip(counts), device)
        rows = list(itertools.chain(*pieces))
        out, state = ops.prefill(projected[rows], weights, packing, state)
        assert torch.equal(out, expected[rows])
        return state

    state = prefill([prefilled, long - 17, 13, 3], prefill([1, 6, 3, 1], None))
    cache = DeltaNetState(*(field.new_full((7, *field.shape[1:]), torch.nan) for field in state))
    slots = [4, 1, 6, 2]
    cache.conv[slots], cache.recurrent[slots] = state
    addresses = DeltaNetState(*(torch.tensor(field.data_ptr(), device=device) for field in cache))
    steps = [decoded, 6, 5, 1]  # the Triton kernels update the state after every 16 tokens
    for step, slot_type in zip(range(decoded), itertools.cycle([torch.int32, torch.int64])):
        rows = list(itertools.chain(*next_rows([int(step < count) for count in steps])))
        padded_slots = torch.tensor([0, *slots[: len(rows)], 0], dtype=slot_type, device=device)
        out = ops.decode(
            projected[[0, *rows, 0]], weights, addresses if ops is triton_ops else cache, padded_slots
        )
        assert torch.equal(out[1:-1], expected[rows])
        assert out.isfinite().all()
    prefill([99] * 4, DeltaNetState(*(field[slots] for field in cache)))
    assert all(field[[3, 5]].isnan().all() for field in cache)
