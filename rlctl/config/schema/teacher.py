"""The `[[teacher]]` tables."""

from rlctl.config.schema.engine import Engine
from rlctl.fields import Sources, Text


class Teacher(Engine):
    path: Text
    """A folder or a hub name. It must have the model's tokenizer."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    trust_remote_code: bool = False
    """Run the Python code that comes with it, with all of your rights."""
    key: Sources = []
    """The values of `data.teacher_key` whose rows it teaches: one, or a list. A lone teacher needs none."""
