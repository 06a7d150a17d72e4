"""Recognizes secrets among another trainer's settings, because a recipe is printed, shared and stored."""

import re
from typing import Any

_SECRET_KEY = re.compile(
    r"(?i)(api|access|secret|private|wandb)[_-]?key|(^|\.|(hf|hub|api|access|auth|bearer)[_-]?)token($|[_-]\d)"
    r"|secret$|passw(or)?d|credential|authorization"
)
_SECRET_VARIABLE = re.compile(r"(?i)secret|(^|_)(token|key|pass|auth|(web)?hook)(_(\d+|id|url))?$")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:[^/@\s]+@")
_NO_KEY = "EMPTY"
"""What OpenAI's client is given for a server that needs no key."""


def is_secret_key(name: str) -> bool:
    """Whether a setting of this name is a secret. `eos_token` and `answer_key` are not."""
    return bool(_SECRET_KEY.search(name))


def is_secret_variable(name: str, value: str) -> bool:
    """Whether a variable may be a secret. The rule is wider, since `env.secrets` forwards any variable."""
    return is_secret_key(name) or bool(_SECRET_VARIABLE.search(name) or _URL_PASSWORD.search(value))


def find_secret(value: Any, name: str = "") -> str:
    """Describe the first secret in a recipe's value without quoting the secret, or return an empty string."""
    if isinstance(value, dict):
        return next(filter(None, (find_secret(inner, str(key)) for key, inner in value.items())), "")
    if isinstance(value, list):
        return next(filter(None, (find_secret(inner, name) for inner in value)), "")
    if not isinstance(value, str) or value in ("", _NO_KEY):
        return ""
    if is_secret_key(name):
        return f"the secret {name}"
    return "a URL with a password" if _URL_PASSWORD.search(value) else ""
