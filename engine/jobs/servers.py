"""Checks that vLLM or SGLang is installed, is new enough, and can shard the model as the recipe says."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from packaging.version import Version

from rlctl.config.recipe import Recipe
from rlctl.config.schema.engine import Engine
from rlctl.config.schema.rollout import Rollout
from rlctl.engine.models import files, quantization
from rlctl.errors import BadInput, describe
from rlctl.run.plan import ModelInfo
from rlctl.system.engine_versions import OLDEST, is_too_old

_PRINT_VERSION = (
    "import importlib.metadata as m, sys; print(*(d.version for d in m.distributions(name=sys.argv[1])))"
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def check_servers(recipe: Recipe, models: Mapping[str, ModelInfo]) -> dict[str, str]:
    """Check each server, and return the versions. `models` has the same keys as `Recipe.pools`."""
    check_server_splits(recipe, models)
    versions: dict[str, str] = {}
    for pool, engine in recipe.pools.items():
        if not isinstance(engine, Engine) or not engine.is_server:
            continue
        place = "rollout" if pool == "policy" else pool
        if pool == "policy":
            quantization.require_updatable(Path(models[pool].folder), engine.engine)
        versions[engine.engine] = version = _installed(place, engine, engine.engine)
        if is_too_old(engine.engine, version):
            cause = f"{engine.engine} is {version} there, and rlctl needs {OLDEST[engine.engine]} or later"
            raise BadInput(f"{place}.python", cause, "Upgrade it.")
        if engine.engine == "vllm" and recipe.resources.accelerator == "npu":
            versions["vllm-ascend"] = _installed(place, engine, "vllm-ascend")
        if pool == "policy" and engine.engine == "sglang":
            _check_sglangs_device(recipe.rollout, recipe.resources.accelerator)
    return versions


def check_server_splits(recipe: Recipe, models: Mapping[str, ModelInfo]) -> None:
    """Check that each server's model can be split over a replica's devices."""
    for pool, engine in recipe.pools.items():
        if isinstance(engine, Engine) and engine.is_server:
            _check_parallelism("rollout" if pool == "policy" else pool, engine, models[pool])


def _installed(place: str, engine: Engine, package: str) -> str:
    """Return the version of a package in the server's environment."""
    python = engine.python or sys.executable
    try:
        result = subprocess.run(
            [python, "-P", "-c", _PRINT_VERSION, package], capture_output=True, timeout=60, check=True
        )
        return str(Version(result.stdout.decode().split()[0]))
    except IndexError:
        raise BadInput(
            f"{place}.engine",
            f"{package} is not installed for {python}",
            f"Install it there, or name the interpreter of its environment in {place}.python. "
            f'Or set {place}.engine = "native".',
        ) from None
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise BadInput(
            f"{place}.python",
            f"{python} does not run as Python 3.11 or later ({describe(error)[:200]})",
            "Give the interpreter itself, such as ENVIRONMENT/bin/python.",
        ) from None


def _check_sglangs_device(rollout: Rollout, accelerator: str) -> None:
    fix = 'Set it to "none", or use rollout.engine = "vllm".'
    if rollout.always_drafts and accelerator == "cpu":
        cause = "on a CPU, SGLang then takes the likeliest token, whatever the temperature"
        raise BadInput("rollout.speculation", cause, fix)
    if rollout.speculation == "ngram" and accelerator == "npu":
        raise BadInput("rollout.speculation", "SGLang has no n-gram speculation on an NPU", fix)
    if rollout.deterministic and accelerator == "cpu":
        raise BadInput(
            "rollout.deterministic", "SGLang has no deterministic attention on a CPU", "Remove it."
        )


def _check_parallelism(place: str, engine: Engine, model: ModelInfo) -> None:
    width, heads, kv_heads = engine.tensor_parallel, model.shape.heads, model.shape.kv_heads
    if heads % width or (kv_heads % width and width % kv_heads):
        cause = (
            f"the model's {heads} query heads and {kv_heads} KV heads cannot be split over {width} devices"
        )
        raise BadInput(f"{place}.tensor_parallel", cause, "Choose a number that divides both.")
    config = files.read_json(Path(model.folder, "config.json"))
    experts = max(config.get("text_config", config).get(name) or 0 for name in _EXPERT_COUNTS)
    if engine.expert_parallel > 1 and (not experts or experts % engine.expert_parallel):
        cause = f"the model has {experts or 'no'} experts, and that many devices cannot share them evenly"
        raise BadInput(f"{place}.expert_parallel", cause, "Remove it, or choose a number that divides them.")
