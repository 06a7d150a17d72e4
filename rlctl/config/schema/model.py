"""The `[model]` table."""

from typing import Literal

from rlctl.fields import Table, Text


class Model(Table):
    path: Text
    """A folder in transformers' format, a name on the Hugging Face hub, or another run's weights:
    `run:NAME`, `run:NAME@STEP` or `run:NAME@best`."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in; `auto` is bfloat16 on a GPU or NPU."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model or its tokenizer, with all of your rights."""
