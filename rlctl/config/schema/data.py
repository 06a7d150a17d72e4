"""The `[data]` table."""

from typing import Annotated, Any

from pydantic import ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from rlctl.fields import Count, DataPaths, IsPath, Positive, Table, Text


class Data(Table):
    train: DataPaths = []
    """The training data: a file (JSONL, JSON, Parquet, CSV, TSV or xlsx), a glob, a folder,
    `hf:ORG/NAME[/CONFIG][:SPLIT][@REVISION]`, `builtin:NAME`, or a list of these. The algorithms `eval` and
    `selfplay` need no training data, nor does an environment or an agent that makes its tasks from seeds."""
    weights: list[Positive] = []
    """A sampling weight for each item of `train`, which sets the item's share of the rows drawn, whatever its
    size. By default, every row is drawn equally often."""
    eval: DataPaths = []
    """The evaluation data, in the same forms as `train`. Training and SFT warm-up rows that have one of these
    prompts are dropped."""
    prompt_key: Text | None = None
    """The column with the prompt, as text or chat messages. By default it is detected."""
    answer_key: Text | None = None
    """The column with the ground truth. A dot reaches into a nested column, as in
    `reward_model.ground_truth`. By default it is detected."""
    response_key: Text | None = None
    """The column with the completion to train on, if the prompt's messages do not end with it. For `dpo`,
    this is the chosen completion. By default it is detected."""
    rejected_key: Text | None = None
    """For `dpo`, the column with the rejected completion. By default it is detected."""
    teacher_key: Text = "data_source"
    """The column that picks a row's teacher, if the teachers have keys."""
    system: str | None = None
    """A system message for rows that have none."""
    max_prompt_tokens: Count = 2048
    """The longest prompt. Rows with longer prompts are dropped and counted, never truncated."""
    max_example_tokens: Count = 4096
    """The most tokens in a row's prompt and its own completion together. For `sft` and `dpo`, this is the
    only length limit."""
    chat_template: Annotated[Text, IsPath("file", keywords=("none",))] | None = None
    """A Jinja file that replaces the model's chat template, or `none` for plain text."""
    template_kwargs: dict[str, Any] = {}
    """Keyword arguments for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Whether the rows are shuffled for each epoch."""

    @field_validator("weights")
    @classmethod
    def _require_a_weight_per_source(cls, weights: list[float], info: ValidationInfo) -> list[float]:
        count = len(info.data.get("train", weights))
        if weights and len(weights) != count:
            message = "Input should have as many numbers as data.train has items ({count})"
            raise PydanticCustomError("weights", message, {"count": count})
        return weights
