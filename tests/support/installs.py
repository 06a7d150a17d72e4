"""Copies of rlctl with a fault, or an upgrade, added."""

import shutil
from pathlib import Path

import rlctl as package


def install(folder):
    """A copy of rlctl that a test can change. Commands use it when they run in its folder."""
    shutil.copytree(Path(package.__file__).parent, folder / "rlctl")
    return folder


def append(path, text):
    path.write_text(path.read_text() + text)
