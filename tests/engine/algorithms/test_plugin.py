"""The user's own advantage, loss and step. The manual's examples are run as they are written."""

import re
import statistics
import textwrap
from pathlib import Path

import pytest

from rlctl.config.load import recipe_file
from rlctl.engine.algorithms.reward_errors import TooManyRewardErrors
from rlctl.engine.common.faults import Fault
from rlctl.run.plan import shareable
from tests.support import local
from tests.support.cli import without_timings
from tests.support.plays import call_functions_in_process, function, make_caller, tool_recipe
from tests.support.recipes import SHORT, write_recipe, write_rows
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance
from tests.support.refusals import assert_names, refused

MANUAL = (Path(__file__).parents[3] / "docs/guides/plugins.md").read_text()
EXAMPLES = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))

FLAKY_REWARD = """
    import zlib

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return 1 / (zlib.crc32(solution_str.encode()) % 3)
"""


def plugged(folder, model, code, tables=(), **keys):
    tables = {"data": {"max_prompt_tokens": 400}} | dict(tables)
    recipe = write_recipe(folder, model, plugin={"path": "mine.py", **keys}, **tables)
    (folder / "mine.py").write_text(textwrap.dedent(code))
    return recipe


def groups_of(samples):
    return [
        [sample for sample in samples if sample.group == group]
        for group in sorted({s.group for s in samples})
    ]


def test_an_advantage_and_a_loss_that_restate_the_built_in_ones_train_the_same_bits(model, tmp_path):
    code = """
        import torch

        def normalised(rewards):
            return (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        def clipped(logprobs, old_logprobs, advantages, clip):
            logprobs -= old_logprobs  # which the KL term must not see
            ratio = logprobs.exp()
            free, held = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
            return torch.where(held > free, held, free)
    """
    tables = {"train": {"steps": 2, "updates_per_step": 2, "lr": 0.03}, "algorithm": {"kl_coef": 0.1}}
    tables["rollout"] = SHORT
    built_in = local.run(write_recipe(tmp_path / "plain", model, **tables))
    keys = {"advantage": "normalised", "loss": "clipped", "kwargs": {"clip": 0.2}}
    recipe = plugged(tmp_path, model, code, tables, **keys)
    assert built_in.metrics[1]["clip_fraction"] > 0
    assert distance(local.run(recipe).tensors(2), built_in.tensors(2)) == 0
    assert distance(local.run(recipe, "plugin.kwargs.clip=0.01").tensors(2), built_in.tensors(2)) > 0


def test_the_manuals_first_recipe_runs(model, tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLES)
    recipe = tmp_path / "plugin.toml"
    recipe.write_text(re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[0])
    tiny = [
        f"model.path={model}",
        "train.steps=1",
        "rollout.max_response_tokens=2",
        "resources.accelerator=cpu",
    ]
    samples = local.run(recipe, *tiny, may_fail=True).samples(1)  # a random model earns no reward
    assert len(samples) == 32 and all(sample.advantage is not None for sample in samples)


def test_the_manuals_advantage_and_loss_do_not_depend_on_the_micro_batches(model, tmp_path):
    keys = {"advantage": "median_baseline", "loss": "soft_gate", "kwargs": {"sharpness": 4.0}}
    recipe = plugged(tmp_path, model, EXAMPLES, {"train": GRADIENT_IN_CHECKPOINT}, **keys)
    whole, split = (local.run(recipe, f"train.micro_batch_tokens={tokens}") for tokens in (4096, 1))
    for group in groups_of(samples := whole.samples(1)):
        middle = statistics.median(sample.reward for sample in group)
        assert [sample.advantage for sample in group] == pytest.approx(
            [sample.reward - middle for sample in group]
        )
    # At a ratio of 1 the gate is 1/2.
    weighted = sum(sample.advantage * sample.response_tokens for sample in samples)
    assert whole.metrics[1]["loss"] == pytest.approx(-weighted / 2 / whole.metrics[1]["trained_tokens"], 1e-4)
    assert whole.metrics[1]["plugin/ratio"] == 1
    assert distance(split.tensors(1, "exp_avg"), whole.tensors(1, "exp_avg")) < 1e-5


def test_the_manuals_step_is_remax_and_resumes_bit_for_bit_from_its_own_copy(model, tmp_path):
    tables = {"train": {"steps": 3}, "checkpoint": {"every_steps": 1}}
    tables["rollout"] = SHORT | {"true_on_policy": True}
    unbroken = local.run(recipe := plugged(tmp_path, model, EXAMPLES, tables, step="remax"))
    groups = groups_of(unbroken.samples(1))
    assert [len(group) for group in groups] == [4, 4, 4, 1, 1, 1]
    for group, (greedy,) in zip(groups[:3], groups[3:], strict=True):
        assert [sample.advantage for sample in group] == [sample.reward - greedy.reward for sample in group]
        assert (greedy.row, greedy.advantage) == (group[0].row, None)
    assert [step["plugin/completions_so_far"] for step in unbroken.metrics.values()] == [12, 24, 36]
    assert {step["logprob_gap/max"] for step in unbroken.metrics.values()} == {0}

    folder = local.stage(recipe)
    (tmp_path / "mine.py").unlink()
    local.crash(folder, after=2)
    resumed = local.attempt(folder)
    assert distance(resumed.tensors(3), unbroken.tensors(3)) == 0
    assert without_timings([resumed.metrics[3]]) == without_timings([unbroken.metrics[3]])


def test_a_step_and_a_loss_resume_bit_for_bit_with_tools_sft_warmup_and_a_sampler_pool(tmp_path, monkeypatch):
    call_functions_in_process(monkeypatch)
    write_rows(tmp_path / "format.jsonl", [{"prompt": f"Say {n}.", "response": str(n)} for n in range(2)])
    (tmp_path / "mine.py").write_text(EXAMPLES)
    recipe = tool_recipe(
        *(tmp_path, make_caller(tmp_path / "model"), [function("add")]),
        plugin={"path": "mine.py", "step": "remax", "loss": "soft_gate", "kwargs": {"sharpness": 4.0}},
        rollout={"prompts_per_step": 1, "max_response_tokens": 40, "devices_per_node": 1},
        priming={"data": "format.jsonl", "steps": 1, "batch_size": 2, "lr": 1e-3},
        train={"steps": 3},
        checkpoint={"every_steps": 1},
    )
    unbroken, folder = local.run(recipe), local.stage(recipe)
    assert [step.get("plugin/completions_so_far") for step in unbroken.metrics.values()] == [None, 4, 8]
    assert unbroken.metrics[3]["tools/calls"] > 0 and unbroken.metrics[3]["grad_norm"] > 0
    local.crash(folder, after=3)
    assert distance(local.attempt(folder).tensors(3), unbroken.tensors(3)) == 0


def test_a_step_can_ask_again_in_other_words(model, tmp_path):
    code = """
        import asyncio, numpy

        async def again(run):
            (prompt,) = run.prompts(numpy.int64(1))
            first, second = await asyncio.gather(run.sample([prompt], 1), run.sample([prompt], 1))
            assert first[0][0].text != second[0][0].text
            assert prompt.with_messages([{"role": "user", "content": "long " * 5000}]) is None
            longer_than_any_row = {"role": "assistant", "content": "no " * 80}
            turns = [longer_than_any_row, {"role": "user", "content": "Once more"}]
            ((completion,),) = await run.sample([prompt.with_messages(prompt.messages + turns)], 1)
            completion.advantage = 1
            return {"answer": float(completion.prompt.ground_truth), "length": completion.length}
    """
    result = local.run(plugged(tmp_path, model, code, step="again"))
    *_, last = samples = result.samples(1)
    assert [("Once more" in sample.prompt, sample.advantage) for sample in samples] == [
        (0, None),
        (0, None),
        (1, 1),
    ]
    assert result.metrics[1]["plugin/answer"] == last.row - 1
    assert result.metrics[1]["trained_tokens"] == result.metrics[1]["plugin/length"] == last.response_tokens


def test_a_completion_that_failed_rewards_leave_alone_gets_no_advantage(model, tmp_path):
    code = "def f(rewards): return (rewards - rewards.mean()) / (rewards.std() + 1e-6) + 5"
    tables = {"reward_code": FLAKY_REWARD, "rollout": {"prompts_per_step": 8, "samples_per_prompt": 2}}
    groups = groups_of(
        local.run(plugged(tmp_path, model, code, tables, advantage="f"), may_fail=True).samples(1)
    )
    scored = [[sample.advantage for sample in group if not sample.error] for group in groups]
    assert {(len(group), round(sum(group))) for group in scored if group} == {(1, 0), (2, 10)}


def test_a_step_goes_on_past_a_failed_reward_unless_every_reward_failed(model, tmp_path):
    code = """
        async def f(run, wary):
            for prompt in run.prompts(12):
                ((completion,),) = await run.sample([prompt], 1)
                if completion.reward is not None or not wary:
                    completion.advantage = completion.reward - 0.75
    """
    tables = {"reward_code": FLAKY_REWARD, "rollout": SHORT}
    recipe = plugged(tmp_path, model, code, tables, step="f", kwargs={"wary": True})
    assert {sample.advantage for sample in local.run(recipe, may_fail=True).samples(1)} == {None, -0.25, 0.25}
    (tmp_path / "reward.py").write_text("def compute_score(solution_str, **_): return int(solution_str)")
    with refused("reward", "ValueError", kind=TooManyRewardErrors):  # and not the step's own TypeError
        local.run(recipe, "plugin.kwargs.wary=false")


@pytest.mark.parametrize(
    ("code", "keys", "place", "values"),
    [
        ("def other(): ...", {"loss": "f"}, "plugin.loss", ["mine.py", "'f'", "other"]),
        ("import no_such_module", {"step": "f"}, "plugin.step", ["ModuleNotFoundError", "no_such_module"]),
        ("def f(scores): ...", {"advantage": "f"}, "plugin.advantage", ["TypeError", "'scores'"]),
        ("def f(rewards): return rewards.mean()", {"advantage": "f"}, "plugin.advantage", [0.5]),
        ("def f(rewards): return rewards / rewards.std()", {"advantage": "f"}, "plugin.advantage", ["[nan"]),
        ("def f(logprobs): return -logprobs.mean()", {"loss": "f"}, "plugin.loss", ["'loss'", "()"]),
        ("def f(logprobs): return {'a': logprobs}", {"loss": "f"}, "plugin.loss", ["'loss'", "tensor"]),
        ("def f(old_logprobs): return old_logprobs", {"loss": "f"}, "plugin.loss", ["gradient"]),
        ("def f(logprobs): return {'loss': logprobs, '=1': logprobs}", {"loss": "f"}, "plugin.loss", ["=1"]),
        ("def f(logprobs): return 1 / 0", {"loss": "f"}, "plugin.loss", ['FOLDER/mine.py", line 1']),
        ("def f(run): ...", {"step": "f"}, "plugin.step", ["async def"]),
        ("async def f(run, rate=1): ...", {"step": "f", "kwargs": {"rtae": 2}}, "plugin.kwargs", ["'rtae'"]),
        ("async def f(run): ...", {"step": "f", "kwargs": {"run": 2}}, "plugin.kwargs", ["'run'"]),
    ],
)
def test_a_faulty_function_is_refused_before_the_run(code, keys, place, values, model, tmp_path):
    with refused(place) as refusal:
        local.stage(plugged(tmp_path, model, code, **keys))
    assert_names(refusal.value.cause.replace(str(tmp_path), "FOLDER"), *values)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("run.sample([prompt])", "await"),
        ("completion.advantage = float('nan')", "nan"),
        ("completion.advantge = 1", "advantge"),
        ("(await run.sample([prompt], greedy=True))[0][0].advantage = 1", "greedy"),
        ("run.state['seen'] = {1}", "set"),
        ("run.state['seen'] = {prompt.row: 1}", "keys"),
        ("run.state['seen'] = chr(0xD800)", "ud800"),
        ("task = asyncio.create_task(asyncio.sleep(9)); task.cancel(); await task", "CancelledError"),
        ("return 0.5", 0.5),
    ],
)
def test_a_faulty_step_fails_the_run_with_the_reason(line, value, model, tmp_path):
    code = f"""
        import asyncio

        async def f(run):
            (prompt,) = run.prompts(1)
            ((completion,),) = await run.sample([prompt], 1)
            {line}
    """
    with refused("plugin.step") as refusal:
        local.run(plugged(tmp_path, model, code, step="f"), "rollout.max_response_tokens=1")
    assert_names(refusal.value.cause, value, *["run.state"] if "run.state" in line else [])


@pytest.mark.parametrize(
    ("keys", "overrides", "place", "values"),
    [
        ({}, [], "plugin", ["advantage", "loss", "step"]),
        ({"path": None, "loss": "f"}, [], "plugin.path", ["required"]),
        ({"loss": "f"}, ["algorithm.type=sdpo"], "plugin", ["sdpo", "algorithm.type"]),
        ({"step": "f", "advantage": "g"}, [], "plugin.advantage", ["plugin.step"]),
        ({"step": "f"}, ["algorithm.resample_rounds=1"], "algorithm.resample_rounds", ["plugin.step"]),
        (
            {"step": "f"},
            ["algorithm.kl_coef=0.1", "algorithm.kl_in=reward"],
            "algorithm.kl_in",
            ["plugin.step"],
        ),
        ({"step": "f"}, ["rollout.max_staleness_steps=1"], "rollout.max_staleness_steps", ["plugin.step"]),
        ({"loss": "f"}, ["rollout.samples_per_prompt=1"], "rollout.samples_per_prompt", ["advantage"]),
    ],
)
def test_keys_that_a_plugin_could_not_honour_are_refused(keys, overrides, place, values, model, tmp_path):
    with refused(place, *values):
        recipe_file.load(str(plugged(tmp_path, model, "", **keys)), overrides)


def test_a_step_may_sample_once_and_the_keys_that_it_replaces_get_a_note(model, tmp_path):
    tables = {"rollout": {"samples_per_prompt": 1}, "algorithm": {"estimator": "rloo", "loss": "cispo"}}
    recipe = plugged(
        tmp_path, model, EXAMPLES, tables, step="remax", loss="soft_gate", kwargs={"sharpness": 1}
    )
    notes = dict(note.split(": ", 1) for note in local.plan_of(recipe).notes if ": " in note)
    assert_names(notes["algorithm.estimator"], "plug-in")
    assert_names(notes["algorithm.loss"], "plug-in")


def test_a_plugins_arguments_are_kept_from_others(model, tmp_path):
    recipe = plugged(tmp_path, model, EXAMPLES, loss="soft_gate", kwargs={"sharpness": 4.0})
    assert shareable(local.plan_of(recipe).recipe_table)["plugin"]["kwargs"] == {"sharpness": "(left out)"}


def test_a_lost_worker_is_retried_though_the_step_swallows_it(model, tmp_path):
    code = """
        import contextlib

        async def f(run):
            with contextlib.suppress(Exception):
                await run.sample(run.prompts())
    """

    def lose(method, *_):
        if method == "sample":
            raise Fault("trainer 0", "it was lost", "lost_worker")

    end = local.attempt(local.stage(plugged(tmp_path, model, code, step="f")), before_call=lose).end
    assert (end.state, end.cause) == ("queued", "lost_worker")


def test_a_plugin_runs_on_two_ranks_and_is_fixed_and_replaced_in_a_fork(rlctl, model, tmp_path):
    keys = {"step": "remax", "loss": "soft_gate", "kwargs": {"sharpness": 4.0}}
    tables = {"train": {"steps": 2, **GRADIENT_IN_CHECKPOINT}, "checkpoint": {"every_steps": 1}}
    faulty = EXAMPLES.replace("prompts = run.prompts()", "prompts = run.prompts(); assert run.step < 2")
    recipe = plugged(tmp_path, model, faulty, tables, **keys)
    run = rlctl.queue(recipe, "resources.devices_per_node=2")
    reason = rlctl.json("wait", run, status=1)["reason"]
    assert_names(reason, "plugin.step", tmp_path / "mine.py", "AssertionError")
    (tmp_path / "mine.py").write_text(EXAMPLES)
    rlctl("resume", run, "--reload-code", "--follow")
    assert [step["plugin/completions_so_far"] for step in rlctl.json("metrics", run)] == [12, 24]
    (other := tmp_path / "other.py").write_text(EXAMPLES.replace("completions_so_far", "count"))
    fork = rlctl(
        "fork", f"{run}@1", f"--set=plugin.path={other}", "--set=resources.devices_per_node=1", "--follow"
    )
    assert rlctl.json("metrics", fork.stdout.strip())[-1]["plugin/count"] == 24
    gradient = local.read_checkpoint(Path(rlctl.json("show", run)["dir"]), 1, "exp_avg")
    assert distance(gradient, local.run(recipe).tensors(1, "exp_avg")) < 1e-4
