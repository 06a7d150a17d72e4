"""Reads options and YAML files as transformers' `HfArgumentParser` does."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from rlctl.convert.command_line import MAX_ARGUMENTS, number_or_text, split_options
from rlctl.convert.flags import MAX_DEPTH, Flag, Flags, T
from rlctl.errors import BadInput
from rlctl.text import utf8

_MAX_FILE_BYTES = 2**18
_MAX_FILE_VALUES = MAX_ARGUMENTS
_TRUTH = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(
    ("no", "false", "f", "n", "0"), False
)
_TRANSFORMERS_DEFAULTS = {
    "--learning_rate": 5e-5,
    "--lr_scheduler_type": "linear",
    "--adam_beta1": 0.9,
    "--adam_beta2": 0.999,
    "--adam_epsilon": 1e-8,
    "--weight_decay": 0.0,
    "--max_grad_norm": 1.0,
    "--num_train_epochs": 3.0,
    "--seed": 42,
    "--bf16": False,
    "--eval_strategy": "no",
    "--save_strategy": "steps",
    "--save_steps": 500,
    "--logging_steps": 500,
    "--report_to": "none",
}


class Arguments(Flags):
    """Flags that are named `--like_this`, whether they came from the command line or from a file.

    `defaults` has the tool's defaults where they differ from those of transformers.
    """

    def __init__(self, tool: str, defaults: Mapping[str, Any], command: str = "") -> None:
        super().__init__(tool, command)
        self.defaults = {**_TRANSFORMERS_DEFAULTS, **defaults}
        self.environment: dict[str, str] = {}
        """The variables that the command or its file sets, and those inherited that concern the launch."""
        self.exported: frozenset[str] = frozenset()
        """The names of the variables that the script exports."""
        self.has_unread_commands = False
        """Whether the script has a command, such as `source`, that may change variables or paths."""

    def add_options(self, words: Sequence[str]) -> None:
        """Add options, in which `-` and `_` are alike. An option's last use wins."""
        for typed, values in split_options(words, self):
            name = f"--{typed[2:].replace('-', '_')}"
            if name.startswith("--no_") and not values:
                self.given[name.replace("no_", "", 1)] = Flag(False)
            else:
                self.given[name] = _flag(values[0] if len(values) == 1 else values or True)

    def add_defaults(self, table: Mapping[str, Any]) -> None:
        """Add the keys of a file. An option on the command line takes precedence."""
        for key, value in table.items():
            self.given.setdefault(f"--{key}", _flag(value))

    def visible_devices(self) -> int:
        """Return the number of devices that the command's variables list, or 0."""
        names = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
        return next(filter(None, (count_devices(self.environment.get(name, "")) for name in names)), 0)

    def boolean(self, name: str, default: T) -> bool | T:
        value = self.value(name)
        if isinstance(value, str | int) and str(value).lower() in _TRUTH:
            return _TRUTH[str(value).lower()]
        return self._fall_back(name, "true or false", default)

    def numbers(self, name: str) -> list[float]:
        value = self.value(name)
        items = [_flag(item).value for item in (value if isinstance(value, list) else [value])]
        if all(type(item) in (int, float) and abs(item) < 2**63 for item in items):
            return [float(item) for item in items]
        return self._fall_back(name, "a list of numbers", [])

    def mapping(self, name: str) -> dict[str, Any]:
        """Return a flag's table, which is JSON on a command line."""
        value = self.value(name)
        try:
            table = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            table = None
        return dict(table) if isinstance(table, dict) else self._fall_back(name, "a JSON object", {})

    def allow_only(self, name: str, allowed: Any, why: str) -> None:
        if not isinstance(allowed, bool):
            super().allow_only(name, allowed, why)
        elif self.boolean(name, allowed) != allowed:
            self.refuse(name, why)


def count_devices(listed: str) -> int:
    """Count the devices in a list such as `0,1`, or return 0 if the text is no such list."""
    return len(listed.split(",")) if listed != "all" and re.fullmatch(r"\w[\w-]*(,[\w-]+)*", listed) else 0


def _flag(value: Any) -> Flag:
    """Parse a text as a number if it is one: YAML leaves `1e-5` a string, which argparse then converts."""
    if isinstance(value, str):
        return Flag(number_or_text(value), value)
    return Flag(value, str(value) if type(value) in (int, float) else None)


def read_text(path: str) -> str:
    """Return the text of a file that the trainer's command names."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (it never raises)
    try:
        if not file.is_file():
            raise BadInput(
                path, "there is no such file", "Run the command in the folder that the path is for."
            )
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise BadInput(path, "the limit is 256 KiB", "Give the file with the trainer's settings.")
        return utf8.decode(file.read_bytes(), path)
    except OSError as error:
        raise BadInput(path, f"it cannot be read: {error.strerror}", "Check the path.") from None


def read_yaml(path: str) -> dict[str, Any]:
    """Return the keys of a YAML or JSON file."""
    text = read_text(path)
    try:
        table = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The library's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else path
        raise BadInput(place, "this is not valid YAML", "Check the indentation and the quotes.") from None
    if not isinstance(table, dict):
        raise BadInput(path, "it has no lines of the form `key: value`", "Give the trainer's YAML file.")
    return dict(_as_json(table, path, itertools.count()))


def _as_json(value: Any, path: str, counter: Iterator[int], depth: int = 0) -> Any:
    """Turn keys and dates into text. The limits stop aliases that would expand without bound."""
    if next(counter) > _MAX_FILE_VALUES or depth > MAX_DEPTH:
        cause = f"the limit is {_MAX_FILE_VALUES:,} values, nested {MAX_DEPTH} deep"
        raise BadInput(path, cause, "Give only the trainer's settings.")
    if isinstance(value, dict):
        return {str(key): _as_json(inner, path, counter, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(inner, path, counter, depth + 1) for inner in value]
    return value if isinstance(value, str | int | float | None) else str(value)
