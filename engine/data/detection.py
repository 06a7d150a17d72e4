"""Which columns of a file a run reads, going by the recipe and the file's first row."""

from collections.abc import Sequence

from rlctl.config.recipe import Recipe
from rlctl.engine.data import columns
from rlctl.engine.data.columns import Keys
from rlctl.engine.data.readers.rows import Row
from rlctl.rewards.registry import needs_answer, needs_tests


class Detector:
    def __init__(self, split: str, recipe: Recipe) -> None:
        self._trains, self._recipe = split == "train", recipe
        rewarded = not self._trains or not recipe.algorithm.is_supervised
        self.needs_answer = rewarded and any(map(needs_answer, recipe.reward))
        self.needs_tests = rewarded and needs_tests(recipe.reward)
        self._replies = (
            recipe.algorithm.completions_per_row if self._trains or recipe.algorithm.is_supervised else 0
        )
        self.notes: list[str] = []

    def keys(self, row: Row, learnt: Sequence[Keys]) -> Keys:
        """`learnt` are the training files'. A held-out row's answer is its reply only if theirs is."""
        whole = self._replies == 2 and columns.holds_messages(row, "chosen")
        prompt = self._detect(row, "prompt_key", columns.PROMPT_KEYS, required=not whole) or "chosen"
        usual = columns.answer_keys(prompt, tests=self.needs_tests)
        answer = self._detect(row, "answer_key", usual, required=self.needs_answer or self.needs_tests)
        replies = self._reply_keys(row, prompt)
        if learnt and self._recipe.reward and replies == [answer]:
            replies *= any(one.replies == replies for one in learnt)
        return Keys(prompt, answer or None, replies)

    def _reply_keys(self, row: Row, prompt: str) -> list[str]:
        """Held-out rows can do without, if there is a reward to judge the model by."""
        if not self._replies:
            return []
        required, pair = self._trains or not self._recipe.reward, self._replies == 2
        own = columns.has_own_reply(row, prompt)
        usual: tuple[str, ...] = columns.CHOSEN_KEYS if pair else columns.RESPONSE_KEYS
        if own and not pair:
            usual = columns.CONTINUATION_KEYS if columns.may_have_prefill(prompt) else ()
        found = [self._detect(row, "response_key", usual, required=required and not own) or prompt * own]
        if pair:
            found.append(self._detect(row, "rejected_key", columns.REJECTED_KEYS, required=required))
        return found if all(found) else []

    def _detect(self, row: Row, setting: str, usual: tuple[str, ...], *, required: bool) -> str:
        given = getattr(self._recipe.data, setting)
        # In sft and dpo, a column that is named may be meant for the other split.
        spare = ("answer_key",) if self._trains else ("response_key", "rejected_key")
        if (
            given
            and not required
            and self._recipe.algorithm.is_supervised
            and self._recipe.reward
            and setting in spare
        ):
            usual, given = (given,), None
        found = columns.detect(row, f"data.{setting}", given, usual, required=required)
        if len(found) > 1:
            self.notes.append(f"data.{setting}: using {found[0]!r}, though {found[1]!r} could also be meant")
        return next(iter(found), "")
