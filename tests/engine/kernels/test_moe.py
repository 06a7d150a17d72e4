"""The MoE kernels against the blocks of transformers and peft. Without a GPU, Triton's are interpreted."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from rlctl.engine.kernels.moe import torch_ops, triton_groups, triton_merge, triton_ops
from rlctl.engine.kernels.moe.inputs import ExpertWeights
from rlctl.engine.models.lora import expert_weights, router_weight

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32  # the interpreter has no bfloat16 matmuls
TOLERANCE = 2e-2 if ON_GPU else 1e-5
HIDDEN, WIDTH, EXPERTS, TOP_K = 80, 48, 5, 3
FAMILIES = ["qwen3_moe", "qwen3_moe_unnormalized", "gpt_oss"]
REAL_SIZES = {
    "Qwen3-30B-A3B": (2048, 128, 8, 768),
    "Qwen3.6-35B-A3B": (2048, 256, 8, 512),
    "gpt-oss-20b": (2880, 32, 4, 2880),
}


@pytest.fixture(params=[triton_ops, torch_ops], ids=["triton", "torch"])
def ops(request):
    torch.manual_seed(0)
    return request.param


def noise(*shape):
    return torch.randn(*shape, device=DEVICE, dtype=DTYPE)


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


def swiglu(rows):
    gate, up = rows.float().chunk(2, 1)
    return (up * gate / (1 + (-gate).exp())).to(rows.dtype)


def clamped_glu(rows):
    gate, up = rows[:, ::2].float().clamp(max=7), rows[:, 1::2].float().clamp(-7, 7)
    return ((up + 1) * gate / (1 + (-1.702 * gate).exp())).to(rows.dtype)


class Block(nn.Module):
    """One of transformers' MoE blocks with random weights, and optionally with peft's LoRA."""

    def __init__(self, family, sizes=(HIDDEN, EXPERTS, TOP_K, WIDTH), rank=0):
        super().__init__()
        hidden, experts, self.top_k, width = sizes
        self.is_gpt_oss, self.normalize = family == "gpt_oss", family != "qwen3_moe_unnormalized"
        shared = {"hidden_size": hidden, "num_experts_per_tok": self.top_k, "experts_implementation": "eager"}
        with DEVICE:
            if self.is_gpt_oss:
                config = transformers.GptOssConfig(
                    num_local_experts=experts, intermediate_size=width, **shared
                )
                self.mlp = GptOssMLP(config)
            else:
                config = transformers.Qwen3MoeConfig(
                    num_experts=experts, moe_intermediate_size=width, norm_topk_prob=self.normalize, **shared
                )
                self.mlp = Qwen3MoeSparseMoeBlock(config)
        if rank:
            targets = ["gate_up_proj", "down_proj", "router.weight" if self.is_gpt_oss else "gate.weight"]
            config = peft.LoraConfig(
                r=rank, lora_alpha=rank * 0.7, target_modules=[], target_parameters=targets
            )
            peft.inject_adapter_in_model(config, self)
        self.to(DEVICE, DTYPE)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.3 if "bias" in name or "lora_B" in name else hidden**-0.5)

    def reference(self, x):
        out = self.mlp(x[None])
        return (out[0] if self.is_gpt_oss else out)[0]

    def route(self, ops, x):
        router = self.mlp.router if self.is_gpt_oss else self.mlp.gate
        return ops.route(x, *router_weight(router), self.top_k, self.normalize)

    def forward(self, ops, x):
        layers = [
            expert_weights(
                self.mlp.experts, name, f"{name}_bias" if self.is_gpt_oss else None, self.is_gpt_oss
            )
            for name in ("gate_up_proj", "down_proj")
        ]
        return ops.experts(x, *self.route(ops, x)[:2], *layers, clamped_glu if self.is_gpt_oss else swiglu)

    def gradients(self, out, x, direction):
        trained = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        gradients = torch.autograd.grad(out, [x, *trained.values()], direction.to(out.dtype))
        return {"out": out} | dict(zip(["x", *trained], gradients, strict=True))


def clearly_routed(block, count, hidden=HIDDEN):
    """Return tokens whose choice of experts is too clear for rounding to change it."""
    x = noise(4 * count, hidden)
    ranked = block.route(torch_ops, x).logits.sort(1, descending=True).values
    return x[(ranked[:, block.top_k - 1] - ranked[:, block.top_k]).topk(count).indices]


def assert_matches_the_reference(ops, block, x):
    plain, x_plain, direction = copy.deepcopy(block).float(), x.float().requires_grad_(), torch.randn_like(x)
    x = x.clone().requires_grad_()
    actual = block.gradients(block(ops, x), x, direction)
    expected = plain.gradients(plain.reference(x_plain), x_plain, direction)
    errors = {name: error(actual[name], expected[name]) for name in expected}
    # In bfloat16, rounding moves a few values across gpt-oss's clamp, where the gradient jumps.
    assert all(value < TOLERANCE * (3 if block.is_gpt_oss else 1) for value in errors.values()), errors
    return actual


@pytest.mark.parametrize("family", FAMILIES)
def test_the_output_and_the_gradients_are_those_of_transformers(ops, family):
    block = Block(family)
    gradients = assert_matches_the_reference(ops, block, clearly_routed(block, 7))
    assert len(gradients) == (8 if family == "gpt_oss" else 5)


@pytest.mark.parametrize(("family", "rank"), [("qwen3_moe", 3), ("gpt_oss", 16), ("qwen3_moe", 72)])
def test_with_lora_the_output_and_the_gradients_are_those_of_peft(ops, family, rank):
    block = Block(family, rank=rank)
    gradients = assert_matches_the_reference(ops, block, clearly_routed(block, 7))
    assert len([name for name in gradients if "lora_" in name]) == len(gradients) - 2 == 6


@pytest.mark.parametrize("rank", [0, 4])
def test_experts_with_several_tiles_of_rows_and_columns_are_right(rank):
    torch.manual_seed(0)
    block = Block("qwen3_moe", (272, 2, 2, 40), rank)
    assert_matches_the_reference(triton_ops, block, noise(130, 272))


@pytest.mark.parametrize("family", ["qwen3_moe_unnormalized", "gpt_oss"])
@pytest.mark.parametrize(
    "ops", [pytest.param(triton_ops, marks=pytest.mark.gpu), torch_ops], ids=["triton", "torch"]
)
def test_a_token_has_the_same_bits_in_any_batch(ops, family):
    torch.manual_seed(0)
    block, x, threads = Block(family), noise(333, HIDDEN), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        trained = block(ops, x)
        with torch.no_grad():
            for rows in (slice(0, 1), slice(332, 333), slice(5, 22), slice(100, 199)):
                assert torch.equal(block(ops, x[rows].clone()), trained[rows])
    finally:
        torch.set_num_threads(threads)


def test_an_expert_without_tokens_is_not_read_and_has_no_gradient(ops):
    x, chosen = noise(6, HIDDEN), torch.tensor([[3, 1]] * 6, device=DEVICE)
    gate_up, down = noise(EXPERTS, 2 * WIDTH, HIDDEN), noise(EXPERTS, HIDDEN, WIDTH)
    gate_up[::2] = down[::2] = torch.nan
    layers = [ExpertWeights(weight.requires_grad_(), None) for weight in (gate_up, down)]
    weights = torch.tensor([[0.75, 0.25]] * 6, device=DEVICE)
    out = ops.experts(x, chosen, weights, *layers, swiglu)
    outputs = [swiglu(x.double() @ gate_up[e].double().T) @ down[e].double().T for e in (3, 1)]
    assert error(out, 0.75 * outputs[0] + 0.25 * outputs[1]) < TOLERANCE
    for gradient in torch.autograd.grad(out.sum(), [gate_up, down]):
        assert gradient.isfinite().all()
        assert gradient.flatten(1).any(1).tolist() == [False, True, False, True, False]


def test_a_tie_goes_to_the_lower_expert(ops):
    x = torch.tensor([[1.0, 2, 1, 2, 1], [0, 0, 0, 0, 0], [-3, -2, -2, -2, -2]], device=DEVICE, dtype=DTYPE)
    routing = ops.route(x, torch.eye(5, device=DEVICE, dtype=DTYPE), None, 3, True)
    assert routing.experts.tolist() == [[1, 3, 0], [0, 1, 2], [1, 2, 3]]
    assert routing.weights[0].tolist() == pytest.approx([0.422319, 0.422319, 0.155362], abs=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_token_gets_real_experts_and_nan_weights(ops):
    x = noise(2, HIDDEN)
    x[0, 3] = torch.nan
    routing = ops.route(x, noise(EXPERTS, HIDDEN), None, TOP_K, True)
    assert routing.experts[0].tolist() == [0, 1, 2]
    assert routing.weights.isnan().tolist() == [[True] * 3, [False] * 3]


def test_the_logits_are_float32_and_differentiable(ops):
    inputs = [noise(*shape).requires_grad_() for shape in [(70, 144), (37, 144), (37,)]]
    logits, expected = ops.route(*inputs, 2, True).logits, nn.functional.linear(*(x.double() for x in inputs))
    assert error(logits, expected) < 1e-5
    gradients = (torch.autograd.grad(result.square().sum(), inputs) for result in (logits, expected))
    assert max(map(error, *gradients)) < TOLERANCE


@pytest.mark.parametrize(("tokens", "experts"), [(1, 4), (600, 20), (9000, 3)])
def test_grouping_is_a_stable_sort_and_its_tiles_cover_each_row_once(tokens, experts):
    torch.manual_seed(0)
    chosen = (torch.rand(tokens, 2, device=DEVICE) ** 3 * experts).long()
    groups, (sorted_experts, order) = triton_groups.group(chosen, experts), chosen.flatten().sort(stable=True)
    assert groups.pairs.tolist() == order.tolist()
    assert groups.tokens.tolist() == (order // 2).tolist()
    assert groups.rows.flatten().tolist() == order.argsort().tolist()
    ends = chosen.flatten().bincount(minlength=experts).cumsum(0).tolist()
    assert groups.bounds.T.tolist() == [[0, *ends[:-1]], ends]
    size = triton_groups.TILE_ROWS[groups.regime]
    covered = [
        (row, expert) for expert, first, end in groups.tiles.tolist() for row in range(first, end)[:size]
    ]
    assert covered == list(enumerate(sorted_experts.tolist()))


@pytest.mark.parametrize("rank", [3, 32])
def test_merging_adds_each_experts_update(rank):
    torch.manual_seed(0)
    weight, left, right = noise(3, 80, 144), noise(80, rank, 3).permute(2, 0, 1), noise(3, rank, 144)
    expected = weight.double() + 0.3 * left.double() @ right.double()
    assert error(triton_merge.merge(weight, left, right, 0.3), expected) < TOLERANCE / 5


@pytest.mark.parametrize("rank", [0, 4])
def test_the_backward_pass_keeps_the_input_and_rows_of_the_experts_width(rank):
    torch.manual_seed(0)
    block, x, saved = Block("qwen3_moe", (256, EXPERTS, TOP_K, 8), rank), noise(9, 256), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = block(triton_ops, x.requires_grad_())
    for parameter in block.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    assert out.requires_grad
    assert max(saved.values()) == x.numel()


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "rank"), [*((name, 16) for name in REAL_SIZES), ("Qwen3-30B-A3B", 0)])
def test_at_real_sizes_decoding_in_a_graph_has_the_bits_of_training(model, rank):
    torch.manual_seed(0)
    sizes = REAL_SIZES[model]
    block = Block("gpt_oss" if "gpt-oss" in model else "qwen3_moe", sizes, rank)
    x = clearly_routed(block, 4099, sizes[0])
    trained = assert_matches_the_reference(triton_ops, block, x)
    with torch.no_grad():
        for count in (16, 64, 256):
            tokens = x[:count].clone()
            assert torch.equal(block(triton_ops, tokens), trained["out"][:count])
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                decoded = block(triton_ops, tokens)
            tokens.copy_(x[-count:])
            graph.replay()
            assert torch.equal(decoded, trained["out"][-count:])

    x.requires_grad_()
    first, again = (block.gradients(block(triton_ops, x), x, x.detach()) for _ in range(2))
    assert all(torch.equal(first[name], again[name]) for name in first)
