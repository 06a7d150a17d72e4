"""Decides who may do what. The local socket is the daemon's user, and remote clients need a listed key."""

import getpass
import os
import sqlite3
from dataclasses import dataclass
from typing import get_args

import zmq
from msgspec import UNSET
from sqlite_utils import Database

from rlctl.errors import BadInput, Refused
from rlctl.rpc.protocol import MAX_PRIORITY, AuthorizedKey, LimitKey
from rlctl.rpc.reports import Role, Run
from rlctl.system.files import write_atomically
from rlctl.system.paths import Home
from rlctl.system.resources import Demand


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role
    local: bool = False
    public: str = ""
    """The public key of a remote caller."""

    def require(self, role: Role) -> None:
        if get_args(Role).index(self.role) < get_args(Role).index(role):
            cause = f"{self.name} has the role {self.role}, and this takes {role}"
            raise Refused("access", cause, "Ask an admin.")

    def may_steer(self, run: Run) -> bool:
        return self.role == "admin" or (self.role == "user" and run.owner == self.name)

    def require_owner(self, run: Run) -> None:
        if not self.may_steer(run):
            raise Refused(run.id, f"the run belongs to {run.owner}", "Only its owner or an admin steers it.")


def key_removed() -> Refused:
    return Refused("access", "this key has been removed", "Ask an admin for a new one.")


class Access:
    def __init__(self, db: Database, home: Home) -> None:
        self._db, self._home = db, home
        try:
            name = getpass.getuser()
        except (KeyError, OSError):  # as in a container, under a uid that has no name
            name = str(os.getuid())
        self.local = Caller(name, "admin", local=True)

    def server_secret(self) -> bytes:
        if not self._home.server_key.exists():
            write_atomically(self._home.server_key, zmq.curve_keypair()[1])
        return self._home.server_key.read_bytes()

    def callback(self, domain: str, key: bytes) -> bool:
        """Tell ZeroMQ's authenticator whether a connecting client's key is listed."""
        return self._db.execute("select 1 from keys where public = ?", [key.decode()]).fetchone() is not None

    def identify(self, public: str) -> Caller:
        """Look up a remote caller. This runs for every request, so a removed key stops working at once."""
        row = self._db.execute("select name, role from keys where public = ?", [public]).fetchone()
        if not row:
            raise key_removed()
        name, role = row
        return Caller(name, role, public=public)

    def confirm(self, caller: Caller) -> None:
        """Refuse a caller whose key was removed, or given another name or role, since the request began."""
        if not caller.local and self.identify(caller.public) != caller:
            raise key_removed()

    def max_priority(self, caller: Caller) -> int:
        if caller.local:
            return MAX_PRIORITY
        row = self._db.execute("select max_priority from keys where public = ?", [caller.public]).fetchone()
        if not row:
            raise key_removed()
        return int(row[0])

    def require_priority(self, caller: Caller, priority: int) -> None:
        highest = self.max_priority(caller)
        if priority > highest:
            cause = f"{priority} is above {highest}, the highest that {caller.name} may give"
            raise Refused("priority", cause, f"Give {highest} or less, or ask an admin for a higher limit.")

    def device_caps(self) -> dict[str, int]:
        query = """select name, max_devices from keys where max_devices not null
            union select name, max_devices from removed_keys"""
        return dict(self._db.execute(query).fetchall())

    def require_devices(self, owner: str, demand: Demand) -> None:
        """Refuse a run that needs more devices than its owner may hold."""
        cap = self.device_caps().get(owner)
        if cap is not None and demand.devices > cap:
            cause = f"the run needs {demand.devices} devices, and {owner} may hold {cap}"
            raise BadInput("resources", cause, "Ask for fewer, or ask an admin for a higher cap.")

    def members(self) -> list[AuthorizedKey]:
        return [AuthorizedKey(**row) for row in self._db.query("select * from keys order by name")]

    def add(self, member: AuthorizedKey) -> None:
        max_priority = member.max_priority
        if max_priority is None:
            max_priority = MAX_PRIORITY if member.role == "admin" else 0
        values = (member.name, member.role, member.public, member.max_devices, max_priority)
        try:
            with self._db.atomic():
                self._db.execute("insert into keys values (?, ?, ?, ?, ?)", values)
                self._db.execute("delete from removed_keys where name = ?", [member.name])
        except sqlite3.IntegrityError:
            fix = "Remove it first. Its runs keep their owner."
            raise BadInput(member.name, "there is a key of this name already", fix) from None

    def limit(self, request: LimitKey) -> None:
        self._require_listed(request.name)
        limits = {"max_devices": request.max_devices, "max_priority": request.max_priority}
        with self._db.atomic():
            for column, value in limits.items():
                if value is not UNSET:
                    self._db.execute(f"update keys set {column} = ? where name = ?", [value, request.name])

    def remove(self, name: str) -> None:
        """Remove a key. Its device cap stays, or its owner's queued runs could now take every device."""
        self._require_listed(name)
        with self._db.atomic():
            if name != self.local.name:  # the daemon's own user needs no key, and must not stay capped
                capped = "select name, max_devices from keys where name = ? and max_devices not null"
                self._db.execute(f"insert into removed_keys {capped}", [name])
            self._db.execute("delete from keys where name = ?", [name])

    def _require_listed(self, name: str) -> None:
        if not self._db.execute("select 1 from keys where name = ?", [name]).fetchone():
            raise BadInput(name, "there is no key of this name", "`rlctl keys ls` lists them.")
