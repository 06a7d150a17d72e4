"""Joins a supervised row's prompt and completions into conversations, however the columns overlap."""

from typing import Any

from rlctl.engine.chat.messages import PREFILL, Message
from rlctl.engine.common.trajectory import Messages
from rlctl.engine.data import turns
from rlctl.engine.data.columns import MARK_PREFILL, Keys, bad_column, may_have_prefill, read_messages
from rlctl.engine.data.readers.rows import Row, normalize_name
from rlctl.errors import BadInput


def read(row: Row, keys: Keys) -> list[Messages]:
    """Return a conversation that ends with each completion. A completion's column may repeat the prompt."""
    settings = list(zip(keys.completions, ("response_key", "rejected_key"), strict=False))
    prompt = read_messages(row, keys.prompt, "prompt_key", "user")
    completions = [
        prompt if key == keys.prompt else read_messages(row, key, setting, "assistant")
        for key, setting in settings
    ]
    prefix = _shared_prefix(row, keys, prompt, completions)
    conversations: list[Messages] = []
    for (key, setting), completion in zip(settings, completions, strict=True):
        if completion[-1]["role"] != "assistant":
            raise bad_column(row, key, setting, "does not end with an assistant message")
        conversation = completion if key == keys.prompt else _join(prefix, completion)
        if conversation is None:
            raise bad_column(row, key, setting, f"differs from {keys.prompt!r} before its last message")
        if conversation[0]["role"] == "assistant":
            raise bad_column(row, key, setting, "has a completion with no prompt before it")
        turns.require_whole_turns(row, key, conversation)
        if len(completions) == 2 and not turns.is_trained(conversation[-1]):
            raise bad_column(row, key, setting, "ends with a turn that is marked to be skipped")
        if conversations and _comparable(conversation[:-1]) != _comparable(conversations[0][:-1]):
            raise bad_column(
                row, key, setting, f"differs from {keys.completions[0]!r} before its last message"
            )
        conversations.append(conversation)
    if len(conversations) == 1:
        _require_desirable(row, keys)
    return conversations


def _shared_prefix(row: Row, keys: Keys, prompt: Messages, completions: list[Messages]) -> Messages:
    """Return the messages of the prompt's column that go before a completion from another column."""
    *earlier, last = prompt
    if last["role"] == "assistant" and any(_replaces_last_turn(prompt, ending) for ending in completions):
        prompt = earlier
    elif last["role"] == completions[0][0]["role"] == "assistant" and "tool_calls" not in last:
        if not (may_have_prefill(keys.prompt) or last.get(PREFILL)):
            cause = f"column {keys.prompt!r} ends with the assistant's turn, as {keys.completions[0]!r} does"
            raise BadInput(row.place, cause, MARK_PREFILL)
        prompt = [*earlier, last | {PREFILL: True}]
    if may_have_prefill(keys.prompt):  # as in TRL, only the completion is trained on
        prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    return prompt


def _replaces_last_turn(prompt: Messages, completion: Messages) -> bool:
    """Whether the completion ends as the prompt does, or is the same conversation with another ending."""
    old, new = _comparable(prompt), _comparable(completion)
    return new[-1] == old[-1] or (len(new) > 1 and new[:-1] == old[:-1])


def _join(prompt: Messages, completion: Messages) -> Messages | None:
    """Append the completion's messages, without those that repeat the prompt. Return None on a conflict."""
    if not prompt or completion[0]["role"] == "assistant":
        return prompt + completion
    systems = [messages[0] for messages in (prompt, completion) if messages[0]["role"] == "system"]
    if _comparable(systems[:1]) != _comparable(systems[-1:]):
        return None
    prompt, completion = (
        messages[1:] if messages[0]["role"] == "system" else messages for messages in (prompt, completion)
    )
    asked, repeated = _comparable(prompt), _comparable(completion[:-1])
    for overlap in range(len(prompt), 0, -1):
        if asked[-overlap:] == repeated[:overlap]:
            return systems[:1] + prompt + completion[overlap:]
    # The prompt may be only the last question of a conversation, or a question without its instruction.
    if all(any(_is_within(message, other) for other in completion[:-1]) for message in prompt):
        return systems[:1] + completion
    follows = prompt[-1]["role"] != completion[0]["role"] and asked[0] not in repeated
    return systems[:1] + prompt + completion if follows else None


def _is_within(part: Message, whole: Message) -> bool:
    words, all_words = (f" {' '.join(message['content'].split())} " for message in (part, whole))
    return words in all_words and all(part.get(key) == whole.get(key) for key in ("role", "tool_calls"))


def _comparable(messages: Messages) -> list[tuple[str, list[str], Any]]:
    return [(turn["role"], turn["content"].split(), turn.get("tool_calls")) for turn in messages]


def _require_desirable(row: Row, keys: Keys) -> None:
    """Refuse an unpaired preference row, as for KTO, whose false label marks a completion to avoid."""
    for column in (
        ("kto_tag", "label") if normalize_name(keys.completions[0]) == "completion" else ("kto_tag",)
    ):
        if str(row.get(column)).lower() == "false" and column not in keys.completions:
            cause = f"column {column!r} is false, which marks its completion as one to avoid"
            raise BadInput(row.place, cause, "Remove such rows, or rename a column that has another meaning.")
