"""The quickstart's wall time and gain, and whether plain transformers finds that gain in the export.

python -m benchmarks.quickstart [KEY=VALUE ...]
"""

import json
import re
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import rlctl, workspace
from rlctl.config.load import recipe_file
from rlctl.engine.data.builtin import BUILTIN


def share_right(folder: Path | str, system: str | None, limit: int) -> float:
    """Sample with transformers, and return the share of finished completions with only the right number."""
    rows = BUILTIN["builtin:reading-eval"]()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}] for row in rows
    ]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    sampled = model.generate(**prompts, max_new_tokens=limit, do_sample=True, top_k=0)
    completions = sampled[:, prompts["input_ids"].shape[1] :].tolist()
    return sum(
        tokenizer.eos_token_id in completion
        and set(re.findall(r"\d+", tokenizer.decode(completion))) == {row["answer"]}
        for completion, row in zip(completions, rows, strict=True)
    ) / len(rows)


def main() -> None:
    recipe = recipe_file.load("quickstart", sys.argv[1:])
    with workspace() as folder:
        start = time.monotonic()
        run = rlctl("submit", "quickstart", "--follow", *(f"--set={item}" for item in sys.argv[1:])).strip()
        seconds = time.monotonic() - start
        rewards = [
            step["eval/reward"]
            for step in json.loads(rlctl("metrics", run, "--json"))
            if "eval/reward" in step
        ]
        rlctl("export", run, str(folder / "export"))
        before, after = (
            share_right(model, recipe.data.system, recipe.rollout.max_response_tokens)
            for model in (recipe.model.path, folder / "export")
        )
    print(f"submit to end, with no daemon running before: {seconds:.0f} s")
    print(f"held-out reward in the run: {rewards[0]:.2f} to {rewards[-1]:.2f}")
    print(
        f"held-out accuracy in transformers: {before:.2f} for the starting model, {after:.2f} for the export"
    )


if __name__ == "__main__":
    main()
