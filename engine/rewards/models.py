"""Reward models: sequence classifiers, and process reward models that score each step of a completion.

Each completion has its own forward pass, so that a reward never depends on what else is being scored.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification
from transformers.utils import logging

from rlctl.engine.chat.messages import PREFILL, with_prefills_joined
from rlctl.engine.chat.renderer import special_tokens
from rlctl.engine.models import files
from rlctl.engine.models.model_info import read_model_info
from rlctl.errors import BadInput, RlctlError, describe
from rlctl.rewards.model import ClassifierReward, ModelReward, ProcessReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput, failure
from rlctl.run.plan import ModelInfo
from rlctl.text.display import mark_escaper
from rlctl.text.thinking import CLOSE, OPEN, TAGS

_REDUCE: dict[str, Any] = {"min": min, "mean": fmean, "product": math.prod, "last": lambda scores: scores[-1]}


class _Unreadable(Exception):
    """The reward model cannot read a completion. The message says why."""


def examine(reward: ModelReward, *, weights: bool) -> ModelInfo:
    """Find a reward model, and check it without loading it. `weights` also downloads its weights."""
    folder, revision = files.locate(reward)
    tokenizer = files.load_tokenizer(folder, None)
    model = read_model_info(folder, revision, tokenizer, kind=AutoModel)
    if weights and revision:
        model = files.fetch_weights(reward.path, model)
    shapes = files.stored_shapes(folder) if weights or not revision else None
    if isinstance(reward, ClassifierReward):
        config = files.read_json(folder / "config.json")
        if not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
            raise BadInput("model.path", "this is no sequence classifier", "Give a reward model.")
        _label_index(reward, AutoConfig.from_pretrained(folder, trust_remote_code=False))
    elif isinstance(reward, ProcessReward):
        _marker_id(reward, tokenizer)
        if shapes and shapes.get("score.2.weight", shapes.get("score.weight", [0]))[0] != 2:
            cause = "it has no layer `score` with two outputs"
            raise BadInput("model.path", cause, "Give a model in Qwen2.5-Math-PRM's format.")
    return model


def load_on_cpu(reward: ModelReward) -> RewardFunction:
    """Load a reward model on the CPU, in this process."""
    return load(reward, examine(reward, weights=True), torch.device("cpu"), torch.float32)


def load(reward: ModelReward, model: ModelInfo, device: torch.device, dtype: torch.dtype) -> RewardFunction:
    encoder = _Encoder(model, device)
    with _quiet_transformers():
        if isinstance(reward, ClassifierReward):
            forward = _load_classifier(reward, model.folder, encoder, dtype)
        else:
            assert isinstance(reward, ProcessReward)
            forward = _load_process_model(reward, model.folder, encoder, dtype)

    @torch.no_grad()
    def score(sample: RewardInput) -> RewardOutput:
        try:
            output = forward(sample)
        except _Unreadable as error:
            return failure(str(error))
        if output.value is None or not math.isfinite(output.value):
            return failure(f"the model gave {output.value}")
        return output

    return score


def _load_pretrained(folder: str, auto: Any, dtype: torch.dtype) -> Any:
    """Load a model, and refuse missing weights, which transformers would initialize at random."""
    model, report = auto.from_pretrained(
        folder, trust_remote_code=False, output_loading_info=True, dtype=dtype
    )
    if missing := sorted(report["missing_keys"]):
        cause = f"{len(missing)} weights are missing, such as {missing[0]}"
        raise RlctlError(folder, cause, "Use a complete model.")
    return model


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silence transformers, which would list the head's weights as unexpected. They are read separately."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


class _Encoder:
    """Renders and tokenizes a conversation for a reward model."""

    def __init__(self, model: ModelInfo, device: torch.device) -> None:
        self.tokenizer = files.load_tokenizer(Path(model.folder), None)
        self.device = device
        self._limit = model.positions or math.inf
        if not self.tokenizer.chat_template:  # an encoder's positions can include reserved ones
            self._limit = min(self._limit, self.tokenizer.model_max_length)
        self._special = [token for token in special_tokens(self.tokenizer) if token not in TAGS.marks]

    def escape(self, text: str, *more: str) -> str:
        """Escape special tokens, so that a completion cannot end its own turn or mark its own steps."""
        return mark_escaper([*self._special, *more])(text)

    def __call__(self, sample: RewardInput, response: str) -> dict[str, Any]:
        tokenizer = self.tokenizer
        options = {"return_tensors": "pt", "verbose": False}
        last = sample.messages[-1] if sample.messages else {}
        prefill = last["content"] if last.get(PREFILL) else ""
        if prefill.rfind(OPEN) > prefill.rfind(CLOSE):
            response = response.removeprefix(OPEN)  # the model reads that tag in the prefill
        try:
            if tokenizer.chat_template:
                chat = with_prefills_joined([*sample.messages, {"role": "assistant", "content": response}])
                text = tokenizer.apply_chat_template(chat, tokenize=False)
                inputs = tokenizer(text, add_special_tokens=False, **options)
            else:
                prompt = "\n".join(message.get("content") or "" for message in sample.messages)
                inputs = tokenizer(*([prompt, response] if prompt else [response]), **options)
        except Exception as error:  # a template can raise anything
            raise _Unreadable(f"the model's chat template rejects it ({describe(error)[:200]})") from None
        length = inputs["input_ids"].shape[1]
        if not 0 < length <= self._limit:
            raise _Unreadable(
                f"with its prompt it has {length} tokens, and the model reads 1 to {self._limit}"
            )
        return dict(inputs.to(self.device))


def _label_index(reward: ClassifierReward, config: Any) -> int | None:
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if reward.label is None and len(labels) == 1:
        return None
    if reward.label not in labels:
        raise BadInput("model.label", "it must name the label to reward", f"Use one of: {', '.join(labels)}.")
    return labels.index(reward.label)


def _load_classifier(
    reward: ClassifierReward, folder: str, encode: _Encoder, dtype: torch.dtype
) -> RewardFunction:
    model = _load_pretrained(folder, AutoModelForSequenceClassification, dtype).to(encode.device).eval()
    config = model.config
    label = _label_index(reward, config)
    exclusive = config.num_labels > 1 and config.problem_type != "multi_label_classification"

    def score(sample: RewardInput) -> RewardOutput:
        logits = model(**encode(sample, encode.escape(sample.response))).logits[0].float()
        if label is None:
            return RewardOutput(logits[0].item())
        probabilities = logits.softmax(0) if exclusive else logits.sigmoid()
        return RewardOutput(probabilities[label].item())

    return score


def _marker_id(reward: ProcessReward, tokenizer: Any) -> int:
    ids = tokenizer.encode(reward.marker, add_special_tokens=False)
    if len(ids) != 1:
        cause = f"{reward.marker!r} is not one token of this model"
        raise BadInput("model.marker", cause, "Give the token that it was trained to read after each step.")
    return int(ids[0])


def _load_process_model(
    reward: ProcessReward, folder: str, encode: _Encoder, dtype: torch.dtype
) -> RewardFunction:
    """Load a process reward model. The head is read from the weights, so its remote code never runs."""
    backbone = _load_pretrained(folder, AutoModel, dtype).to(encode.device).eval()
    tensors = files.read_tensors(Path(folder), "score.")
    head = {name: tensor.to(encode.device).float() for name, tensor in tensors}
    layers = ["score"] if "score.weight" in head else ["score.0", "score.2"]
    marker = _marker_id(reward, encode.tokenizer)

    def score(sample: RewardInput) -> RewardOutput:
        steps = [step for step in sample.response.split(reward.separator) if step.strip()]
        if not steps:
            return RewardOutput(0.0, {"steps": 0})
        inputs = encode(sample, "".join(encode.escape(step, reward.marker) + reward.marker for step in steps))
        hidden = backbone(**inputs, use_cache=False).last_hidden_state[inputs["input_ids"] == marker]
        if len(hidden) < len(steps):
            raise _Unreadable("the model's tokenizer or template hides some of the markers")
        hidden = hidden[-len(steps) :].float()  # the prompt may contain markers too
        for index, layer in enumerate(layers):
            if index > 0:
                hidden = hidden.relu()
            hidden = nn.functional.linear(hidden, head[f"{layer}.weight"], head.get(f"{layer}.bias"))
        scores = hidden.softmax(1)[:, 1]
        value = _REDUCE[reward.reduce](scores.tolist()) if scores.isfinite().all() else math.nan
        return RewardOutput(value, {"steps": len(steps)})

    return score
