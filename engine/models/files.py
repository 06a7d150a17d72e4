"""A model's files: where they are, whether they are whole, and which revision they are."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rlctl.errors import BadInput, RlctlError, describe
from rlctl.plan import ModelPlan
from rlctl.recipe import Model, Teacher
from rlctl.recipe_rewards import ModelReward

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


def locate(model: Model | Teacher | ModelReward) -> tuple[Path, str | None]:
    """The model's folder and revision. A hub model is downloaded, all but its weights."""
    if model.path.startswith("run:"):
        raise BadInput("model.path", "a run cannot be named here", "Export it, and give the folder.")
    local = model.path.startswith("/")
    folder = Path(model.path) if local else _download(model, weights=False)
    if not (folder / "config.json").is_file():
        cause = "has no config.json" if folder.is_dir() else "is not a folder"
        raise BadInput("model.path", f"{folder} {cause}", "Give a folder that `save_pretrained` wrote.")
    if local:
        stored_shapes(folder)
    return folder, None if local else folder.name


def fetch_weights(name: str, model: ModelPlan) -> ModelPlan:
    """Download a hub model's weights, unless they are here already."""
    folder = Path(model.folder)
    try:
        stored_shapes(folder)
    except BadInput:
        stored_shapes(_download(Model(path=name, revision=model.revision), weights=True))
    return msgspec.structs.replace(model, fingerprint=fingerprint(folder))


def _download(model: Model | Teacher | ModelReward, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [*_SMALL_FILES, "model*.safetensors"] if weights else _SMALL_FILES
    try:
        with contextlib.nullcontext() if weights else disable_progress_bars():
            folder = snapshot_download(
                model.path, revision=model.revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise BadInput(
            "model.path",
            f"{model.path!r} is no folder here, and the hub did not give it ({cause})",
            "Check the name. For a gated model, export HF_TOKEN; with no network, give a local folder.",
        ) from None
    return Path(folder)


def _open_weights(folder: Path, framework: str) -> Iterator[Any]:
    from safetensors import safe_open

    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    return (safe_open(folder / name, framework) for name in sorted(set(names)))


def read_tensors(folder: Path, prefix: str) -> Iterator[tuple[str, Any]]:
    for file in _open_weights(folder, "pt"):
        yield from ((name, file.get_tensor(name)) for name in file.keys() if name.startswith(prefix))  # noqa: SIM118


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    """From the headers of the weight files, which must all be there and whole."""
    shapes: dict[str, list[int]] = {}
    try:
        for file in _open_weights(folder, "numpy"):
            shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except Exception as error:
        raise BadInput(
            "model.path",
            f"the weights in {folder} are missing or damaged ({describe(error)})",
            "Copy or download them again. Only safetensors files are read.",
        ) from None
    return shapes


def fingerprint(folder: Path) -> str:
    """Tells a folder's weights from others, by sizes and by samples: hashing all would take minutes."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(2**14))
    return digest.hexdigest()[:32]


def require_unchanged(model: ModelPlan, name: str = "model") -> None:
    if fingerprint(Path(model.folder)) != model.fingerprint:
        raise RlctlError(
            f"{name}.path",
            f"the weights in {model.folder} are gone or changed since the run was submitted",
            "Put them back: a run needs its models to resume, and its starting model to export.",
        )


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise BadInput(
            str(path), f"this is not a JSON object ({error})", "Mend it, or copy it again."
        ) from None


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if tokenizer.encode("a b 1", add_special_tokens=False):
            return tokenizer
        cause = "it has no vocabulary"
    except Exception as error:
        cause = describe(error).splitlines()[0]
    raise BadInput(
        "model.path", f"no tokenizer loads from {folder} ({cause})", "Save the model's tokenizer beside it."
    )
