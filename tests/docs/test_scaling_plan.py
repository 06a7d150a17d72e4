"""The worked plan is what its script computes, from rates that the manual has measured."""

import os
import re

import pytest

from benchmarks import scaling_plan
from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.engine.jobs.memory_plan import plan_memory
from rlctl.engine.jobs.node_sizes import NodeSizes
from rlctl.system.resources import Memory, Slots
from tests.docs.pages import DOCS

PAGE = DOCS / "guides/scaling-plan.md"
SECTION = re.compile(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scaling_plan.describe_model(tmp_path_factory.mktemp("model"))


def test_the_pages_tables_are_the_scripts_output(model):
    sections, page = scaling_plan.sections(model), PAGE.read_text()
    assert SECTION.findall(page) == list(sections)
    current = SECTION.sub(lambda found: f"<!-- {found[1]} -->\n\n{sections[found[1]]}\n\n<!-- end -->", page)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        PAGE.write_text(current)
    assert PAGE.read_text() == current, "run this test with UPDATE_SNAPSHOTS=1"


def test_the_borrowed_rates_are_those_of_the_measurements():
    plan, page = scaling_plan, (DOCS / "reference/performance.md").read_text()
    pairs = plan.SAMPLING_S, plan.TRAINING_S, plan.SLOW_TRAINING_S
    figures = [f"{time:.2f} s, {floor:.2f} s" for time, floor in pairs]
    figures += [
        f"{plan.MEMORY_TB_PER_S} TB/s and {plan.MATMUL_TFLOP_PER_S} TFLOP/s",
        f"{plan.SYNC_S_PER_GIB} s per GiB",
    ]
    assert [figure for figure in figures if figure not in page] == []


def test_the_shipped_recipe_fits_three_gpus_of_80_gb(model):
    recipe, _ = place(recipe_file.load("agent-distill"), [Slots(64, 3)])
    node = Memory(host=10**12, device=80 * 10**9)
    plan = plan_memory(recipe, model.info, {"teacher.0": model.info}, 2048 + 128, NodeSizes(node, node))
    assert plan.other_bytes["host"] / model.info.shape.parameters == pytest.approx(18, rel=0.01)
