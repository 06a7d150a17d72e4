"""Finds the token of a completion that completes a stop string."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from rlctl.engine.chat.codec import Codec
from rlctl.engine.models.files import load_tokenizer
from rlctl.run.plan import ModelInfo

_BROKEN_CHARACTER = "\ufffd"
_MAX_CHARACTER_BYTES = 4


class StopStrings:
    """Each token is judged by the text of the tokens just before it.

    The result therefore does not depend on how many tokens a sampler has produced since the last call.
    """

    def __init__(self, model: ModelInfo) -> None:
        """The model's tokenizer is loaded only once a request has stop strings."""
        self._model = model
        self._may_complete: dict[tuple[str, ...], dict[int, bool]] = {}

    @cached_property
    def _codec(self) -> Codec:
        return Codec(load_tokenizer(Path(self._model.folder), self._model.trusted))

    def find_end(self, stops: tuple[str, ...], tokens: list[int], start: int = 0) -> int | None:
        """Return the length at which a completion ends, if a token from `start` on completes a string."""
        if not stops:
            return None
        may_complete = self._may_complete.setdefault(stops, {})
        for end, token in enumerate(tokens[start:], start + 1):
            if token not in may_complete:
                may_complete[token] = self._has_last_character(stops, token)
            if may_complete[token] and self._ends_in_stop(stops, tokens, end):
                return end
        return None

    def _has_last_character(self, stops: Sequence[str], token: int) -> bool:
        # The token is doubled, since some tokenizers drop a space at the start of a text.
        text = self._codec.decode([token, token], special=True)
        return _BROKEN_CHARACTER in text or any(stop[-1] in text for stop in stops)

    def _ends_in_stop(self, stops: Sequence[str], tokens: list[int], end: int) -> bool:
        first = end - 1 - max(len(stop.encode()) for stop in stops)  # a token has at least one byte
        # A text that starts inside a character can make a byte-fallback decoder lose the bytes after it.
        for start in range(first, first - _MAX_CHARACTER_BYTES, -1):
            text = self._codec.decode(tokens[max(0, start) : end], special=True)
            if not text.startswith(_BROKEN_CHARACTER):
                break
        return any(stop in text for stop in stops)
