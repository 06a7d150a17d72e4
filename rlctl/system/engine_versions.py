"""Which releases of vLLM and SGLang rlctl can use."""

from packaging.version import Version

OLDEST = {"vllm": "0.33", "sglang": "1.0"}  # that have the routes for labelled weights


def is_too_old(engine: str, version: str) -> bool:
    """A release candidate counts as its release."""
    return Version(version).release < Version(OLDEST[engine]).release
