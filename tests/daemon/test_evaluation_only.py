"""An evaluation-only run through the daemon: too many reward errors fail it, and it can be resumed."""

from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names

PARSES_A_QUARTER = """
    def compute_score(solution_str, ground_truth, **_):
        if int(ground_truth) % 4:
            raise ValueError("no answer found")
        return 1
"""


def test_an_evaluation_that_mostly_errors_fails_and_resumes_with_a_fixed_reward(rlctl, model, tmp_path):
    recipe = write_recipe(
        *(tmp_path, model, PARSES_A_QUARTER),
        rows=[{"question": f"Why {number}?", "answer": str(number)} for number in range(40)],
        data={"train": None, "eval": "rows.jsonl"},
        algorithm={"type": "eval"},
        rollout={"prompts_per_step": None, "samples_per_prompt": None},
        train=None,
    )
    run = rlctl.queue(recipe)
    rlctl("wait", run, status=1)
    shown = rlctl.json("show", run)
    assert shown["state"] == "failed"
    assert_names(shown["reason"], 30, 40, "reward.py")
    assert rlctl.json("metrics", run)[0]["eval/reward"] == 0.25
    completions = [sample["response"] for sample in rlctl.json("samples", run, "--eval")]

    (tmp_path / "reward.py").write_text("def compute_score(**_):\n    return 0.5\n")
    rlctl("resume", run, "--reload-code", "--follow")
    (metrics,) = rlctl.json("metrics", run)
    assert (metrics["eval/reward"], metrics["eval/reward/errors"]) == (0.5, 0)
    assert [sample["response"] for sample in rlctl.json("samples", run, "--eval")] == completions
