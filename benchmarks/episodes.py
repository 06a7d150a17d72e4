"""Episodes of 16 turns in an environment: the tokens that are prefilled, and sampling against its floor.

On a GPU it has the reference workload's model and batch. On a CPU, a tiny model and one group.

With --agent, the same episodes are then played through the endpoint, by an agent on the `openai` client.

python -m benchmarks.episodes [KEY=VALUE ...] [--agent] [--steps N] [--profile [TOKENS]]
"""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks import floor, models
from benchmarks.harness import gap_line, rlctl, submit, workspace
from benchmarks.kernel_times import top_kernels
from benchmarks.workloads import Workload, path_with_hooks

TURNS, TURN_TOKENS, OBSERVATION_TOKENS = 16, 48, 64
SEGMENTS = ([TURN_TOKENS, OBSERVATION_TOKENS] * TURNS)[:-1]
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
AGENT = f"""
from openai import OpenAI

def run(row, model):
    client, messages = OpenAI(), [{{"role": "user", "content": row["prompt"]}}]
    for turn in range(1, {TURNS} + 1):
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content
        observation = " ".join(f"w{{turn + n}}" for n in range({OBSERVATION_TOKENS}))
        messages += [{{"role": "assistant", "content": reply}}, {{"role": "user", "content": observation}}]
"""
PLAYERS = {
    "environment": 'tool = [{ type = "environment", path = "world.py" }]',
    "agent": 'agent.path = "agent/agent.py"',
}
SETTINGS = """
    data.max_prompt_tokens = 128
    rollout.true_on_policy = true
    checkpoint.save = "off"
"""


@dataclass(frozen=True)
class Turns(Workload):
    def lengths(self) -> np.ndarray:
        return np.full((self.all_steps, self.prompts, self.samples), TURN_TOKENS)


WORKLOAD = Turns(
    completion_tokens=TURNS * (TURN_TOKENS + OBSERVATION_TOKENS), log_normal=True, settings=SETTINGS
)


def sampling_floor(workload: Workload, rates: floor.Rates) -> tuple[float, float]:
    """Return the least seconds of decoding and of prefill."""
    model = models.meta_model(workload.model)
    work = floor.episode_work(
        floor.Sizes.of(model),
        model.get_output_embeddings().weight.numel(),
        workload.prompt_tokens,
        (workload.prompts, workload.samples),
        SEGMENTS,
    )
    return work.decoding_bytes / rates.bytes_per_s, work.prefill_flops / rates.flops_per_s


def print_prefill(samples: list[dict[str, Any]], step: dict[str, Any]) -> None:
    once = again = 0
    for sample in samples:
        lengths = [len(segment["tokens"]) for segment in sample["segments"]]
        assert lengths[1:] == SEGMENTS, "these are other episodes"
        once += sum(lengths[::2]) + TURNS - 1  # a turn's stop token goes in with what follows it
        again += sum(sum(lengths[:turn]) for turn in range(1, len(lengths), 2))
    print(f"{len(samples)} episodes of {step['episode/turns']:.0f} turns")
    print(f"prefilled {step['prefill_tokens']:.0f} tokens; each once is {once}, and each turn anew {again}")


def _parse() -> tuple[Workload, list[str], list[str]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--agent", action="store_true")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument(
        "--profile",
        nargs="?",
        type=int,
        const=8,
        default=0,
        metavar="TOKENS",
        help="trace one more step, with turns of 8 or TOKENS tokens, and print its top kernels",
    )
    options = parser.parse_intermixed_args()
    workload = replace(WORKLOAD, steps=options.steps, profiled_tokens=options.profile)
    if not torch.cuda.is_available():
        model = models.qwen3(64, layers=2, heads=2, vocabulary=8000)
        workload = replace(workload, model=model, prompts=1, samples=4)
    return workload, list(PLAYERS) if options.agent else ["environment"], options.overrides


def measure(
    folder: Path, workload: Workload, recipe: str, overrides: list[str], rates: floor.Rates
) -> dict[str, float]:
    """Run and print a recipe's episodes, and return the seconds of a step's parts."""
    steps = submit(folder, recipe, overrides)[: workload.steps]
    samples = json.loads(rlctl("samples", "recipe", f"--step={workload.steps}", "--json", "--tokens"))
    kernels = [line for trace in folder.rglob("traces/*.json.gz") for line in top_kernels(trace)]
    rlctl("rm", "recipe")
    print_prefill(samples, steps[-1])
    seconds = {
        part: median(step[f"time/{part}"] for step in steps[1:] or steps)  # step 1 compiles kernels
        for part in ("step", "sample", "tools", "train")
    }
    for part, value in seconds.items():
        print(f"  {part:<7}{value:6.2f} s")
    decoding, prefill = sampling_floor(workload, rates)
    least = decoding + prefill
    print(
        f"floor of sampling: {least:.3f} s,",
        f"of which decoding {decoding:.3f} s at {rates.bytes_per_s / 1e12:.3g} TB/s,",
        f"and prefill {prefill:.3f} s at {rates.flops_per_s / 1e12:.3g} TFLOP/s",
    )
    seconds["episodes"] = seconds["sample"] + seconds["tools"]
    print(
        f"sampling over its floor: {seconds['sample'] / least:.2f};",
        f"with tools, {seconds['episodes'] / least:.2f}",
    )
    print(gap_line(steps), *kernels, sep="\n")
    return seconds


def main() -> None:
    workload, players, overrides = _parse()
    os.environ["PYTHONPATH"] = path_with_hooks()  # so that the daemon's first fork server suits the run
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU, so the model is tiny")
    seconds = {}
    with workspace() as folder, ThreadPoolExecutor(1) as pool:
        daemon = pool.submit(rlctl, "daemon", "start")
        rates = floor.measure_rates()
        torch.cuda.empty_cache()
        (folder / "world.py").write_text(ENVIRONMENT)
        (folder / "agent").mkdir()
        (folder / "agent" / "agent.py").write_text(AGENT)
        recipe = workload.make(folder)
        daemon.result()
        for player in players:
            print(f"Through an {player}:")
            seconds[player] = measure(folder, workload, recipe + PLAYERS[player], overrides, rates)
    if "agent" in seconds:
        ratios = (
            f"{part} {seconds['agent'][part] / seconds['environment'][part]:.2f}"
            for part in ("step", "episodes")
        )
        print(f"the agent's time over the environment's: {', '.join(ratios)}")


if __name__ == "__main__":
    main()
