"""Episodes of 16 turns in an environment: how many tokens are prefilled, and what a step takes.

On a GPU it has the reference workload's model and batch. On a CPU, a tiny model and one group.

python -m benchmarks.episodes [KEY=VALUE ...]
"""

import json
import sys
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import torch

from benchmarks.harness import gap_line, rlctl, submit, workspace
from benchmarks.models import qwen3
from benchmarks.workloads import Workload

TURNS, TURN_TOKENS, OBSERVATION_TOKENS = 16, 48, 64
ENVIRONMENT = f"""
class Environment:
    def reset(self, ground_truth, extra_info, seed):
        self.turns = 0

    def step(self, action):
        self.turns += 1
        return " ".join(f"w{{self.turns + n}}" for n in range({OBSERVATION_TOKENS})), self.turns == {TURNS}

    def reward(self):
        return 0
"""
SETTINGS = """
    tool = [{ type = "environment", path = "world.py" }]
    data.max_prompt_tokens = 128
    rollout.true_on_policy = true
    checkpoint.save = "off"
"""


@dataclass(frozen=True)
class Turns(Workload):
    def lengths(self) -> np.ndarray:
        return np.full((self.steps, self.prompts, self.samples), TURN_TOKENS)


def main() -> None:
    workload = Turns(
        completion_tokens=TURNS * (TURN_TOKENS + OBSERVATION_TOKENS), log_normal=True, settings=SETTINGS
    )
    if not torch.cuda.is_available():
        workload = replace(
            workload, model=qwen3(64, layers=2, heads=2, vocabulary=8000), prompts=1, samples=4
        )
    with workspace() as folder:
        (folder / "world.py").write_text(ENVIRONMENT)
        steps = submit(folder, workload.make(folder), sys.argv[1:])
        samples = json.loads(rlctl("samples", "recipe", "--json", "--tokens"))
    once = again = 0
    for sample in samples:
        lengths = [len(segment["tokens"]) for segment in sample["segments"]]
        assert lengths[1:] == ([TURN_TOKENS, OBSERVATION_TOKENS] * TURNS)[:-1], "these are other episodes"
        once += sum(lengths[::2]) + TURNS - 1  # a turn's stop token goes in with what follows it
        again += sum(sum(lengths[:turn]) for turn in range(1, len(lengths), 2))
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU, so the model is tiny")
    print(f"{len(samples)} episodes of {steps[-1]['episode/turns']:.0f} turns")
    print(
        f"prefilled {steps[-1]['prefill_tokens']:.0f} tokens; each once is {once}, and each turn anew {again}"
    )
    for part in ("step", "sample", "tools", "train"):
        print(f"  {part:<7}{median(step[f'time/{part}'] for step in steps[1:]):6.2f} s")
    print(gap_line(steps))


if __name__ == "__main__":
    main()
