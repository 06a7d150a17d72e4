"""The matmul cache of a CPU, and oneDNN's packed weights, against plain matmuls."""

import pytest
import torch
from torch import nn

from rlctl.engine.kernels import matmul, onednn
from rlctl.engine.kernels.matmul_cache import MatmulCache
from rlctl.engine.workers.parts import trained_policy
from tests.support import local
from tests.support.recipes import SHORT, write_recipe


def test_only_new_rows_are_multiplied_until_the_cache_is_full():
    torch.manual_seed(0)
    cache, rows, counts = MatmulCache(4, 6, 3, torch.float32), torch.randn(7, 6), []

    def multiply(inputs):
        counts.append(len(inputs))
        return 2 * inputs[:, :3]

    for picked in ([0, 1], [1, 2, 2, 0], [2, 1], [0, 3, 4], [3, 0], [0, 1, 2, 5, 6], [0]):
        out = cache.apply(multiply, rows[picked])
        assert torch.equal(out, 2 * rows[picked, :3])
        out.zero_()
    assert counts == [2, 1, 3, 5, 1]


def test_rows_with_the_same_checksum_get_their_own_results():
    cache, rows = MatmulCache(4, 4, 4, torch.float32), torch.tensor([[1.0, 2, 3, 4], [3, 4, 1, 2]])
    for picked in ([0], [1], [0, 1]):
        assert torch.equal(cache.apply(torch.neg, rows[picked]), -rows[picked])


@pytest.mark.parametrize("bias", [False, True])
def test_a_cached_projection_has_the_bits_of_an_uncached_one(bias):
    """On a CPU that oneDNN serves, the 20 rows use the packed weight, and the 200 use the plain one."""
    torch.manual_seed(0)
    layers, rows = [nn.Linear(512, width, bias) for width in (512, 64)], torch.randn(220, 512)
    projection = matmul.Projection(*layers)
    expected = projection(rows)
    plain = torch.cat([layer(rows) for layer in layers], 1)
    projection.cache = MatmulCache(220, 512, 576, torch.float32)
    assert torch.equal(projection(rows[:20]), expected[:20])
    assert torch.equal(projection(rows), expected)
    assert torch.allclose(expected, plain, atol=1e-5)


def test_the_probe_notices_a_packed_weight_that_gives_other_bits(monkeypatch):
    monkeypatch.setattr(onednn, "serves", lambda weight: True)
    monkeypatch.setattr(onednn, "linear", lambda rows, weight, bias: (rows[:, None] * weight).sum(2))
    for pack, is_invariant in ((torch.clone, True), (lambda weight: weight * 1.001, False)):
        monkeypatch.setattr(onednn, "pack", pack)
        assert matmul.is_batch_invariant((64, 8, False), torch.zeros(1)) == is_invariant


def test_the_trainer_reuses_the_samplers_matmuls_and_no_weight_changes(model, tmp_path, monkeypatch):
    monkeypatch.setattr(onednn, "_MIN_WEIGHTS", 0)
    linear, calls, counts, weights = matmul._linear, [], [], []
    monkeypatch.setattr(matmul, "_linear", lambda *arguments: counts.append(calls[-1:]) or linear(*arguments))
    rollout, train = SHORT | {"true_on_policy": True}, {"steps": 3, "lr": 1e-2}
    for smallest, multiplies_in_training in ((0, False), (2**30, True)):
        monkeypatch.setattr(trained_policy, "_MIN_CACHED_WEIGHTS", smallest)
        folder = local.stage(write_recipe(tmp_path, model, rollout=rollout, train=train))
        calls.clear()
        result = local.attempt(folder, before_call=lambda method, *_: calls.append(method))
        assert (["train"] in counts) == multiplies_in_training
        weights.append(result.tensors(3))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
