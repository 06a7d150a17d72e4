"""The `[model]` table."""

from typing import Literal

from rlctl.fields import ModelPath, Table, Text


class Model(Table):
    path: ModelPath
    """The starting model: a folder in transformers' format, a name on the Hugging Face hub, or another run's
    weights, as `run:NAME`, `run:NAME@STEP` or `run:NAME@best`."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype. `auto` is bfloat16 on a GPU or NPU, and float32 on a CPU."""
    quantization: Literal["none", "nf4", "int8"] = "none"
    """Keeps the frozen base model quantised under a LoRA adapter (QLoRA), with bitsandbytes."""
    trust_remote_code: bool = False
    """Whether to run the Python code that comes with the model or its tokenizer. The code runs with your
    permissions."""
