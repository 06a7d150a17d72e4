"""A reward file as a TRL user writes it. TRL and rlctl both load it as it is."""

import asyncio


def _text(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def letters(completions, task, **kwargs):
    """The share of ASCII letters, for the tasks that ask for letters."""
    texts = map(_text, completions)
    return [
        sum(char.isascii() and char.isalpha() for char in text) / (len(text) + 1)
        if kind == "letters"
        else None
        for text, kind in zip(texts, task, strict=True)
    ]


async def length(prompts, completion_ids, task, target, **kwargs):
    """The distance from the target length. It is the same for all of `any`, and `odd` skips even lengths."""
    await asyncio.sleep(0)
    rewards = []
    for prompt, ids, kind, wanted in zip(prompts, completion_ids, task, target, strict=True):
        if kind == "any":
            rewards.append(len(_text(prompt)) / 4)
        elif kind == "odd" and len(ids) % 2 == 0:
            rewards.append(None)
        else:
            rewards.append(-abs(len(ids) - wanted) / 10)
    return rewards
