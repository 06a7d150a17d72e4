"""Each algorithm resumes from what a SIGKILL leaves in each phase, and ends as an unbroken run does."""

import functools

import pytest
from safetensors.torch import load_file

from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from tests.support import local
from tests.support.algorithms import recipe_of
from tests.support.cli import without_timings
from tests.support.kills import attempt_with_remains
from tests.support.models import make_shallow
from tests.support.reference import distance

SAVING, ON_POLICY = ["begin_save", "poll_save"], ["sample", "reward", "score policy", "train policy"]
ROUNDS = ["fingerprint", "sample", "reward", "reset_optimizer", "train policy", *SAVING]
PHASES = {
    "sft": ["train policy", "measure", *SAVING],
    "dpo": ["score reference", "train policy", "measure", *SAVING],
    "rft": ROUNDS,
    "rft-dpo": [*ROUNDS, "update_ema", "score reference"],
    "rft-teacher": [*ROUNDS, "sample teacher.0", "sample teacher.1"],
    "distill": [*ON_POLICY, "measure", *SAVING],
    "distill-k1": [*ON_POLICY, "score teacher.0", "score teacher.1", "measure", *SAVING],
    "sdpo": [*ON_POLICY, "update_ema", *SAVING],
    "ppo": [*ON_POLICY, "score reference", "score critic", "train critic", *SAVING],
}
_SETTING_UP = ("tune", "load_models", "restore", "take_peak_memory")


def last_state(folder):
    checkpoints = CheckpointFolder(folder.checkpoints)
    files = sorted(checkpoints.path(checkpoints.steps()[-1]).glob("*.safetensors"))
    return {f"{file.name} {name}": tensor for file in files for name, tensor in load_file(file).items()}


@pytest.fixture(scope="module")
def shallow_of(tmp_path_factory):
    return functools.cache(lambda name: make_shallow(tmp_path_factory.mktemp(name), name))


def assert_ends_as(unbroken, folder, phase):
    resumed = local.attempt(folder)
    assert distance(last_state(folder), last_state(unbroken.folder)) == 0, phase
    for step in resumed.metrics:
        found, expected = without_timings([resumed.metrics[step], unbroken.metrics[step]])
        assert found | {"selection/cached": 0} == expected | {"selection/cached": 0}, phase
    last = max(unbroken.metrics)
    assert resumed.samples(last) in ([], unbroken.samples(last))
    for file in unbroken.folder.rounds.glob("*.jsonl"):
        assert (folder.rounds / file.name).read_bytes() == file.read_bytes(), phase


@pytest.mark.parametrize("name", PHASES)
def test_a_kill_in_any_phase_changes_nothing(name, shallow_of, tmp_path):
    recipe = recipe_of(name, tmp_path, shallow_of, rollout={"max_response_tokens": 6})
    unbroken, remains = attempt_with_remains(local.stage(recipe))
    assert set(remains) - set(_SETTING_UP) == set(PHASES[name])
    # A copy must not be able to make up for a missing file with the original's.
    unbroken.folder = RunFolder(unbroken.folder.root.rename(tmp_path / "unbroken"))

    resumed = []
    for phase in PHASES[name]:
        folder = remains[phase][2 * len(remains[phase]) // 3]
        if folder not in resumed:
            resumed.append(folder)
            assert_ends_as(unbroken, folder, phase)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PHASES)
def test_on_a_gpu_each_algorithm_has_no_gap_and_resumes_bit_for_bit(name, model_of, tmp_path):
    on_a_gpu = {"resources": {"accelerator": "gpu"}, "train": {"deterministic": True}}
    recipe = recipe_of(name, tmp_path, model_of, **on_a_gpu)
    unbroken = local.run(recipe)
    assert unbroken.state == "succeeded", unbroken.end
    gaps = {step.get("logprob_gap/max") for step in unbroken.metrics.values()} - {None}
    assert gaps == ({0.0} if name.startswith(("distill", "sdpo", "ppo")) else set())

    local.crash(folder := local.stage(recipe), after=2)
    assert local.attempt(folder).state == "succeeded"
    assert distance(last_state(folder), last_state(unbroken.folder)) == 0
