"""Finds the files that `model.path` names: a model, or a peft adapter together with its base model."""

import os
from pathlib import Path
from typing import NamedTuple

from rlctl.config.schema.model import Model
from rlctl.engine.models import files
from rlctl.errors import BadInput
from rlctl.text.urls import url_scheme

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_BASE_FIX = "Name the base model's folder, its URL or its name on the hub in model.base."


class StartingFiles(NamedTuple):
    name: str
    """The model's folder or its name on the hub. For an adapter, this and the next two are of its base."""
    folder: Path
    revision: str | None
    adapter: Path | None = None

    @property
    def tokenizer(self) -> Path:
        """An adapter's own tokenizer has the chat template that the adapter learned."""
        if self.adapter and (self.adapter / "tokenizer_config.json").exists():
            return self.adapter
        return self.folder


def locate(model: Model) -> StartingFiles:
    """A Hub model is downloaded except for its weights, and a Hub adapter is downloaded whole."""
    folder, revision = files.find(model)
    has_weights = (folder / files.INDEX).exists() or (
        not revision and (folder / "model.safetensors").exists()
    )
    if not (folder / ADAPTER_CONFIG).exists() or (has_weights and (folder / "config.json").exists()):
        if model.base:
            raise BadInput("model.base", "model.path is not an adapter", "Remove the key.")
        files.require_model(folder, revision)
        return StartingFiles(model.path, folder, revision)
    if revision:
        files.download(model.path, revision, [ADAPTER_WEIGHTS])
    name, base_revision = (model.base, None) if model.base else _named_base(folder)
    try:
        base = files.locate(model.model_copy(update={"path": name, "revision": base_revision}))
    except BadInput as error:
        if model.base:
            raise BadInput("model.base", error.cause, error.fix) from None
        raise BadInput(
            "model.path", f"the adapter's base model is missing: {error.cause}", _BASE_FIX
        ) from None
    return StartingFiles(name, *base, folder)


def _named_base(adapter: Path) -> tuple[str, str | None]:
    """Return the base model that an adapter names, and its revision.

    A relative path began in the folder where the adapter was trained, which is usually above the adapter.
    """
    config = files.read_json(adapter / ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str) or not name.isprintable():
        raise BadInput("model.path", f"{adapter / ADAPTER_CONFIG} names no base model", _BASE_FIX)
    if scheme := url_scheme(name):  # only a store that the user names is contacted, or gets credentials
        raise BadInput("model.path", f"the adapter's base model is at a URL ({scheme:.40}://)", _BASE_FIX)
    for candidate in (start / name for start in adapter.parents):
        if os.path.isfile(candidate / "config.json"):  # noqa: PTH113 (it never raises)
            return str(candidate.resolve()), None
    if name.startswith(".") or name.count("/") > 1:  # a folder, so the hub is not asked
        return os.path.normpath(adapter.parent / name), None
    return name, revision if isinstance(revision, str) else None
