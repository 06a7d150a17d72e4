"""Downloads the data files that a URL names: a file, a folder or a glob, by the rules for local paths."""

import glob
from fnmatch import fnmatchcase
from itertools import takewhile

from rlctl.engine.data.readers import limits
from rlctl.engine.data.readers.rows import DataSource
from rlctl.engine.data.sources import folders, layouts
from rlctl.errors import BadInput
from rlctl.system.remote import downloads
from rlctl.system.remote.folder import RemoteFile, RemoteFolder
from rlctl.text.urls import HTTP_SCHEMES, url_scheme

_Listing = dict[str, RemoteFile]


def fetch(key: str, url: str, sheet: str = "") -> list[DataSource]:
    """Download the files of an entry. Each source is named by its URL."""
    scheme, _, path = url.rstrip("/").partition("://")
    host, *parts = path.split("/")
    fixed = parts if url_scheme(url) in HTTP_SCHEMES else list(takewhile(_is_literal, parts))
    store = RemoteFolder(key, f"{scheme}://{'/'.join([host, *fixed])}")
    notes: list[str] = []
    if pattern := parts[len(fixed) :]:
        listed = _matches(store, pattern, notes)
    elif file := store.file(""):
        listed = {"": file}
    else:
        listed = _data_in(store, "", store.files(enter=_is_shown), notes)
    if not listed:
        raise BadInput(key, f"{url} names no data files", "Give JSON, Parquet, CSV, TSV or xlsx.")
    targets = {}
    for name, file in listed.items():
        source = store.url_of(name)
        limits.require_size(source, file.size or 0)
        targets[name] = downloads.cache_folder([source, file]) / source.rpartition("/")[2]
    downloads.fetch(store, listed, targets)
    suffix = f"#{sheet}" if sheet else ""
    sources = [DataSource(store.url_of(name) + suffix, target, sheet) for name, target in targets.items()]
    sources[0].notes += notes
    return sources


def _is_literal(part: str) -> bool:
    return glob.escape(part) == part


def _is_shown(name: str) -> bool:
    """Whether a glob's wildcard matches a name. `~$` begins Excel's lock on a workbook."""
    return not any(part.startswith((".", "~$")) for part in name.split("/"))


def _data_in(store: RemoteFolder, folder: str, listed: _Listing, notes: list[str]) -> _Listing:
    prefix = f"{folder}/" if folder else ""
    inside = [name.removeprefix(prefix) for name in listed if name.startswith(prefix)]
    data, new_notes = folders.choose(store.place, store.url_of(folder), inside)
    notes += new_notes
    return {prefix + name: listed[prefix + name] for name in data}


def _matches(store: RemoteFolder, pattern: list[str], notes: list[str]) -> _Listing:
    """Return the files that match a glob, and the data files of the folders that match it."""
    leading = list(takewhile(lambda part: part != "**", pattern))

    def may_hold_matches(folder: str) -> bool:
        return _is_shown(folder) and all(map(fnmatchcase, folder.split("/"), leading))

    listed = {name: file for name, file in store.files(enter=may_hold_matches).items() if _is_shown(name)}
    subfolders = {name[:end] for name in listed for end, letter in enumerate(name) if letter == "/"}
    matched = _data_in(store, "", listed, notes) if pattern == ["**"] else {}
    for name in sorted({*listed, *subfolders}):
        if layouts.glob_match(name.split("/"), pattern):
            matched |= {name: listed[name]} if name in listed else _data_in(store, name, listed, notes)
    return matched
