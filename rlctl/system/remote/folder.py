"""A folder in a remote store. This is the only module that calls fsspec, and every call blocks."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from rlctl.errors import BadInput, describe
from rlctl.system.remote.variables import credential_names, pick_secrets, private_defaults
from rlctl.text.redaction import redactor_of
from rlctl.text.urls import HTTP_SCHEMES, url_scheme

TRANSFER_THREADS = 4
"""How many files are copied at once. s3fs also sends ten parts of a file at once, of 50 MiB each."""
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "mtime", "Last-Modified", "last_modified", "modificationTime")
_CREDENTIALS_FIX = (
    "Check the credentials and their permissions. "
    "A cloud machine's own role is used only if you turn that on: see the manual's Remote storage."
)


class StoreError(BadInput):
    """A store is out of reach, refuses a request, or lacks its backend."""


class Missing(StoreError):
    """A bucket, folder or file does not exist."""


class RemoteFile(NamedTuple):
    size: int | None
    """An HTTP server need not tell the size."""
    version: str
    """What changes when the file is replaced: an ETag or a time. Empty if the store tells neither."""


def is_inside(name: str) -> bool:
    """Whether a relative path that came from a store stays inside the folder that it is joined to."""
    return "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


class RemoteFolder:
    """Names are relative to the URL, and the empty name is the URL itself. No name is read as a glob."""

    def __init__(self, place: str, url: str) -> None:
        """`place` is the recipe key or the argument at which errors are reported."""
        self.place, self.url = place, url.rstrip("/")
        self._scheme = url_scheme(url) or ""
        import fsspec

        # A fork server may have imported fsspec before it knew this process's variables.
        fsspec.config.conf.clear()
        folder = os.environ.get("FSSPEC_CONFIG_DIR", fsspec.config.default_conf_dir)
        with self._calling(""):
            fsspec.config.set_conf_files(folder, fsspec.config.conf)
            fsspec.config.set_conf_env(fsspec.config.conf)
            self._require_backend()
            self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        self._root: str = root.rstrip("/")

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def file(self, name: str) -> RemoteFile | None:
        """Describe a file, or return None for a folder."""
        with self._calling(name):
            self._fs.invalidate_cache()
            info = self._fs.info(self._path(name))
        return None if info["type"] == "directory" else _described(info)

    def files(self, folder: str = "", enter: Callable[[str], bool] = lambda _: True) -> dict[str, RemoteFile]:
        """List the files below a folder, and below the subfolders that `enter` accepts, sorted by name.

        fsspec's own `find` and `glob` are not used, because they skip a folder that cannot be read.
        """
        found: dict[str, RemoteFile] = {}
        with self._calling(folder):
            self._fs.invalidate_cache()
            entries = self._fs.ls(self._path(folder), detail=True)
        for entry in entries:
            path = entry["name"].rstrip("/")
            if path == self._path(folder):  # an object that marks a folder, or a file in the folder's place
                continue
            name = path.removeprefix(f"{self._root}/")
            if not is_inside(name) or name.rpartition("/")[0] != folder:
                cause = f"the store lists {entry['name']!r:.200}, which is no file of {self.url_of(folder)}"
                raise StoreError(self.place, cause, "Rename or delete that object.")
            if entry["type"] != "directory":
                found[name] = _described(entry)
            elif enter(name):
                found |= self.files(name, enter)
        return dict(sorted(found.items()))

    def files_if_any(self, folder: str = "") -> dict[str, RemoteFile]:
        try:
            return self.files(folder)
        except Missing:
            return {}

    def read(self, name: str) -> bytes:
        with self._calling(name):
            return bytes(self._fs.cat_file(self._path(name)))

    def download(self, name: str, target: Path) -> None:
        with self._calling(name):
            self._fs.get_file(self._path(name), str(target))

    def write(self, name: str, data: bytes) -> None:
        with tempfile.NamedTemporaryFile(prefix="rlctl-upload-") as file:
            file.write(data)
            file.flush()
            self.upload(Path(file.name), name)

    def upload(self, source: Path, name: str) -> None:
        """Copy a file to the store. A store with real folders shows a part of the file meanwhile."""
        path = self._path(name)
        with self._calling(name):
            try:
                self._fs.put_file(str(source), path)
            except FileNotFoundError:
                # In an object store, `makedirs` would create a bucket whose name was mistyped.
                if not self._fs.exists(path[: path.index("/", 1)]):
                    raise
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                self._fs.put_file(str(source), path)
        stored, size = self.file(name), source.stat().st_size
        if not stored or stored.size != size:
            raise StoreError(
                self.place, f"{self.url_of(name)} lacks some of the {size:,} bytes that were sent"
            )

    def delete(self, name: str) -> None:
        with contextlib.suppress(Missing), self._calling(name):
            self._fs.rm_file(self._path(name))

    def require_writable(self) -> None:
        """Write, read, list and delete a small file."""
        name = f".rlctl-probe-{secrets.token_hex(8)}"
        self.write(name, b"probe")
        try:
            self.read(name)
            self.files(enter=lambda _: False)
        finally:
            self.delete(name)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root or "/"

    def _require_backend(self) -> None:
        import fsspec

        try:
            fsspec.get_filesystem_class(self._scheme)
        except ImportError as error:
            package = _PACKAGES.get(self._scheme)
            fix = f"Install it where rlctl is installed: pip install {package}" if package else str(error)
            raise StoreError(self.place, f"the package for {self._scheme}:// is missing", fix) from None
        except ValueError:
            fix = "Check the scheme, or install the package that adds it to fsspec."
            raise StoreError(self.place, f"fsspec knows no {self._scheme:.40}://", fix) from None

    def _says_missing(self, error: Exception) -> bool:
        """fsspec's HTTP backend raises `FileNotFoundError` from any failure, such as a refused connection."""
        if self._scheme in HTTP_SCHEMES and error.__cause__:
            return getattr(error.__cause__, "status", None) == HTTPStatus.NOT_FOUND
        return isinstance(error, FileNotFoundError)

    @contextlib.contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        """Surround a call to fsspec, or the import of a backend, which reads some of the defaults."""
        try:
            with private_defaults():
                yield
        except StoreError:
            raise
        except Exception as error:  # each backend has errors of its own
            redact = redactor_of(pick_secrets(credential_names([self._scheme]), os.environ))
            reason = " ".join(redact(describe(error.__cause__ or error)).split())[:300]
            url = self.url_of(name)
            if self._says_missing(error):
                fix = "Check the URL, and the endpoint. rlctl creates no bucket."
                raise Missing(self.place, f"there is no {url} ({reason})", fix) from None
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise StoreError(
                    self.place, f"access to {url} is denied ({reason})", _CREDENTIALS_FIX
                ) from None
            fix = "Check the store's address, the network and the credentials."
            raise StoreError(self.place, f"the request for {url} failed ({reason})", fix) from None


def _described(info: dict[str, Any]) -> RemoteFile:
    version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), "")
    return RemoteFile(info.get("size"), version.strip('"'))
