"""Stages a recipe as a checked run folder. The client does this, or the daemon for a remote client."""

import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rlctl.client.jobs import run_job
from rlctl.client.tracker_checks import require_ready
from rlctl.config.placement import place
from rlctl.errors import BadInput
from rlctl.rpc.reports import RunEnvironment
from rlctl.run import code
from rlctl.run.code import Code
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan, SourceRun
from rlctl.system.environment import Environment

if TYPE_CHECKING:
    from rlctl.config.recipe import Recipe


def new_id() -> str:
    # A leading letter keeps spreadsheets and YAML from reading an id such as 1234e567 as a number.
    return secrets.choice("abcdef") + secrets.token_hex(4)[1:]


@contextmanager
def new_folders(runs: Path, ids: Sequence[str]) -> Iterator[list[RunFolder]]:
    """Create run folders, and remove them again if the block fails."""
    created: list[RunFolder] = []
    try:
        for id in ids:
            try:
                (runs / id).mkdir(mode=0o700, parents=True)
            except OSError as error:
                fix = "Give a writable folder in RLCTL_RUNS, or with `rlctl daemon start --runs`."
                raise BadInput(str(runs), f"no run folder can be made here ({error.strerror})", fix) from None
            created.append(RunFolder(runs / id))
        yield created
    except BaseException:
        for folder in created:
            shutil.rmtree(folder.root, ignore_errors=True)
        raise


def fixed_settings(recipe: "Recipe") -> dict[str, Any]:
    """Return the settings on which a run's stored prompts, its model and its checkpoints depend."""
    algorithm = recipe.algorithm
    formats = [(reward.answer_format, reward.sources) for reward in recipe.reward if reward.type == "choice"]
    return {
        **({"reward.answer_format": formats} if formats else {}),
        **{f"algorithm.{key}": getattr(algorithm, key) for key in ("type", *algorithm.fixed_keys)},
        "teacher": any(teacher.key for teacher in recipe.teacher),
        "eval.group_by": recipe.eval.group_by,
        "tool": [tool.model_dump(exclude={"timeout_seconds"}) for tool in recipe.tool],
        "agent": recipe.has_agent,
        "episode.describe_tools": recipe.episode.describe_tools,
        "priming": recipe.priming.model_dump(),
        "model": recipe.model.model_dump(),
        "lora": recipe.lora.model_dump(),
        "data": recipe.data.model_dump(),
        "eval.max_prompts": recipe.eval.max_prompts,
        "checkpoint.best_metric": recipe.checkpoint.best_metric,  # a checkpoint has its score
    }


def require_hooks_ready(recipe: "Recipe", environment: Environment) -> None:
    """Check that the environment has what the webhook and the trackers need."""
    name = recipe.notify.webhook_secret
    if name and not environment.secrets.get(name, "").startswith(("http://", "https://")):
        raise BadInput("notify.webhook_secret", f"{name} holds no URL", f"Export {name}=https://...")
    require_ready(recipe.tracking, environment)


@dataclass(frozen=True)
class RunStager:
    run_environment: RunEnvironment
    user_code: Code
    sources: Mapping[str, SourceRun] = field(default_factory=dict)
    """The run that each `run:` model path refers to."""
    wait_for_nodes: bool = False
    weights: bool = True
    """Whether to download the weights of a hub model."""
    quiet: bool = False

    def stage(
        self,
        folder: RunFolder,
        recipe: "Recipe",
        environment: Environment,
        notes: list[str],
        origin: RunFolder | None,
    ) -> Plan:
        """Fill a run folder, and run the check job on it. `origin` is a folder whose `Inputs` can be
        reused."""
        require_hooks_ready(recipe, environment)
        placed, demand = place(recipe, self.run_environment.nodes)
        if not self.wait_for_nodes:
            demand.require(self.run_environment.nodes)
        elif recipe.resources.accelerator == "auto" and not (demand.each.gpus or demand.each.npus):
            note = 'resources.accelerator: no present node has a GPU or an NPU, so "auto" means the CPU'
            notes = [*notes, note]
        table = placed.model_dump(mode="json")
        table["lora"] = placed.lora.model_dump(exclude_unset=True)  # a starting adapter gives the other keys
        environment.write(folder.environment)
        if not folder.code.exists():
            code.unpack(self.user_code, table, folder.code)
        plan = run_job(
            "check",
            environment,
            quiet=self.quiet,
            recipe=table,
            demand=demand,
            notes=notes,
            folder=str(folder.root),
            weights=self.weights,
            here=self.run_environment.single_machine and not self.wait_for_nodes,
            cluster=None if self.wait_for_nodes else self.run_environment,
            source=self.sources.get(recipe.model.path),
            origin=origin and str(origin.root),
        )
        return msgspec.convert(plan, Plan)

    def stage_all(
        self, folders: Sequence[RunFolder], recipes: Sequence["Recipe"], shell: Mapping[str, str]
    ) -> list[Plan]:
        """Stage a sweep, with secrets from `shell`. Runs that have the same prompts prepare them once."""
        from rlctl.config.validate.notes import recipe_notes

        plans: list[Plan] = []
        inputs: list[object] = []
        for folder, recipe in zip(folders, recipes, strict=True):
            environment = Environment.capture(recipe.env.set, recipe.secret_names, shell)
            notes = recipe_notes(recipe)
            if "secrets" in recipe.env.model_fields_set:
                unset = [name for name in recipe.env.secrets if name not in shell]
                notes += [f"env.secrets: {name} is not set" for name in unset]
            rewards = [(reward.type, reward.sources) for reward in recipe.reward]
            settings = (fixed_settings(recipe), recipe.lora.model_fields_set, recipe.env, rewards)
            origin = folders[inputs.index(settings)] if settings in inputs else None
            inputs.append(settings)
            plans.append(self.stage(folder, recipe, environment, notes, origin))
        return plans
