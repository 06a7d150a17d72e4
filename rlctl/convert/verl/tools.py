"""verl's multi-turn settings and its tool file as a recipe's `[[tool]]` and `[episode]`."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags
from rlctl.convert.verl.rest import ROLLOUT
from rlctl.convert.verl.rewards import PATIENCE_SECONDS
from rlctl.errors import BadInput
from rlctl.text import utf8

_TURNS = f"{ROLLOUT}.multi_turn"
_FILE = f"{_TURNS}.tool_config_path"
_MOST_TURNS, _MOST_BYTES = 10_000, 2**20
_FORMATS = ("hermes", "gpt-oss", "qwen3_coder", "glm", "gemma4")
_VERLS_SANDBOX = re.compile(r"verl\.tools\.\w+\.(SandboxFusion|ScaleBox)Tool")


def convert(flags: Flags, draft: Draft) -> None:
    loop, switch = f"{ROLLOUT}.agent.default_agent_loop", f"{_TURNS}.enable"
    has_loop = flags.choice(loop, "single_turn_agent", {"single_turn_agent": False, "tool_agent": True})
    # A row's agent_name can ask for the tools too, so a tool file counts unless it is switched off.
    if not (flags.switch(switch, True) or has_loop) or not (path := flags.text(_FILE, None)):
        flags.skip("there are no tools", f"{_TURNS}.*", "data.tool_config_path", loop)
        return
    if not has_loop:
        draft.differs("every row gets the tools, where verl 0.9.1 goes by the row's agent_name.")
    flags.skip("the prompt has the schemas of multi_turn's tool file", "data.tool_config_path")
    if not _as_the_interpreter(flags, draft, _listed(flags, path), switch, loop):
        draft.set("tool.0.type", "verl", switch, loop)
        draft.set("tool.0.path", path, _FILE)
        draft.set("tool.0.timeout_seconds", PATIENCE_SECONDS, why="verl has no deadline")
    _limits(flags, draft)


def _listed(flags: Flags, path: str) -> list[Any] | None:
    """The entries of the tool file, if it is on this machine and has any. `check` judges it in full."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (it never raises)
    try:
        is_small = file.is_file() and file.stat().st_size <= _MOST_BYTES
        found = yaml.safe_load(utf8.decode(file.read_bytes(), path)) if is_small else None
    except BadInput as error:
        flags.refuse(_FILE, f"{error.place}: {error.cause}. {error.fix}")
        return None
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return None
    return tools if isinstance(tools := _at(found, "tools"), list) else None


def _as_the_interpreter(flags: Flags, draft: Draft, tools: list[Any] | None, *sources: str) -> bool:
    """verl's own classes need verl, but rlctl's interpreter does the work of its sandbox tool."""
    if tools is None:
        draft.differs(
            "the tool file could not be read here. If it lists verl's sandbox tool, convert where it is."
        )
        return False
    classes = [name for tool in tools if isinstance(name := _at(tool, "class_name"), str)]
    if len(tools) != 1 or not classes or not _VERLS_SANDBOX.fullmatch(classes[0]):
        if own := [name for name in classes if name.startswith("verl.")]:
            draft.differs(f"{own[0]} is verl's own, and runs only if its file is beside the tool file.")
        return False
    config = _at(tools[0], "config")
    if _at(config, "default_language") not in (None, "python"):
        flags.refuse(_FILE, "its sandbox tool runs another language, and rlctl's only Python")
    draft.set("tool.0.type", "code", _FILE, *sources, why=f"for {classes[0]}")
    draft.set("tool.0.name", _scalar(_at(tools[0], "tool_schema", "function", "name")), _FILE)
    draft.set("sandbox.url", _scalar(_at(config, "sandbox_fusion_url") or _at(config, "scalebox_url")), _FILE)
    draft.set("sandbox.timeout_seconds", _scalar(_at(config, "default_timeout")) or 30, _FILE)
    draft.set("sandbox.memory_mib", _scalar(_at(config, "memory_limit_mb")), _FILE)
    draft.differs("the tool is rlctl's interpreter: it runs only Python, and has its own description.")
    return True


def _at(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _scalar(value: Any) -> str | float | None:
    return value if isinstance(value, str | int | float) else None


def _limits(flags: Flags, draft: Draft) -> None:
    own, results = f"{_TURNS}.max_assistant_turns", f"{_TURNS}.max_user_turns"
    # In verl, null and 0 are no limit. The model has one more turn after the last result.
    turns = min(flags.whole(own, 0) or _MOST_TURNS, (flags.whole(results, 0) or _MOST_TURNS) + 1, _MOST_TURNS)
    draft.set("episode.max_turns", turns, own, results)
    draft.set("episode.max_calls_per_turn", flags.count(flag := f"{_TURNS}.max_parallel_calls", 1), flag)
    length = flags.count(flag := f"{_TURNS}.max_tool_response_length", 256)
    draft.set("episode.max_tool_output_tokens", length, flag)
    draft.differs(f"a tool's result is cut at {length} tokens, where verl counts characters.")
    flags.insist(f"{_TURNS}.tool_response_truncate_side", "middle", "rlctl cuts the middle of a result")
    if flags.value(flag := f"{_TURNS}.format") not in (None, *_FORMATS):
        flags.refuse(flag, f"of verl's tool-call formats, rlctl reads {', '.join(_FORMATS)}")
    flags.skip("the chat template decides the format", flag)
    flags.skip("token ids are only appended", f"{_TURNS}.tokenization_sanity_check_mode")
