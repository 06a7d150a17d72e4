"""Reads a key file, with which a remote client finds a daemon, trusts it, and authenticates to it."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from rlctl.errors import BadInput
from rlctl.text.urls import require_local

Z85 = Annotated[str, msgspec.Meta(pattern=r"\A[-0-9a-zA-Z.:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]
Address = Annotated[str, msgspec.Meta(pattern=r"\A[\w.-]+:[0-9]{1,5}\Z")]


class Key(msgspec.Struct, frozen=True, kw_only=True):
    format: Annotated[int, msgspec.Meta(le=1)] = 1
    address: Address
    server: Z85
    public: Z85
    secret: Z85

    @classmethod
    def current(cls) -> "Key | None":
        """Read the key file that `RLCTL_KEY` names, if the variable is set."""
        path = require_local("RLCTL_KEY", os.environ.get("RLCTL_KEY", ""))
        if not path:
            return None
        try:
            with Path(path).expanduser().open("rb") as file:
                return msgspec.json.decode(file.read(2**12), type=cls)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            fix = "Ask an admin for a key (`rlctl keys add`), or unset it to use the local daemon."
            raise BadInput(f"RLCTL_KEY ({path})", f"this is not a key file ({error})", fix) from None

    def endpoint(self, name: str) -> str:
        return tcp_endpoint(self.address, name)


def tcp_endpoint(address: str, name: str) -> str:
    """Return the endpoint `requests` or `events`. Events are published on the port after the address's."""
    host, _, port = address.rpartition(":")
    return f"tcp://{host}:{int(port) + 1 if name == 'events' else int(port)}"
