"""Tiny models with random weights and a tokenizer of single bytes, made on the spot."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, VOCABULARY = 0, 1, 258
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "{% if 'forbidden' in message.content %}{{ raise_exception('a forbidden word') }}{% endif %}"
    "[{{ message.role }}]{{ message.content }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if think %}<think>{% endif %}{% endif %}"
)
_LLAMA_LIKE = {
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_BY_LAYER_TYPE = {"rope_parameters": {"full_attention": _YARN, "sliding_attention": _PLAIN_ROPE}}
_NATIVE = {
    "llama": ("llama", _LLAMA_LIKE | {"tie_word_embeddings": False}),
    "qwen2": ("qwen2", _LLAMA_LIKE | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _LLAMA_LIKE | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _LLAMA_LIKE | _EXPERTS),
    "sliding_qwen3": (
        "qwen3",
        _LLAMA_LIKE | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    ),
    "sliding_mistral": ("mistral", _LLAMA_LIKE | {"sliding_window": 8}),
    "qwen3_5": ("qwen3_5_text", _LLAMA_LIKE | _HYBRID),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _LLAMA_LIKE | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 24},
    ),
    "gemma3": ("gemma3_text", _LLAMA_LIKE | _ALTERNATING | _BY_LAYER_TYPE | {"query_pre_attn_scalar": 20}),
    "olmo3": ("olmo3", _LLAMA_LIKE | _ALTERNATING | _BY_LAYER_TYPE | {"pad_token_id": None}),
    "smollm3": (
        "smollm3",
        _LLAMA_LIKE | {"no_rope_layer_interval": 2, "pad_token_id": None, "rope_parameters": _LLAMA3},
    ),
    "gpt_oss": (
        "gpt_oss",
        _LLAMA_LIKE
        | _ALTERNATING
        | {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "intermediate_size": 24,
            "rope_parameters": _YARN,
        },
    ),
}
ARCHITECTURES = _NATIVE | {
    "gpt2": ("gpt2", {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "capped_gemma2": ("gemma2", _LLAMA_LIKE | {"sliding_window": 8, "final_logit_softcapping": 2.0}),
    "mixtral": ("mixtral", _LLAMA_LIKE | {"num_local_experts": 4, "intermediate_size": 16}),
    "ministral": ("ministral", _LLAMA_LIKE | _ALTERNATING),
    "odd_qwen3_5": ("qwen3_5_text", _LLAMA_LIKE | _HYBRID | {"linear_key_head_dim": 24}),
}
NATIVE = list(_NATIVE)
FAMILIES = [name for name in NATIVE if name not in ("llama", "qwen2", "qwen3", "sliding_qwen3")]
"""The native families beyond the dense ones that most tests use."""


def make_tokenizer(template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", *alphabet])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=template,
    )


def make_model(folder, architecture="qwen3", template=TEMPLATE, stops=15, **changes):
    """With `stops` beside EOS, one token in 16 ends a completion, so that completions differ in length."""
    model_type, sizes = ARCHITECTURES[architecture]
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "bos_token_id": BOS, "eos_token_id": EOS}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | sizes | changes))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # At 0 or 1, a bias or a norm's weight could be ignored unnoticed.
            if parameter.dim() == 1 or name.endswith("_bias"):
                parameter += 0.1 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # transformers' decay is so fast that a wrong state would not show
                parameter -= 5
    model.generation_config.eos_token_id = [EOS, *range(VOCABULARY - stops, VOCABULARY)]
    model.save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def make_shallow(folder, architecture="qwen3"):
    """A model of one layer, for tests of the training loop in which the model does not matter."""
    return make_model(
        folder, architecture, **{"n_layer" if architecture == "gpt2" else "num_hidden_layers": 1}
    )


def make_vision_model(folder, **changes):
    """A model that also takes images, laid out as Qwen3.5's own files are."""
    text = transformers.AutoConfig.from_pretrained(make_model(folder, "qwen3_5", **changes))
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text.to_dict(), vision_config=vision | {"out_hidden_size": text.hidden_size}
    )
    generation = transformers.GenerationConfig.from_pretrained(folder)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    generation.save_pretrained(folder)
    return folder


def make_phrase_model(folder, phrases, architecture="qwen3"):
    """Each phrase is one token, and together they are most of the vocabulary, so a random model says them."""
    tokenizer, stops = make_tokenizer(), len(phrases) // 2
    tokenizer.add_tokens(phrases)
    make_model(folder, architecture, vocab_size=len(tokenizer) + stops, stops=0, max_position_embeddings=2048)
    config = transformers.GenerationConfig(eos_token_id=[EOS, *range(len(tokenizer), len(tokenizer) + stops)])
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_classifier(folder, model, **settings):
    torch.manual_seed(1)
    transformers.AutoModelForSequenceClassification.from_pretrained(
        model, **settings or {"num_labels": 1}
    ).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_plain(folder):
    """The model as transformers runs it, with none of rlctl."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model.eval()
