"""From a checkpoint to a folder that transformers loads, with a model card."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import GenerationConfig
from transformers.utils.logging import disable_progress_bar

from rlctl import edits
from rlctl.checkpoints import WEIGHTS, CheckpointFolder, verify
from rlctl.engine.models.files import require_unchanged
from rlctl.engine.models.language_model import load_pretrained
from rlctl.engine.trainer import shards
from rlctl.errors import RlctlError
from rlctl.events import Edit
from rlctl.paths import RunFolder
from rlctl.plan import Plan, shareable
from rlctl.text import number


def run(folder: str, step: int, target: str, dtype: str | None, results: dict[str, dict[str, float]]) -> None:
    """`results` has the metrics for the card, by the heading of their column."""
    source, destination = RunFolder(Path(folder)), Path(target)
    plan, checkpoints = Plan.read(source.plan), CheckpointFolder(source.checkpoints)
    if not verify(checkpoints.path(step), WEIGHTS):
        raise RlctlError(
            str(checkpoints.path(step)), "this checkpoint is damaged or gone", "Export another step."
        )
    require_unchanged(plan.model)
    disable_progress_bar()
    model = load_pretrained(plan.model.folder)  # buffers and settings are the starting model's
    shards.read(checkpoints.path(step), WEIGHTS, dict(model.named_parameters()))
    taken = edits.Ledger.read(source.ledger).until(step)
    # The starting model's top-k and penalties are not what was trained and evaluated.
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=edits.applied(plan, taken)["rollout"]["temperature"],
        top_k=0,
        eos_token_id=plan.model.stop_tokens or None,
        pad_token_id=model.generation_config.pad_token_id,
    )
    model.to(getattr(torch, dtype or plan.recipe["model"]["dtype"]))
    destination.mkdir(parents=True, exist_ok=True)
    # Inside the destination, which may be a mount point or the shell's current folder.
    with tempfile.TemporaryDirectory(dir=destination, prefix=".export-") as scratch:
        model.save_pretrained(scratch)
        shutil.copytree(source.tokenizer, scratch, dirs_exist_ok=True)
        Path(scratch, "README.md").write_text(_card(plan, step, results, taken), encoding="utf-8")
        # Without config.json nothing loads the folder, so it goes last.
        for path in sorted(Path(scratch).iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(destination / path.name)


def _card(plan: Plan, step: int, results: dict[str, dict[str, float]], taken: list[Edit]) -> str:
    base = plan.recipe["model"]["path"]
    wanted = ("reward/mean", "eval/reward", "eval/loss", "eval/divergence", "eval/pass@", "eval/majority@")
    names = sorted(
        {
            name
            for column in results.values()
            for name in column
            if name in wanted or name.startswith(wanted[-2:])
        }
    )
    lines = [
        "---",
        "library_name: transformers",
        *([f"base_model: {json.dumps(base)}"] if plan.model.revision and not plan.source else []),
        f"tags: [rlctl, {plan.recipe['algorithm']['type']}]",
        "---",
        f"# {plan.name}",
        "",
        f"`{base}` (revision `{plan.model.revision or plan.model.fingerprint}`), trained with rlctl "
        f"for {step} steps on {plan.rows} prompts.",
        "",
        "## Results",
        "",
        f"| Metric | {' | '.join(results)} |",
        "|---" * (1 + len(results)) + "|",
        *(
            f"| {name} | {' | '.join(number(column.get(name)) for column in results.values())} |"
            for name in names
        ),
    ]
    for title, value in (
        ("Data (SHA-256)", plan.data_sha256),
        ("Recipe", shareable(plan.recipe)),
        *([("Live edits", [{"step": edit.step} | edit.values for edit in taken])] if taken else []),
        ("Versions", plan.versions),
    ):
        lines += ["", f"## {title}", "", "```json", json.dumps(value, indent=2, ensure_ascii=False), "```"]
    return "\n".join(lines) + "\n"
