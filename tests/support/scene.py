"""Simulated runs that exercise every screen of the UI, with deterministic metrics and times."""

import array
import itertools
import math
import random
import shutil
from unittest import mock

from transformers import AutoTokenizer

from benchmarks.stage import Stage
from rlctl.run import edits, events
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.plan import Plan
from rlctl.system.resources import Demand, Slots
from tests.support import local
from tests.support.recipes import write_recipe

HOSTILE = "[/bold] [@click=app.quit]x[/] \x1b[2J\x1b[31m \u202e 漢字 🙂\tend"
PROMPT = "<|im_start|>system\nBe brief.<|im_end|>\n"
PROMPT += "<|im_start|>user\nWhat is {0} + {0}?<|im_end|>\n<|im_start|>assistant\n"
COMPLETIONS = (
    "<think>\nTwice {0}. I could ask the calculator.\n</think>\n"
    "<tool_call>\nadd({0}, {0})\n</tool_call>\nIt is {1}.",
    "It is {1}, naturally.",
    "Well, let me see, let me see, let me see",
    HOSTILE,
)
LONG = "0123456 漢字 " * 1066 + "THE END..."  # 16,000 tokens of one byte
EDIT = events.Edit(30, {"train.lr": 0.003}, "team-a", 1)


def floats(values):
    return array.array("f", values).tobytes()


def sample(tokenizer, step, group, kind, text=None, eval=False):
    row = (2 * step + group) % 4 + 1
    text = text or COMPLETIONS[kind].format(row, 2 * row)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    logprobs = [-5.0 if 48 <= byte <= 57 else -0.01 for byte in text.encode()]  # digits surprise it
    reward = [1.0, 0.8, 0.0, None][kind]
    return events.Sample(
        step=step,
        eval=eval,
        row=row,
        group=group,
        prompt=PROMPT.format(row),
        response=text,
        reward=reward,
        rewards={} if reward is None else {"math": float(kind < 2), "format": float(kind == 0)},
        advantage=None if reward is None or eval else reward - 0.6,
        finish="length" if kind == 2 else "stop",
        error=f"ValueError: {HOSTILE}" if reward is None else None,
        response_tokens=len(tokens),
        segments=[events.Segment("prompt", [0]), events.Segment("model", tokens, step)],
        arrays={"sampler_logprob": floats(logprobs), "teacher_logprob": floats([-5.0] * len(tokens))},
    )


def metrics(step, pace=15):
    noise = random.Random(step * pace).uniform
    times = {"sample": 6.0, "reward": 1.0, "score": 0.0, "train": 3.0, "other": 0.0, "step": 10.0}
    return events.Metrics(
        step,
        {
            "reward/mean": round(1 - math.exp(-step / pace) * noise(0.8, 1), 3),
            "entropy": round(2 * 0.95**step, 3),
            "response_tokens/mean": round(100 + step * noise(1.5, 2)),
            "grad_norm": {33: 40.0, 34: math.inf}.get(step, round(noise(0.5, 1), 3)),
            "loss": math.nan if step == 34 else round(noise(-0.02, 0.02), 4),
            "truncated_fraction": 0.25,
            "lr": 0.003 if step >= 30 else 0.001,
            **{f"time/{part}": seconds for part, seconds in times.items()},
        },
    )


def attempt_events(tokenizer, first, last, clock):
    yield from (
        events.Started([events.Worker("driver", "node-1", 1)], "1.0"),
        events.Rewind(first if first > 1 else 0),
    )
    for step in range(first, last + 1):
        clock.return_value += 10
        if step == 30:
            yield EDIT
        samples = [sample(tokenizer, step, *place) for place in itertools.product(range(2), range(4))]
        if step == 39:
            samples.append(sample(tokenizer, step, 2, 2, LONG))
        yield events.Samples(step, samples)
        yield metrics(step)
        yield events.Log("driver", "info", f"step {step}/40 in 10.0 s")
        if step % 10 == 0:
            yield events.Samples(step, [sample(tokenizer, step, 0, 1, eval=True)])
            yield from (
                events.Metrics(step, {"eval/reward": step / 50}),
                events.Checkpoints([10, 20, 40][: step // 10]),
            )
        if step == 34:
            yield events.GuardFired(
                step, "gradient-not-finite", "warn", "skipped_updates was above 0, and is 1"
            )
            yield events.Log("driver", "warning", "step 34: guard gradient-not-finite")
            yield from (
                events.Log(f"trainer-{rank}", "output", f"rank {rank} says " + "so " * 60 + "much")
                for rank in (0, 1)
            )
            yield events.Log("reward", "output", HOSTILE)


def set_up(home, model, folder):
    """Store the runs, and return the driver of the run that is left running."""
    checked = local.stage(write_recipe(folder, model, resources={"devices_per_node": 2}))
    plan, tokenizer = Plan.read(checked.plan), AutoTokenizer.from_pretrained(model)
    recipe = plan.recipe_table | {
        "model": {"path": "tiny"},
        "data": {"train": "sums.jsonl"},
        "reward": [{"type": "math"}],
    }
    stage = Stage(home, plan)

    def queue(id, name, owner="team-a", lr=0.001, **fields):
        table = recipe | {"name": name, "train": recipe["train"] | {"lr": lr}}
        return stage.queue(id, owner, name=name, recipe_table=table, **{"steps": 40} | fields)

    with mock.patch("time.time", return_value=1_700_000_000.0) as clock:
        first = queue("a0000001", "sums")
        shutil.copytree(checked.tokenizer, first.tokenizer)
        for step in (10, 20, 40):
            CheckpointFolder(first.checkpoints).path(step).mkdir(parents=True)
        edits.AppliedEdits(edits=[EDIT]).write(first.applied_edits)
        lost = events.Ended("queued", "trainer 1: its process on node-1 was lost", cause="lost_worker")
        stage.attempt("a0000001", attempt_events(tokenizer, 1, 24, clock), lost)
        stage.attempt("a0000001", attempt_events(tokenizer, 21, 40, clock))
        clock.return_value += 1
        queue("a0000002", "sums-slow", "team-b", lr=0.0001)
        broken = events.Ended("failed", f"reward: {HOSTILE}", f"Traceback:\n  {HOSTILE}", "error")
        stage.attempt("a0000002", (metrics(step, 60) for step in range(1, 31)), broken)
    queue("a0000003", "live", steps=100)
    driver = stage.leave_running("a0000003", [events.Started([]), *map(metrics, range(1, 6))], cpus=2)
    queue("a0000004", "large", "team-b", demand=Demand(Slots(8, 8), 2, 8))
    stage.store.db.close()
    return driver
