"""Finding the prompt, the answer and the replies in a row, whichever trainer it was written for."""

import json
import math
from typing import Any, NamedTuple

from rlctl.config.schema.data import Data
from rlctl.engine.chat.messages import PREFILL, Message
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import chats, turns
from rlctl.engine.data.cells import structure
from rlctl.engine.data.readers.rows import ABSENT, Row, folded
from rlctl.errors import BadInput
from rlctl.rewards.types import Truth

PROMPT_KEYS = ("messages", "prompt", "question", "problem", "query", chats.SHAREGPT, chats.ALPACA)
ANSWER_KEYS = ("reward_model.ground_truth", "label", "answer", "ground_truth", "solution", "answer_key")
TEST_KEYS = (*ANSWER_KEYS[:1], "test_list", "test_cases", "tests", "test", *ANSWER_KEYS[1:4])
RESPONSE_KEYS = ("response", "completion", "output", "solution", "answer")
CONTINUATION_KEYS = ("response", "completion", "output")
CHOSEN_KEYS = ("chosen", "response")
REJECTED_KEYS = ("rejected", "rejected_response", "rejected_messages")
_TEST_SETTINGS = ("test_setup_code", "entry_point")
_JSON = json.JSONEncoder(ensure_ascii=False, default=str)


class Keys(NamedTuple):
    """The columns of one file."""

    prompt: str
    answer: str | None
    replies: list[str]
    """The first may be the prompt's, whose messages then end with the reply."""


def looked_for(settings: Data) -> set[str]:
    """Every column that may be read."""
    named = (settings.prompt_key, settings.answer_key, settings.response_key, settings.rejected_key)
    usual = PROMPT_KEYS + ANSWER_KEYS + TEST_KEYS + RESPONSE_KEYS + CHOSEN_KEYS + REJECTED_KEYS
    return {*usual, *filter(None, named)}


def answer_keys(prompt_key: str, *, tests: bool) -> tuple[str, ...]:
    """Where a row with that prompt usually has its answer."""
    return TEST_KEYS if tests else ANSWER_KEYS + ("output",) * (folded(prompt_key) == chats.ALPACA)


def detect(row: Row, setting: str, given: str | None, usual: tuple[str, ...], *, required: bool) -> list[str]:
    """The columns that could be meant, the likeliest first."""
    found = [key for key in ([given] if given else usual) if row.has(key)]
    if not found and (given or required):
        wanted = f"no column {given!r}" if given else f"none of the columns {', '.join(usual)}"
        raise BadInput(row.place, f"it has {wanted}", f"Set {setting} to one of: {', '.join(row.fields)}.")
    return found


def _messages(row: Row, key: str, setting: str, role: str) -> Messages:
    """A column as a conversation. Text is one message, of `role`."""
    value = chats.unpacked(row, key, row.get(key), is_reply=role == "assistant")
    if role == "assistant" and type(value) in (int, float) and math.isfinite(value):
        value = str(value)
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise _refusal(row, key, setting, "is missing or empty")
    messages = [{"role": role, "content": value}] if isinstance(value, str) else value
    messages = [messages] if role == "assistant" and isinstance(messages, dict) else messages
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise _refusal(row, key, setting, "is neither text nor a list of messages")
    messages = turns.read(row, key, messages)
    if role == "user":
        messages = with_system(chats.completed(row, key, messages), chats.system_of(row, key))
    if role == "user" and not any(
        one.get("tool_calls") or str(one.get("content")).strip() for one in messages
    ):
        raise _refusal(row, key, setting, "has only empty messages")
    try:
        _JSON.encode(messages).encode()
    except UnicodeEncodeError:
        raise _refusal(row, key, setting, "holds half of a surrogate pair, which is not text") from None
    return messages


def _refusal(row: Row, key: str, setting: str, cause: str) -> BadInput:
    return BadInput(row.place, f"column {key!r} {cause}", f"Mend or remove the row, or set data.{setting}.")


def holds_messages(row: Row, key: str) -> bool:
    return isinstance(chats.unpacked(row, key, row.get(key)), list)


def has_own_reply(row: Row, key: str) -> bool:
    return bool(_messages(row, key, "prompt_key", "user")[-1]["role"] == "assistant")


def may_have_prefill(key: str) -> bool:
    """In TRL's and verl's rows, an assistant's message at the end of `prompt` is there to be continued."""
    return folded(key) == "prompt"


def messages_of(row: Row, key: str) -> Messages:
    """The prompt as a conversation that waits for the model's turn, or that ends with a prefill."""
    *earlier, last = messages = _messages(row, key, "prompt_key", "user")
    if last["role"] != "assistant":
        return messages
    if not earlier or "tool_calls" in last or not (may_have_prefill(key) or last.get(PREFILL)):
        cause = f"column {key!r} ends with the assistant's reply, which the model would be shown"
        raise BadInput(row.place, cause, 'Remove that message. If it is a prefill, give it "prefix": true.')
    return [*earlier, last | {PREFILL: True}]


def conversations_of(row: Row, keys: Keys) -> list[Messages]:
    """One for each of the row's replies, which ends with it. A reply's column may repeat the prompt."""
    prompt = _messages(row, keys.prompt, "prompt_key", "user")
    replies = [
        prompt if key == keys.prompt else _messages(row, key, setting, "assistant")
        for key, setting in zip(keys.replies, ("response_key", "rejected_key"), strict=False)
    ]
    opening = _opening(row, keys, prompt, replies)
    found: list[Messages] = []
    for key, setting, messages in zip(keys.replies, ("response_key", "rejected_key"), replies, strict=False):
        if messages[-1]["role"] != "assistant":
            raise _refusal(row, key, setting, "does not end with the assistant's reply")
        conversation = messages if key == keys.prompt else _joined(opening, messages)
        if conversation is None:
            raise _refusal(row, key, setting, f"differs from {keys.prompt!r} before its last message")
        if conversation[0]["role"] == "assistant":
            raise _refusal(row, key, setting, "has a reply with no prompt before it")
        turns.require_whole_turns(row, key, conversation)
        if len(replies) == 2 and not turns.is_trained(conversation[-1]):
            raise _refusal(row, key, setting, "ends with a turn that is marked to be skipped")
        if found and _said(conversation[:-1]) != _said(found[0][:-1]):
            raise _refusal(row, key, setting, f"differs from {keys.replies[0]!r} before its last message")
        found.append(conversation)
    if len(found) == 1:
        _require_wanted(row, keys)
    return found


def _opening(row: Row, keys: Keys, prompt: Messages, replies: list[Messages]) -> Messages:
    """What the prompt's column gives before a reply from another column."""
    *earlier, last = prompt
    if last["role"] == "assistant" and any(_replaces_last_turn(reply, prompt) for reply in replies):
        prompt = earlier
    elif last["role"] == replies[0][0]["role"] == "assistant" and "tool_calls" not in last:
        if not (may_have_prefill(keys.prompt) or last.get(PREFILL)):
            cause = f"column {keys.prompt!r} ends with the assistant's turn, as {keys.replies[0]!r} does"
            raise BadInput(
                row.place, cause, 'Remove that message. If it is a prefill, give it "prefix": true.'
            )
        prompt = [*earlier, last | {PREFILL: True}]
    if may_have_prefill(keys.prompt):  # as in TRL, only the completion is trained on
        prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    return prompt


def _replaces_last_turn(reply: Messages, prompt: Messages) -> bool:
    """Whether the reply ends as the prompt does, or is the same conversation with another ending."""
    return _said(reply[-1:]) == _said(prompt[-1:]) or (
        len(reply) > 1 and _said(reply[:-1]) == _said(prompt[:-1])
    )


def _joined(opening: Messages, reply: Messages) -> Messages | None:
    """The reply's messages after those of the prompt that they do not repeat. None if the two disagree."""
    if not opening or reply[0]["role"] == "assistant":
        return opening + reply
    systems = [messages[0] for messages in (opening, reply) if messages[0]["role"] == "system"]
    if _said(systems[:1]) != _said(systems[-1:]):
        return None
    opening, reply = (
        messages[1:] if messages[0]["role"] == "system" else messages for messages in (opening, reply)
    )
    asked, answered = _said(opening), _said(reply[:-1])
    for start in range(len(opening)):
        if asked[start:] == answered[: len(opening) - start]:
            return systems[:1] + opening + reply[len(opening) - start :]
    # The prompt may be only the last question of a conversation, or a question without its instruction.
    if all(any(_is_within(message, other) for other in reply[:-1]) for message in opening):
        return systems[:1] + reply
    follows = opening[-1]["role"] != reply[0]["role"] and asked[0] not in answered
    return systems[:1] + opening + reply if follows else None


def _is_within(part: Message, whole: Message) -> bool:
    words, all_words = (f" {' '.join(message['content'].split())} " for message in (part, whole))
    return words in all_words and all(part.get(key) == whole.get(key) for key in ("role", "tool_calls"))


def _said(messages: Messages) -> list[tuple[str, list[str], Any]]:
    return [(turn["role"], turn["content"].split(), turn.get("tool_calls")) for turn in messages]


def _require_wanted(row: Row, keys: Keys) -> None:
    """In unpaired preference rows, as for KTO, a false label marks a completion to avoid."""
    for column in ("kto_tag", "label") if folded(keys.replies[0]) == "completion" else ("kto_tag",):
        if str(row.get(column)).lower() == "false" and column not in keys.replies:
            cause = f"column {column!r} is false, which marks its completion as one to avoid"
            raise BadInput(
                row.place, cause, "Remove such rows. If it means something else, rename the column."
            )


def with_system(messages: Messages, system: str | None) -> Messages:
    lacks = messages and system is not None and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if lacks else messages


def text_of(row: Row, key: str, setting: str) -> str:
    """A column that sorts rows into kinds."""
    value = row.label(key, ABSENT)
    if value is ABSENT or isinstance(value, list | dict | bytes):
        cause = "is missing" if value is ABSENT else "is neither text nor a number"
        raise BadInput(
            row.place, f"column {key!r} {cause}", f"Set {setting} to one of: {', '.join(row.fields)}."
        )
    return (
        (value if isinstance(value, str) else json.dumps(value, default=str))
        .encode(errors="replace")
        .decode()
    )


def tools_of(row: Row) -> list[Any] | None:
    """OpenAI's older files list bare functions in `functions`."""
    tools = row.get("tools")
    if not tools and isinstance(functions := row.get("functions"), list):
        schemas = [schema for schema in functions if isinstance(schema, dict) and "name" in schema]
        tools = [{"type": "function", "function": schema} for schema in schemas]
    if isinstance(tools, str) and tools.strip() not in ("", "null") and (tools := structure(tools)) is None:
        raise BadInput(row.place, "column 'tools' is not valid JSON", "Give a list of tool schemas.")
    if isinstance(tools, dict) and tools:
        raise BadInput(row.place, "column 'tools' is one object", "Give a list of tool schemas.")
    return tools if isinstance(tools, list) and tools else None


def truth_of(
    row: Row, answer_key: str | None, others: tuple[str, ...], *, needs_text: bool, tests: bool
) -> Truth:
    """What rewards get to see. `others` are columns to leave out of `extra_info`."""
    answer = row.label(answer_key) if answer_key else None
    if tests and isinstance(answer, str) and answer.lstrip().startswith(("['", '["', "{'")):
        answer = structure(answer) or answer  # as pandas writes a list of asserts
    if needs_text and (
        answer is None
        or isinstance(answer, list | dict | bytes)
        or (isinstance(answer, float) and not math.isfinite(answer))
        or not str(answer).strip()
    ):
        raise BadInput(
            row.place,
            f"column {answer_key!r} should be text or a number, but is {answer!r:.60}",
            "Mend or remove the row, or set data.answer_key.",
        )
    extra, source = _extra_info(row, (answer_key or "", "data_source", *others)), row.label("data_source")
    if tests and isinstance(extra, dict):
        extra = {name: row.get(name) for name in _TEST_SETTINGS if row.has(name)} | extra
    return Truth(None if source == "" else source, answer, extra)


def _extra_info(row: Row, used: tuple[str, ...]) -> Any:
    if (extra := row.get("extra_info", ABSENT)) is not ABSENT:
        return {} if extra in (None, "") else row.unpacked("extra_info", extra, "{")
    flattened = {
        name.partition(".")[2]: value
        for name, value in row.fields.items()
        if folded(name).startswith("extrainfo.")
    }
    if flattened:
        return flattened
    respelt = {folded(key) for key in used if key not in row.fields}
    return {
        name: value for name, value in row.fields.items() if name not in used and folded(name) not in respelt
    }
