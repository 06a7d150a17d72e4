"""The recipe's `[data]` table."""

from typing import Any

from pydantic import ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from rlctl.fields import Count, Positive, Sources, Table, Text


class Data(Table):
    train: Sources = []
    """A file (JSONL, JSON, Parquet, CSV, TSV or xlsx), a glob, a folder,
    `hf:ORG/NAME[/CONFIG][:SPLIT][@REVISION]`, `builtin:NAME`, or a list of such. `eval` and `selfplay` need
    none."""
    weights: list[Positive] = []
    """One for each item of `train`: its share of the rows that are drawn, whatever its size. Left out, every
    row is drawn equally often."""
    eval: Sources = []
    """Held-out prompts, in the same forms. Training and priming rows with these prompts are left out."""
    prompt_key: Text | None = None
    """The column with the prompt, as text or chat messages. Detected when left out."""
    answer_key: Text | None = None
    """The column with the answer; a dot reaches into a nested one. Detected when left out."""
    response_key: Text | None = None
    """The column with the reply to learn, if the prompt's messages do not end with it; for `dpo`, the chosen
    one. Detected when left out."""
    rejected_key: Text | None = None
    """For `dpo`, the column with the rejected reply. Detected when left out."""
    teacher_key: Text = "data_source"
    """The column that picks a row's teacher, if the teachers have keys."""
    system: str | None = None
    """A system message for rows that have none."""
    max_prompt_tokens: Count = 2048
    """Longer prompts are dropped and counted, never cut."""
    max_example_tokens: Count = 4096
    """A row's prompt and its own reply may have this many together; for `sft` and `dpo`, the only limit."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the model's template, or `none` for plain text."""
    template_kwargs: dict[str, Any] = {}
    """Keyword arguments for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Draw a new order of rows for each epoch."""

    @field_validator("weights")
    @classmethod
    def _one_for_each(cls, weights: list[float], info: ValidationInfo) -> list[float]:
        if weights and len(weights) != (count := len(info.data.get("train", weights))):
            wish = "Input should have as many numbers as data.train has items ({count})"
            raise PydanticCustomError("weights", wish, {"count": count})
        return weights
