"""Workloads on Qwen3's architectures with random weights, and the least work that each needs.

Rewards are random, so that no group is skipped. A step has one update, in bfloat16 with float32 masters.
"""

import json
import os
import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from benchmarks.harness import word_tokenizer, write_rows
from rlctl.system.environment import inherited

HEAD_DIM = 128
REWARD = """
import zlib

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return zlib.crc32(solution_str.encode()) / 2**32
"""


@dataclass(frozen=True)
class Workload:
    hidden: int = 1024
    layers: int = 28
    heads: int = 16
    vocabulary: int = 151_936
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
    settings: str = 'rollout.true_on_policy = true\ncheckpoint.save = "off"'

    def lengths(self) -> np.ndarray:
        """Return the lengths of the completions, as [steps, prompts, samples]."""
        size = (self.steps, self.prompts, self.samples)
        if not self.log_normal:
            return np.full(size, self.completion_tokens)
        return (
            np.random.default_rng(0)
            .lognormal(np.log(600), 0.9, size)
            .round()
            .clip(1, self.completion_tokens)
            .astype(int)
        )

    @property
    def words(self) -> list[str]:
        return [f"w{index}" for index in range(self.vocabulary)]

    def make_model(self, folder: Path) -> int:
        """Save a random model, and return its number of parameters."""
        config = Qwen3Config(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=3 * self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads // 2,
            head_dim=HEAD_DIM,
            tie_word_embeddings=True,
            eos_token_id=0 if self.log_normal else None,
        )
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = Qwen3ForCausalLM(config).bfloat16()
        model.save_pretrained(folder)
        word_tokenizer(self.words).save_pretrained(folder)
        return int(model.num_parameters())

    def make(self, folder: Path) -> tuple[str, int]:
        """Write its files. Returns the recipe, and the number of parameters."""
        parameters, words, chance = self.make_model(folder / "model"), self.words, random.Random(0)
        sizes = [
            self.prompt_tokens + chance.randint(-self.spread, self.spread) for _ in range(4 * self.prompts)
        ]
        write_rows(folder / "rows.jsonl", ({"prompt": " ".join(chance.choices(words, k=k))} for k in sizes))
        (folder / "reward.py").write_text(REWARD)
        recipe = f"""
            model.path = "model"
            data.train = "rows.jsonl"
            rollout.prompts_per_step = {self.prompts}
            rollout.samples_per_prompt = {self.samples}
            rollout.max_response_tokens = {self.completion_tokens}
            reward = [{{ type = "python", path = "reward.py" }}]
            train.steps = {self.steps}
            resources.accelerator = "{"gpu" if torch.cuda.is_available() else "cpu"}"
            {self.settings}
        """
        if self.log_normal:
            (lengths := folder / "lengths.json").write_text(json.dumps(self.lengths().tolist()))
            hook = Path(__file__).resolve().parent / "scripted_lengths"
            path = os.pathsep.join([str(hook), *inherited("PYTHONPATH").values()])
            recipe += f"""
                env.set.COMPLETION_LENGTHS = "{lengths}"
                env.set.PYTHONPATH = "{path}"
            """
        return recipe, parameters

    def floor_work(self, step: int, parameters: int) -> tuple[float, float]:
        """The bytes that decoding must read, and training's arithmetic. A prompt counts once per group."""
        lengths, prompt = self.lengths()[step - 1].astype(float), self.prompt_tokens
        keys_read = prompt * lengths.max(1).sum() + (lengths**2).sum() / 2
        cached = self.layers * 2 * (self.heads // 2) * HEAD_DIM
        read = 2 * (parameters * lengths.max() + keys_read * cached)
        tokens = self.prompts * prompt + lengths.sum()
        pairs = self.prompts * prompt**2 / 2 + (lengths * (prompt + lengths / 2)).sum()
        return read, 6 * parameters * tokens + 12 * pairs * self.layers * self.heads * HEAD_DIM


_REFERENCE = Workload()
WORKLOADS = {
    "reference": replace(
        _REFERENCE, steps=5, settings="rollout.true_on_policy = true\ncheckpoint.every_steps = 4"
    ),
    "inexact": replace(_REFERENCE, settings='rollout.true_on_policy = false\ncheckpoint.save = "off"'),
    "log-normal": replace(_REFERENCE, completion_tokens=4096, log_normal=True),
    "long": Workload(
        hidden=2048,
        prompts=1,
        prompt_tokens=2048,
        spread=0,
        samples=2,
        completion_tokens=16_384,
        steps=1,
        settings=f"{_REFERENCE.settings}\ntrain.gradient_checkpointing = true",
    ),
}
