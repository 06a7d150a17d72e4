"""Logits a chunk at a time."""

import weakref

import torch

from rlctl.engine.models.chunks import in_chunks


def test_chunks_give_the_wholes_values_and_gradients_and_keep_nothing():
    torch.manual_seed(0)
    rows, weight = torch.randn(7, 3, requires_grad=True), torch.randn(3, 5, requires_grad=True)
    made = []

    def columns(number, rows):
        assert not any(alive() is not None for alive in made)
        logits = rows @ weight
        made.append(weakref.ref(logits))
        # The second has a gradient of NaN even when it is given one of 0; the third has none.
        return logits.logsumexp(1), (logits * 0).sqrt().sum(1), logits.detach()[:, 0]

    def run(function):
        first, second, third = function()
        gradients = torch.autograd.grad((first * torch.arange(7) + third).sum(), (rows, weight))
        return [tensor.detach() for tensor in (first, second, third, *gradients)]

    chunked = run(lambda: in_chunks(columns, rows, [3, 1, 3], [weight, torch.ones(1)]))
    assert len(made) == 6
    torch.testing.assert_close(chunked, run(lambda: columns(0, rows)))
