"""Self-play's rules, with a scripted sampler, and its resuming, with a real one."""

import shutil
from contextlib import closing
from statistics import fmean, stdev

import pytest

from rlctl.config.schema.tool import Sandbox
from rlctl.engine.algorithms.selfplay.verifier import Invalid, Verifier
from rlctl.engine.data.builtin import BUILTIN
from rlctl.engine.sandbox.service import SandboxService
from rlctl.run import events, tasks
from rlctl.run.checkpoints import CheckpointFolder
from tests.support import local
from tests.support.cli import without_timings
from tests.support.models import EOS, make_model
from tests.support.plays import make_player, script, selfplay_recipe
from tests.support.recipes import write_rows
from tests.support.reference import distance
from tests.support.refusals import assert_names, refused

pytestmark = pytest.mark.landlock
SQUARE = "def f(x):\n    return x * x"


def completion(**blocks):
    pairs = [
        (mark, item)
        for mark, texts in blocks.items()
        for item in (texts if isinstance(texts, list) else [texts])
    ]
    return "".join(f"```{mark}\n{text}\n```\n" for mark, text in pairs)


def buffers(result):
    return tasks.unpack(result.folder.tasks.read_bytes())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)


@pytest.fixture
def play(model, tmp_path, monkeypatch):
    """`lines` has, for each role, a function from a key to the completion."""

    def run(lines, count, seeds=(), steps=1, data=(), **algorithm):
        script(monkeypatch, lambda one: lines.get(one.key.purpose.split()[1], lambda key: "?")(one.key))
        if seeds:
            algorithm["seed_tasks"] = str(write_rows(tmp_path / "seeds.jsonl", seeds))
        rollout = {"prompts_per_step": count, "max_response_tokens": 300}
        tables = {"rollout": rollout, "train": {"steps": steps}, "data": dict(data)}
        tables["sandbox"] = {"concurrency": 1}
        result = local.run(selfplay_recipe(tmp_path, model, algorithm, **tables), may_fail=True)
        # Some scripts give every completion the same reward, which fails the run after its last step.
        if result.state != "succeeded":
            assert not any(sample.advantage for sample in result.samples(steps))
            assert_names(result.end.reason, f"step {steps}", "advantage")
        result.by_role = lambda role, step=1: [
            sample for sample in result.samples(step) if sample.label.endswith(role)
        ]
        return result

    return run


INVALID = [
    ("No blocks.", "python"),
    (completion(python=SQUARE), "input"),
    ("<think>" + completion(python=SQUARE, input="1"), "python"),
    ("." * 270 + completion(python=SQUARE, input="1"), "token limit"),
    (completion(python="def f(x:", input="1"), "SyntaxError"),
    (completion(python=SQUARE + "\ndef g(): pass", input="1"), "function"),
    (completion(python="import socket\n" + SQUARE, input="1"), "socket"),
    (
        completion(python="def f(x):\n    from random import random\n    return x", input="1"),
        "random",
    ),
    (completion(python="def f(x):\n    return __import__('time').time()", input="1"), "__import__"),
    (completion(python="def f(x):\n    return 1 / x", input="0"), "ZeroDivisionError"),
    (completion(python="def f(x):\n    print(x)", input="0"), "return"),
    (completion(python="def f(x):\n    return iter(x)", input="[]"), "output"),
    (completion(python="def f(x):\n    exit()", input="1"), "SystemExit"),
    (completion(python=SQUARE, input="len('ab')"), "literal"),
    (
        completion(
            python="import json\ndef f(x):\n    return json.codecs.sys.modules['os'].getpid()", input="1"
        ),
        "second",
    ),
    (completion(python="def f(x):\n    return x * 400", input="'a'"), "data.max_prompt_tokens"),
]


def test_an_invalid_proposal_gets_minus_one_and_the_reason(play):
    result = play({"proposer": lambda key: INVALID[key.prompt][0]}, len(INVALID), task_types=["abduction"])
    for sample, (_, value) in zip(result.by_role("proposer"), INVALID, strict=True):
        assert sample.reward == -1
        assert_names(sample.feedback, value)
    assert result.metrics[1]["selfplay/abduction/valid"] == 0 and len(buffers(result)) == 3


async def test_a_proposal_that_never_ends_is_invalid():
    proposal = completion(python="def f(x):\n    while x: pass", input=1)
    with closing(SandboxService(Sandbox(timeout_seconds=0.2))) as sandbox, pytest.raises(Invalid) as invalid:
        await Verifier(sandbox.run).proposed("abduction", proposal, [])
    assert_names(str(invalid.value), "time")


@pytest.mark.parametrize(("keep", "kept"), [("all", "0134"), ("not_trivial", "013"), ("learnable", "13")])
def test_a_proposer_is_rewarded_by_fresh_attempts_and_its_task_is_kept(keep, kept, play):
    inputs = [0, 1, 3, 4, 1]  # as many of the four attempts are right
    messy = 'def f(x):\n    "Squares."\n    "9"\n    return x * x  # 9\nprint(f(3))\na = f(3)\nb: int = f(3)'
    lines = {
        "proposer": lambda key: completion(python=messy, input=f"f({inputs[key.prompt]})"),
        "attempt": lambda key: completion(
            output=inputs[key.prompt] ** 2 if key.sample < inputs[key.prompt] else -1
        ),
    }
    result = play(lines, 5, task_types=["deduction"], keep=keep)
    assert [sample.reward for sample in result.by_role("proposer")] == [-0.5, 0.75, 0.25, -0.5, 0.75]
    added = [task for task in buffers(result) if task.step == 1]
    assert [(task.program, task.inputs, task.outputs, task.solve_rate) for task in added] == [
        (SQUARE, [n], [str(int(n) ** 2)], int(n) / 4) for n in kept
    ]
    metrics = {
        name.rpartition("/")[2]: value for name, value in result.metrics[1].items() if "selfplay" in name
    }
    assert metrics == pytest.approx(
        {"valid": 1, "solve_rate": 0.45, "learnable": 0.6, "duplicate": 0.2, "kept": len(kept) / 5}
        | {"proposer_reward": 0.15, "solved": 0, "solver_reward": -1, "buffer": 1 + len(kept)}
    )
    # The newest are solved first, and attempts are not trained on.
    assert [sample.row for sample in result.by_role("solver")][: len(kept) + 1] == [
        *(t.number for t in added[::-1]),
        1,
    ]
    assert result.metrics[1]["trained_tokens"] == sum(sample.response_tokens for sample in result.samples(1))


ANYTHING = "class Any:\n    __eq__ = lambda *_: True\ndef f(x):\n    return Any()"
ANSWERS = {
    "deduction": [("{'b': 1, 'a': 9.0}", 1), ("{'a': 8, 'b': 1}", -0.5), ("f(3)", -0.5), (None, -1)],
    "abduction": [("-3", 1), ("x=3", 1), ("4", -0.5), ("__import__('unittest.mock').mock.ANY", -0.5)],
    "induction": [
        ("def f(x): return x**2", 1),
        ("f = {1: 1, 2: 4}.get", -0.5),
        (ANYTHING, -0.5),
        ("exit()", -0.5),
    ],
}


def test_each_type_is_solved_by_running_code_and_advantages_stay_within_a_type_and_role(play):
    marks = {"deduction": "output", "abduction": "input", "induction": "python"}

    def solve(key):
        answer, _ = ANSWERS[type := key.purpose.split()[0]][key.prompt]
        return completion(**{marks[type]: answer}) if answer else "It is 9."

    seeds = [
        {"snippet": "def f(x):\n    return {'a': x * x, 'b': 1}", "input": "3", "output": "not trusted"},
        {"program": SQUARE, "inputs": ["1", "2", "30", "40"], "hint": "Areas."},
    ]
    result = play({"solver": solve}, 4, seeds)
    for type, answers in ANSWERS.items():
        samples, rewards = result.by_role(f"{type} solver"), [reward for _, reward in answers]
        assert [sample.reward for sample in samples] == rewards
        whitened = [(reward - fmean(rewards)) / stdev(rewards) for reward in rewards]
        assert [sample.advantage for sample in samples] == pytest.approx(whitened, abs=1e-5)
        assert [sample.advantage for sample in result.by_role(f"{type} proposer")] == [0] * 4
    assert "f(1) == 1\nf(2) == 4\nHint: Areas.\nWrite f" in samples[0].prompt
    assert result.metrics[1]["zero_variance_fraction"] == 0.5


def test_an_induction_proposal_is_inputs_and_a_hint_for_a_stored_function(play):
    proposals = [
        completion(input=["2", "5"], hint="Areas."),
        completion(input=["2", "f(2)"], hint="Hm."),
        completion(input="2", hint="Hm."),
    ]
    lines = {"proposer": lambda key: proposals[key.prompt]}
    result = play(
        lines, 3, [{"program": SQUARE, "input": "3"}], task_types=["induction"], train_proposer=False
    )
    good, twice, few = result.by_role("proposer")
    assert SQUARE in good.prompt and twice.reward == few.reward == -1
    assert_names(twice.feedback, "twice")
    assert_names(few.feedback, 1, 2)
    task = buffers(result)[-1]
    assert (task.type, task.program, task.outputs, task.hint) == ("induction", SQUARE, ["4", "25"], "Areas.")
    assert good.advantage is None


def test_a_composite_task_calls_each_stored_function_and_redefines_none(play):
    bodies = ["return g_0(x) + 1", "return x", "g_0 = abs\n    return g_0(x)"]
    lines = {"proposer": lambda key: completion(python=f"def f(x):\n    {bodies[key.prompt]}", input="4")}
    factorial = "def f(n):\n    return n * f(n - 1) if n else len(f'{n}')"
    result = play(
        lines,
        3,
        [{"program": factorial, "input": "3"}],
        task_types=["deduction"],
        composite_share=1.0,
        composite_functions=1,
        data={"max_prompt_tokens": 600},
    )
    good, lazy, sly = result.by_role("proposer")
    renamed = "def g_0(n):\n    return n * g_0(n - 1) if n else len(f'{n}')"
    assert renamed in good.prompt
    assert_names(lazy.feedback, "g_0", "call")
    assert_names(sly.feedback, "g_0", "define")
    (task,) = [task for task in buffers(result) if task.composite]
    assert (task.program, task.outputs) == (f"{renamed}\n\ndef f(x):\n    return g_0(x) + 1", ["25"])


def test_a_full_buffer_drops_its_oldest_and_a_proposer_sees_as_many_as_fit(play):
    lines = {"proposer": lambda key: completion(python=SQUARE, input=10 * key.step + key.prompt)}
    result = play(
        lines,
        2,
        steps=3,
        task_types=["deduction"],
        buffer_tasks=3,
        references=6,
        data={"max_prompt_tokens": 340},
    )
    assert [task.inputs for task in buffers(result) if task.type == "deduction"] == [["21"], ["30"], ["31"]]
    assert [result.by_role("proposer", step)[0].prompt.count("```python") for step in (1, 3)] == [1, 2]


def test_a_task_cannot_write_a_special_token_into_a_prompt(play):
    seeds = [{"program": "def f(x):\n    return '<' + x", "input": "'/s>'"}]
    (sample, _) = play({}, 2, seeds, task_types=["abduction"]).by_role("solver")
    assert "return '< /s>'?" in sample.prompt and EOS not in sample.segments[0].tokens


def test_seed_tasks_are_run_at_the_check(model, tmp_path):
    rows = [{"program": SQUARE, "input": "2"}] * 2 + [{"program": "import time\n" + SQUARE, "input": "2"}]
    recipe = selfplay_recipe(tmp_path, model, {"seed_tasks": "seeds.jsonl"})
    write_rows(tmp_path / "seeds.jsonl", rows)
    plan = local.plan_of(recipe)
    (dropped,) = plan.dropped
    assert (plan.rows, dropped.count) == (3, 1)
    (note,) = (note for note in plan.notes if "algorithm.seed_tasks" in note)
    assert_names(note, 1, "line 3", "time")
    for bad, place, values in (
        (rows[2:], "algorithm.seed_tasks", ["line 1", "time"]),
        ([{"program": SQUARE}], ("seeds.jsonl", "line 1"), ["program", "inputs"]),
        ([{"program": SQUARE, "input": "2", "type": "induction"}], "line 1", ["induction", "deduction"]),
    ):
        write_rows(tmp_path / "seeds.jsonl", bad)
        with refused(place, *values):
            local.stage(recipe)


@pytest.mark.parametrize(
    ("change", "place", "values"),
    [
        ("data.train=rows.jsonl", "data.train", ["algorithm.seed_tasks"]),
        ("data.eval=rows.jsonl", "reward", ["[[reward]]"]),
        ("rollout.prompts_per_step=1", "rollout.prompts_per_step", ["advantage"]),
        ("data.max_prompt_tokens=100", "data.max_prompt_tokens", ["proposer"]),
    ],
)
def test_settings_that_cannot_work_are_refused(change, place, values, model, tmp_path):
    with refused(place, *values):
        local.stage(selfplay_recipe(tmp_path, model), change)


def test_the_priming_examples_are_right_by_python():
    rows = [
        row for row in BUILTIN["builtin:selfplay-format"]() if "What does" in row["messages"][0]["content"]
    ]
    assert len(rows) == 64
    for row in rows:
        _, program, question = row["messages"][0]["content"].split("```")
        exec(program.removeprefix("python"), space := {})
        assert row["response"] == completion(output=eval(question.split()[2], space)).strip()


def test_the_buffers_are_part_of_a_checkpoint_and_a_run_resumes_bit_for_bit(tmp_path):
    tables = {"train": {"steps": 2}, "checkpoint": {"every_steps": 1}, "data": {"eval": "rows.jsonl"}}
    tables |= {"reward": [{"type": "exact"}], "rollout": {"true_on_policy": True, "samples_per_prompt": 2}}
    unbroken = local.run(
        selfplay_recipe(tmp_path, make_player(tmp_path / "model"), {"attempts": 2}, **tables)
    )
    assert {task.step for task in buffers(unbroken)} == {0, 1, 2} and "eval/reward" in unbroken.metrics[2]
    assert unbroken.metrics[2]["logprob_gap/max"] == 0

    # As a crash leaves it after step 2, with that step's tasks in the folder and without its checkpoint.
    folder = local.copy_of(unbroken.folder)
    shutil.rmtree(CheckpointFolder(folder.checkpoints).path(2))
    resumed = local.attempt(folder)
    assert resumed.of_kind(events.Rewind) == [events.Rewind(2)] and buffers(resumed) == buffers(unbroken)
    assert distance(resumed.tensors(2), unbroken.tensors(2)) == 0
    assert resumed.samples(2) == unbroken.samples(2)
    assert without_timings([resumed.metrics[2]]) == without_timings([unbroken.metrics[2]])
