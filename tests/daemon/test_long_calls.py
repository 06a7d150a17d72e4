"""Calls that take longer than `recovery.hang_minutes`, and are no hang."""

from tests.support.installs import append
from tests.support.recipes import write_recipe

# Each micro-batch takes 0.6 s. In step 2, the second never ends.
SLOW_THEN_STUCK = """
def share_batch(*arguments, share_batch=share_batch, calls=__import__("itertools").count(1), **options):
    __import__("time").sleep(3600 if next(calls) == 12 + 2 else 0.6)
    return share_batch(*arguments, **options)
"""


def test_a_long_update_is_no_hang_until_it_stops_making_progress(rlctl, installed, model, tmp_path):
    append(installed / "rlctl/engine/trainer/trainer.py", SLOW_THEN_STUCK)
    append(
        installed / "rlctl/engine/trainer/trainer.py",
        "split_by_tokens = lambda rows, *_, **__: [[row] for row in rows]\n",
    )
    recipe = write_recipe(tmp_path, model, train={"steps": 2}, recovery={"hang_minutes": 0.1, "retries": 0})
    run = rlctl.submit(recipe, cwd=installed)
    shown = rlctl.json("wait", run, status=1)
    assert (shown["step"], rlctl.causes(run)) == (1, ["hang"])
    assert rlctl.json("metrics", run)[0]["time/train"] > 6
    assert "training" in shown["reason"] and "in share_batch" in shown["attempts"][0]["traceback"]
    printed = [line["role"] for line in rlctl.json("logs", run) if line["text"].startswith("Timeout (")]
    assert printed.count("trainer-0") == 1  # and not in step 1 too
