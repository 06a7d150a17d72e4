"""The arithmetic behind charts, wrapped text and conversations."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from rlctl.rpc.reports import Curve, NodeReport, SampleDetail
from rlctl.run.events import Sample
from rlctl.system.resources import Demand, Load, Slots
from rlctl.tui.panes.conversation import paragraphs
from rlctl.tui.screens.cluster import devices
from rlctl.tui.widgets.drawing import ChartData, Series, draw
from rlctl.tui.widgets.pager import wrap
from rlctl.tui.widgets.scales import Scale, smoothed, tick_label

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def chart_data(values, smoothing=0.0, log=False):
    steps = list(range(len(values)))
    curve = Curve("run", "name", 1, steps, steps, values, values, values, [value is None for value in values])
    return ChartData("name", [Series(curve, "cyan")], (0, max(1, len(values) - 1)), smoothing, log)


def test_smoothing_starts_at_the_first_value_and_keeps_gaps():
    assert smoothed([4.0, None, 1.0], 0.5) == [4.0, None, pytest.approx((0.5 * 4 + 1) / 1.5)]


def test_ticks_are_round_and_short():
    assert list(Scale.around([0.03, 0.97], log=False).ticks(6).values()) == [
        "0",
        "0.2",
        "0.4",
        "0.6",
        "0.8",
        "1",
    ]
    assert list(Scale.around([1e-6, 0, 1e-3], log=True).ticks(4).values()) == [
        "1e-6",
        "1e-5",
        "1e-4",
        "0.001",
    ]
    assert list(map(tick_label, [100_000, -2.5e-7, 1234, 3e15])) == ["100k", "-2.5e-7", "1234", "3e15"]


def test_a_line_is_broken_and_crossed_where_a_value_is_not_finite():
    strokes = draw(chart_data([0.0, 1.0, None, 1.0, 0.0]), 10, 5).strokes
    assert [(item.kind, len(item.points)) for item in strokes] == [("line", 2), ("line", 2), ("✕", 1)]
    assert strokes[-1].points[0][0] == 0.55


@SEEDED
@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), max_size=6), st.booleans())
def test_any_values_are_drawn_inside_the_chart_with_labels_that_fit(values, log):
    drawing = draw(chart_data(values, 0.9, log), 30, 7)
    assert all(0 < share < 1 for stroke in drawing.strokes for point in stroke.points for share in point)
    assert drawing.y_ticks and all(len(label) <= 7 for label in drawing.y_ticks.values())


@SEEDED
@given(st.text("ab 漢🙂\u0301", max_size=60), st.integers(2, 12))
def test_wrapping_loses_no_character_and_overflows_no_line(text, width):
    lines = [text[start:end] for start, end in wrap(text, width, width)]
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert max(map(cell_len, lines)) <= width


@pytest.mark.parametrize(
    ("prompt", "turns"),
    [
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n", ["user", "Hi"]),
        (
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n<think>",
            ["user", "Hi"],
        ),
        ("<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n<think>", ["user", "Hi"]),
        ("Q: Hi <think>", ["prompt", "Q: Hi ", "thinking"]),
    ],
)
def test_turns_are_told_apart_and_thinking_may_begin_in_the_prompt(prompt, turns):
    unused = dict.fromkeys(Sample.__struct_fields__) | {"observations": []}
    sample = Sample(**unused | {"prompt": prompt, "response": "Hm.</think>\nHello<|im_start|>user"})
    before, completion = paragraphs(SampleDetail(sample, []), "", [])
    assert [item.text for item in before] == turns
    assert [item.text for item in completion] == ["completion", "thinking", "Hm.", "Hello<|im_start|>user"]


def test_each_gpu_is_shown_with_the_run_that_holds_it():
    loads = [Load(name, "", 0.5, 1, 2, uuid=f"GPU-{name}") for name in ("cpu", "0", "1", "2")]
    holders = {"2": "a", "GPU-0": "b"}
    node = NodeReport("n", "", "ready", Slots(8, 3), Slots(2, 2), ["a", "b"], 0, loads, holders)
    runs = {id: type("Run", (), {"id": id}) for id in "ab"}
    assert [(item.name, [run.id for run in item.runs]) for item in devices(node, runs)] == [
        ("2/8 cores", ["a", "b"]),
        ("GPU 0", ["b"]),
        ("GPU 1", []),
        ("GPU 2", ["a"]),
    ]


def test_each_npu_is_shown_with_the_run_that_holds_it_and_not_taken_for_the_gpu_of_its_number():
    loads = [Load(name, "", 0.5, 1, 2) for name in ("cpu", "0", "npu:0", "npu:1")]
    demands = {"a": Demand(Slots(1, 1)), "b": Demand(Slots(1, 0, 1))}
    runs = {id: type("Run", (), {"id": id, "demand": demand}) for id, demand in demands.items()}

    def rows(measured):
        holders = {"0": "a", "npu:1": "b"}
        node = NodeReport("n", "", "ready", Slots(8, 1, 2), Slots(2, 1, 1), ["a", "b"], 0, measured, holders)
        return [(item.name, [run.id for run in item.runs]) for item in devices(node, runs)][1:]

    assert rows(loads) == [("GPU 0", ["a"]), ("NPU 0", []), ("NPU 1", ["b"])]
    assert rows(loads[:2]) == [("GPU 0", ["a"]), ("1/2 NPUs", ["b"])]
