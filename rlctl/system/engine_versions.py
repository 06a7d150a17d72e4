"""Which releases of vLLM and SGLang rlctl can use."""

from packaging.version import Version

OLDEST = {"vllm": "0.33", "sglang": "1.0"}  # the first with the routes for versioned weights


def is_too_old(engine: str, version: str) -> bool:
    """Whether rlctl needs a newer version. A release candidate counts as its release."""
    return Version(version).release < Version(OLDEST[engine]).release
