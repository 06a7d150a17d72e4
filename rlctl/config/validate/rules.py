"""The rules that span several tables of a recipe. Each algorithm adds its own, in its `check` method."""

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.config.algorithms.policy_gradient import REPLACED_BY_PLUGIN_STEP
from rlctl.config.algorithms.registry import ALGORITHM_TYPES
from rlctl.config.recipe import Recipe
from rlctl.config.schema.agent import Agent
from rlctl.config.schema.lora import Lora
from rlctl.config.schema.tool import EnvironmentTool, McpTools
from rlctl.config.validate.data_rules import check_data
from rlctl.config.validate.engine_rules import check_engines
from rlctl.config.validate.layout_rules import check_layout
from rlctl.config.validate.storage_rules import check_storage
from rlctl.errors import BadInput
from rlctl.fields import has_duplicates

MAX_COMPLETIONS_PER_STEP = 2**20
_REQUIRED = "this is required"
_ALGORITHM_SPECIFIC = {key for settings in ALGORITHM_TYPES.values() for key in settings.reads}


def check_recipe(recipe: Recipe) -> None:
    """Raise `BadInput` for the first rule that the recipe breaks."""
    _check_required(recipe)
    _check_unread_keys(recipe)
    _check_sizes(recipe)
    _check_names(recipe)
    _check_teachers(recipe)
    check_tools(recipe)
    _check_agent(recipe)
    _check_plugin(recipe)
    recipe.algorithm.check(recipe)
    _check_weights(recipe)
    check_layout(recipe)
    check_engines(recipe)
    check_storage(recipe)


def reads_key(algorithm: type[AlgorithmSettings], table: str, key: str) -> bool:
    """Whether an algorithm reads a key. A declaration about the key outweighs one about its table."""
    for name in (f"{table}.{key}", table):
        if name in _ALGORITHM_SPECIFIC:
            return name in algorithm.reads
    return True


def _check_required(recipe: Recipe) -> None:
    check_data(recipe)
    if not recipe.reward and recipe.algorithm.needs_reward(recipe):
        raise BadInput("reward", _REQUIRED, 'Add a [[reward]] table, for example with type = "math".')


def _check_unread_keys(recipe: Recipe) -> None:
    """Refuse keys of other algorithms. A key at its default passes, since a stored recipe has every key."""
    algorithm = recipe.algorithm
    for name in ("data", "rollout", "train", "checkpoint", "priming"):
        table = getattr(recipe, name)
        for key, field in type(table).model_fields.items():
            if getattr(table, key) != field.default and not reads_key(type(algorithm), name, key):
                alternative = algorithm.alternatives.get(f"{name}.{key}")
                fix = f"Use {alternative}." if alternative else "Remove the key."
                raise BadInput(f"{name}.{key}", f"the algorithm {algorithm.type} does not read this key", fix)


def _check_sizes(recipe: Recipe) -> None:
    train, completions, limit = recipe.train, recipe.completions_per_step, MAX_COMPLETIONS_PER_STEP
    if completions > limit:
        cause = f"a step would have {completions:,} completions, and the limit is {limit:,}"
        raise BadInput("rollout.prompts_per_step", cause, "Lower it or rollout.samples_per_prompt.")
    if train.batch_size > limit:
        raise BadInput("train.batch_size", f"the limit is {limit:,}", "Lower it.")
    if train.steps and train.epochs:
        raise BadInput("train.epochs", "train.steps is set too", "Keep one of the two.")
    if train.warmup_steps and train.warmup_ratio:
        raise BadInput("train.warmup_ratio", "train.warmup_steps is set too", "Keep one of the two.")
    if train.updates_per_step > completions:
        cause = f"a step has only {completions} completions to split"
        raise BadInput("train.updates_per_step", cause, "Lower it.")
    if train.min_lr > train.lr:
        raise BadInput("train.min_lr", f"it is above train.lr ({train.lr})", "Lower it.")
    if train.steps and recipe.sft_warmup_steps >= train.steps:
        raise BadInput(
            "priming.steps",
            "the SFT warm-up is as long as the run, so the algorithm would never start",
            "Lower it, or raise train.steps, which includes the warm-up.",
        )


def _check_names(recipe: Recipe) -> None:
    fix = 'Give each its own name = "...".'
    if has_duplicates(recipe.reward_names):
        raise BadInput("reward", "two rewards have the same name", fix)
    if has_duplicates([guard.title for guard in recipe.guard]):
        raise BadInput("guard", "two guards have the same name", fix)
    if recipe.notify.webhook and recipe.notify.webhook_secret:
        raise BadInput("notify.webhook", "notify.webhook_secret is set too", "Keep one of the two.")


def _check_teachers(recipe: Recipe) -> None:
    teachers = recipe.teacher
    if teachers and not recipe.algorithm.takes_teachers:
        cause = f"the algorithm {recipe.algorithm.type} takes no teacher"
        raise BadInput("teacher", cause, 'Remove the table, or set algorithm.type = "distill".')
    fix = f"Give each teacher its own values of the column {recipe.data.teacher_key!r}."
    for place, teacher in recipe.teachers.items():
        if len(teachers) > 1 and not teacher.key:
            raise BadInput(f"{place}.key", "no row would reach this teacher", fix)
    if has_duplicates([key for teacher in teachers for key in teacher.key]):
        raise BadInput("teacher", "a key is given twice", fix)


def check_tools(recipe: Recipe) -> None:
    types = [tool.type for tool in recipe.tool]
    if types and not recipe.algorithm.takes_tools:
        raise BadInput("tool", f"the algorithm {recipe.algorithm.type} takes no tools", "Remove the tools.")
    if types.count("environment") > 1:
        raise BadInput("tool", "an episode has at most one environment", "Keep one environment.")
    has_environment_reward = any(reward.type == "environment" for reward in recipe.reward)
    if has_environment_reward and "environment" not in types and "verl" not in types:
        fix = 'Add a [[tool]] table with type = "environment".'
        raise BadInput("reward", "there is no environment to give this reward", fix)
    for index, tool in enumerate(recipe.tool):
        if isinstance(tool, EnvironmentTool | McpTools):
            _check_tool_source(f"tool.{index}", tool)


def _check_tool_source(place: str, tool: EnvironmentTool | McpTools) -> None:
    key = "command" if isinstance(tool, McpTools) else "path"
    if not tool.url and not getattr(tool, key):
        raise BadInput(f"{place}.{key}", _REQUIRED, f"Add {key} = ..., or a server's url.")
    if tool.url and getattr(tool, key):
        raise BadInput(f"{place}.url", f"{place}.{key} is set too", "Keep one of the two.")
    if tool.key_secret and not tool.url:
        fix = "Remove the key. To give your own program a secret, list it in env.secrets."
        raise BadInput(f"{place}.key_secret", f"{place}.url is not set", fix)


def _check_agent(recipe: Recipe) -> None:
    agent = recipe.agent
    if not recipe.has_agent:
        fix = 'Add command = ["python", "agent.py"], or path = "agent.py", to [agent].'
        if agent.model_copy(update={"folder": None}) != Agent():
            raise BadInput("agent", "the table names no agent", fix)
        if any(reward.type == "agent" for reward in recipe.reward):
            raise BadInput("reward", "there is no agent to give this reward", fix)
        return
    if recipe.rollout.stop:
        fix = "Remove the key, and pass `stop` in the agent's calls."
        raise BadInput("rollout.stop", "an agent's calls name their own stop strings", fix)
    if agent.command and agent.path:
        raise BadInput("agent.path", "agent.command is set too", "Keep one of the two.")
    if not recipe.algorithm.takes_agent:
        types = [name for name, settings in ALGORITHM_TYPES.items() if settings.takes_agent]
        cause = f"the algorithm {recipe.algorithm.type} takes no agent"
        raise BadInput("agent", cause, f"Set algorithm.type to one of: {', '.join(types)}.")
    if recipe.tool:
        raise BadInput("tool", "an agent brings its own tools and runs them itself", "Remove the tools.")
    if recipe.plugin.step:
        cause = "a step function asks for completions itself, so the agent would never run"
        raise BadInput("plugin.step", cause, "Remove the key or the agent.")


def _check_plugin(recipe: Recipe) -> None:
    plugin = recipe.plugin
    has_function = plugin.advantage or plugin.loss or plugin.step
    if (has_function or plugin.kwargs) and not plugin.path:
        raise BadInput("plugin.path", _REQUIRED, "Name the file.")
    if plugin.path and not has_function:
        raise BadInput("plugin", "the table names no function", "Add advantage, loss or step.")
    if has_function and not recipe.algorithm.takes_plugins:
        types = [name for name, settings in ALGORITHM_TYPES.items() if settings.takes_plugins]
        cause = f"the algorithm {recipe.algorithm.type} takes no plug-in"
        raise BadInput("plugin", cause, f"Set algorithm.type to one of: {', '.join(types)}.")
    if plugin.step and plugin.advantage:
        raise BadInput("plugin.advantage", REPLACED_BY_PLUGIN_STEP, "Remove the key.")
    if plugin.step and recipe.rollout.max_staleness_steps:
        raise BadInput("rollout.max_staleness_steps", REPLACED_BY_PLUGIN_STEP, "Remove the key.")


def _check_weights(recipe: Recipe) -> None:
    if recipe.train.master_dtype == "bfloat16" and recipe.model.dtype == "float32":
        raise BadInput(
            "train.master_dtype",
            "the model computes in float32, which needs the weights in float32 anyway",
            'Remove the key, or set model.dtype = "bfloat16".',
        )
    if not recipe.algorithm.trains and recipe.lora != Lora():
        raise BadInput("lora", "nothing is trained", "Remove the table.")
