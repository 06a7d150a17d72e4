"""Teaches a model to edit a text, so that its completions have real repetition.

The prompt is a text of random words, in which one word in 20 is a gap. The completion is the same text with
any word in each gap. Only the first two layers are taught, which takes seconds. The other layers keep their
random weights, scaled to add almost nothing, so that a token costs what it does in the whole architecture.
"""

import math
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks import models
from benchmarks.harness import word_tokenizer
from benchmarks.models import Architecture

END, GAP, EDIT, FIRST_WORD = range(4)
GAP_FRACTION = 0.05
_TAUGHT_LAYERS, _MAX_STEPS = 2, 1500
_TAUGHT_ENOUGH = 0.99  # the mean probability of copying a word


def prompts(count: int, length: int, vocabulary: int) -> Tensor:
    """Return prompts of `length` tokens, with words among the first `vocabulary` tokens."""
    tokens = torch.randint(FIRST_WORD, vocabulary, (count, length))
    tokens[torch.rand(count, length) < GAP_FRACTION] = GAP
    tokens[:, -1] = EDIT
    return tokens


def _new_model(architecture: Architecture) -> Any:
    return AutoModelForCausalLM.from_config(models.meta_model(architecture | {"eos_token_id": END}).config)


def _losses(model: Any, prompt: Tensor, distance: int, untaught_tokens: int) -> Tensor:
    """Return the loss of each token of an edit that starts `distance` positions after its prompt does.

    The untaught tokens of the whole vocabulary will have logits of 0, so one more logit stands for them.
    """
    length = prompt.shape[1]
    edited = torch.where(
        prompt == GAP, torch.randint_like(prompt, FIRST_WORD, model.config.vocab_size), prompt
    )
    edited[:, -1] = END
    tokens = torch.cat([prompt, edited[:, :-1]], 1)
    positions = torch.cat([torch.arange(length - 1), distance - 1 + torch.arange(length)])[None]
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type == "cuda"):
        logits = model(
            tokens, torch.ones_like(tokens), positions, logits_to_keep=length, use_cache=False
        ).logits
    logits = F.pad(logits.float(), (0, 1), value=math.log(untaught_tokens))
    return F.cross_entropy(logits.flatten(0, 1), edited.flatten(), reduction="none").view_as(prompt)


def _teach(model: Any, length: int, batch_tokens: int, untaught_tokens: int) -> None:
    """Start with short texts, from which a model learns much sooner how far back the word to copy is."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.0)
    taught_length, start = 8, time.monotonic()
    for step in range(1, _MAX_STEPS + 1):
        prompt = prompts(batch_tokens // taught_length, taught_length, model.config.vocab_size)
        losses = _losses(model, prompt, length, untaught_tokens)
        optimizer.zero_grad()
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = min(1, step / 30) * min(3e-3, 0.7 / model.config.hidden_size)
        optimizer.step()
        copied = losses.detach()[prompt != GAP].neg().exp().mean().item()
        if taught_length == length and copied >= _TAUGHT_ENOUGH:
            print(f"taught in {step} steps and {time.monotonic() - start:.0f} s", flush=True)
            return
        if copied >= 0.9:
            taught_length = min(length, 2 * taught_length)
    raise RuntimeError(
        f"after {_MAX_STEPS} steps, the model copies a word with a probability of {copied:.3f}"
    )


def write_model(architecture: Architecture, folder: Path, length: int, vocabulary: int) -> None:
    """Write a model that edits prompts of `length` tokens. Its embeddings must be tied."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        taught = _new_model(architecture | {"num_hidden_layers": _TAUGHT_LAYERS, "vocab_size": vocabulary})
        _teach(taught, length, 16 * length, architecture["vocab_size"] - vocabulary)
        model = _new_model(architecture).requires_grad_(False)
    model.get_input_embeddings().weight.zero_()
    learned = dict(taught.named_parameters())
    for name, weight in model.named_parameters():
        if name in learned:
            weight[: len(learned[name])] = learned[name].detach()
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= 1e-3
    model.bfloat16().save_pretrained(folder)
    word_tokenizer(models.words(architecture), eos_token=f"w{END}").save_pretrained(folder)
