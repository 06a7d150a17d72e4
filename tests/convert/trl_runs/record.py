"""Runs TRL's own commands, and records what they compute. It needs the `trl` extra.

python -m tests.convert.trl_runs.record
"""

import contextlib
import dataclasses
import importlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import torch
import transformers
import trl.rewards
from safetensors.torch import save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.convert.trl_runs.cases import ANSWERS, CASES, HERE, LENGTHS, flat, write_files


def parse(command, flags):
    script = importlib.import_module(f"trl.scripts.{command}")
    return script, script.make_parser().parse_args_and_config(flags)


def run(command, *flags):
    """Train as `trl COMMAND` does. Return the record of each step and update, and the updates' gradients."""
    script, settings = parse(command, flags)
    base = getattr(trl, f"{command.upper()}Trainer")
    record, gradients = {"steps": [], "updates": []}, []

    class Observed(base):
        def train(self, **options):
            def note_gradient(*_):
                gradients.append(flat({name: weight.grad for name, weight in self.model.named_parameters()}))

            with register_optimizer_step_pre_hook(note_gradient):
                return super().train(**options)

        def log(self, logs, *more):
            super().log(logs, *more)
            if "loss" in logs:
                entry = self.state.log_history[-1]
                clipped = entry.get("clip_ratio/region_mean", entry.get("cispo_clip_ratio"))
                names = "loss", "grad_norm", "learning_rate"
                record["updates"].append({name: entry[name] for name in names} | {"clipped": clipped})

        def _calculate_rewards(self, inputs, prompts, completions, completion_ids):
            rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
            values = [[None if value.isnan() else value.item() for value in row] for row in rewards]
            record["steps"].append({"tokens": completion_ids, "rewards": values})
            return rewards

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            step = record["steps"][-1]
            rows = zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
            step["prompts"] = [ids[mask.bool()].tolist() for ids, mask in rows]
            step["advantages"] = batch["advantages"].tolist()
            pairs = zip(step["prompts"], step["tokens"], strict=True)
            step["uniforms"] = [uniforms_of(self.model, *pair, self.temperature) for pair in pairs]
            return batch

    with mock.patch.object(trl, base.__name__, Observed):
        script.main(*settings)
    return record, torch.stack(gradients)


@torch.no_grad()
def uniforms_of(model, prompt, tokens, temperature):
    """Return the middle of each token's interval in the CDF. With these, rlctl samples the same tokens."""
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    probabilities = (logits.double() / temperature).softmax(-1)
    middles = probabilities.cumsum(-1) - probabilities / 2
    return [round(middles[position, token].item(), 6) for position, token in enumerate(tokens)]


def defaults_of(command):
    """Every field of a command's dataclasses, with its declared default."""
    parser = importlib.import_module(f"trl.scripts.{command}").make_parser()
    fields = [field for kind in parser.dataclass_types for field in dataclasses.fields(kind) if field.init]
    return {
        field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for field in fields
    }


def built_in_scores():
    completions = [[{"role": "assistant", "content": text}] for text, _ in ANSWERS]
    columns = {"completions": completions, "solution": [solution for _, solution in ANSWERS]}
    names = "accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"
    scores = {name: getattr(trl.rewards, name)(**columns) for name in names}
    punishment = trl.rewards.get_soft_overlong_punishment(1280, 256)  # as in TRL's commands
    return scores | {"get_soft_overlong_punishment": punishment([[0] * length for length in LENGTHS])}


def saved_config():
    """What a Python script's `GRPOConfig` writes of itself."""
    settings = {"num_generations": 4, "gradient_accumulation_steps": 2, "learning_rate": 5e-6, "beta": 0.04}
    return json.loads(trl.GRPOConfig(use_cpu=True, **settings).to_json_string())


def main():
    recorded = {"versions": {"trl": trl.__version__, "transformers": transformers.__version__}}
    gradients = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_files(Path(folder))
        for name, command in CASES.items():
            recorded[name], gradients[name] = run(*command.split())
    recorded["defaults"] = {command: defaults_of(command) for command in ("grpo", "rloo", "sft", "dpo")}
    recorded |= {"built_in": built_in_scores(), "saved_config": saved_config()}
    lines = (
        f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in recorded.items()
    )
    (HERE / "recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    save_file(gradients, HERE / "gradients.safetensors")


if __name__ == "__main__":
    main()
