"""Reads the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"

_CODE_BLOCK = re.compile(r'^```(\w*)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    language: str
    file_name: str
    """The block's title, which is empty unless the reader is to save the block as a file."""
    text: str


def code_blocks(page):
    return code_blocks_in(page.read_text())


def code_blocks_in(text):
    return [CodeBlock(*groups) for groups in _CODE_BLOCK.findall(text)]


def prose(page):
    return _CODE_BLOCK.sub("", page.read_text())
