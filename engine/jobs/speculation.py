"""Checks a recipe's speculative decoding, and finds its draft model."""

from pathlib import Path

from rlctl.config.recipe import Recipe
from rlctl.engine.jobs.scorers import errors_at
from rlctl.engine.models import files
from rlctl.errors import BadInput
from rlctl.run.plan import ModelInfo, Plan


def check_speculation(
    recipe: Recipe, model: ModelInfo, notes: list[str], *, weights: bool, parent: Plan | None = None
) -> str | None:
    """Return the folder of the draft model, if the run uses one. Its weights come only with `weights`.

    A fork keeps the copy that its `parent` has, since the model may be gone from where the recipe found it.
    """
    rollout = recipe.rollout
    if not (recipe.generates and rollout.always_drafts):
        return None
    if not rollout.is_server:
        from rlctl.engine.models.exactness import why_no_speculation  # most checks need no torch

        if reason := why_no_speculation(model, recipe):
            notes.append(f"rollout.speculation has no effect, because {reason}.")
            return None
    if rollout.speculation != "eagle3" or not rollout.draft_model:
        return None
    if parent and parent.draft_model and parent.recipe.rollout.draft_model == rollout.draft_model:
        folder = Path(parent.draft_model)
    else:
        folder = _locate(rollout.draft_model, weights=weights)
    if not rollout.is_server:
        from rlctl.engine.models.eagle3_config import check_kernels, read_eagle3_config

        check_kernels(read_eagle3_config(folder, model.shape), recipe)
    return str(folder)


def _locate(name: str, *, weights: bool) -> Path:
    """Download the draft model now, since a worker or a server may not reach the hub."""
    folder = Path(name)
    if not folder.is_absolute():
        # Many draft models have no safetensors files.
        patterns = ["*.safetensors", "pytorch_model*.bin"] if weights else []
        with errors_at("rollout", "draft_model"):
            folder = files.download(name, None, patterns)
    if not (folder / "config.json").is_file():
        raise BadInput("rollout.draft_model", f"{folder} has no config.json", "Give a folder or a hub name.")
    return folder
