"""The runs that are killed. Each trains a tiny random model, with evaluation, a live edit and many epochs."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks.harness import tiny_model, write_rows

CODE = '''
import zlib

def compute_score(solution_str, **_):
    return zlib.crc32(solution_str.encode()) / 2**32

def pick(number: int) -> str:
    """Give a word."""
    return f"w{number}"

class Environment:
    def reset(self, ground_truth, extra_info, seed):
        self.state = seed
        return f"w{seed % 6}"

    def step(self, action):
        self.state = zlib.crc32(action.encode(), self.state % 2**32)
        return f"w{self.state % 6}", self.state % 5 == 0

    def reward(self):
        return self.state % 100 / 100
'''
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_FUNCTION = {"type": "python", "path": "code.py"}


@dataclass(frozen=True)
class Workload:
    recipe: Path
    edit: tuple[str, ...]
    exercised: tuple[str, ...]
    """Metrics that some step must have above 0, or the run would not show what it is there to show."""


def _save_player(folder: Path) -> None:
    """With so few words, a random model often calls a tool and often ends its turn."""
    calls = [json.dumps({"name": "pick", "arguments": {"number": n}}, separators=",:") for n in (1, 2)]
    words = [
        "user",
        "assistant",
        *(f"w{n}" for n in range(6)),
        *(f"<tool_call>{c}</tool_call>" for c in calls),
    ]
    tiny_model(folder, words)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def make(name: str, folder: Path, steps: int, workers: int) -> Workload:
    """`workers` is 1 or 2. The second worker is the teacher's in distillation, and else a second rank."""
    folder.mkdir()
    for file, first in (("rows.jsonl", 0), ("held-out.jsonl", 3)):
        questions = (" ".join(f"w{(first + n + at) % 6}" for at in range(2 + n)) for n in range(6))
        write_rows(folder / file, ({"question": question, "answer": "1"} for question in questions))
    (folder / "code.py").write_text(CODE)
    recipe: dict[str, Any] = {
        "model": {"path": "model"},
        "data": {"train": "rows.jsonl", "eval": "held-out.jsonl", "chat_template": "none"},
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_response_tokens": 12},
        "reward": [_FUNCTION],
        "train": {"steps": steps, "lr": 1e-3, "updates_per_step": 2, "schedule": "cosine"},
        "eval": {"every_steps": 7},
        "checkpoint": {"every_steps": 3},
        "recovery": {"retries": 100, "backoff_seconds": 0},
        "resources": {
            "accelerator": "cpu",
            "devices_per_node": workers,
            "cpus": workers,
            "reward_processes": 1,
        },
    }
    edit, exercised = ("train.lr=5e-4", "rollout.temperature=0.8"), ("grad_norm",)
    if name == "tools":
        _save_player(folder / "model")
    else:
        tiny_model(folder / "model")
    match name:
        case "grpo":
            recipe["algorithm"] = {"kl_coef": 0.1}
            edit, exercised = (*edit, "algorithm.kl_coef=0.3"), ("grad_norm", "kl")
        case "rft":
            selection = {"outcome_threshold": 0.5, "keep_per_prompt": 2, "keep_truncated": True}
            recipe["algorithm"] = {"type": "rft", "rounds": max(2, steps // 3), **selection}
            recipe["train"] = {"lr": 1e-4, "batch_size": 4}
            edit = ("train.lr=5e-5",)
        case "distill":
            tiny_model(folder / "teacher", seed=1)
            recipe["algorithm"] = {"type": "distill", "divergence": "jsd"}
            recipe["teacher"] = [{"path": "teacher", "devices_per_node": workers - 1}]
            recipe["resources"]["devices_per_node"] = 1
            exercised = ("grad_norm", "divergence")
        case "tools":
            del recipe["data"]["chat_template"]
            recipe["tool"] = [_FUNCTION | {"function": "pick"}, {"type": "environment", "path": "code.py"}]
            recipe["episode"] = {"max_turns": 3, "describe_tools": False}
            recipe["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 3, "max_response_tokens": 40}
            recipe["reward"].append({"type": "environment"})
            exercised = ("grad_norm", "tools/calls")
    (folder / "recipe.toml").write_text(tomlkit.dumps(recipe))
    return Workload(folder / "recipe.toml", edit, exercised)


NAMES = ("grpo", "rft", "distill", "tools")
