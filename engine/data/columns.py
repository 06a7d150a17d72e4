"""Reads a row's prompt, ground truth and tools, under the column names of any common trainer."""

import json
import math
from typing import Any, NamedTuple

from rlctl.config.schema.data import Data
from rlctl.engine.chat.messages import PREFILL
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import chats, turns
from rlctl.engine.data.cells import parse_structure
from rlctl.engine.data.readers.rows import MISSING, Row, normalize_name
from rlctl.errors import BadInput
from rlctl.rewards.types import Truth
from rlctl.text import prompt_template

PROMPT_KEYS = ("messages", "prompt", "question", "problem", "query", chats.SHAREGPT, chats.ALPACA)
MBPP_PROMPT = "text"
ANSWER_KEYS = ("reward_model.ground_truth", "label", "answer", "ground_truth", "solution", "answer_key")
TEST_KEYS = (*ANSWER_KEYS[:1], "test_list", "test_cases", "tests", "test", *ANSWER_KEYS[1:4])
RESPONSE_KEYS = ("response", "completion", "output", "solution", "answer")
CONTINUATION_KEYS = ("response", "completion", "output")
CHOSEN_KEYS = ("chosen", "response")
REJECTED_KEYS = ("rejected", "rejected_response", "rejected_messages")
MARK_PREFILL = 'Remove that message. If it is a prefill, give it "prefix": true.'
_TEST_SETTINGS = ("test_setup_code", "entry_point")
_JSON = json.JSONEncoder(ensure_ascii=False, default=str)


class Keys(NamedTuple):
    """The columns of one file."""

    prompt: str
    """Empty if the file has no prompt column, which only an agent's rows may lack."""
    answer: str | None
    completions: list[str]
    """The completions' columns. The first may be the prompt's, whose last message is then the completion."""

    @property
    def used(self) -> tuple[str | None, ...]:
        return (self.prompt, self.answer, *self.completions)


def known_names(settings: Data) -> set[str]:
    """Return the name of every column that may be read."""
    named = (settings.prompt_key, settings.answer_key, settings.response_key, settings.rejected_key)
    candidates = PROMPT_KEYS + ANSWER_KEYS + TEST_KEYS + RESPONSE_KEYS + CHOSEN_KEYS + REJECTED_KEYS
    return {*candidates, *filter(None, named), *prompt_template.columns_of(settings.prompt_template or "")}


def answer_keys(prompt_key: str, *, tests: bool) -> tuple[str, ...]:
    """Return the columns that may hold the answer, given the prompt's column."""
    if tests:
        return TEST_KEYS
    return (*ANSWER_KEYS, "output") if normalize_name(prompt_key) == chats.ALPACA else ANSWER_KEYS


def detect(row: Row, setting: str, given: str | None, usual: tuple[str, ...], *, required: bool) -> list[str]:
    """Return the columns that could be meant, the likeliest first. `given` overrides the `usual` names."""
    present = [key for key in ([given] if given else usual) if row.has(key)]
    if not present and (given or required):
        wanted = f"no column {given!r}" if given else f"none of the columns {', '.join(usual)}"
        raise BadInput(row.place, f"it has {wanted}", f"Set {setting} to one of: {', '.join(row.fields)}.")
    return present


def read_messages(row: Row, key: str, setting: str, role: str) -> Messages:
    """Read a column as a conversation. Plain text becomes one message of `role`."""
    value = chats.parse_messages(row, key, is_completion=role == "assistant")
    if role == "assistant" and type(value) in (int, float) and math.isfinite(value):
        value = str(value)
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise bad_column(row, key, setting, "is missing or empty")
    if isinstance(value, str):
        value = [{"role": role, "content": value}]
    elif role == "assistant" and isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise bad_column(row, key, setting, "is neither text nor a list of messages")
    messages = turns.normalize(row, key, value)
    if role == "user":
        messages = with_system(chats.with_alpaca_columns(row, key, messages), chats.system_of(row, key))
        if not any(message.get("tool_calls") or message["content"].strip() for message in messages):
            raise bad_column(row, key, setting, "has only empty messages")
    try:
        _JSON.encode(messages).encode()
    except UnicodeEncodeError:
        raise bad_column(row, key, setting, "holds half of a surrogate pair, which is not text") from None
    return messages


def bad_column(row: Row, key: str | None, setting: str, cause: str) -> BadInput:
    return BadInput(row.place, f"column {key!r} {cause}", f"Fix or remove the row, or set data.{setting}.")


def may_have_prefill(key: str) -> bool:
    """Whether a final assistant message in this column is a prefill, as in TRL's and verl's `prompt`."""
    return normalize_name(key) == "prompt"


def messages_of(row: Row, key: str) -> Messages:
    """Read the prompt as a conversation that waits for the model's turn, or that ends with a prefill."""
    messages = read_messages(row, key, "prompt_key", "user")
    *earlier, last = messages
    if last["role"] != "assistant":
        return messages
    if not earlier or "tool_calls" in last or not (may_have_prefill(key) or last.get(PREFILL)):
        cause = f"column {key!r} ends with an assistant message, which the model would be shown"
        raise BadInput(row.place, cause, MARK_PREFILL)
    return [*earlier, last | {PREFILL: True}]


def with_system(messages: Messages, system: str | None) -> Messages:
    needs_system = messages and system is not None and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if needs_system else messages


def text_of(row: Row, key: str, setting: str) -> str:
    """Read as text a column that groups the rows."""
    value = row.label(key, MISSING)
    if value is MISSING or isinstance(value, list | dict | bytes):
        cause = "is missing" if value is MISSING else "is neither text nor a number"
        fix = f"Set {setting} to one of: {', '.join(row.fields)}."
        raise BadInput(row.place, f"column {key!r} {cause}", fix)
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return text.encode(errors="replace").decode()


def tools_of(row: Row) -> list[Any] | None:
    """Read the row's tool schemas. OpenAI's older files list bare functions in `functions`."""
    tools = row.get("tools")
    if not tools and isinstance(row.get("functions"), list):
        schemas = [schema for schema in row.get("functions") if isinstance(schema, dict) and "name" in schema]
        tools = [{"type": "function", "function": schema} for schema in schemas]
    if isinstance(tools, str) and tools.strip() not in ("", "null"):
        tools = parse_structure(tools)
        if tools is None:
            raise BadInput(row.place, "column 'tools' is not valid JSON", "Give a list of tool schemas.")
    if isinstance(tools, dict) and tools:
        raise BadInput(row.place, "column 'tools' is one object", "Give a list of tool schemas.")
    return tools if isinstance(tools, list) and tools else None


def truth_of(
    row: Row, answer_key: str | None, others: tuple[str, ...], *, needs_text: bool, tests: bool
) -> Truth:
    """Read what the rewards are given. `others` are columns to leave out of `extra_info`."""
    answer = row.label(answer_key) if answer_key else None
    if tests and isinstance(answer, str) and answer.lstrip().startswith(("['", '["', "{'")):
        answer = parse_structure(answer) or answer  # as pandas writes a list of asserts
    is_scalar = not isinstance(answer, list | dict | bytes | None)
    is_finite = not isinstance(answer, float) or math.isfinite(answer)
    if needs_text and not (is_scalar and is_finite and str(answer).strip()):
        raise bad_column(row, answer_key, "answer_key", f"should be text or a number, but is {answer!r:.60}")
    extra = _extra_info(row, (answer_key or "", "data_source", *others))
    source = row.label("data_source")
    if tests and isinstance(extra, dict):
        extra = {name: row.get(name) for name in _TEST_SETTINGS if row.has(name)} | extra
    return Truth(None if source == "" else source, answer, extra)


def _extra_info(row: Row, used: tuple[str, ...]) -> Any:
    """Read `extra_info`, or else its flattened columns, or else every column that is not `used`."""
    if (extra := row.get("extra_info", MISSING)) is not MISSING:
        return {} if extra in (None, "") else row.parse_nested("extra_info", extra, "{")
    flattened = {
        name.partition(".")[2]: value
        for name, value in row.fields.items()
        if normalize_name(name).startswith("extrainfo.")
    }
    if flattened:
        return flattened
    respelled = {normalize_name(key) for key in used if key not in row.fields}
    return {
        name: value
        for name, value in row.fields.items()
        if name not in used and normalize_name(name) not in respelled
    }
