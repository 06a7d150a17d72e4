"""Submits a recipe to a private daemon, and reads back the metrics."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

WORDS = tuple(f"w{index}" for index in range(61))


class Outcome(NamedTuple):
    run: dict[str, Any]
    """The output of `rlctl show`."""
    steps: list[dict[str, Any]]
    start_up_seconds: float | None
    """The time from `submit` to the start of step 1, if that step ended."""
    seconds: float


def rlctl(*arguments: str, check: bool = True, timeout: float | None = None) -> str:
    command = [sys.executable, "-m", "rlctl", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=check, timeout=timeout).stdout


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


def recipe_arguments(folder: Path, recipe: str, overrides: Iterable[str]) -> list[str]:
    """Write a recipe, and return the arguments that `check` and `submit` take for it."""
    (folder / "recipe.toml").write_text(recipe)
    return [str(folder / "recipe.toml"), *(f"--set={item}" for item in overrides)]


def run_recipe(arguments: list[str], timeout: float | None = None) -> Outcome:
    """Run a recipe until it ends or is cancelled for its timeout, and print its log."""
    start = time.time()
    run = rlctl("submit", *arguments).strip()
    try:
        rlctl("wait", run, check=False, timeout=timeout)
    except subprocess.TimeoutExpired:
        rlctl("cancel", run, check=False)
        rlctl("wait", run, check=False)
    seconds = time.time() - start
    print(rlctl("logs", run), file=sys.stderr)
    steps = json.loads(rlctl("metrics", run, "--json"))
    log = json.loads(rlctl("logs", run, "--json"))
    ends = [line["time"] for line in log if line["text"].startswith("step 1/")]
    times = [step["time/step"] for step in steps if "time/step" in step]
    start_up = ends[-1] - times[0] - start if ends and times else None
    return Outcome(json.loads(rlctl("show", run, "--json")), steps, start_up, seconds)


def submit(folder: Path, recipe: str, overrides: Iterable[str]) -> list[dict[str, Any]]:
    """Run a recipe to its end, print its log, and return its metrics."""
    outcome = run_recipe(recipe_arguments(folder, recipe, overrides))
    require_success(outcome.run["id"])
    return outcome.steps


def largest_gap(steps: Iterable[dict[str, Any]]) -> float | None:
    """Return the largest log-probability gap. Unlike Python's `max`, NumPy's keeps a NaN."""
    gaps = [float(step["logprob_gap/max"]) for step in steps if "logprob_gap/max" in step]
    return float(np.max(gaps)) if gaps else None


def gap_line(steps: Iterable[dict[str, Any]]) -> str:
    measured = [step for step in steps if "logprob_gap/max" in step]
    tokens = sum(step["logprob_gap/tokens"] for step in measured)
    gap = largest_gap(measured)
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
    sizes: dict[str, Any] = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "head_dim": 32,
    }
    config = Qwen3Config(
        vocab_size=len(words), num_attention_heads=2, num_key_value_heads=1, eos_token_id=1, **sizes
    )
    torch.manual_seed(seed)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    word_tokenizer(words, eos_token="<end>").save_pretrained(folder)
