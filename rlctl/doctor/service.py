"""The doctor's check of the daemon: this home's, or the one that `RLCTL_KEY` names."""

import rlctl
from rlctl.client.connection import Client, is_running
from rlctl.errors import RlctlError, Unreachable
from rlctl.rpc import protocol
from rlctl.rpc.keys import Key
from rlctl.system.paths import Home

_PATIENCE_SECONDS = 5.0


def daemon() -> str:
    key, home = Key.current(), Home.current()
    if not key and not is_running(home):
        return "none is running, and the first command that needs one starts it"
    with Client(key or home, _PATIENCE_SECONDS) as client:
        try:
            status = client.ask(protocol.GetStatus())
        except Unreachable as error:
            if key:
                raise
            fix = f"See {home.log}. If it stays so, run `fuser -k {home.lock}`. Its runs go on."
            raise RlctlError("daemon", f"it is running, but gives {error.cause}", fix) from None
    where = f"at {key.address}, where you are {status.you} ({status.role})" if key else f"pid {status.pid}"
    if status.version != rlctl.__version__:
        raise RlctlError(
            "daemon",
            f"it is rlctl {status.version}, {where}, and this is {rlctl.__version__}",
            f"Install rlctl {status.version} here."
            if key
            else "Run `rlctl daemon stop`. Its runs go on, and the next command starts this version.",
        )
    return f"rlctl {status.version}, {where}"
