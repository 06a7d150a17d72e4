"""Encodes and decodes single texts, through a tokenizer's Rust backend where transformers adds nothing to it.

For a turn of an episode, transformers' Python layers take about three times as long as the backend.
"""

from functools import cached_property
from typing import Any

import numpy as np

_METHODS = ("__call__", "_encode_plus", "decode", "_decode")


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _backend(self) -> Any:
        """None if the tokenizer has no Rust backend, or if its class encodes or decodes in its own way."""
        from transformers import TokenizersBackend

        kind = type(self._tokenizer)
        if any(getattr(kind, name, None) is not getattr(TokenizersBackend, name, ...) for name in _METHODS):
            return None
        self._tokenizer("")  # turns off any truncation and padding that tokenizer.json has set in the backend
        return self._tokenizer.backend_tokenizer

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self._backend is None:
            return list(
                self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
            )
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: list[int], *, special: bool) -> str:
        if self._backend is None:
            options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
            # transformers would check the type of each token in a list, in Python.
            return str(self._tokenizer.decode(np.array(tokens, np.int64), **options))
        return str(self._backend.decode(tokens, skip_special_tokens=not special))
