"""Derives a fork's recipe, environment, code and files from its parent's folder."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlctl.client.checkpoint_history import CheckpointHistory
from rlctl.client.staging import fixed_settings
from rlctl.config.load import recipe_file
from rlctl.config.placement import forget_cores
from rlctl.config.recipe import Recipe
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run
from rlctl.run import checkpoints, code, edits
from rlctl.run.checkpoints import CheckpointFolder, link_or_copy
from rlctl.run.code import Code
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.remote.variables import pick_secrets


@dataclass(frozen=True)
class PreparedFork:
    step: int
    recipe: Recipe
    environment: Environment
    code: Code
    has_source: bool

    def link_files(self, origin: RunFolder, folder: RunFolder) -> None:
        """Hard-link or copy the parent's checkpoint, starting weights and finished rounds."""
        if self.step > 0:  # a fork of step 0 starts from the starting model, as a new run does
            source = CheckpointFolder(origin.checkpoints).path(self.step)
            checkpoints.link_checkpoint(source, CheckpointFolder(folder.checkpoints).path(self.step))
        if self.has_source:
            checkpoints.link_checkpoint(origin.start, folder.start)
        if origin.rounds.exists():
            unfinished = shutil.ignore_patterns("*.partial")
            shutil.copytree(origin.rounds, folder.rounds, ignore=unfinished, copy_function=link_or_copy)


def prepare(history: CheckpointHistory, request: protocol.Fork, caller: str) -> PreparedFork:
    """Read what a fork inherits. Only the parent's owner inherits its secrets, hooks, trackers and mirror."""
    origin = RunFolder(Path(history.run.dir))
    plan = Plan.read(origin.plan)
    plan.require_not_serving(history.run.id)
    place = f"{request.run}@{request.which}".rstrip("@")
    step = history.choose(CheckpointFolder(origin.checkpoints), place, request.which)
    is_owner = caller == history.run.owner
    recipe = _forked_recipe(history.run, plan, step, request, is_owner=is_owner)
    inherited = Environment.read(origin.environment)
    secrets = (inherited.secrets if is_owner else {}) | request.secrets
    environment = msgspec.structs.replace(
        inherited,
        variables=inherited.variables | recipe.env.set,
        secrets=pick_secrets(recipe.secret_names, secrets),
    )
    user_code = code.stored(plan.recipe_table, origin.code) | request.code
    return PreparedFork(step, recipe, environment, user_code, has_source=plan.source is not None)


def _forked_recipe(parent: Run, plan: Plan, step: int, request: protocol.Fork, *, is_owner: bool) -> Recipe:
    """Apply the overrides to the parent's recipe as it was at the step, but with its current length."""
    origin = RunFolder(Path(parent.dir))
    model_path = f'model.path = "run:{parent.id}@{step}"'
    manifest = checkpoints.read_manifest(CheckpointFolder(origin.checkpoints).path(step)) if step else None
    if manifest and not manifest.resumable:
        fix = f"Start a new run from them, with {model_path}."
        raise BadInput(f"{parent.id}@{step}", "the checkpoint has weights only", fix)
    applied = edits.AppliedEdits.read(origin.applied_edits)
    table = edits.past_recipe_table(plan, applied.until(step))
    table["name"] = f"{parent.name[:59]}-fork"
    if plan.recipe.algorithm.sets_own_length:  # `parent.steps` is then only an estimate
        current = edits.recipe_table_with(plan, applied.edits)
        table["train"]["steps"] = current["train"]["steps"]
        for key in plan.recipe.algorithm.length_keys:
            table["algorithm"][key] = current["algorithm"][key]
    else:
        table["train"]["steps"] = parent.steps
    if not is_owner:
        table |= {"notify": {}, "tracking": {}, "checkpoint": table["checkpoint"] | {"mirror": None}}
    keys = recipe_file.change(table, request.overrides, Path(request.base))
    forget_cores(table, keys)
    recipe = recipe_file.validate(table, "fork", keys)
    inherited = fixed_settings(plan.recipe)
    for name, value in fixed_settings(recipe).items():
        if value != inherited.get(name):
            cause = "a fork keeps its parent's model, prompts and algorithm"
            raise BadInput(f"--set {name}", cause, f"Submit a new run with {model_path}.")
    if manifest:
        recipe.algorithm.require_more_steps(recipe, manifest.step, manifest.state["algorithm"])
    return recipe
