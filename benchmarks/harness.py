"""Submits a recipe to a private daemon, and reads back the metrics."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

WORDS = tuple(f"w{index}" for index in range(61))


def rlctl(*arguments: str, check: bool = True) -> str:
    command = [sys.executable, "-m", "rlctl", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=check).stdout


@contextmanager
def workspace() -> Iterator[Path]:
    """Yield a temporary folder with an rlctl home, and end the home's processes afterwards."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        os.environ["RLCTL_HOME"] = f"{folder}/home"
        try:
            yield Path(folder)
        finally:
            rlctl("daemon", "stop", "--all", "--grace-seconds=0")


def require_success(run: str) -> None:
    if json.loads(rlctl("wait", run, "--json", check=False))["state"] != "succeeded":
        raise AssertionError(rlctl("logs", run)[-4000:] + rlctl("show", run))


def submit(folder: Path, recipe: str, overrides: Iterable[str]) -> list[dict[str, Any]]:
    """Run a recipe to its end, print its log, and return its metrics."""
    (folder / "recipe.toml").write_text(recipe)
    run = rlctl("submit", str(folder / "recipe.toml"), *(f"--set={item}" for item in overrides)).strip()
    require_success(run)
    print(rlctl("logs", run), file=sys.stderr)
    metrics: list[dict[str, Any]] = json.loads(rlctl("metrics", run, "--json"))
    return metrics


def gap_line(steps: Iterable[dict[str, Any]]) -> str:
    """Describe the largest gap. Unlike Python's `max`, NumPy's keeps a NaN."""
    measured = [step for step in steps if "logprob_gap/max" in step]
    gap = np.max([float(step["logprob_gap/max"]) for step in measured])
    tokens = sum(step["logprob_gap/tokens"] for step in measured)
    return f"largest log-probability gap: {gap} over {tokens:.0f} tokens of {len(measured)} steps"


def write_rows(path: Path, rows: Iterable[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def word_tokenizer(words: list[str], **special: str) -> PreTrainedTokenizerFast:
    """Each word, between spaces, is one token."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def tiny_model(folder: Path, words: Iterable[str] = WORDS, seed: int = 0) -> None:
    """Save a random model of two layers, whose tokens are `<unk>`, `<end>` and the words."""
    words = ["<unk>", "<end>", *words]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32}
    config = Qwen3Config(
        vocab_size=len(words), num_attention_heads=2, num_key_value_heads=1, eos_token_id=1, **sizes
    )
    torch.manual_seed(seed)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    word_tokenizer(words, eos_token="<end>").save_pretrained(folder)
