"""Finds what `rlctl serve` and `rlctl chat` were asked for: a run's checkpoint, an adapter or a model."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlctl.client.checkpoint_history import CheckpointHistory
from rlctl.client.connection import Client
from rlctl.config.load import recipe_file
from rlctl.config.recipe import Recipe
from rlctl.config.schema.sampling import Sampling
from rlctl.config.validate.engine_rules import check_engines
from rlctl.config.validate.rules import check_tools
from rlctl.errors import BadInput, describe
from rlctl.rpc import protocol
from rlctl.rpc.reports import RunDetail
from rlctl.run import code, edits
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.code import Code
from rlctl.run.folder import RunFolder
from rlctl.run.plan import CheckpointKind, Plan
from rlctl.system.environment import Environment

_BATCH_SIZE = 64
_ROLLOUT_KEYS = (
    "temperature top_k top_p min_p max_batch_size speculation draft_model draft_tokens deterministic engine "
    "python tensor_parallel expert_parallel pipeline_parallel memory_share engine_args weight_transfer "
    "bucket_mib"
)
_SETTABLE = (
    *("model", "data.system", "data.chat_template", "data.template_kwargs", "tool", "episode", "sandbox"),
    *(f"rollout.{key}" for key in _ROLLOUT_KEYS.split()),
    *("resources", "recovery", "env"),
)


@dataclass
class ServedModel:
    name: str
    """The name by which clients ask for the model."""
    table: dict[str, Any]
    """The recipe's tables that come with the model."""
    adapter: Path | None = None
    parent: RunFolder | None = None
    """The run that trained the model. The remaining fields come from that run."""
    checkpoints: list[tuple[Path, CheckpointKind]] = field(default_factory=list)
    code: Code = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)

    def recipe(self, overrides: list[str], *, is_chat: bool) -> Recipe:
        """Return the recipe of the run that serves the model. Like an evaluation, that run trains nothing."""
        table: dict[str, Any] = self.table | {"algorithm": {"type": "eval"}}
        table["name"] = "serve-" + re.sub(r"[^\w.+-]+", "-", self.name)[-58:]
        table["rollout"] = table.get("rollout", {}) | {"max_batch_size": 1 if is_chat else _BATCH_SIZE}
        keys = recipe_file.change(table, overrides, Path.cwd())
        for key in keys:
            if not any(f"{key}.".startswith(f"{known}.") for known in _SETTABLE):
                raise BadInput(
                    f"--set {key}", "serving does not read this key", f"Use: {', '.join(_SETTABLE)}."
                )
            if self.parent and key.startswith("model") and key not in ("model.dtype", "model.quantization"):
                raise BadInput(
                    f"--set {key}", "a run's checkpoint belongs to the run's model", "Leave it out."
                )
        recipe = recipe_file.validate(table, self.name, keys, check_rules=False)
        check_tools(recipe)
        check_engines(recipe)
        if self.adapter and recipe.model.path.startswith("run:"):
            fix = "Serve the run that trained it, or export its base and name that with --set model.path=DIR."
            raise BadInput(str(self.adapter), f"its base model is {recipe.model.path}, and not a folder", fix)
        # A client of the endpoint has tools of its own, and in a chat the user replaces an environment.
        recipe.tool = [tool for tool in recipe.tool if is_chat and tool.type != "environment"]
        # Files that `--set` names are read now. The others are the run's own copies.
        new = (file for file in code.code_files(recipe.model_dump()) if file.key not in self.code)
        self.code |= code.read_files(new)
        return recipe


def find(client: Client, text: str) -> ServedModel:
    """Resolve a run, then a folder, then a URL or a name on the hub. A run's name has no slash."""
    folder = Path(text).expanduser()
    if "/" not in text:
        name, _, which = text.removeprefix("run:").partition("@")
        try:
            detail = client.ask(protocol.GetRun(name))
        except BadInput as error:
            if not text or not folder.is_dir():
                fix = f"{error.fix} Or give a model's folder, or ORG/NAME on the Hugging Face hub."
                raise BadInput(error.place, error.cause, fix) from None
        else:
            return _checkpoint(client, detail, which)
    if folder.exists() or text.startswith(("/", ".", "~")):
        return _folder(folder.resolve())
    return ServedModel(text, {"model": {"path": text}})


def _folder(folder: Path) -> ServedModel:
    adapter = _read_json(folder / "adapter_config.json")
    if adapter and not (folder / "config.json").exists():
        model = {"path": adapter.get("base_model_name_or_path"), "revision": adapter.get("revision")}
        if isinstance(model["path"], str) and model["path"] and Path(model["path"]).is_dir():
            model["path"] = str(Path(model["path"]).resolve())
        return ServedModel(folder.name, {"model": {key: model[key] for key in model if model[key]}}, folder)
    generation = _read_json(folder / "generation_config.json")
    rollout = {key: generation[key] for key in Sampling._fields if generation.get(key)}
    return ServedModel(folder.name, {"model": {"path": str(folder)}, "rollout": rollout})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise BadInput(
            str(path), f"this is not a JSON object ({describe(error)})", "Copy it again."
        ) from None


def _checkpoint(client: Client, run: RunDetail, which: str) -> ServedModel:
    parent = RunFolder(Path(run.dir))
    if not parent.plan.exists():
        raise BadInput(run.id, f"its folder {run.dir} is gone", "Choose another run.")
    plan = Plan.read(parent.plan)
    plan.require_not_serving(run.id)
    stored = CheckpointFolder(parent.checkpoints)
    history = CheckpointHistory.read(run, client.ask, client.ask)
    step = history.choose(stored, f"{run.id}@{which}".rstrip("@"), which)
    checkpoints = []
    if plan.start_kind and (plan.checkpoints_need_start or step == 0):
        checkpoints.append((parent.start, plan.start_kind))
    if step > 0:
        checkpoints.append((stored.path(step), plan.checkpoint_kind))

    trained = edits.recipe_table_with(plan, edits.AppliedEdits.read(parent.applied_edits).until(step))
    recipe = Recipe.model_validate(trained).model_dump(mode="json", exclude_none=True)
    table = {name: recipe[name] for name in ("model", "tool", "episode", "sandbox", "env")}
    # The run's tokenizer has the template of a file that the recipe named.
    table["data"] = {
        key: recipe["data"][key] for key in ("system", "template_kwargs") if key in recipe["data"]
    }
    if plan.recipe.data.chat_template == "none":
        table["data"]["chat_template"] = "none"
    table["rollout"] = {key: recipe["rollout"][key] for key in Sampling._fields}
    table["resources"] = {"accelerator": recipe["resources"]["accelerator"]}
    secrets = Environment.read(parent.environment).secrets
    if run.owner != client.ask(protocol.GetStatus()).you:
        # Someone else's recipe gets neither that user's secrets nor a choice among this shell's.
        secrets = {}
        del table["env"]["secrets"]
        for keyed in (table["sandbox"], *table["tool"]):
            keyed.pop("key_secret", None)
    user_code = code.stored({"tool": table["tool"]}, parent.code)
    return ServedModel(f"{run.name}@{step}", table, None, parent, checkpoints, user_code, secrets)
