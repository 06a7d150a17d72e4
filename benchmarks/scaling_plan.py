"""Computes the tables of docs/guides/scaling-plan.md: `agent-distill` on 8 and on 64 GPUs. Nothing is run.

python -m benchmarks.scaling_plan [KEY=VALUE ...]
"""

import math
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import floor, models
from benchmarks.traffic import server_traffic, step_traffic, total
from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.engine.jobs.layout_checks import check_layout
from rlctl.engine.jobs.memory_plan import plan_memory
from rlctl.engine.jobs.node_sizes import NodeSizes
from rlctl.engine.jobs.servers import check_server_splits
from rlctl.engine.models import auto_settings, memory_estimate
from rlctl.engine.models.architectures.registry import ARCHITECTURES
from rlctl.engine.models.model_info import read_model_info
from rlctl.run.plan import ModelInfo
from rlctl.system.resources import Memory, Slots

GIB = 2**30
H200_NODE = Memory(host=2 * 10**12, device=140 * GIB)
WORKLOAD = ("rollout.prompts_per_step=192", "rollout.max_response_tokens=16384", "train.offload=[]")
_SIX_TRAINERS = (
    *("resources.devices_per_node=6", "teacher.0.devices_per_node=2", "rollout.memory_share=0.38"),
    *("train.context_parallel=2", "train.expert_parallel=2"),
)
LAYOUTS = {
    "8 GPUs": _SIX_TRAINERS,
    "64 GPUs, hybrid": (*_SIX_TRAINERS, "resources.nodes=8", "train.sharding=hybrid"),
    "64 GPUs, full": (
        *("resources.devices_per_node=8", "teacher.0.engine=native", "teacher.0.devices_per_node=0"),
        *("rollout.memory_share=0.35", "train.context_parallel=2", "train.expert_parallel=8"),
        "resources.nodes=8",
    ),
}

# Measured on one H200, in docs/reference/performance.md. A pair is a time and its floor.
MEMORY_TB_PER_S, MATMUL_TFLOP_PER_S, SYNC_S_PER_GIB = 4.27, 790, 0.033
SAMPLING_S, TRAINING_S, SLOW_TRAINING_S = (18.68, 15.50), (3.13, 1.56), (6.74, 1.03)
_WITHIN_BYTES_PER_S, _ACROSS_BYTES_PER_S = 360e9, 40e9


@dataclass(frozen=True)
class Model:
    info: ModelInfo
    config: Any
    sizes: floor.Sizes


def describe_model(folder: Path) -> Model:
    """Write the model's configuration, and read its sizes as `rlctl check` does."""
    meta = models.meta_model(models.QWEN3_6_35B_A3B)
    meta.config.save_pretrained(folder)
    info = read_model_info(folder, None, SimpleNamespace(eos_token_id=None))
    return Model(info, meta.config, floor.Sizes.of(meta))


class Estimate:
    """One layout's memory, traffic and time, if every prompt and completion has the greatest length."""

    def __init__(self, model: Model, overrides: Sequence[str]) -> None:
        """Raise `BadInput` where `rlctl check` would refuse the layout."""
        recipe, _ = place(recipe_file.load("agent-distill", overrides), [Slots(64, 8)])
        self._model, shape, scorers = model, model.info.shape, {"teacher.0": model.info}
        self._sequence = recipe.data.max_prompt_tokens + recipe.rollout.max_response_tokens
        check_layout(recipe, model.info)
        check_server_splits(recipe, {"policy": model.info, **scorers})
        self._plan = plan_memory(recipe, model.info, scorers, self._sequence, NodeSizes(H200_NODE, H200_NODE))
        work = auto_settings.Workload(shape, scorers, self._sequence)
        self._recipe = recipe = auto_settings.with_sharding_chosen(work, recipe, H200_NODE.device)
        self._resident = memory_estimate.resident_memory(shape, recipe, scorers)
        self._token_budget, _ = auto_settings.choose_micro_batches(work, recipe, H200_NODE.device)

        context = recipe.train.context_parallel
        self._sequences = math.ceil(recipe.completions_per_step * context / recipe.resources.ranks)
        """The sequences of the ranks that share their micro-batches."""
        self._per_micro_batch = min(self._sequences, max(1, self._token_budget // self._sequence))
        self._micro_batches = math.ceil(self._sequences / self._per_micro_batch)
        layers = ARCHITECTURES[model.config.model_type].layer_specs(model.config)
        tokens = self._sequences * self._sequence / context
        self._traffic = step_traffic(recipe, shape, layers, self._micro_batches, tokens)
        self._replicas = recipe.resources.ranks // recipe.rollout.tensor_parallel
        self._sampled = math.ceil(recipe.completions_per_step / self._replicas)
        """The sequences of one replica."""
        self._traffic["vLLM's all-reduces"] = server_traffic(recipe, shape, self._sampled * self._sequence)

    def layout(self) -> dict[str, str]:
        recipe, train = self._recipe, self._recipe.train
        teachers = recipe.teacher[0].devices_per_node * recipe.resources.nodes
        return {
            "Trainer ranks": str(recipe.resources.ranks),
            "Sharding": f"{train.sharding}, over {memory_estimate.shard_ranks(recipe)} ranks",
            "Context and expert parallelism": f"{train.context_parallel} and {train.expert_parallel}",
            "vLLM replicas, colocated": f"{self._replicas} of {recipe.rollout.tensor_parallel} GPUs",
            "Teacher": f"{teachers} GPUs of its own" if teachers else "A copy on each trainer",
            "`train.micro_batch_tokens`, from `auto`": f"{self._token_budget:,}",
            "Micro-batches in a step": f"{self._micro_batches}, of up to {self._per_micro_batch} sequences",
        }

    def memory(self) -> dict[str, str]:
        recipe, plan, resident = self._recipe, self._plan, self._resident
        per_token = memory_estimate.activation_bytes(self._model.info.shape, recipe, True)
        activations = self._per_micro_batch * self._sequence * per_token
        share = recipe.rollout.resolved_memory_share * H200_NODE.device
        rows = {
            "Trainer: master weights, Adam's moments and any teacher": resident.idle,
            "Trainer: gradients, and the gathered layers": resident.device - resident.idle,
            "Trainer: activations of a micro-batch": activations,
            "**Trainer GPU while training**": resident.device + activations,
            "vLLM's `memory_share`": share,
            "Of that share, the weights and one sequence": plan.other_bytes["rollout"],
            "**Trainer GPU while sampling**": resident.idle + share,
            "Teacher GPU, at least": plan.other_bytes.get("teacher.0", 0),
            "Host of each node, at least": plan.other_bytes["host"],
        }
        return {name: f"{size / GIB:,.1f}" if size else "" for name, size in rows.items()}

    def traffic(self) -> dict[str, str]:
        rows = self._traffic | {"**Total**": total(self._traffic.values())}
        return {name: f"{sent.within / 1e9:,.0f} + {sent.across / 1e9:,.0f}" for name, sent in rows.items()}

    def seconds(self) -> dict[str, str]:
        recipe, resources = self._recipe, self._recipe.resources
        teachers = recipe.teacher[0].devices_per_node * resources.nodes or resources.ranks
        scoring = self._forward_seconds(math.ceil(recipe.completions_per_step / teachers))
        training = 4 * self._forward_seconds(self._sequences) / recipe.train.context_parallel
        sent = total(self._traffic.values())
        parts = {
            "Sampling": self._sampling_seconds() * _ratio(SAMPLING_S),
            "Teacher": scoring * _ratio(TRAINING_S),
            "Training's arithmetic": training * _ratio(TRAINING_S),
            "Collectives": sent.within / _WITHIN_BYTES_PER_S + sent.across / _ACROSS_BYTES_PER_S,
            "Weight sync through host memory": SYNC_S_PER_GIB * 2 * self._model.info.shape.parameters / GIB,
        }
        step = sum(parts.values())
        slow = step + (scoring + training) * (_ratio(SLOW_TRAINING_S) - _ratio(TRAINING_S))
        rows = parts | {"**Step**": step, "Step, at the slower training rate": slow}
        return {name: f"{seconds:,.0f}" for name, seconds in rows.items()}

    def _lengths(self, sequences: int, tokens: int) -> tuple[floor.Sizes, int, np.ndarray]:
        return self._model.sizes, self._recipe.data.max_prompt_tokens, np.full((sequences, 1), tokens)

    def _forward_seconds(self, sequences: int, tokens: int | None = None) -> float:
        """Return one GPU's floor for a forward pass, which is a third of training's arithmetic."""
        tokens = self._recipe.rollout.max_response_tokens if tokens is None else tokens
        return floor.training_flops(*self._lengths(sequences, tokens)) / 3 / (MATMUL_TFLOP_PER_S * 1e12)

    def _sampling_seconds(self) -> float:
        """Return a replica's floor. The sequences that its KV cache cannot hold wait for another round."""
        recipe, shape, rollout = self._recipe, self._model.info.shape, self._recipe.rollout
        share = rollout.resolved_memory_share * H200_NODE.device * rollout.tensor_parallel
        cache = share - memory_estimate.policy_bytes(shape, recipe)
        batch = min(
            rollout.max_batch_size, cache // memory_estimate.cache_bytes(shape, recipe, self._sequence)
        )
        sequences = self._sampled
        rounds = math.ceil(sequences / batch)
        read = floor.decoding_bytes(
            *self._lengths(math.ceil(sequences / rounds), rollout.max_response_tokens)
        )
        seconds = rounds * read / (MEMORY_TB_PER_S * 1e12) + self._forward_seconds(sequences, 0)
        return seconds / rollout.tensor_parallel


def _ratio(time_and_floor: tuple[float, float]) -> float:
    return time_and_floor[0] / time_and_floor[1]


def _rates() -> str:
    def measured(pair: tuple[float, float]) -> str:
        return f"{_ratio(pair):.2f} times the floor: {pair[0]:.2f} s against {pair[1]:.2f} s"

    rows = [
        ("Floors", f"{MEMORY_TB_PER_S} TB/s of memory and {MATMUL_TFLOP_PER_S} TFLOP/s", "Measured"),
        ("Sampling", measured(SAMPLING_S), "Measured for this model, with the native sampler"),
        (
            "Teacher and training",
            measured(TRAINING_S),
            "Measured for Qwen3.5-0.8B, which has the same kinds of attention",
        ),
        (
            "The slower rate",
            measured(SLOW_TRAINING_S),
            "Measured for this model with LoRA, waiting for the host",
        ),
        ("Weight sync", f"{SYNC_S_PER_GIB} s per GiB", "Measured with a native rollout worker"),
        (
            "Within a node",
            f"{_WITHIN_BYTES_PER_S / 1e9:.0f} GB/s for each GPU",
            "Assumed: 80% of NVLink's rate",
        ),
        ("Between nodes", f"{_ACROSS_BYTES_PER_S / 1e9:.0f} GB/s for each GPU", "Assumed: 80% of 400 Gbit/s"),
    ]
    return _markdown([("For", "Rate", "Source"), *rows])


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


def _options(settings: Sequence[str]) -> str:
    options = [f"--set '{one}'" if "[" in one else f"--set {one}" for one in settings]
    return " \\\n    ".join(" ".join(options[start : start + 3]) for start in range(0, len(options), 3))


def sections(model: Model, overrides: Sequence[str] = ()) -> dict[str, str]:
    """Return the page's computed sections as Markdown, by name."""
    estimates = [Estimate(model, [*WORKLOAD, *layout, *overrides]) for layout in LAYOUTS.values()]

    def table(corner: str, rows_of: Callable[[Estimate], dict[str, str]]) -> str:
        columns = [rows_of(estimate) for estimate in estimates]
        rows = [[corner, *LAYOUTS], *([name, *(column[name] for column in columns)] for name in columns[0])]
        return _markdown(rows)

    common = _options(["data.train=train.parquet", "reward.0.path=reward.py", *WORKLOAD, *overrides])
    commands = [f'plan() {{\n  rlctl submit agent-distill \\\n    {common} "$@"\n}}']
    commands += [f"# {name}\nplan {_options(layout)}" for name, layout in LAYOUTS.items()]
    return {
        "commands": "```bash\n" + "\n\n".join(commands) + "\n```",
        "layout": table("Layout", Estimate.layout),
        "memory": table("GiB, computed", Estimate.memory),
        "traffic": table("GB within the node + GB to other nodes, computed", Estimate.traffic),
        "time": table("Seconds, computed", Estimate.seconds),
        "rates": _rates(),
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("\n\n".join(sections(describe_model(Path(folder)), sys.argv[1:]).values()))


if __name__ == "__main__":
    main()
