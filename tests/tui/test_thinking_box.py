"""A completion's thinking is shown in one box, whether the model or the chat template opened it."""

import array

import pytest
from rich.style import Style

from rlctl.rpc.reports import SampleDetail
from rlctl.run.events import Sample, Segment
from rlctl.tui.panes.conversation import paragraphs

CHATML = "<|im_start|>user\n3*4?<|im_end|>\n<|im_start|>assistant\n"


def shown(prompt, opened, written, color_mode):
    """The lines of the completion. Each character that the model wrote is a token."""
    sample = Sample(
        step=1,
        group=0,
        eval=False,
        row=1,
        prompt=prompt,
        response=opened + written,
        reward=1.0,
        rewards={},
        advantage=None,
        finish="stop",
        error=None,
        response_tokens=len(written),
        segments=[Segment("prompt", [0]), Segment("model", [0] * len(written))],
        arrays={"entropy": array.array("f", [1] * len(written)).tobytes()},
    )
    _, completion = paragraphs(SampleDetail(sample, list(written)), color_mode, [Style(), Style(bold=True)])
    return [paragraph.text for paragraph in completion if paragraph.text]


@pytest.mark.parametrize("color_mode", ["", "entropy"])
@pytest.mark.parametrize(
    ("prompt", "opened", "written", "lines"),
    [
        (CHATML, "", "<think>Hm.</think>12", ["Hm.", "12"]),
        (f"{CHATML}<think>\n", "<think>\n", "Hm.</think>12", ["Hm.", "12"]),
        ("User: 3*4? Assistant:<think>", "<think>", "Hm.</think>12", ["Hm.", "12"]),
        (f"{CHATML}<think>\n", "<think>\n", "Hm.", ["Hm."]),
        (f"{CHATML}<think>\nFirst,", "<think>", " hm.</think>12", ["First, hm.", "12"]),
    ],
    ids=["by the model", "by the template", "without turn marks", "truncated", "after a prefill"],
)
def test_the_thinking_is_in_one_box(prompt, opened, written, lines, color_mode):
    assert shown(prompt, opened, written, color_mode) == ["completion", "thinking", *lines]
