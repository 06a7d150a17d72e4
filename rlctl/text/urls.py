"""Checks the URL of a remote store, and refuses a URL where a path is expected.

`Path("s3://bucket/x")` would be a local folder named `s3:`.
"""

import re

from rlctl.errors import BadInput

# One slash is enough, because pathlib folds the two. A single letter is a Windows drive. `::` chains schemes.
_URL = re.compile(r"\s*((?:\w+::)*[A-Za-z][A-Za-z0-9+._-]+):/")
_STORE_URL = re.compile(r"[a-z][a-z0-9+._-]+://[^\x00-\x1f]*[^/\x00-\x1f]/*")
# A password may hold a slash, and a port may not. Over HTTP, a token may stand in the user's place.
_CREDENTIALS = re.compile(r"://(?!\[)[^/:@]*:(?!\d+/).*@|\?.*=|^https?://([^/]*@|.*\?)")
HTTP_SCHEMES = ("http", "https")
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


def require_store_url(place: str, url: str, *, is_folder: bool = True) -> str:
    """Return a URL that fsspec can be given, and that may appear in records. An error never quotes it."""
    scheme = url_scheme(url)
    if _CREDENTIALS.search(url):
        fix = "Remove them. Credentials and options come from variables: see the manual's Remote storage."
        raise BadInput(place, "this URL has a password or a query, which would be recorded", fix)
    if not _STORE_URL.fullmatch(url) or "::" in url.rpartition("://")[0]:
        fix = (
            "Write SCHEME://PATH, with one scheme in lower case, as in s3://bucket/path or file:///mnt/path."
        )
        raise BadInput(place, "this is not the URL of a store", fix)
    if scheme == "memory":
        raise BadInput(place, "memory:// lasts only as long as one process", "Give another URL.")
    if is_folder and scheme in HTTP_SCHEMES:
        fix = (
            "Give the store's own scheme, such as s3://. For a model on the Hugging Face hub, write ORG/NAME."
        )
        raise BadInput(place, f"a folder cannot be listed or written over {scheme}://", fix)
    return url
