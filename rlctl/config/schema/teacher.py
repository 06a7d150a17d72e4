"""The `[[teacher]]` tables."""

from rlctl.config.schema.engine import Engine
from rlctl.fields import ModelPath, Text, TextList


class Teacher(Engine):
    path: ModelPath
    """The teacher model: a folder or a hub name. It must have the same tokenizer as the policy."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    trust_remote_code: bool = False
    """Whether to run the Python code that comes with the teacher. The code runs with your permissions."""
    key: TextList = []
    """The value, or list of values, of the column `data.teacher_key` that routes a row to this teacher. A
    single teacher needs no key."""
