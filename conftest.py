"""The tests, and the processes that they start, get a cache folder of their own."""

import os
import tempfile

_cache = tempfile.TemporaryDirectory(prefix="cache-")
os.environ["XDG_CACHE_HOME"] = _cache.name
