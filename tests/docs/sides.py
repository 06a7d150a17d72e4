"""Reads and rewrites the manual's tables that show another trainer's file beside the converted recipe.

A page `docs/guides/from-TOOL.md` has one or more of these tables. GitHub needs the blank lines.

    <table class="sides">
    <tr><th>TOOL</th><th>rlctl</th></tr>
    <tr><td>

    ```yaml title="config.yaml"
    Any number of files, which are saved under their titles in the folder where the command runs.
    ```

    ```bash
    The trainer's own command, or the same command after `rlctl convert TOOL`.
    ```

    </td><td>

    ```toml
    The recipe without its comments. `UPDATE_SNAPSHOTS=1 pytest tests/docs/test_sides.py` writes it.
    ```

    </td></tr>
    </table>

Both sides fit without scrolling if the left one has up to 56 columns.
"""

import re
import shlex

from tests.docs.pages import DOCS, code_blocks_in
from tests.support.launches import converted

PAGES = sorted((DOCS / "guides").glob("from-*.md"))
TABLE = re.compile(
    r'<table class="sides">\n<tr><th>[^\n]*</th></tr>\n<tr><td>\n\n'
    r"(?P<theirs>(?:(?!</td>).)*)\n\n</td><td>\n\n"
    r"```toml\n(?P<recipe>[^`]*)```\n\n</td></tr>\n</table>",
    re.DOTALL,
)


def with_current_recipes(page, folder):
    """The page's text, with the converter's output in each table. `folder` is the working directory."""

    def rewrite(table):
        recipe = _convert(page.stem.removeprefix("from-"), code_blocks_in(table["theirs"]), folder)
        start, end = (position - table.start() for position in table.span("recipe"))
        return table[0][:start] + recipe + table[0][end:]

    return TABLE.sub(rewrite, page.read_text())


def _convert(tool, blocks, folder):
    for block in blocks:
        if block.file_name:
            (folder / block.file_name).write_text(block.text)
    (command,) = [block.text for block in blocks if not block.file_name]
    words = shlex.split(command.replace("\\\n", ""), comments=True)
    if words[:3] == ["rlctl", "convert", tool]:
        words = words[3:]
    if words[-2:-1] == [">"]:
        words = words[:-2]
    without_comments = re.sub(r"(?m)^#.*\n|  +# .*", "", converted(tool, *words).text)
    return f"{without_comments.strip()}\n"
