"""Samples a completion in chunks, for a caller that must read its text while it grows."""

from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from rlctl.engine.common.trajectory import Completion, Request, Sample


async def sample_in_chunks(
    sample: Sample, whole: Request, chunk_tokens: Callable[[int], int]
) -> AsyncIterator[Completion]:
    """Yield a completion as it grows. `chunk_tokens` gives a chunk's size from the length so far.

    Each chunk goes on with the key's random numbers and the KV cache of the chunk before it.
    """
    done: Completion | None = None
    while done is None or (done.finish == "length" and len(done.tokens) < whole.max_tokens):
        tokens = done.tokens if done else []
        size = min(whole.max_tokens - len(tokens), chunk_tokens(len(tokens)))
        position = whole.position + len(tokens)
        chunk = await sample(replace(whole, prompt=whole.prompt + tokens, max_tokens=size, position=position))
        done = done.followed_by(chunk) if done else chunk
        yield done
