"""Tool classes that were written for verl, and the YAML file that lists them."""

import importlib
import sys
import types
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import BaseModel, ConfigDict

from rlctl.engine.rollout.tools.adapters import Adapter, Said
from rlctl.engine.rollout.tools.observations import NotText, as_text
from rlctl.system.user_code import accepted, finite, make_importable
from rlctl.text import utf8

if TYPE_CHECKING:
    from rlctl.config.schema.tool import VerlTools


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class _Function(_Open):
    name: str


class _Schema(_Open):
    type: str = "function"
    function: _Function


class _Response(_Open):
    text: str | None = None


class _BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: _Schema | None) -> None:
        self.config = config
        self.tool_schema: Any = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, _Response]:
        return instance_id or str(uuid.uuid4()), _Response()

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        pass


_STAND_INS: dict[str, dict[str, Any]] = {
    "verl": {},
    "verl.tools": {},
    "verl.utils": {},
    "verl.utils.rollout_trace": {"rollout_trace_op": lambda method: method},
    "verl.tools.base_tool": {"BaseTool": _BaseTool, "OpenAIFunctionToolSchema": _Schema},
    "verl.tools.schemas": {
        "OpenAIFunctionToolSchema": _Schema,
        "OpenAIFunctionSchema": _Function,
        "ToolResponse": _Response,
        "OpenAIFunctionParametersSchema": _Open,
        "OpenAIFunctionPropertySchema": _Open,
    },
}


def _stand_in_for_verl() -> None:
    """Also where it is installed: its own tools would start a Ray of their own."""
    for name, members in _STAND_INS.items():
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update(members, __path__=[])


def _class_named(dotted: str, folder: Path) -> Any:
    """`recipe.search.tool.Search` is also found as `tool.py` beside the YAML file."""
    *packages, name = dotted.split(".")
    for start in range(len(packages)):
        place = folder.joinpath(*packages[start:])
        if place.with_suffix(".py").is_file() or (place / "__init__.py").is_file():
            return getattr(importlib.import_module(".".join(packages[start:])), name)
    if packages[:1] == ["verl"]:
        fix = 'Put its file beside the YAML file; or for a sandbox, use type = "code"'
        raise ImportError(f"{dotted} is one of verl's own. {fix}")
    return getattr(importlib.import_module(".".join(packages) or dotted), name)


class Verl(Adapter):
    def __init__(self, settings: "VerlTools") -> None:
        self._tools: dict[str, Any] = {}
        self._instances: dict[str, tuple[Any, Mapping[str, Any]]] = {}
        super().__init__([_BaseTool.create])
        path = Path(settings.path)
        listed = yaml.safe_load(utf8.decode(path.read_bytes(), path.name))
        if not isinstance(listed, dict) or not isinstance(listed.get("tools"), list) or not listed["tools"]:
            raise ValueError(f"{path.name} has no list `tools`")
        make_importable(path.parent)
        _stand_in_for_verl()
        for entry in listed["tools"]:
            if not isinstance(entry, dict) or not isinstance(entry.get("class_name"), str):
                raise ValueError(f"a tool in {path.name} has no class_name")
            if (config := entry.get("config") or {}).get("type", "native") != "native":
                raise ValueError(
                    f"{entry['class_name']} is of type {config['type']}, and only native ones run"
                )
            schema = _Schema.model_validate(entry["tool_schema"]) if entry.get("tool_schema") else None
            tool = _class_named(entry["class_name"], path.parent)(config=config, tool_schema=schema)
            schema = schema or tool.get_openai_tool_schema()
            self.schemas.append(
                {"type": "function"} | schema.model_dump(exclude_unset=True, exclude_none=True)
            )
            self._tools[schema.function.name] = tool

    def execute(self, name: str, arguments: dict[str, Any], extra_info: Any) -> Said:
        if name not in self._instances:
            given = (extra_info.get("tools_kwargs") or {}).get(name) if isinstance(extra_info, dict) else None
            made = self._invoke(name, "create", given or {})
            self._instances[name] = made[0] if isinstance(made, tuple) else made, given or {}
        instance, given = self._instances[name]
        result = self._invoke(name, "execute", given, instance, arguments)
        said, reward, *_ = result if isinstance(result, tuple) else (result, None)
        for medium in ("image", "video"):
            if said.get(medium) if isinstance(said, dict) else getattr(said, medium, None):
                raise NotText(f"a response with `{medium}`")
        text = said.get("text", said) if isinstance(said, dict) else getattr(said, "text", said)
        return Said(as_text("" if text is None else text), reward=finite(reward))

    def close(self) -> float:
        total = 0.0
        for name, (instance, given) in self._instances.items():
            if hasattr(self._tools[name], "calc_reward"):
                total += finite(self._invoke(name, "calc_reward", given, instance)) or 0.0
            self._invoke(name, "release", given, instance)
        return total

    def _invoke(self, name: str, verb: str, given: Mapping[str, Any], *arguments: Any) -> Any:
        """verl has passed a row's `create_kwargs` both spread and whole, so a method gets what it takes."""
        method, own = getattr(self._tools[name], verb), given.get(f"{verb}_kwargs") or {}
        keywords = {**own, **({"create_kwargs": own} if verb == "create" else {})}
        return self.settled(method(*arguments, **accepted(method, keywords)))
