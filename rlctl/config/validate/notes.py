"""Notes on the values of a recipe that have no effect, or a surprising effect."""

import re
from collections.abc import Iterator

from rlctl.config.algorithms.policy_gradient import PolicyGradientSettings
from rlctl.config.recipe import Recipe
from rlctl.config.schema.sampling import Sampling
from rlctl.config.validate.engine_rules import engines
from rlctl.fields import Table, UnusedKeys

_ALL = "*"
_NO_EVAL = "data.eval is empty"
_SERVER_KEYS = "python tensor_parallel memory_share engine_args"


def recipe_notes(recipe: Recipe) -> list[str]:
    """The notes that `rlctl check` and the run's log show about a valid recipe."""
    unused = [
        *recipe.algorithm.unused_keys(recipe),
        *_unused_training_keys(recipe),
        *_unused_eval_keys(recipe),
        *_unused_tool_keys(recipe),
        *_unused_agent_keys(recipe),
        *_unused_tracking_keys(recipe),
        *_unused_engine_keys(recipe),
    ]
    tables: dict[str, Table] = dict(recipe) | engines(recipe)
    notes = []
    for name, keys, reason in unused:
        table = tables[name]
        candidates = list(type(table).model_fields) if keys == _ALL else keys.split()
        given = [f"{name}.{key}" for key in candidates if key in table.model_fields_set]
        if given:
            notes.append(f"{', '.join(given)}: no effect, since {reason}")
    notes += _backslash_notes(recipe)
    return [*notes, *recipe.algorithm.notes(recipe), *_reward_and_guard_notes(recipe), *_weight_notes(recipe)]


def _backslash_notes(recipe: Recipe) -> Iterator[str]:
    texts = {
        "data.system": recipe.data.system or "",
        "data.prompt_template": recipe.data.prompt_template or "",
        "rollout.stop": " ".join(recipe.rollout.stop),
    }
    for key, text in texts.items():
        if re.search(r"\\n(?![a-z])", text):
            yield f"{key}: \\n is a line break only between TOML's double quotes"
        if re.search("[\b\f]", text):
            yield (
                f"{key}: between TOML's double quotes, \\b and \\f are control characters. "
                "Double the backslash of \\boxed or \\frac"
            )


def _unused_training_keys(recipe: Recipe) -> Iterator[UnusedKeys]:
    if recipe.train.schedule == "constant":
        yield UnusedKeys("train", "min_lr", 'train.schedule is "constant"')
    if recipe.has_seeded_tasks:
        keys = "shuffle" if recipe.data.eval else "shuffle prompt_key prompt_template answer_key"
        yield UnusedKeys("data", keys, "the tasks come from seeds")
    if not recipe.priming.data:
        yield UnusedKeys("priming", _ALL, "priming.data is empty")
    if not recipe.lora.rank:
        yield UnusedKeys("lora", "alpha targets rslora rank_pattern alpha_pattern", "lora.rank is 0")
    if not any(teacher.key for teacher in recipe.teacher):
        yield UnusedKeys("data", "teacher_key", "no teacher has a key")
    if recipe.model.path.startswith(("/", "run:")):
        yield UnusedKeys("model", "revision", "model.path is no hub name")
    if recipe.model.path.startswith("run:"):
        yield UnusedKeys("model", "base", "model.path is a run")
    if recipe.checkpoint.save == "off":
        keys = "every_steps every_minutes keep_best keep_every_steps"
        yield UnusedKeys("checkpoint", keys, 'checkpoint.save is "off"')


def _unused_eval_keys(recipe: Recipe) -> Iterator[UnusedKeys]:
    if not recipe.evaluates:
        keys = list(type(recipe.eval).model_fields)
        if recipe.algorithm.uses_pass_score:
            keys.remove("pass_score")
        yield UnusedKeys("eval", " ".join(keys), _NO_EVAL)
        yield UnusedKeys("checkpoint", "keep_best", _NO_EVAL)
    elif not recipe.reward:
        keys = ["pass_score", "group_by"]
        if recipe.algorithm.is_supervised:
            keys += ["samples_per_prompt", "max_response_tokens", *Sampling._fields]
        yield UnusedKeys("eval", " ".join(keys), "there is no reward")
    if recipe.evaluates and recipe.generates and recipe.eval.temperature == 0:
        yield UnusedKeys("eval", "top_k top_p min_p", "evaluation is greedy")
    if not recipe.algorithm.trains:
        yield UnusedKeys("eval", "every_steps", "nothing is trained")


def _unused_tool_keys(recipe: Recipe) -> Iterator[UnusedKeys]:
    if not recipe.tool:
        yield UnusedKeys("episode", _ALL, "there is no [[tool]]")
    if not recipe.needs_sandbox:
        yield UnusedKeys("sandbox", _ALL, "no code is run")
    elif recipe.sandbox.url:
        yield UnusedKeys("sandbox", "isolation max_processes max_output_mib", "the server has its own limits")
    else:
        yield UnusedKeys("sandbox", "key_secret retries", "sandbox.url is not set")


def _unused_agent_keys(recipe: Recipe) -> Iterator[UnusedKeys]:
    if recipe.agent.command:
        yield UnusedKeys("agent", "function", "the agent is a command")
    if recipe.has_agent and not recipe.sft_warmup_steps:
        yield UnusedKeys("data", "system", "the agent writes its own messages")


def _unused_tracking_keys(recipe: Recipe) -> Iterator[UnusedKeys]:
    tracking = recipe.tracking
    if not tracking.wandb_project:
        yield UnusedKeys(
            "tracking", "wandb_entity wandb_url wandb_offline", "tracking.wandb_project is not set"
        )
    elif tracking.wandb_offline:
        yield UnusedKeys("tracking", "wandb_url", "W&B is offline")
    if not tracking.trackers:
        yield UnusedKeys("tracking", "timeout_seconds", "there is no tracker")


def _unused_engine_keys(recipe: Recipe) -> Iterator[UnusedKeys]:
    if not recipe.generates:
        yield UnusedKeys("rollout", _ALL, "nothing is sampled")
    for place, engine in engines(recipe).items():
        if not engine.is_server:
            rollout_keys = " deterministic" if place == "rollout" else ""
            yield UnusedKeys(place, _SERVER_KEYS + rollout_keys, f'{place}.engine is "native"')
    rollout = recipe.rollout
    if recipe.is_colocated:
        yield UnusedKeys("rollout", "weight_transfer bucket_mib", "the trainers themselves sample")
    if rollout.engine == "vllm":
        yield UnusedKeys("rollout", "deterministic", 'rollout.engine is not "sglang"')
    if recipe.generates and rollout.speculation != "eagle3":
        yield UnusedKeys("rollout", "draft_model", "only eagle3 uses a draft model")
    if recipe.generates and not rollout.always_drafts:
        yield UnusedKeys("rollout", "draft_tokens", f'rollout.speculation is "{rollout.speculation}"')


def _reward_and_guard_notes(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    rewards_only_evaluate = algorithm.is_supervised or algorithm.makes_own_prompts
    if recipe.reward and rewards_only_evaluate and not recipe.data.eval:
        yield f"reward: no effect, since {_NO_EVAL}"
    if recipe.has_environment and all(reward.type != "environment" for reward in recipe.reward):
        yield 'tool: the environment\'s reward is unused; a [[reward]] with type = "environment" uses it'
    if recipe.has_agent and recipe.reward and all(reward.type != "agent" for reward in recipe.reward):
        yield 'agent: its own reward, if it gives one, is unused; a [[reward]] with type = "agent" uses it'
    if recipe.needs_sandbox and not recipe.sandbox.isolation and not recipe.sandbox.url:
        yield "sandbox.isolation is false, so the model's code runs with all of your rights"
    has_kl = isinstance(algorithm, PolicyGradientSettings) and algorithm.kl_coef > 0
    for guard in recipe.guard:
        if guard.metric.startswith("eval/") and not recipe.evaluates:
            yield f"guard {guard.title!r}: no effect, since {_NO_EVAL}"
        if guard.metric == "kl" and not has_kl:
            yield f"guard {guard.title!r}: no effect, since algorithm.kl_coef is 0"


def _weight_notes(recipe: Recipe) -> Iterator[str]:
    train = recipe.train
    if train.lr == 0:
        yield "train.lr is 0, so the model will not change"
    if "lora" in recipe.model_fields_set and not recipe.lora.model_fields_set:
        yield "lora: no effect, since lora.rank is 0"
    if train.master_dtype == "bfloat16":
        yield (
            "train.master_dtype: bfloat16 loses any update below about 1/400 of a weight, so at this "
            f"train.lr weights above about {400 * train.lr:.2g} hardly move. Gradients also accumulate "
            "in bfloat16"
        )
    if train.offload and recipe.resources.accelerator == "cpu":
        yield "train.offload: offloading saves no memory on a CPU"
