"""GRPO workloads on models with random weights, and the files that each needs.

Rewards are random, so that no group is skipped. A step has one update, in bfloat16 with float32 masters.
"""

import json
import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks import models
from benchmarks.harness import write_rows
from benchmarks.models import Architecture
from rlctl.system.environment import inherited

REWARD = """
import zlib

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return zlib.crc32(solution_str.encode()) / 2**32
"""
_NO_CHECKPOINT = 'checkpoint.save = "off"'
# A gap is a result to report, so it must not stop the run before the timed step.
_EXACT = 'rollout.true_on_policy = true\nguard = [{ name = "true_on_policy", action = "warn" }]'
_ALL_CONTROLS = """
    rollout.top_k = 20
    rollout.top_p = 0.95
    rollout.min_p = 0.05
    rollout.stop = ["</answer>", "\\n\\nQuestion 1"]
"""


def path_with_hooks() -> str:
    """Return the PYTHONPATH that gives a run the patches of benchmarks/hooks."""
    folders = [str(Path(__file__).resolve().parent / "hooks")]
    folders += inherited("PYTHONPATH").get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))


@dataclass(frozen=True)
class Workload:
    model: Architecture = field(default_factory=models.qwen3)
    prompts: int = 32
    prompt_tokens: int = 100
    """Give or take `spread`."""
    spread: int = 10
    samples: int = 8
    completion_tokens: int = 1024
    log_normal: bool = False
    """Whether lengths have a median of 600 and a sigma of 0.9, up to `completion_tokens`. Otherwise all have
    that length."""
    steps: int = 4
    profiled_tokens: int = 0
    """If this is not 0, one more step is traced, whose completions have at most so many tokens."""
    lora_rank: int = 0
    quantization: str = "none"
    beside_trl: bool = False
    settings: str = f"{_EXACT}\n{_NO_CHECKPOINT}"

    @property
    def all_steps(self) -> int:
        return self.steps + 1 if self.profiled_tokens else self.steps

    def lengths(self) -> np.ndarray:
        """Return the lengths of the completions, as [steps, prompts, samples]."""
        size = (self.all_steps, self.prompts, self.samples)
        if not self.log_normal:
            return np.full(size, self.completion_tokens)
        return (
            np.random.default_rng(0)
            .lognormal(np.log(600), 0.9, size)
            .round()
            .clip(1, self.completion_tokens)
            .astype(int)
        )

    def stand_in(self) -> "Workload":
        """Return the same workload at a size that a CPU runs in seconds."""
        model = models.tiny(self.model)
        return replace(
            self, model=model, prompts=2, samples=4, prompt_tokens=12, spread=2, completion_tokens=16
        )

    def make(self, folder: Path) -> str:
        """Write the workload's files, and return its recipe."""
        stop_token = 0 if self.log_normal or self.profiled_tokens else None
        models.write_model(self.model | {"eos_token_id": stop_token}, folder / "model")
        words, chance = models.words(self.model), random.Random(0)
        sizes = [
            self.prompt_tokens + chance.randint(-self.spread, self.spread) for _ in range(4 * self.prompts)
        ]
        write_rows(folder / "rows.jsonl", ({"prompt": " ".join(chance.choices(words, k=k))} for k in sizes))
        (folder / "reward.py").write_text(REWARD)
        recipe = f"""
            model.path = "model"
            model.quantization = "{self.quantization}"
            data.train = "rows.jsonl"
            rollout.prompts_per_step = {self.prompts}
            rollout.samples_per_prompt = {self.samples}
            rollout.max_response_tokens = {self.completion_tokens}
            reward = [{{ type = "python", path = "reward.py" }}]
            train.steps = {self.all_steps}
            lora.rank = {self.lora_rank}
            resources.accelerator = "{"gpu" if torch.cuda.is_available() else "cpu"}"
            env.set.PYTHONPATH = "{path_with_hooks()}"
            {self.settings}
        """
        if self.log_normal:
            (folder / "lengths.json").write_text(json.dumps(self.lengths().tolist()))
            recipe += f'env.set.COMPLETION_LENGTHS = "{folder / "lengths.json"}"\n'
        if self.profiled_tokens:
            recipe += f"""
                train.profile_steps = [{self.all_steps}]
                env.set.SHORT_STEP = "{self.all_steps}:{self.profiled_tokens}"
            """
        return recipe


_MOE = Workload(models.QWEN3_30B_A3B | {"num_hidden_layers": 3})
_HYBRID = Workload(models.QWEN3_5_0_8B)
WORKLOADS = {
    "reference": Workload(steps=5, settings=f"{_EXACT}\ncheckpoint.every_steps = 4"),
    "inexact": Workload(settings=f"rollout.true_on_policy = false\n{_NO_CHECKPOINT}"),
    "top-p": Workload(settings=f"{_EXACT}\n{_NO_CHECKPOINT}\nrollout.top_p = 0.95"),
    "truncated": Workload(settings=f"{_EXACT}\n{_NO_CHECKPOINT}\n{_ALL_CONTROLS}"),
    "log-normal": Workload(completion_tokens=4096, log_normal=True),
    "long": Workload(
        models.qwen3(hidden=2048),
        prompts=1,
        prompt_tokens=2048,
        spread=0,
        samples=2,
        completion_tokens=16_384,
        steps=1,
        settings=f"{_EXACT}\n{_NO_CHECKPOINT}\ntrain.gradient_checkpointing = true",
    ),
    "moe": _MOE,
    "hybrid": _HYBRID,
    "sliding": Workload(models.GEMMA3_1B),
    "dense-trl": Workload(completion_tokens=256, steps=2, beside_trl=True),
    "moe-trl": replace(_MOE, completion_tokens=256, steps=2, beside_trl=True),
    "hybrid-trl": replace(_HYBRID, completion_tokens=256, steps=2, beside_trl=True),
    "lora-8b": Workload(models.QWEN3_8B, prompts=8, steps=3, lora_rank=16),
    "moe-30b": Workload(models.QWEN3_30B_A3B, prompts=8, steps=2, lora_rank=16),
    "hybrid-35b": Workload(models.QWEN3_6_35B_A3B, prompts=8, steps=2, lora_rank=16),
}
