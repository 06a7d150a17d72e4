"""The empty rows of a run with no data file, whose environment or agent makes each task from a seed."""

from collections.abc import Iterator
from typing import Any

from rlctl.config.recipe import Recipe
from rlctl.engine.chat.adapter import MessageAdapter
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.data.columns import Keys
from rlctl.engine.data.drops import DropRow, template_errors
from rlctl.engine.data.origins import PlacedRow
from rlctl.engine.data.prepare import Split
from rlctl.engine.data.prompts import Prompt
from rlctl.errors import BadInput
from rlctl.rewards.types import RewardInput, Truth


class SeededSplit(Split):
    """Has `eval.max_prompts` rows for evaluation. For training it has one, which `Prompts.draw` repeats."""

    is_seeded = True

    def __init__(self, name: str, recipe: Recipe) -> None:
        super().__init__(name, [], recipe)
        self.keys = [Keys("", None, [])]
        system = None if recipe.has_agent else recipe.data.system
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._truth = Truth(None, None, {})

    @property
    def kept(self) -> int:
        return (self._recipe.eval.max_prompts or 0) if self.name == "eval" else 0

    def trial_rows(self) -> Iterator[PlacedRow]:
        yield PlacedRow("a task from a seed", RewardInput("", self._truth, messages=self._messages))

    def first_row(self) -> dict[str, Any]:
        return {}

    def prompts(self, renderer: Renderer, schemas: list[Any], limit: int | None) -> Iterator[Prompt]:
        tools = schemas if schemas and self._recipe.episode.describe_tools else None
        if self._messages:
            try:
                with template_errors("data.system"):
                    messages = [*self._messages, {"role": "user", "content": "Go."}]
                    MessageAdapter(renderer).require_rendered(messages, tools, is_prompt=True)
            except DropRow as reason:
                raise BadInput("data.system", f"it is {reason}", "Leave it out.") from None
        for row in range(1, (limit or 1) + 1):
            yield Prompt(row, [], self._truth, self._messages, tools)
