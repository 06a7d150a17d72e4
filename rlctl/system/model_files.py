"""Says which of the files in a model's folder rlctl reads. Only those are downloaded or mirrored."""

import json
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken")
TEMPLATES = "additional_chat_templates"
"""A tokenizer reads this one subfolder, which can hold the template for tool calls."""
INDEX = "model.safetensors.index.json"


def chosen(names: Collection[str], patterns: Collection[str]) -> list[str]:
    """Return the small files, the templates, and the files that match a pattern at the pattern's depth."""
    wanted = (*SMALL_FILES, f"{TEMPLATES}/*.jinja", *patterns)
    return [
        name
        for name in names
        if not name.startswith(".")
        and any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in wanted)
    ]


def all_read(names: Collection[str]) -> list[str]:
    """Return each file that may be read. Only a draft model without safetensors is read from a pickle."""
    has_safetensors = any(name.endswith(".safetensors") for name in names)
    return chosen(names, ["*.py", "*.safetensors" if has_safetensors else "pytorch_model*.bin"])


def in_folder(folder: Path) -> list[str]:
    """Return each file of a local model that may be read. An index may name weights in a subfolder."""
    paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]
    names = all_read([str(path.relative_to(folder)) for path in paths if path.is_file()])
    indexed = json.loads((folder / INDEX).read_bytes())["weight_map"].values() if INDEX in names else ()
    return sorted({*names, *indexed})
