"""Top-k, top-p and min-p against transformers' logits processors, in torch and in Triton."""

import pytest
import torch

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.kernels import triton_truncation, triton_vocabulary, truncation, vocabulary
from rlctl.engine.kernels.vocabulary import RowSampling
from tests.support.reference import truncated

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
WIDTH = 151_936 if ON_GPU else 4500
SETTINGS = [
    Sampling(1.0, top_k=1),
    Sampling(0.7, top_k=40),
    Sampling(0.7, top_p=0.9),
    Sampling(1.5, min_p=0.05),
    Sampling(0.6, top_k=20, top_p=0.95),
    Sampling(1.3, top_k=200, top_p=0.8, min_p=0.1),
    Sampling(1.0, top_p=1e-6),
    Sampling(1.0, min_p=1.0),
    Sampling(2.0, top_k=2**20),
    Sampling(1.0, top_k=-1),
]


@pytest.fixture(params=["torch", "triton"])
def kept(request):
    def kept(logits, rows):
        device = DEVICE if request.param == "triton" else torch.device("cpu")
        module = triton_truncation if request.param == "triton" else truncation
        cutoffs = module.lowest_kept_logits(logits.to(device), RowSampling.of(rows, device).settings)
        return logits >= cutoffs.cpu()[:, None]

    return kept


def random_logits(rows, shift=0.0):
    return 4 * torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(0)) + shift


@pytest.mark.parametrize(("dtype", "shift"), [(torch.float32, 0.0), (torch.bfloat16, -30.0)])
def test_the_kept_tokens_are_those_of_transformers_and_their_equals(kept, dtype, shift):
    logits = random_logits(len(SETTINGS), shift).to(dtype)
    for row, found, sampling in zip(logits, kept(logits, SETTINGS), SETTINGS, strict=True):
        theirs = truncated(row[None].double(), *sampling)[0].isfinite()
        assert torch.equal(found, row >= row[theirs].min()), sampling
        assert dtype == torch.bfloat16 or torch.equal(found, theirs)


def test_cutoffs_worked_on_paper(kept):
    logits = torch.tensor([[0.1, 0.4, 0.0, 0.2, 0.2, 0.1]]).log().expand(5, -1).contiguous()
    rows = [
        Sampling(top_p=0.39),
        Sampling(top_p=0.5),  # both tokens of 0.2 stay, although one would do
        Sampling(top_k=3, top_p=0.45),  # 0.4 is half of what top-k leaves
        Sampling(2.0, min_p=0.45),  # at this temperature, 0.1 is half as likely as 0.4
        Sampling(0.0, top_k=1),  # a greedy row is scored on the whole vocabulary
    ]
    assert kept(logits, rows).sum(1).tolist() == [1, 3, 1, 5, 6]


def test_tokens_are_drawn_as_often_as_transformers_distribution_says():
    draws, sampling = 2000, Sampling(3.0, top_k=50, top_p=0.9, min_p=0.02)
    logits = random_logits(1)[:, :300].to(DEVICE)
    uniforms = (torch.arange(draws, device=DEVICE) + 0.5) / draws
    drawn = vocabulary.sample(logits.expand(draws, -1), RowSampling.of([sampling] * draws, DEVICE), uniforms)
    expected = truncated(logits, *sampling)[0]
    assert 5 < expected.isfinite().sum() < 50
    assert (drawn.tokens.bincount(minlength=300) - draws * expected.exp()).abs().max() <= 1
    assert torch.allclose(drawn.logprobs, expected[drawn.tokens], atol=1e-5)


def test_tritons_samples_scores_and_gradients_are_those_of_the_truncated_distribution():
    sampling = Sampling(0.7, top_k=30, top_p=0.99)
    logits = (random_logits(3) / 2).to(DEVICE).requires_grad_()
    expected = truncated(logits, *sampling)
    cutoffs = logits.detach().masked_fill(expected.isinf(), torch.inf).amin(1)
    temperatures, uniforms = torch.full_like(cutoffs, 0.7), torch.tensor([0.0, 0.5, 0.9999], device=DEVICE)
    tokens, *sampled = triton_vocabulary.sample(logits, temperatures, uniforms, cutoffs)
    assert tokens.tolist() == (expected.exp().cumsum(1) <= uniforms[:, None]).sum(1).tolist()

    scored = triton_vocabulary.Scores.apply(logits, tokens, temperatures, False, cutoffs)
    assert all(map(torch.equal, sampled, scored))
    plain = expected[range(3), tokens], -(expected.exp() * expected.clamp(min=-1e4)).sum(1)
    assert torch.allclose(torch.stack(scored), torch.stack(plain), atol=1e-5)
    gradients = [torch.autograd.grad(torch.stack(pair).sum(), logits)[0] for pair in (scored, plain)]
    assert torch.allclose(*gradients, atol=1e-5)


def test_a_token_that_other_weights_sampled_from_below_the_cutoff_has_a_finite_score():
    logits = torch.tensor([[0.5, 0.3, 0.1, 0.06, 0.04]], device=DEVICE).log().expand(2, -1)
    logprobs, _ = vocabulary.score(logits, torch.tensor([1, 3], device=DEVICE), Sampling(top_k=2))
    assert logprobs.exp().tolist() == pytest.approx([0.3 / 0.8, 0.06 / 0.96])
