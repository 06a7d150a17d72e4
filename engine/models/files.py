"""A model's files: where they are, whether they are complete, and which revision they are."""

import contextlib
import functools
import glob
import hashlib
import importlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from safetensors import safe_open

from rlctl.config.schema.model import Model
from rlctl.config.schema.teacher import Teacher
from rlctl.engine.models import remote_files
from rlctl.errors import BadInput, RlctlError, describe
from rlctl.rewards.model import ModelReward
from rlctl.run.plan import ModelInfo
from rlctl.system import model_files, probe_cache
from rlctl.system.terminal import terminal
from rlctl.text.urls import url_scheme

INDEX = model_files.INDEX
CLASS_VARIABLES = ("TRANSFORMERS_", "USE_")
"""The prefixes of the environment variables that change which classes transformers builds."""


def locate(model: Model | Teacher | ModelReward) -> tuple[Path, str | None]:
    """Return the model's folder and revision. A remote model is downloaded, except for its weights."""
    folder, revision = find(model)
    require_model(folder, revision)
    return folder, revision


def find(model: Model | Teacher | ModelReward) -> tuple[Path, str | None]:
    """Do as `locate` does, whatever the folder holds."""
    if model.path.startswith("run:"):
        raise BadInput("model.path", "a run cannot be named here", "Export it, and give the folder.")
    local = model.path.startswith("/")
    trusted = not isinstance(model, ModelReward) and model.trust_remote_code
    folder = Path(model.path) if local else download(model.path, model.revision, [], code=trusted)
    return folder, None if local else folder.name


def require_model(folder: Path, revision: str | None) -> None:
    if not (folder / "config.json").is_file():
        cause = "has no config.json" if folder.is_dir() else "is not a folder"
        fix = "Give a folder that `save_pretrained` wrote."
        if names := [path.name for path in folder.glob("checkpoint-*")]:  # a Trainer's `output_dir`
            fix = f"Name one of its checkpoints, such as {max(names, key=lambda name: (len(name), name))}."
        raise BadInput("model.path", f"{folder} {cause}", fix)
    if not revision:
        stored_shapes(folder)


def fetch_weights(name: str, model: ModelInfo) -> ModelInfo:
    """Download a remote model's weights, unless they are here already."""
    folder = Path(model.folder)
    try:
        stored_shapes(folder)
    except BadInput:
        # An index can name any file, such as mtp.safetensors.
        weight_map = read_json(folder / INDEX).get("weight_map", {})
        indexed = {glob.escape(str(file)) for file in weight_map.values()}
        stored_shapes(download(name, model.revision, ["model*.safetensors", *sorted(indexed)]))
    return msgspec.structs.replace(model, fingerprint=fingerprint(folder, model.trusted))


def download(name: str, revision: str | None, weights: list[str], *, code: bool = False) -> Path:
    """Download the small files of a model on the Hub or at a URL, and those that match `weights`."""
    code_patterns = ["*.py"] if code else []
    if url_scheme(name):
        return remote_files.download(name, revision, code_patterns + weights)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [*model_files.SMALL_FILES, *code_patterns, *weights]
    try:
        with contextlib.redirect_stderr(terminal()) if weights else disable_progress_bars():
            folder = snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
            # Without config.json here, the library warns that nothing matched.
            templates = [f"{model_files.TEMPLATES}/*.jinja", "config.json"]
            snapshot_download(name, revision=Path(folder).name, allow_patterns=templates)
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise BadInput(
            "model.path",
            f"{name!r} is not a local folder, and the download from the Hub failed ({cause})",
            "Check the name. For a gated model, export HF_TOKEN; with no network, give a local folder.",
        ) from None
    return Path(folder)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX
    names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    return [folder / name for name in sorted(set(names))]


def _open(path: Path, framework: str) -> Any:
    return safe_open(path, framework)


def tensor_files(folder: Path) -> dict[str, Path]:
    """Return the file of each stored tensor."""
    return {name: path for path in _weight_files(folder) for name in _open(path, "numpy").keys()}  # noqa: SIM118


@contextlib.contextmanager
def tensor_reader(paths: Mapping[str, Path]) -> Iterator[Callable[[str], Any]]:
    """Yield a function that memory-maps a tensor by name.

    The pages of a file count as this process's memory only until the reader and its tensors are gone.
    """
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda path: stack.enter_context(safe_open(path, "pt")))
        yield lambda name: opened(paths[name]).get_tensor(name)


def read_tensors(folder: Path, prefix: str) -> Iterator[tuple[str, Any]]:
    for path in _weight_files(folder):
        file = _open(path, "pt")
        yield from ((name, file.get_tensor(name)) for name in file.keys() if name.startswith(prefix))  # noqa: SIM118


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    """Read the tensors' shapes from the headers of the weight files. Refuse missing or truncated files."""
    shapes: dict[str, list[int]] = {}
    try:
        for path in _weight_files(folder):
            file = _open(path, "numpy")
            shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except Exception as error:
        raise BadInput(
            "model.path",
            f"the weights in {folder} are missing or damaged ({describe(error)})",
            "Copy or download them again. Only safetensors files are read.",
        ) from None
    return shapes


def fingerprint(folder: Path, trusted: bool) -> str:
    """Hash the sizes of the weight files and samples of their bytes, since a full hash would take minutes.

    A trusted model's code is hashed too.
    """
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.py")) if trusted else ():
        digest.update(path.read_bytes())
    for path in sorted(folder.glob("model*.safetensors")):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(2**14))
    return digest.hexdigest()[:32]


def require_unchanged(model: ModelInfo, name: str = "model") -> None:
    if fingerprint(Path(model.folder), model.trusted) != model.fingerprint:
        what = "the weights or code" if model.trusted else "the weights"
        raise RlctlError(
            f"{name}.path",
            f"{what} in {model.folder} are gone or changed since the run was submitted",
            "Put them back: a run needs its models to resume, and its starting model to export.",
        )


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        cause = f"this is not a JSON object ({error})"
        raise BadInput(str(path), cause, "Fix it, or copy it again.") from None


def untrusted_code_error(folder: Path) -> BadInput:
    return BadInput(
        "model.trust_remote_code",
        f"the model in {folder} comes with Python code, which would run with all of your rights",
        "Read that code, and then set this key to true. For a Hub model, also pin its revision.",
    )


def load_tokenizer(folder: Path, trusted: bool | None = False) -> Any:
    """Load a model's tokenizer. It may run custom code only if `trusted` is true.

    If `trusted` is false, a tokenizer with custom code is refused, because transformers would silently use
    another class. None allows that substitution, for a model whose settings have no `trust_remote_code`.
    """
    import transformers

    settings = read_json(folder / "tokenizer_config.json") if trusted is False else {}
    if settings.get("auto_map") and not hasattr(transformers, str(settings.get("tokenizer_class"))):
        raise untrusted_code_error(folder)
    try:
        tokenizer = _auto_tokenizer(folder, trusted=True) if trusted else _cached_class_tokenizer(folder)
        if not tokenizer.chat_template:  # some multimodal models give only their processor a template
            tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
        if tokenizer.encode("a b 1", add_special_tokens=False):
            return tokenizer
        cause = "it has no vocabulary"
    except Exception as error:
        cause = describe(error).splitlines()[0]
    raise BadInput(
        "model.path", f"no tokenizer loads from {folder} ({cause})", "Save the model's tokenizer beside it."
    )


def _auto_tokenizer(folder: Path, *, trusted: bool) -> Any:
    from transformers import AutoTokenizer

    # Where mistral_common is installed, transformers prefers its tokenizer, which has no chat template.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted, mistral_format=False)


def _cached_class_tokenizer(folder: Path) -> Any:
    """Load a tokenizer by its cached class. `AutoTokenizer` imports torch only to choose the class."""
    load = functools.cache(lambda: _auto_tokenizer(folder, trusted=False))

    def choose() -> list[str]:
        return [type(load()).__module__, type(load()).__name__]

    # A few models are known by their path, which transformers takes from their configuration.
    path = str(folder) if (folder / "config.json").exists() else None
    causes = [
        path,
        probe_cache.contents(folder, "*config*.json", "tokenizer*"),
        probe_cache.variables(*CLASS_VARIABLES),
    ]
    module, name = probe_cache.cached_probe("tokenizer", causes, choose)
    if load.cache_info().currsize:
        return load()
    return getattr(importlib.import_module(module), name).from_pretrained(folder)
