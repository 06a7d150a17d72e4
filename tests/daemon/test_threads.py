"""How long a worker's threads spin when they wait, as the OpenMP library in the worker reports it."""

import re
from pathlib import Path

import pytest

from tests.support.recipes import write_recipe


@pytest.mark.parametrize(
    ("shell", "spins"),
    [({}, "1000"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "30000000000")],  # as libgomp's manual gives it
)
def test_a_workers_threads_soon_stop_spinning_unless_the_shell_says_otherwise(
    rlctl, model, tmp_path, shell, spins
):
    recipe = write_recipe(tmp_path, model)
    run = rlctl.submit(recipe, "train.steps=1", "env.set.OMP_DISPLAY_ENV=VERBOSE", env=shell)
    rlctl("wait", run)
    printed = Path(rlctl.json("show", run)["dir"], "attempts/1/trainer-0.out").read_text()
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", printed)) == {spins}
