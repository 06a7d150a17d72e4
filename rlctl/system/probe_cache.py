"""Caches the results of slow start-up probes in the user's cache folder, from one run to the next.

An entry is named by a hash of everything that its result depends on, so no entry goes stale. An entry that is
damaged, or is another user's, counts as absent. The folder can be deleted at any time.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import platformdirs

from rlctl.system.paths import PACKAGE, engine_sources

T = TypeVar("T")
_PROBED_LIBRARIES = ("math_verify", "peft", "sympy", "tokenizers", "torch", "transformers")
_CHECKSUM_BYTES = 32


def cached_probe(name: str, dependencies: object, probe: Callable[[], T]) -> T:
    """Return what `probe` returns, from the cache if possible. An exception is never cached.

    The dependencies and the result must be JSON values. Every probe also depends on rlctl's source, the
    interpreter and the installed libraries.
    """
    software = _software_hash()
    if software is None:
        return probe()
    key = _hash(json.dumps([name, dependencies, software]).encode())
    path = platformdirs.user_cache_path("rlctl") / "probes" / f"{name}-{key.hex()[:32]}"
    result: T
    if body := _read(path, key):
        result = json.loads(body)
    else:
        result = probe()
        _write(path, key, json.dumps(result).encode())
    return result


def variables(*prefixes: str) -> list[tuple[str, str]]:
    """Return the environment variables that begin with one of the prefixes, as a probe's dependency."""
    return sorted((name, value) for name, value in os.environ.items() if name.startswith(prefixes))


def contents(folder: Path, *patterns: str) -> dict[str, str]:
    """Hash each matching file, as a probe's dependency. Errors are left for the probe itself to meet."""
    hashes = {}
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        with contextlib.suppress(OSError):
            hashes[path.name] = _hash(path.read_bytes()).hex()
    return hashes


@functools.cache
def _software_hash() -> str | None:
    """Hash the installed software, or return None if a library is a checkout, which may change."""
    try:
        if not all(map(_is_a_release, _PROBED_LIBRARIES)):
            return None
        installed = [
            (record.name, record.stat().st_mtime_ns)
            for entry in sys.path
            for record in sorted(Path(entry).glob("*.dist-info"))
        ]
        source = {str(name): _hash((PACKAGE / name).read_bytes()).hex() for name in engine_sources(PACKAGE)}
    except (OSError, ValueError):
        return None
    return _hash(json.dumps([sys.version, installed, source]).encode()).hex()


def _is_a_release(library: str) -> bool:
    spec = importlib.util.find_spec(library)
    if spec is None or spec.origin is None:
        return True  # it is not installed
    return any(Path(spec.origin).parents[1].glob(f"{library}-*.dist-info"))


def _read(path: Path, key: bytes) -> bytes | None:
    try:
        if not path.is_file() or path.stat().st_uid != os.geteuid():
            return None
        data = path.read_bytes()
    except OSError:
        return None
    checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return body if checksum == _hash(key + body) else None


def _write(path: Path, key: bytes, body: bytes) -> None:
    """Write an entry under a unique name first, since another process may be writing the same entry."""
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(_hash(key + body) + body)
        partial.replace(path)
    except OSError:  # a full or read-only cache only makes the next start slower
        with contextlib.suppress(OSError):
            partial.unlink()


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
