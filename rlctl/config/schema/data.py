"""The `[data]` table."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from rlctl.config.schema.metrics import RESERVED_SET_NAMES, SET_NAME
from rlctl.fields import Count, DataPaths, IsPath, LoneStringAsList, Positive, Table, Text, TextList
from rlctl.text import prompt_template

MAX_EVAL_SETS = 50


def _check_eval_sets(sets: Any) -> Any:
    """Check the names, which become parts of metrics' names, and leave out the sets that are empty."""
    if not isinstance(sets, dict):
        return sets
    if len(sets) > MAX_EVAL_SETS:
        raise PydanticCustomError("sets", "Input should have at most {limit} sets", {"limit": MAX_EVAL_SETS})
    for name in sets:
        if name in RESERVED_SET_NAMES:
            message = "Input should not call a set {name}, since eval/{name} is taken by other metrics"
            raise PydanticCustomError("sets", message, {"name": name})
        if not re.fullmatch(SET_NAME, str(name)):
            message = "Input should name each set with up to 64 letters, digits and _.+-, unlike {name}"
            raise PydanticCustomError("sets", message, {"name": f"{name!r:.80}"})
    return {name: entries for name, entries in sets.items() if entries != []} or []


EvalData = Annotated[
    list[Text] | dict[str, TextList], LoneStringAsList, BeforeValidator(_check_eval_sets), IsPath("data")
]


class Data(Table):
    train: DataPaths = []
    """The training data: a file (JSONL, JSON, Parquet, CSV, TSV or xlsx), a glob, a folder,
    `hf:ORG/NAME[/CONFIG][:SPLIT][@REVISION]`, `reasoning-gym:NAME[?KEY=VALUE&...]`, `builtin:NAME`, or a
    list of these. The algorithms `eval` and `selfplay` need no training data, nor does an environment or an
    agent that makes its tasks from seeds."""
    weights: list[Positive] = []
    """A sampling weight for each item of `train`, which sets the item's share of the rows drawn, whatever its
    size. By default, every row is drawn equally often."""
    eval: EvalData = []
    """The evaluation data, in the same forms as `train`, or a table of named sets, such as
    `{ gsm8k = "gsm8k.jsonl", aime = "aime.jsonl" }`. Each set also has its own metrics, under `eval/NAME/`.
    Training and SFT warm-up rows that have one of these prompts are dropped."""
    prompt_key: Text | None = None
    """The column with the prompt, as text or chat messages. By default it is detected."""
    prompt_template: Text | None = None
    """Builds the prompt from several columns, in place of `prompt_key`: `"{question}\\n\\n{choices}"`.
    Options are listed with letters. Braces that hold no name, and those of LaTeX commands, stay text."""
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

    @property
    def eval_sets(self) -> dict[str, list[str]]:
        """The items of each evaluation set. Evaluation data that is not a table is one set, named ""."""
        return self.eval if isinstance(self.eval, dict) else {"": self.eval}

    @property
    def eval_entries(self) -> list[str]:
        """The items of all evaluation sets, which `Prompt.entry` indexes."""
        return [entry for entries in self.eval_sets.values() for entry in entries]

    @field_validator("prompt_template")
    @classmethod
    def _require_a_placeholder(cls, template: str | None) -> str | None:
        try:
            has_columns = template is None or prompt_template.columns_of(template)
        except ValueError as error:
            message = "Input should have only a column's name between braces, unlike {placeholder}"
            raise PydanticCustomError("template", message, {"placeholder": f"{error!s:.80}"}) from None
        if not has_columns:
            raise PydanticCustomError("template", "Input should name a column between single braces")
        return template

    @field_validator("weights")
    @classmethod
    def _require_a_weight_per_source(cls, weights: list[float], info: ValidationInfo) -> list[float]:
        count = len(info.data.get("train", weights))
        if weights and len(weights) != count:
            message = "Input should have as many numbers as data.train has items ({count})"
            raise PydanticCustomError("weights", message, {"count": count})
        return weights
