"""Refuses a URL where a path is expected, since `Path("s3://bucket/x")` is a local folder named `s3:`."""

import re

from rlctl.errors import BadInput

# One slash is enough, because pathlib folds the two. A single letter is a Windows drive. `::` chains schemes.
_URL = re.compile(r"\s*((?:\w+::)*[A-Za-z][A-Za-z0-9+._-]+):/")
LOCAL_PATH_FIX = "Give a local path. Mount the storage, or copy the files with its own tool."


def url_scheme(path: str) -> str | None:
    """Return the scheme, such as `s3`, if the text is a URL."""
    match = _URL.match(path)
    return match[1] if match else None


def require_local(place: str, path: str, fix: str = LOCAL_PATH_FIX) -> str:
    """Return the path unless it is a URL. The error quotes only the scheme, since a URL may hold a token."""
    if scheme := url_scheme(path):
        raise BadInput(place, f"this is a URL ({scheme[:40]}://), and rlctl does not support it here", fix)
    return path
