"""Adapts tool classes that were written for verl, from the YAML file that lists them."""

import importlib
import sys
import types
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from pydantic import BaseModel, ConfigDict

from rlctl.engine.rollout.tools.adapters import Adapter, ToolResult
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


_STUBS: dict[str, dict[str, Any]] = {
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


def _stub_verl() -> None:
    """Replace verl's modules with stubs, even if verl is installed: its tools would start their own Ray."""
    for name, members in _STUBS.items():
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update(members, __path__=[])


def _import_class(dotted: str, folder: Path) -> Any:
    """Import a class by name. `recipe.search.tool.Search` is also found in `tool.py` beside the YAML file."""
    *packages, name = dotted.split(".")
    for start in range(len(packages)):
        path = folder.joinpath(*packages[start:])
        if path.with_suffix(".py").is_file() or (path / "__init__.py").is_file():
            return getattr(importlib.import_module(".".join(packages[start:])), name)
    if packages[:1] == ["verl"]:
        fix = 'Put its file beside the YAML file; or for a sandbox, use type = "code"'
        raise ImportError(f"{dotted} is one of verl's own. {fix}")
    return getattr(importlib.import_module(".".join(packages) or dotted), name)


class VerlAdapter(Adapter):
    def __init__(self, settings: "VerlTools") -> None:
        self._tools: dict[str, Any] = {}
        self._instances: dict[str, tuple[Any, Mapping[str, Any]]] = {}
        super().__init__([_BaseTool.create])
        path = Path(settings.path)
        document = yaml.safe_load(utf8.decode(path.read_bytes(), path.name))
        if (
            not isinstance(document, dict)
            or not isinstance(document.get("tools"), list)
            or not document["tools"]
        ):
            raise ValueError(f"{path.name} has no list `tools`")
        make_importable(path.parent)
        _stub_verl()
        for entry in document["tools"]:
            if not isinstance(entry, dict) or not isinstance(entry.get("class_name"), str):
                raise ValueError(f"a tool in {path.name} has no class_name")
            class_name = entry["class_name"]
            config = entry.get("config") or {}
            if config.get("type", "native") != "native":
                raise ValueError(f"{class_name} is of type {config['type']}, and only native tools run")
            schema = _Schema.model_validate(entry["tool_schema"]) if entry.get("tool_schema") else None
            tool = _import_class(class_name, path.parent)(config=config, tool_schema=schema)
            schema = schema or tool.get_openai_tool_schema()
            fields = schema.model_dump(exclude_unset=True, exclude_none=True)
            self.schemas.append({"type": "function"} | fields)
            self._tools[schema.function.name] = tool

    def execute(self, name: str, arguments: dict[str, Any], extra_info: Any) -> ToolResult:
        if name not in self._instances:
            tools_kwargs = extra_info.get("tools_kwargs") if isinstance(extra_info, dict) else None
            row_kwargs = (tools_kwargs or {}).get(name) or {}
            created = self._invoke(name, "create", row_kwargs)
            instance = created[0] if isinstance(created, tuple) else created
            self._instances[name] = instance, row_kwargs
        instance, row_kwargs = self._instances[name]
        result = self._invoke(name, "execute", row_kwargs, instance, arguments)
        response, reward, *_ = result if isinstance(result, tuple) else (result, None)
        get_field = response.get if isinstance(response, dict) else partial(getattr, response)
        for medium in ("image", "video"):
            if get_field(medium, None):
                raise NotText(f"a response with `{medium}`")
        text = get_field("text", response)
        return ToolResult(as_text("" if text is None else text), reward=finite(reward))

    def close(self) -> float:
        total = 0.0
        for name, (instance, row_kwargs) in self._instances.items():
            if hasattr(self._tools[name], "calc_reward"):
                total += finite(self._invoke(name, "calc_reward", row_kwargs, instance)) or 0.0
            self._invoke(name, "release", row_kwargs, instance)
        return total

    def _invoke(self, name: str, action: str, row_kwargs: Mapping[str, Any], *arguments: Any) -> Any:
        """Call a tool's method with those of the row's keyword arguments that it accepts."""
        method = getattr(self._tools[name], action)
        keywords = row_kwargs.get(f"{action}_kwargs") or {}
        if action == "create":  # versions of verl pass these either spread or as one argument
            keywords = {**keywords, "create_kwargs": keywords}
        return self.resolve(method(*arguments, **accepted(method, keywords)))
