"""The fused divergences against `Jsd` in float64. They run on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.kernels import triton_vocabulary
from rlctl.engine.kernels.triton_divergence import ScoresAndDivergence
from rlctl.engine.losses.divergences import Comparison, Jsd
from rlctl.engine.models.teacher_outputs import TeacherOutputs
from tests.engine.kernels.test_kernels import DEVICE, ON_GPU, assert_same_function, error, noise

TOLERANCE = 1e-2 if ON_GPU else 1e-4


@pytest.mark.parametrize(
    ("alpha", "width", "teacher_width", "real", "overwrite"),
    [
        (0.0, 4200, 4112, 4001, False),
        (0.3, 4112, 8300, 4101, True),
        (1.0, 4200, 4001, 4001, True),
        (1.0, 4112, 4112, 4112, False),
        pytest.param(1.0, 151_936, 152_064, 151_669, True, marks=pytest.mark.gpu),
    ],
)
def test_values_and_gradients_match_plain_softmax(alpha, width, teacher_width, real, overwrite):
    torch.manual_seed(0)
    logits, teacher_logits = 3 * noise(3, width), 3 * noise(3, teacher_width)
    teacher_logits[:, real:] = torch.nan
    tokens = torch.tensor([0, real - 1, width - 1], device=DEVICE)

    def plain(logits):
        logprobs = torch.log_softmax(logits / 0.7, 1)
        student = torch.log_softmax(logits[:, :real] / 0.7, 1)
        teacher = torch.log_softmax(teacher_logits[:, :real].double() / 1.3, 1)
        entropy = -(logprobs.exp() * logprobs).sum(1)
        scored = teacher[range(3), tokens.clamp(max=real - 1)]
        return logprobs[range(3), tokens], entropy, Jsd(alpha)(student, teacher), scored

    def fused(logits):
        return ScoresAndDivergence.apply(
            logits.clone(), teacher_logits, tokens, 0.7, 1.3, real, alpha, overwrite
        )

    assert_same_function(lambda logits: fused(logits)[:3], lambda logits: plain(logits)[:3], logits)
    scores, expected = fused(logits), plain(logits.double())
    assert all(error(*pair) < 1e-5 for pair in zip(scores, expected, strict=True))
    [gradient], [plain_gradient] = (torch.autograd.grad(run[2].sum(), logits) for run in (scores, expected))
    assert error(gradient, plain_gradient) < TOLERANCE
    assert not gradient[:, real:].any()
    unfused = triton_vocabulary.Scores.apply(logits, tokens, torch.full((3,), 0.7, device=DEVICE), False)
    assert all(map(torch.equal, scores[:2], unfused))


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("alpha", [0.0, 0.3, 1.0])
def test_a_token_that_neither_model_can_choose_adds_nothing(alpha, is_fused, monkeypatch):
    monkeypatch.setattr(TeacherOutputs, "is_fused", is_fused)
    torch.manual_seed(0)
    logits, teacher_logits = noise(2, 64), noise(2, 64)
    logits[:, :24] = teacher_logits[:, :24] = -torch.inf
    logits.requires_grad_()
    tokens = torch.tensor([24, 63], device=DEVICE)
    teacher = TeacherOutputs([], Comparison(Jsd(alpha)), 64)
    divergence = teacher.score(logits, tokens, Sampling(), teacher_logits, overwrite=False)[2]
    expected = Jsd(alpha)(*(side[:, 24:].double().log_softmax(1) for side in (logits, teacher_logits)))
    gradients = (torch.autograd.grad(values.sum(), logits)[0] for values in (divergence, expected))
    assert error(divergence, expected) < 1e-5
    assert error(*gradients) < TOLERANCE
