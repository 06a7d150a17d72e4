"""Checks the local daemon, or the remote daemon that `RLCTL_KEY` names."""

import rlctl
from rlctl.client.connection import Client, is_running
from rlctl.errors import RlctlError, Unreachable
from rlctl.rpc import protocol
from rlctl.rpc.keys import Key
from rlctl.system.paths import Home

_TIMEOUT_SECONDS = 5.0


def daemon() -> str:
    key = Key.current()
    home = Home.current()
    if not key and not is_running(home):
        return "none is running, and the first command that needs one starts it"
    with Client(key or home, _TIMEOUT_SECONDS) as client:
        try:
            status = client.ask(protocol.GetStatus())
        except Unreachable as error:
            if key:
                raise
            fix = f"See {home.log}. If this persists, run `fuser -k {home.lock}`. Its runs continue."
            raise RlctlError("daemon", f"it is running, but gives {error.cause}", fix) from None
    where = f"at {key.address}, where you are {status.you} ({status.role})" if key else f"pid {status.pid}"
    if status.version != rlctl.__version__:
        cause = f"it is rlctl {status.version}, {where}, and this is {rlctl.__version__}"
        restart = "Run `rlctl daemon stop`. Its runs continue, and the next command starts this version."
        raise RlctlError("daemon", cause, f"Install rlctl {status.version} here." if key else restart)
    return f"rlctl {status.version}, {where}"
