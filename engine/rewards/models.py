"""Reward models: sequence classifiers, and process models that score each step of a reply.

Each case is a forward pass of its own, so that a reward never depends on what else is being scored.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.utils import logging

from rlctl.engine.chat.messages import PREFILL, with_prefills_joined
from rlctl.engine.chat.renderer import special_tokens
from rlctl.engine.models import files
from rlctl.engine.models.model_info import read_model_info
from rlctl.errors import BadInput, RlctlError, describe
from rlctl.rewards.model import ClassifierReward, ModelReward, ProcessReward
from rlctl.rewards.types import RewardFunction, RewardInput, RewardOutput
from rlctl.run.plan import ModelInfo
from rlctl.text.display import broken_up
from rlctl.text.thinking import CLOSE, OPEN, TAGS

_REDUCE: dict[str, Any] = {"min": min, "mean": fmean, "product": math.prod, "last": lambda scores: scores[-1]}


class _Unreadable(Exception):
    """Why a reward model cannot be given a case."""


def examine(reward: ModelReward, *, weights: bool) -> ModelInfo:
    """Find a reward model, and check it without loading it. `weights` downloads a hub model's."""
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
        from transformers import AutoConfig

        _label_index(reward, AutoConfig.from_pretrained(folder, trust_remote_code=False))
    elif isinstance(reward, ProcessReward):
        _marker_id(reward, tokenizer)
        if shapes and shapes.get("score.2.weight", shapes.get("score.weight", [0]))[0] != 2:
            cause = "it has no layer `score` with two outputs"
            raise BadInput("model.path", cause, "Give a model in Qwen2.5-Math-PRM's format.")
    return model


def load_here(reward: ModelReward) -> RewardFunction:
    return load(reward, examine(reward, weights=True), torch.device("cpu"), torch.float32)


def load(reward: ModelReward, model: ModelInfo, device: torch.device, dtype: torch.dtype) -> RewardFunction:
    reader = _Reader(model, device)
    with _quietly():
        if isinstance(reward, ClassifierReward):
            judge = _classifier(reward, model.folder, reader, dtype)
        else:
            assert isinstance(reward, ProcessReward)
            judge = _process_model(reward, model.folder, reader, dtype)

    @torch.no_grad()
    def grade(case: RewardInput) -> RewardOutput:
        try:
            verdict = judge(case)
        except _Unreadable as reason:
            return RewardOutput(0.0, {}, str(reason))
        return (
            verdict
            if math.isfinite(verdict.value)
            else RewardOutput(0.0, {}, f"the model gave {verdict.value}")
        )

    return grade


def _load_pretrained(folder: str, kind: Any, dtype: torch.dtype) -> Any:
    """transformers would fill missing weights with noise; that is refused."""
    model, report = kind.from_pretrained(
        folder, trust_remote_code=False, output_loading_info=True, dtype=dtype
    )
    if missing := sorted(report["missing_keys"]):
        cause = f"{len(missing)} weights are missing, such as {missing[0]}"
        raise RlctlError(folder, cause, "Use a whole model.")
    return model


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers would list the weights of the head, which are read apart, as unexpected."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


class _Reader:
    """From a conversation to a reward model's own tokens."""

    def __init__(self, model: ModelInfo, device: torch.device) -> None:
        self.tokenizer, self.device = files.load_tokenizer(Path(model.folder), None), device
        self._limit = model.positions or math.inf
        if not self.tokenizer.chat_template:  # an encoder's positions can include some that it keeps
            self._limit = min(self._limit, self.tokenizer.model_max_length)
        self._special = [mark for mark in special_tokens(self.tokenizer) if mark not in TAGS.marks]

    def defused(self, text: str, *more: str) -> str:
        """A reply that spells a special token must not end its own turn, or mark its own steps."""
        return broken_up([*self._special, *more])(text)

    def __call__(self, case: RewardInput, reply: str) -> dict[str, Any]:
        tokenizer, options = self.tokenizer, {"return_tensors": "pt", "verbose": False}
        prefill = case.messages[-1]["content"] if case.messages and case.messages[-1].get(PREFILL) else ""
        if prefill.rfind(OPEN) > prefill.rfind(CLOSE):
            reply = reply.removeprefix(OPEN)  # the model reads that tag in the prefill
        try:
            if tokenizer.chat_template:
                chat = with_prefills_joined([*case.messages, {"role": "assistant", "content": reply}])
                text = tokenizer.apply_chat_template(chat, tokenize=False)
                inputs = tokenizer(text, add_special_tokens=False, **options)
            else:
                prompt = "\n".join(message.get("content") or "" for message in case.messages)
                inputs = tokenizer(*([prompt, reply] if prompt else [reply]), **options)
        except Exception as error:  # a template can raise anything
            raise _Unreadable(f"the model's chat template rejects it ({describe(error)[:200]})") from None
        if not 0 < (length := inputs["input_ids"].shape[1]) <= self._limit:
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


def _classifier(reward: ClassifierReward, folder: str, read: _Reader, dtype: torch.dtype) -> RewardFunction:
    model = _load_pretrained(folder, AutoModelForSequenceClassification, dtype).to(read.device).eval()
    label, config = _label_index(reward, model.config), model.config
    exclusive = config.num_labels > 1 and config.problem_type != "multi_label_classification"

    def grade(case: RewardInput) -> RewardOutput:
        logits = model(**read(case, read.defused(case.response))).logits[0].float()
        values = logits if label is None else logits.softmax(0) if exclusive else logits.sigmoid()
        return RewardOutput(values[label or 0].item(), {})

    return grade


def _marker_id(reward: ProcessReward, tokenizer: Any) -> int:
    if len(ids := tokenizer.encode(reward.marker, add_special_tokens=False)) != 1:
        cause = f"{reward.marker!r} is not one token of this model"
        raise BadInput("model.marker", cause, "Give the token that it was trained to read after each step.")
    return int(ids[0])


def _process_model(reward: ProcessReward, folder: str, read: _Reader, dtype: torch.dtype) -> RewardFunction:
    """The head is read from the weights, so that the code which comes with the model is never run."""
    body = _load_pretrained(folder, AutoModel, dtype).to(read.device).eval()
    stored = {name: one.to(read.device).float() for name, one in files.read_tensors(Path(folder), "score.")}
    layers = ["score"] if "score.weight" in stored else ["score.0", "score.2"]
    marker = _marker_id(reward, read.tokenizer)

    def grade(case: RewardInput) -> RewardOutput:
        if not (steps := [step for step in case.response.split(reward.separator) if step.strip()]):
            return RewardOutput(0.0, {"steps": 0})
        inputs = read(case, "".join(read.defused(step, reward.marker) + reward.marker for step in steps))
        states = body(**inputs, use_cache=False).last_hidden_state[inputs["input_ids"] == marker]
        if len(states) < len(steps):
            raise _Unreadable("the model's tokenizer or template hides some of the markers")
        states = states[-len(steps) :].float()  # the prompt may have some too
        for index, layer in enumerate(layers):
            states = nn.functional.linear(
                states.relu() if index else states, stored[f"{layer}.weight"], stored.get(f"{layer}.bias")
            )
        scores = states.softmax(1)[:, 1]
        value = _REDUCE[reward.reduce](scores.tolist()) if scores.isfinite().all() else math.nan
        return RewardOutput(value, {"steps": len(steps)})

    return grade
