"""Encoding and decoding without transformers' Python layers gives what those layers give."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import TokenizersBackend

from rlctl.engine.chat.codec import Codec


class Shouting(TokenizersBackend):
    def _decode(self, token_ids, **options):
        return super()._decode(token_ids, **options).upper()


@pytest.mark.parametrize(("kind", "text"), [(TokenizersBackend, "a b a"), (Shouting, "A B A")])
def test_a_tokenizers_own_decoding_applies_and_its_files_truncation_and_padding_do_not(kind, text):
    backend = Tokenizer(models.WordLevel({"<s>": 0, "a": 1, "b": 2}, "<s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(2)
    backend.enable_padding(length=9, pad_token="<s>")
    codec = Codec(kind(tokenizer_object=backend, bos_token="<s>"))
    assert codec.encode("a b a", add_special_tokens=False) == [1, 2, 1]
    assert codec.encode("a b a", add_special_tokens=True) == [0, 1, 2, 1]
    assert codec.decode([0, 1, 2, 1], special=False) == text
    assert codec.decode([0, 1, 2, 1], special=True).lower() == "<s> a b a"
