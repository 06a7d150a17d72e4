"""The `[model]` table."""

from typing import Literal

from rlctl.fields import ModelPath, Table, Text


class Model(Table):
    path: ModelPath
    """The starting model: a folder in transformers' format or its URL, a name on the Hugging Face hub, or
    another run's weights, as `run:NAME`, `run:NAME@STEP` or `run:NAME@best`. Each may be a LoRA adapter."""
    base: ModelPath | None = None
    """If `path` is a peft adapter, the folder, URL or hub name of its base model. The default is the model
    that the adapter names."""
    revision: Text | None = None
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype. `auto` is bfloat16 on a GPU or NPU, and float32 on a CPU."""
    quantization: Literal["auto", "none", "nf4", "int8"] = "auto"
    """Keeps the frozen model quantised under a LoRA adapter (QLoRA), with bitsandbytes. `auto` keeps the
    quantisation that the model's files or the starting run have, if any, and `none` dequantises."""
    trust_remote_code: bool = False
    """Whether to run the Python code that comes with the model or its tokenizer. The code runs with your
    permissions."""

    @property
    def is_quantized(self) -> bool:
        return self.quantization in ("nf4", "int8")
