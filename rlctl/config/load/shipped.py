"""The recipes that ship with rlctl. The first line of each is a comment that sums it up."""

import tomllib
from pathlib import Path

import msgspec

from rlctl.system.paths import SHIPPED


class Summary(msgspec.Struct, frozen=True):
    name: str
    algorithm: str
    laptop: bool
    """Whether the recipe runs unchanged, in minutes, without an accelerator."""
    summary: str


def paths() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in SHIPPED.glob("*.toml")))


def agents() -> dict[str, Path]:
    """Return the Python files that shipped recipes name, by their file names."""
    return {path.name: path for path in SHIPPED.glob("[!_]*.py")}


def summarize(path: Path) -> Summary:
    text = path.read_text(encoding="utf-8")
    algorithm = tomllib.loads(text).get("algorithm", {}).get("type", "grpo")
    return Summary(path.stem, algorithm, "on two CPU cores" in text, text.partition("\n")[0].lstrip("# "))
