"""Converts verl's multi-turn settings and its tool config file to `[[tool]]` and `[episode]`."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.common import USER_CODE_TIMEOUT_SECONDS
from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import ROLLOUT
from rlctl.errors import BadInput
from rlctl.text import utf8

_MULTI_TURN = f"{ROLLOUT}.multi_turn"
_FILE = f"{_MULTI_TURN}.tool_config_path"
_MAX_TURNS = 10_000
_MAX_FILE_BYTES = 2**20
_FORMATS = ("hermes", "gpt-oss", "qwen3_coder", "glm", "gemma4")
_SANDBOX_CLASS = re.compile(r"verl\.tools\.\w+\.(SandboxFusion|ScaleBox)Tool")


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    loop = f"{ROLLOUT}.agent.default_agent_loop"
    switch = f"{_MULTI_TURN}.enable"
    has_loop = flags.choice(loop, "single_turn_agent", {"single_turn_agent": False, "tool_agent": True})
    # A row's agent_name can ask for the tools too, so a tool file counts unless it is switched off.
    path = flags.text(_FILE, None) if flags.boolean(switch, True) or has_loop else None
    if not path:
        flags.skip("there are no tools", f"{_MULTI_TURN}.*", "data.tool_config_path", loop)
        return
    if not has_loop:
        recipe.differs("every row gets the tools, whereas verl 0.9.1 goes by the row's agent_name.")
    flags.skip("the prompt has the schemas of multi_turn's tool file", "data.tool_config_path")
    if not _convert_sandbox_tool(flags, recipe, _read_tool_file(flags, path), switch, loop):
        recipe.set("tool.0.type", "verl", switch, loop)
        recipe.set("tool.0.path", path, _FILE)
        recipe.set("tool.0.timeout_seconds", USER_CODE_TIMEOUT_SECONDS, why="verl has no timeout")
    _episode_limits(flags, recipe)


def _read_tool_file(flags: Flags, path: str) -> list[Any] | None:
    """Return the tool file's entries, or None if they cannot be read here. `check` validates them."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (it never raises)
    try:
        is_small = file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES
        config = yaml.safe_load(utf8.decode(file.read_bytes(), path)) if is_small else None
    except BadInput as error:
        flags.refuse(_FILE, f"{error.place}: {error.cause}. {error.fix}")
        return None
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return None
    tools = _lookup(config, "tools")
    return tools if isinstance(tools, list) else None


def _convert_sandbox_tool(
    flags: Flags, recipe: RecipeBuilder, tools: list[Any] | None, *sources: str
) -> bool:
    """Replace verl's sandbox tool, which needs verl, with the code tool. Returns whether it did."""
    if tools is None:
        recipe.differs(
            "the tool file is unreadable here. If it has verl's sandbox tool, convert where it is."
        )
        return False
    names = (_lookup(tool, "class_name") for tool in tools)
    classes = [name for name in names if isinstance(name, str)]
    if len(tools) != 1 or not classes or not _SANDBOX_CLASS.fullmatch(classes[0]):
        if built_in := [name for name in classes if name.startswith("verl.")]:
            recipe.differs(
                f"{built_in[0]} is part of verl, and runs only if its file is beside the tool file."
            )
        return False
    config = _lookup(tools[0], "config")
    if _lookup(config, "default_language") not in (None, "python"):
        flags.refuse(_FILE, "its sandbox tool runs another language, and rlctl's only Python")
    recipe.set("tool.0.type", "code", _FILE, *sources, why=f"for {classes[0]}")
    recipe.set("tool.0.name", _scalar(_lookup(tools[0], "tool_schema", "function", "name")), _FILE)
    recipe.set(
        "sandbox.url",
        _scalar(_lookup(config, "sandbox_fusion_url") or _lookup(config, "scalebox_url")),
        _FILE,
    )
    recipe.set("sandbox.timeout_seconds", _scalar(_lookup(config, "default_timeout")) or 30, _FILE)
    recipe.set("sandbox.memory_mib", _scalar(_lookup(config, "memory_limit_mb")), _FILE)
    recipe.differs("the tool is rlctl's interpreter: it runs only Python, and has its own description.")
    return True


def _lookup(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _scalar(value: Any) -> str | float | None:
    return value if isinstance(value, str | int | float) else None


def _episode_limits(flags: Flags, recipe: RecipeBuilder) -> None:
    assistant = f"{_MULTI_TURN}.max_assistant_turns"
    user = f"{_MULTI_TURN}.max_user_turns"
    # In verl, null and 0 mean no limit. The model has one more turn after the last tool result.
    assistant_turns = flags.integer(assistant, 0) or _MAX_TURNS
    user_turns = flags.integer(user, 0) or _MAX_TURNS
    recipe.set("episode.max_turns", min(assistant_turns, user_turns + 1, _MAX_TURNS), assistant, user)
    recipe.copy("episode.max_calls_per_turn", flags.count, f"{_MULTI_TURN}.max_parallel_calls", 1)
    recipe.copy("episode.max_tool_output_tokens", flags.count, f"{_MULTI_TURN}.max_tool_response_length", 256)
    length = recipe.get("episode.max_tool_output_tokens")
    recipe.differs(f"a tool's result is truncated to {length} tokens, whereas verl counts characters.")
    flags.allow_only(f"{_MULTI_TURN}.tool_response_truncate_side", "middle", "rlctl truncates in the middle")
    call_format = f"{_MULTI_TURN}.format"
    if flags.value(call_format) not in (None, *_FORMATS):
        flags.refuse(call_format, f"of verl's tool-call formats, rlctl reads {', '.join(_FORMATS)}")
    flags.skip("the chat template decides the format", call_format)
    flags.skip("token ids are only appended", f"{_MULTI_TURN}.tokenization_sanity_check_mode")
