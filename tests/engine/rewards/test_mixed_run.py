"""One run with named sets, a template, `sources`, truncated sampling and a reward in TRL's signature."""

import csv
import io
import json
from types import SimpleNamespace

import pytest

from rlctl.cli import history
from rlctl.config.load import recipe_file
from rlctl.config.schema.sft_warmup import SftWarmup
from rlctl.engine.algorithms.context import Rollout
from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.driver.reward_inputs import RewardInputs
from rlctl.engine.jobs.check import check
from rlctl.engine.rewards.trainer_state import trainer_state
from rlctl.rewards.types import Score
from rlctl.run import code, journal
from rlctl.run.events import Segment
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.pure_rewards import pure
from tests.support.recipes import write_recipe, write_rows
from tests.support.reference import distance
from tests.support.refusals import refused

RANKS = pure("""
    import json, zlib

    def compute_score(prompts, completions, trainer_state, log_extra, **columns):
        log_extra("state", [json.dumps(vars(trainer_state))] * len(completions))
        log_extra("note", [f"=1+1 \\x1b[31m{prompt}" for prompt in prompts])
        hashes = [zlib.crc32(text.encode()) + trainer_state.global_step for text in completions]
        return [None, *(sorted(hashes).index(value) for value in hashes[1:])]
""")
PYTHON = {"type": "python", "path": "reward.py"}
SMALL = {"prompts_per_step": 2, "samples_per_prompt": 3, "max_response_tokens": 6}


def state_of(sample):
    return json.loads(sample.logged["python/state"])


@pytest.fixture(scope="module")
def staged(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for name in ("quiz", "exam"):
        rows = [{"topic": f"{name} {n}", "choices": ["x", "y"], "answer": "B"} for n in range(2)]
        write_rows(folder / f"{name}.jsonl", rows)
    write_rows(folder / "odes.jsonl", [{"topic": "Rain"}])
    (folder / "recipes").mkdir()
    sets = {"exam": "../exam.jsonl", "odes": "../odes.jsonl"}
    data = {"train": ["rows.jsonl", "../quiz.jsonl"], "eval": sets, "prompt_template": "On {topic}:"}
    rewards = [
        {"type": "exact", "sources": ["../quiz.jsonl", "exam"]},
        PYTHON | {"sources": ["rows", "odes"]},
    ]
    train = {"steps": 3, "epochs_per_step": 2, "updates_per_step": 2, "schedule_unit": "update"}
    recipe = write_recipe(
        folder / "recipes",
        model,
        RANKS,
        [{"topic": "Sun"}, {"topic": "Snow"}],
        data=data,
        reward=rewards,
        rollout=SMALL | {"prompts_per_step": 4, "top_p": 0.9, "stop": "e"},
        train=train | {"warmup_ratio": 0.25, "schedule": "linear"},
        eval={"samples_per_prompt": 2, "max_response_tokens": 70},
        checkpoint={"every_steps": 1, "best_metric": "eval/odes/reward"},
    )
    return local.stage(recipe)


@pytest.fixture(scope="module")
def unbroken(staged):
    return local.attempt(local.copy_of(staged))


def test_a_killed_run_resumes_bit_for_bit(staged, unbroken):
    folder = local.copy_of(staged)
    local.crash(folder, after=2)
    resumed = local.attempt(folder)
    assert resumed.state == "succeeded" and 1 not in resumed.metrics
    for step, is_eval in ((2, False), (3, False), (3, True)):
        assert resumed.samples(step, is_eval) == unbroken.samples(step, is_eval) != []
    assert distance(resumed.tensors(3), unbroken.tensors(3)) == 0
    assert unbroken.metrics[3]["grad_norm"] > 0 and unbroken.metrics[3]["logprob_gap/max"] == 0


def test_trainer_state_counts_the_updates_of_every_epoch(unbroken):
    state = state_of(next(sample for sample in unbroken.samples(2) if sample.logged))
    assert (state["global_step"], state["max_steps"]) == (4, 12)


def test_trainer_state_counts_one_update_for_each_step_of_the_sft_warm_up(staged):
    recipe = Plan.read(staged.plan).recipe.model_copy(update={"priming": SftWarmup(data="a.jsonl", steps=5)})
    state = trainer_state(recipe, steps_done=6, steps=8)
    assert (state["global_step"], state["max_steps"]) == (5 + 4, 5 + 3 * 4)


def test_samples_shows_logged_texts_as_text(unbroken, capsysbinary):
    samples = [sample for sample in unbroken.samples(0, eval=True) if sample.eval_set == "odes"]
    history._print_samples(samples)
    assert rb"=1+1 \x1b[31mOn Rain:" in capsysbinary.readouterr().out
    history._print_samples_csv(samples)
    row = next(csv.DictReader(io.StringIO(capsysbinary.readouterr().out.decode("utf-8-sig"))))
    assert row["logged/python/note"].startswith("'=1+1") and row["eval_set"] == "odes"


def test_an_edit_does_not_reach_a_prefetched_batch_however_late_it_is_scored(staged):
    plan = Plan.read(staged.plan)
    renderer = SimpleNamespace(decode=lambda tokens, special: "")
    inputs, prompt = (
        RewardInputs(plan, renderer, [], needs_trl_form=True),
        Prompts(staged.prompts("train"))[0],
    )

    def begin(step, length):
        recipe = plan.recipe.model_copy(deep=True)
        recipe.rollout.max_staleness_steps, recipe.train.steps = 2, length
        inputs.begin(step, recipe, 0)

    def max_steps(step):
        trajectory = Trajectory(Key(0, "train", step), [Segment("prompt", [1])], "stop", {}, "")
        return inputs(prompt, trajectory).trl.trainer_state["max_steps"]

    begin(1, 10)
    begin(2, 20)
    assert [max_steps(step) for step in (2, 3, 4)] == [40, 40, 80]


def test_a_secret_in_a_logged_text_is_redacted(staged, tmp_path):
    written = journal.Journal(tmp_path / "journal")
    recorder = Recorder(written, lambda text: text.replace("hunter2", "***"), tmp_path / "names")
    trajectory = Trajectory(Key(0, "train", 1), [Segment("prompt", [1])], "stop", {}, "")
    rollout = Rollout(Prompts(staged.prompts("train"))[0], trajectory, Score(1.0, logged={"a": "hunter2"}))
    recorder.samples(1, [[rollout]], lambda tokens, special: "", eval=False)
    recorder.sync()
    written.close()
    assert [entry.event.samples[0].logged for entry in journal.read(tmp_path / "journal")] == [{"a": "***"}]


def fork_with(parent, source, reward):
    """Check a fork of step 0, which reads its parent's stored prompts."""
    home, plan = parent.root.parent, Plan.read(parent.plan)
    (home / "added.py").write_text(source)
    table = plan.recipe_table
    recipe = recipe_file.validate(table, "fork", recipe_file.change(table, [f"reward=[{reward}]"], home))
    fork = RunFolder(home / "fork")
    fork.root.mkdir()
    code.unpack(code.collect([recipe.model_dump()]), recipe.model_dump(), fork.code)
    check(recipe, plan.demand, fork, [], origin=parent)
    return fork


ADDED = '{type = "python", path = "added.py"}'


def test_a_fork_adds_a_function_in_trls_signature_if_its_parent_stored_the_columns(model, tmp_path):
    source = pure("def compute_score(completions, answer): return [int(answer[0]), 9, 9]")
    parent = local.stage(write_recipe(tmp_path / "a", model, rollout=SMALL, data={"shuffle": False}))
    result = local.attempt(fork_with(parent, source, ADDED))
    assert [sample.reward for sample in result.samples(1)] == [0, 9, 9, 1, 9, 9]
    parent = local.stage(write_recipe(tmp_path / "b", model, reward=[{"type": "exact"}]))
    with refused("reward", "did not store", "run:RUN"):
        fork_with(parent, source, ADDED)


def test_a_function_that_a_fork_adds_gets_a_text_prompt_as_text(model, tmp_path):
    parent = local.stage(write_recipe(tmp_path, model, reward=[{"type": "exact"}]))
    fork = fork_with(parent, pure("def compute_score(prompt, **_): return float(prompt == '0')"), ADDED)
    assert Plan.read(fork.plan).trial_reward == 1


def test_a_fork_cannot_check_the_answers_of_rows_that_have_none(model, tmp_path):
    parent = local.stage(write_recipe(tmp_path, model, rows=[{"question": "Rhyme."}]))
    with refused("row 1", "no answer", "'exact'"):
        fork_with(parent, "", '{type = "exact"}')
