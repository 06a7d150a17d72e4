"""Reads the file of `rlctl grade`, and describes its completions to the rewards as a run would."""

import sys
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from rlctl.config.load.recipe_file import NOT_GIVEN
from rlctl.config.recipe import Recipe
from rlctl.engine.chat.renderer import Renderer, adopt_template
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import columns, origins, templated
from rlctl.engine.data.choice_rows import ChoiceRows
from rlctl.engine.data.drops import DropRow
from rlctl.engine.data.readers import reader
from rlctl.engine.data.readers.rows import DataSource, Row
from rlctl.engine.data.sources import resolve
from rlctl.engine.models import files, starting_files
from rlctl.engine.rewards.trainer_state import trainer_state
from rlctl.engine.rewards.trl_form import with_response_in_trl_form
from rlctl.errors import BadInput, describe
from rlctl.rewards.sources import covers
from rlctl.rewards.types import RewardInput, Signature, Truth
from rlctl.run.events import TRUNCATED_FINISHES
from rlctl.text import prompt_template, thinking
from rlctl.text.display import plain


class _ThinkingTagger:
    """Puts a completion's thinking between `<think>` tags, as a run would have done."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @cached_property
    def _model_markers(self) -> tuple[str, list[thinking.Style]]:
        """The text with which the chat template opens a think block, and the model's thinking markers."""
        model = self._recipe.model
        tokenizer = files.load_tokenizer(starting_files.locate(model).tokenizer, model.trust_remote_code)
        adopt_template(tokenizer, self._recipe.data)
        renderer = Renderer(tokenizer, self._recipe, [], "")
        try:
            prompt = renderer([{"role": "user", "content": "Go."}], None)
        except Exception as error:  # a template can raise anything
            raise BadInput("data.chat_template", describe(error)[:200], "Give another.") from None
        return renderer.open_block(prompt), renderer.thinking_styles

    def tagged(self, response: str, finished: bool) -> str:
        """Return the completion with its thinking tagged. A finished one without markers has no thinking.

        A hub model's tokenizer is fetched only for a truncated completion, whose text does not show whether
        it began inside a think block.
        """
        tagged = thinking.with_tags(response, thinking.STYLES)
        lacks_opening = thinking.CLOSE in tagged.partition(thinking.OPEN)[0]
        may_be_open = lacks_opening or (not finished and thinking.OPEN not in tagged)
        if tagged == response and not may_be_open:
            return response
        path = self._recipe.model.path
        has_markers = lacks_opening or tagged != response
        if path == NOT_GIVEN or path.startswith("run:") or (has_markers and not path.startswith("/")):
            return f"{thinking.OPEN}\n{tagged}" if lacks_opening else tagged
        opening, styles = self._model_markers
        return thinking.with_tags(opening + response if may_be_open else response, styles)


class _RowReader:
    def __init__(self, recipe: Recipe, signatures: Sequence[Signature]) -> None:
        self._recipe = recipe
        self._tagger = _ThinkingTagger(recipe)
        self._needs_trl_form = any(signature.is_trl for signature in signatures)
        self._needs_prompt = any(reward.needs_prompt for reward in recipe.reward)
        self._needs_prompt |= any(signature.takes_prompt for signature in signatures)
        self._tokenizer = _tokenizer_if_needed(recipe, signatures)
        self._state = trainer_state(recipe)
        self._choice_rows: dict[tuple[str, ...], ChoiceRows] = {}

    @staticmethod
    def _with_options(row: Row, rows: ChoiceRows, messages: Messages, truth: Truth) -> Truth:
        try:
            return rows.for_choice_reward(row, messages, truth)[1]
        except DropRow as reason:
            raise BadInput(row.place, f"it is a row {reason}", "Give the option's letter.") from None

    def __call__(self, row: Row, source: DataSource) -> RewardInput:
        recipe = self._recipe
        if not isinstance(response := row.get("response"), str):
            raise BadInput(row.place, "it has no text in a column 'response'", "Add the completion to score.")
        origin = origins.Item().origin_of(row)
        rewards = [reward for reward in recipe.reward if covers(reward, origin.sources)]
        if not rewards:
            source.add_note("no reward covers some rows: give each row a data_source that `sources` names")
        elif len(rewards) < len(recipe.reward) and not row.label("data_source"):
            source.add_note("rewards with `sources` are left out for the rows that have no data_source")
        needs_answer = any(reward.needs_answer for reward in rewards)
        needs_tests = any(reward.needs_tests for reward in rewards)
        prompt_candidates = (*filter(None, [recipe.data.prompt_key]), *columns.PROMPT_KEYS)
        prompt_keys = columns.detect(row, "", None, prompt_candidates, required=False)[:1]
        needs_options = any(reward.needs_options for reward in rewards)
        template, prompted = recipe.data.prompt_template, row
        if template and all(map(row.has, prompt_template.columns_of(template))):
            prompted = templated.with_prompt(row, template, is_multiple_choice=needs_options)
            prompt_keys = [templated.COLUMN]
        usual_keys = columns.answer_keys("".join(prompt_keys), tests=needs_tests)
        candidates = (*filter(None, [recipe.data.answer_key]), *usual_keys)
        keys = columns.detect(row, "data.answer_key", None, candidates, required=needs_answer or needs_tests)
        answer_key = keys[0] if keys else None
        other_keys = ("response", *prompt_keys)
        truth = columns.truth_of(row, answer_key, other_keys, needs_text=needs_answer, tests=needs_tests)
        finished = row.label("finish") not in TRUNCATED_FINISHES
        ids = None
        tokens = 0
        if self._tokenizer:  # in a run, a finished completion includes its stop token
            ids = self._tokenizer.encode(response, add_special_tokens=False)
            tokens = len(ids) + (1 if finished else 0)
            if finished and self._tokenizer.eos_token_id is not None:
                ids.append(self._tokenizer.eos_token_id)
        reads_prompt = prompt_keys and (self._needs_prompt or needs_options)
        messages = columns.messages_of(prompted, prompt_keys[0]) if reads_prompt else []
        if needs_options:
            part = (source.name, *origin.sources)
            if part not in self._choice_rows:
                used = columns.Keys("".join(prompt_keys), answer_key, [])
                self._choice_rows[part] = ChoiceRows(source, used, recipe, rewards)
            truth = self._with_options(row, self._choice_rows[part], messages, truth)
        if self._needs_trl_form and not messages:
            source.add_note(
                "a row with no prompt column counts as a row whose prompt is an empty text. "
                "For a function that reads completion[0]['content'], add a prompt that is a list of messages"
            )
            messages = [{"role": "user", "content": ""}]
        messages = columns.with_system(messages, recipe.data.system)
        origin = origin._replace(is_text=not templated.holds_messages(row, "".join(prompt_keys), template))
        text = self._tagger.tagged(response, finished)
        sample = RewardInput(text, truth, tokens, finished, messages, origin=origin)
        if not self._needs_trl_form:
            return sample
        sample = sample._replace(origin=origin._replace(fields=row.fields))
        return with_response_in_trl_form(sample, response, ids, (), self._state)


def _tokenizer_if_needed(recipe: Recipe, signatures: Sequence[Signature]) -> Any:
    """A function that may find `completion_ids` in its `**kwargs` gets a local model's tokenizer."""
    counters = [f"a {reward.type} reward" for reward in recipe.reward if reward.needs_token_count]
    if any("completion_ids" in signature.parameters for signature in signatures):
        counters.append("a function with completion_ids")
    if counters and recipe.model.path == NOT_GIVEN:
        raise BadInput("model.path", f"{counters[0]} counts tokens, so it needs a tokenizer", "Set it.")
    may_count = recipe.model.path.startswith("/") and any(signature.is_trl for signature in signatures)
    if not (counters or may_count):
        return None
    return files.load_tokenizer(starting_files.locate(recipe.model).tokenizer, recipe.model.trust_remote_code)


def read_groups(recipe: Recipe, file: str, signatures: Sequence[Signature]) -> list[list[RewardInput]]:
    """Read the completions. Consecutive rows that have the same prompt and answer form a group."""
    read = _RowReader(recipe, signatures)
    sources = resolve.expand("FILE", [file])
    known_names = columns.known_names(recipe.data)
    samples = [read(row, source) for source in sources for row in reader.read(source, known_names)]
    if not samples:
        raise BadInput(file, "it has no rows", "Give rows with `response` and `answer`.")
    for source in sources:
        for note in source.notes:
            print(plain(f"note: {note}"), file=sys.stderr)
    known: dict[str, None] = {}
    for sample in samples:
        origins.add_column_names(known, sample.origin.fields)
    names = list(known)
    for index, sample in enumerate(samples):
        if sample.trl:
            samples[index] = sample._replace(trl=sample.trl._replace(column_names=names))
    groups = groupby(samples, lambda sample: (sample.messages, sample.truth[:2]))
    return [list(group) for _, group in groups]
