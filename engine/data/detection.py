"""Detects which columns of a file a run reads, from the recipe and the file's first row."""

from collections.abc import Sequence
from itertools import compress

from rlctl.config.recipe import Recipe
from rlctl.engine.data import chats, columns, templated
from rlctl.engine.data.columns import Keys
from rlctl.engine.data.readers.rows import Row
from rlctl.rewards.base import RewardSettings
from rlctl.rewards.sources import covers


class ColumnDetector:
    def __init__(self, split: str, recipe: Recipe, rewards: Sequence[RewardSettings] | None = None) -> None:
        """`rewards` are those that score the rows, by default all of the recipe's."""
        rewards = recipe.reward if rewards is None else rewards
        self.rewards = rewards
        self._split = split
        self._recipe = recipe
        self._is_train = split == "train"
        is_supervised = recipe.algorithm.is_supervised
        is_rewarded = not self._is_train or not is_supervised
        self.needs_answer = is_rewarded and any(reward.needs_answer for reward in rewards)
        self.needs_tests = is_rewarded and any(reward.needs_tests for reward in rewards)
        self.needs_gym_problem = is_rewarded and any(reward.needs_gym_problem for reward in rewards)
        self.needs_options = any(reward.needs_options for reward in rewards)
        self._completions = recipe.algorithm.completions_per_row if self._is_train or is_supervised else 0
        self.notes: list[str] = []
        self._by_rewards = {(True,) * len(recipe.reward): self}

    def for_sources(self, sources: Sequence[str]) -> "ColumnDetector":
        """Return the detector for a row, which needs an answer or tests only if its own rewards do."""
        rewards = self._recipe.reward
        covering = tuple(covers(reward, sources) for reward in rewards)
        if covering not in self._by_rewards:
            detector = ColumnDetector(self._split, self._recipe, list(compress(rewards, covering)))
            detector.notes = self.notes
            self._by_rewards[covering] = detector
        return self._by_rewards[covering]

    def keys(self, row: Row, train_keys: Sequence[Keys]) -> Keys:
        """Detect the columns. In evaluation, the answer is also the completion only if it is in training."""
        has_implicit_prompt = self._completions == 2 and chats.holds_messages(row, "chosen")
        needs_prompt = not has_implicit_prompt and not self._recipe.has_agent
        if template := self._recipe.data.prompt_template:
            row, prompt = self.with_prompt(row), templated.COLUMN
        else:
            usual = (*columns.PROMPT_KEYS, columns.MBPP_PROMPT) if self.needs_tests else columns.PROMPT_KEYS
            prompt = self._detect(row, "prompt_key", usual, required=needs_prompt)
        if not prompt and has_implicit_prompt:
            prompt = "chosen"
        candidates = columns.answer_keys(prompt, tests=self.needs_tests)
        if template and row.has(chats.ALPACA):
            candidates = columns.answer_keys(chats.ALPACA, tests=self.needs_tests)
        answer = self._detect(row, "answer_key", candidates, required=self.needs_answer or self.needs_tests)
        completions = self._completion_keys(row, prompt) if self._completions else []
        is_only_an_answer = train_keys and all(keys.completions != [answer] for keys in train_keys)
        if self._recipe.reward and completions == [answer] and is_only_an_answer:
            completions = []
        if template:
            templated.require_hidden(template, [answer if self._recipe.reward else None, *completions])
        return Keys(prompt, answer or None, completions)

    def with_prompt(self, row: Row) -> Row:
        """Return the row with the column that `data.prompt_template` builds, if the recipe has a template."""
        template = self._recipe.data.prompt_template
        return (
            templated.with_prompt(row, template, is_multiple_choice=self.needs_options) if template else row
        )

    def _completion_keys(self, row: Row, prompt: str) -> list[str]:
        """Detect the columns of the completions. Evaluation rows need none if a reward scores the model."""
        required = self._is_train or not self._recipe.reward
        is_pair = self._completions == 2
        is_in_prompt = columns.read_messages(row, prompt, "prompt_key", "user")[-1]["role"] == "assistant"
        candidates: tuple[str, ...] = columns.CHOSEN_KEYS if is_pair else columns.RESPONSE_KEYS
        if is_in_prompt and not is_pair:
            candidates = columns.CONTINUATION_KEYS if columns.may_have_prefill(prompt) else ()
        response = self._detect(row, "response_key", candidates, required=required and not is_in_prompt)
        keys = [prompt if is_in_prompt and not response else response]
        if is_pair:
            keys.append(self._detect(row, "rejected_key", columns.REJECTED_KEYS, required=required))
        return keys if all(keys) else []

    def _detect(self, row: Row, setting: str, candidates: tuple[str, ...], *, required: bool) -> str:
        given = getattr(self._recipe.data, setting)
        # In sft and dpo, a column that the recipe names may be meant for the other split.
        optional = ("answer_key",) if self._is_train else ("response_key", "rejected_key")
        splits_differ = self._recipe.algorithm.is_supervised and self._recipe.reward
        if given and not required and splits_differ and setting in optional:
            candidates = (given,)
            given = None
        keys = columns.detect(row, f"data.{setting}", given, candidates, required=required)
        if len(keys) > 1:
            self.notes.append(f"data.{setting}: using {keys[0]!r}, though {keys[1]!r} could also be meant")
        return keys[0] if keys else ""
