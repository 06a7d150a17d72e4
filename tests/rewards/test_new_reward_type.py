"""A new reward type is one new file and its entry in the registry."""

import json
import os
import shutil
import subprocess
import sys

from rlctl.system.paths import PACKAGE
from tests.support.recipes import write_rows

PREFIX_REWARD = """
from typing import Literal

from rlctl.rewards.base import FunctionReward
from rlctl.rewards.types import RewardOutput


class PrefixReward(FunctionReward):
    type: Literal["prefix"]
    characters: int = 1

    needs_answer = True
    needs_prompt = True

    def build(self, max_response_tokens):
        def score(sample):
            matches = sample.response[: self.characters] == sample.reference[: self.characters]
            return RewardOutput(float(matches), feedback=sample.messages[0]["content"])

        return score
"""
GRADE = """
import json, sys
from rlctl.engine.jobs import grade

recipe = {"model": {"path": "none"}, "reward": [{"type": "prefix", "characters": 2, "weight": 3.0}]}
print(json.dumps(grade.run(recipe, sys.argv[1], False)))
"""


def test_a_reward_type_that_is_added_to_a_copy_of_the_package_scores_in_a_reward_process(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "rlctl")
    (copy / "rewards" / "prefix.py").write_text(PREFIX_REWARD)
    registry = copy / "rewards" / "registry.py"
    entry = "from rlctl.rewards.prefix import PrefixReward\nReward = Annotated[PrefixReward |"
    registry.write_text(registry.read_text().replace("Reward = Annotated[", entry))
    rows = [{"prompt": "A fruit?", "response": text, "answer": "apple"} for text in ("apricot", "avocado")]

    printed = subprocess.check_output(
        [sys.executable, "-P", "-c", GRADE, write_rows(tmp_path / "rows.jsonl", rows)],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )

    scores = [(row["reward"], row["feedback"]) for row in json.loads(printed)]
    assert scores == [(3, "A fruit?"), (0, "A fruit?")]


def test_validating_a_recipe_imports_nothing_that_only_scoring_needs():
    code = "import sys, rlctl.rewards.registry; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {
        "sympy",
        "math_verify",
        "urllib.request",
        "rlctl.rewards.math.extraction",
        "rlctl.system.user_code",
    }
    assert heavy.isdisjoint(imported)
