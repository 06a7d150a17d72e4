"""Every TOML example in the manual is a valid recipe, or a valid part of a recipe."""

import tomllib

import pytest

from rlctl.config.load import recipe_file
from tests.docs.pages import DOCS, ROOT, code_blocks

PAGES = [ROOT / "README.md", DOCS / "tutorial.md", *sorted((DOCS / "guides").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": block.text
    for page in PAGES
    for number, block in enumerate((block for block in code_blocks(page) if block.language == "toml"), 1)
}
# An example that shows only a few tables is loaded on top of this recipe.
BASE = """
model.path = "org/model"
data.train = "rows.jsonl"
reward = [{ type = "math" }]
train.steps = 1000
"""


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_toml_example_loads_as_a_recipe(name, tmp_path):
    text = EXAMPLES[name]
    tables = tomllib.loads(text)
    if "path" not in tables.get("model", {}) and "extends" not in tables:
        text = f'extends = "../base.toml"\n{text}'
    algorithm = 'algorithm.type = "distill"' if "teacher" in tables else ""
    (tmp_path / "base.toml").write_text(BASE + algorithm)
    path = tmp_path / "example" / f"{name}.toml"
    path.parent.mkdir()
    path.write_text(text)
    assert recipe_file.load(str(path)).name == tables.get("name", name)


@pytest.mark.parametrize(
    ("page", "shipped"),
    [
        ("rft", "rft-demo"),
        ("distillation", "distill-demo"),
        ("selfplay", "selfplay-demo"),
        ("tools", "tools-demo"),
    ],
)
def test_a_guide_that_opens_with_a_shipped_demo_has_the_demos_settings(page, shipped, tmp_path):
    path = tmp_path / f"{shipped}.toml"
    path.write_text(EXAMPLES[f"{page}-1"])
    assert recipe_file.load(str(path)).model_dump(exclude={"eval"}) == recipe_file.load(shipped).model_dump(
        exclude={"eval"}
    )
