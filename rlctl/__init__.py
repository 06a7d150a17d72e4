"""rlctl post-trains language models. This folder holds what the daemon, the engine and the UI share.

The names in `__all__` are the Python client, which docs/reference/python.md describes. The rest is internal.
"""

from typing import TYPE_CHECKING

from rlctl.errors import BadInput, RlctlError, Unreachable

__all__ = ["BadInput", "RlctlError", "Run", "Unreachable", "submit"]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from rlctl.client.api import Run, submit
else:

    def __getattr__(name: str) -> object:
        """Import the client on first use: every process imports this file, and few need the client."""
        if name not in __all__:
            raise AttributeError(f"module 'rlctl' has no attribute {name!r}")
        from rlctl.client import api

        return getattr(api, name)
