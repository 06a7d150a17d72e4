"""Downloading one split of a data set on the Hugging Face hub. No code that comes with it is run."""

import glob
import re
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from rlctl.engine.data.readers.reader import kind_of
from rlctl.engine.data.readers.rows import DataSource
from rlctl.engine.data.sources import layouts
from rlctl.errors import BadInput, describe
from rlctl.system.terminal import terminal

_FORM = "hf:ORG/NAME[/CONFIG][:SPLIT][@REVISION]"
_ENTRY = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:/([^/:@]+))?(?::([\w.-]+))?(?:@(\S+))?")
_CARD = "README.md"
_FIRST = [_CARD, ".gitattributes"]  # the hub gives every repository the second, so the request is never empty


def fetch(key: str, entry: str, usual_split: str) -> list[DataSource]:
    """Each file is named by the commit that it is from."""
    from huggingface_hub import get_cached_repo_tree, metadata_load

    if not (parts := _ENTRY.fullmatch(entry)):
        fix = f"Write {_FORM}, as in hf:openai/gsm8k/main:train."
        raise BadInput(key, f"{entry} does not name a data set", fix)
    repository, config, split, revision = parts.groups()
    folder = _download(key, repository, revision, _FIRST)
    commit, split = folder.name, split or usual_split
    try:
        files = [one.path for one in get_cached_repo_tree(repository, repo_type="dataset", revision=commit)]
        card = (metadata_load(folder / _CARD) if (folder / _CARD).exists() else None) or {}
        chosen = _config(key, repository, config, layouts.configs_of(card, files, revision))
        splits = layouts.splits_of(chosen, files)
    except BadInput:
        raise
    except Exception as error:  # a card can hold anything
        cause = f"the files of hf:{repository} cannot be told from its card ({describe(error)[:200]})"
        raise BadInput(key, cause, "Download the files, and give their path.") from None
    if not splits:
        cause = f"{entry} has no JSON, Parquet, CSV, TSV or xlsx files, and a loading script is never run"
        raise BadInput(key, cause, "Save its rows as Parquet, and give that file.")
    if split not in splits:
        fix = (
            f"Write hf:{repository}{f'/{config}' if config else ''}:SPLIT, with one of: {', '.join(splits)}."
        )
        cause = f"{entry} has no split {split!r}"
        if f"partial-{split}" in splits:
            cause += f": the hub converted only its first rows, which are the split 'partial-{split}'"
        raise BadInput(key, cause, fix)
    kinds = Counter(map(kind_of, splits[split]))  # some have the same rows in two formats
    kind = max(kinds, key=lambda one: (kinds[one], one == "parquet", one == "json"))
    names = [name for name in splits[split] if kind_of(name) == kind]
    stems = set(map(layouts.stem, names))
    for name in splits[split]:
        if layouts.stem(name) not in stems and not name.endswith(".json"):  # such a file is mostly metadata
            cause = f"{entry} has files of several kinds, {names[0]} and {name}, that are no copies"
            fix = f"Download those that you mean and give their path, or try @{layouts.PARQUET_BRANCH}."
            raise BadInput(key, cause, fix)
    _download(key, repository, commit, names)
    sources = [DataSource(f"hf:{repository}@{commit}/{name}", folder / name) for name in names]
    if len(kinds) > 1:
        sources[0].notes.append(f"{entry}: it has files of several kinds, and only the {kind} ones were read")
    return sources


def _config(key: str, repository: str, name: str | None, declared: list[dict[str, Any]]) -> dict[str, Any]:
    configs: dict[str, dict[str, Any]] = {str(one.get("config_name", "default")): one for one in declared}
    usual = [
        own for own, one in configs.items() if len(configs) == 1 or own == "default" or one.get("default")
    ]
    if name is None and len(usual) == 1:
        name = usual[0]
    if name not in configs:
        cause = f"hf:{repository} has " + (f"no config {name!r}" if name else "several configs")
        raise BadInput(key, cause, f"Write hf:{repository}/CONFIG, with one of: {', '.join(configs)}.")
    return configs[name]


def _download(key: str, repository: str, revision: str | None, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    patterns = [*map(glob.escape, names)]
    try:
        shown = names != _FIRST and terminal().isatty()
        with redirect_stderr(terminal()) if shown else disable_progress_bars():
            folder = snapshot_download(
                repository, repo_type="dataset", revision=revision, allow_patterns=patterns
            )
    except Exception as error:
        raise BadInput(
            key,
            f"the hub did not give hf:{repository} ({describe(error).splitlines()[0]})",
            "Check the name. For a gated data set, export HF_TOKEN; with no network, give local files.",
        ) from None
    return Path(folder)
