"""GRPO workloads on Qwen3's architectures with random weights, and the least work that each needs.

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
from rlctl.environment import inherited

LAYERS, HEADS, KEY_HEADS, HEAD_DIM, VOCABULARY = 28, 16, 8, 128, 151_936
REWARD = """
import zlib

def compute_score(data_source, solution_str, ground_truth, extra_info):
    return zlib.crc32(solution_str.encode()) / 2**32
"""


@dataclass(frozen=True)
class Workload:
    hidden: int = 1024
    prompts: int = 32
    prompt_tokens: int = 100
    """Give or take `spread`."""
    spread: int = 10
    samples: int = 8
    reply_tokens: int = 1024
    log_normal: bool = False
    """Lengths with a median of 600 and a sigma of 0.9, cut at `reply_tokens`. Else all have that many."""
    steps: int = 4
    settings: str = 'rollout.true_on_policy = true\ncheckpoint.save = "off"'

    def lengths(self) -> np.ndarray:
        """Of the replies, as [steps, prompts, samples]."""
        size = (self.steps, self.prompts, self.samples)
        if not self.log_normal:
            return np.full(size, self.reply_tokens)
        return (
            np.random.default_rng(0)
            .lognormal(np.log(600), 0.9, size)
            .round()
            .clip(1, self.reply_tokens)
            .astype(int)
        )

    def make(self, folder: Path) -> tuple[str, int]:
        """Write its files. Returns the recipe, and the number of parameters."""
        config = Qwen3Config(
            vocab_size=VOCABULARY,
            hidden_size=self.hidden,
            intermediate_size=3 * self.hidden,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=KEY_HEADS,
            head_dim=HEAD_DIM,
            tie_word_embeddings=True,
            eos_token_id=0 if self.log_normal else None,
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = Qwen3ForCausalLM(config).bfloat16()
        model.save_pretrained(folder / "model")
        words, chance = [f"w{index}" for index in range(VOCABULARY)], random.Random(0)
        word_tokenizer(words).save_pretrained(folder / "model")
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
            rollout.max_response_tokens = {self.reply_tokens}
            reward = [{{ type = "python", path = "reward.py" }}]
            train.steps = {self.steps}
            resources.accelerator = "gpu"
            {self.settings}
        """
        if self.log_normal:
            (lengths := folder / "lengths.json").write_text(json.dumps(self.lengths().tolist()))
            hook = Path(__file__).resolve().parent / "scripted_lengths"
            path = os.pathsep.join([str(hook), *inherited("PYTHONPATH").values()])
            recipe += f"""
                env.set.REPLY_LENGTHS = "{lengths}"
                env.set.PYTHONPATH = "{path}"
            """
        return recipe, int(model.num_parameters())

    def floor_work(self, step: int, parameters: int) -> tuple[float, float]:
        """The bytes that decoding must read, and training's arithmetic. A prompt counts once per group."""
        lengths, prompt = self.lengths()[step - 1].astype(float), self.prompt_tokens
        keys_read = prompt * lengths.max(1).sum() + (lengths**2).sum() / 2
        read = 2 * (parameters * lengths.max() + keys_read * LAYERS * 2 * KEY_HEADS * HEAD_DIM)
        tokens = self.prompts * prompt + lengths.sum()
        pairs = self.prompts * prompt**2 / 2 + (lengths * (prompt + lengths / 2)).sum()
        return read, 6 * parameters * tokens + 12 * pairs * LAYERS * HEADS * HEAD_DIM


_REFERENCE = Workload()
WORKLOADS = {
    "reference": replace(
        _REFERENCE, steps=5, settings="rollout.true_on_policy = true\ncheckpoint.every_steps = 4"
    ),
    "inexact": replace(_REFERENCE, settings='rollout.true_on_policy = false\ncheckpoint.save = "off"'),
    "log-normal": replace(_REFERENCE, reply_tokens=4096, log_normal=True),
    "long": Workload(
        hidden=2048,
        prompts=1,
        prompt_tokens=2048,
        spread=0,
        samples=2,
        reply_tokens=16_384,
        steps=1,
        settings=f"{_REFERENCE.settings}\ntrain.gradient_checkpointing = true",
    ),
}
