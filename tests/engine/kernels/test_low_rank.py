"""The matmul by quantised weights with LoRA updates that are not merged, against float64."""

import pytest
import torch

from rlctl.engine import devices
from rlctl.engine.kernels import triton_low_rank
from rlctl.engine.kernels.low_rank import LoraFactors, qlora_matmul
from rlctl.engine.models import bnb


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("rank", [3, 20])
def test_an_update_is_added_to_its_own_columns(rank):
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float16)
    shapes = (35, 300), (rank + 2, 300), (130, rank), (35, 140)
    rows, lora_a, lora_b, out = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    expected = out.double()
    expected[:, 7:137] += 0.3 * rows.double() @ lora_a[2:].double().T @ lora_b.double().T
    triton_low_rank.add_up(out[:, 7:137], triton_low_rank.down(rows, lora_a)[:, 2:], lora_b, 0.3)
    assert error(out, expected) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "tolerance"), [("nf4", 0.1), ("int8", 0.012)])
def test_at_a_real_size_decoding_in_a_graph_has_the_bits_of_training(scheme, tolerance):
    device = devices.open_device("gpu", 1)
    torch.manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02

    rows, weights = noise(1000, 2560) * 50, [noise(4096, 2560), noise(1024, 2560)]
    updates = [LoraFactors(noise(16, 2560), noise(len(weight), 16), 2.0) for weight in weights]
    quantised = [bnb.quantise(weight, scheme) for weight in weights]
    assert error(quantised[0].dequantise(), weights[0].double()) < tolerance
    on_host = quantised[0].to(torch.device("cpu")).dequantise()
    torch.testing.assert_close(quantised[0].dequantise().cpu(), on_host)

    def multiply(x):
        return qlora_matmul(x, False, lambda: [weight.dequantise() for weight in quantised], [], updates)

    merged = [
        weight.dequantise().double() + scale * lora_b.double() @ lora_a.double()
        for weight, (lora_a, lora_b, scale) in zip(quantised, updates, strict=True)
    ]
    everything, few = multiply(rows), rows[37:53].clone()
    assert error(everything, rows.double() @ torch.cat(merged).T) < 5e-3
    assert torch.equal(device.capture_graph(lambda: multiply(few))(), everything[37:53])
