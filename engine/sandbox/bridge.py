"""The RPC bridge between a solution and its tests, which run in separate sandboxes.

Plain data crosses as a copy, and anything else as a handle. The tests do their own comparing and arithmetic,
and the solution can look only at what they hand it.
"""

import json
import operator
import socket
from collections.abc import Callable
from typing import Any

from rlctl.engine.sandbox import values

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, keywords: (
        function(*arguments, **keywords),
        *arguments,
        *keywords.values(),
    ),
    "state": lambda target: (type(target).__name__, getattr(target, "__dict__", None) or id(target)),
    **{fn.__name__: fn for fn in (getattr, setattr, len, iter, next, bool, str, repr, isinstance)},
    **{fn.__name__: fn for fn in (operator.getitem, operator.setitem, operator.lt, operator.le)},
    "enter": lambda target: target.__enter__(),
    "exit": lambda target, kind: target.__exit__(kind, kind and kind.__new__(kind), None),
}
_MUTABLE = (list, dict, set, bytearray)


class Gone(BaseException):
    """The other side has ended, or does not keep to the protocol."""


class Peer:
    def __init__(self, connection: socket.socket, names: dict[str, Any] | None) -> None:
        """`names` are the solution's globals. On the tests' side it is None."""
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._names = names
        self._lent: dict[int, object] = {}
        self._borrowed: dict[int, Handle] = {}
        self.gone = False

    def find(self, name: str) -> list[Any]:
        """Return a list with the solution's value of this name, or an empty list if it has none."""
        try:
            return [*self.ask("find", name)][:1]
        except (Exception, Gone):
            return []

    def ask(self, operation: str, *operands: Any) -> Any:
        self._send(operation, operands)
        kind, content = self._receive()
        while kind not in ("result", "error"):  # a callback
            self._answer(kind, content)
            kind, content = self._receive()
        if kind == "error":
            error, message = content
            known = error if isinstance(error, type) and issubclass(error, Exception) else Exception
            (raised := known.__new__(known)).args = (message,)  # its own arguments did not come along
            raise raised
        return content

    def serve(self) -> None:
        try:
            while True:
                self._answer(*self._receive())
        except Gone:
            return

    def _answer(self, operation: str, operands: tuple[Any, ...]) -> None:
        try:
            if self._names is None:
                _require_harmless(operation, *operands)
            if operation == "find" and self._names:
                self._send("result", [self._names[name] for name in operands if name in self._names])
            else:
                self._send("result", _OPERATIONS[operation](*operands))
        except Exception as error:
            self._send("error", (type(error), str(error)))

    def _send(self, kind: str, content: Any) -> None:
        message = json.dumps([kind, values.write(content, self._lend)]).encode()
        try:
            self._connection.sendall(message + b"\n")
        except OSError:
            self.gone = True
            raise Gone from None

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, content = json.loads(self._lines.readline())
            return kind, values.read(content, self._borrow)
        except Exception:
            self.gone = True
            raise Gone from None

    def _lend(self, value: object) -> list[Any]:
        if isinstance(value, Handle):
            return ["yours", value._number]
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _borrow(self, data: list[Any]) -> object:
        whose, number = data
        if whose == "yours":
            return self._lent[number]
        return self._borrowed.setdefault(number, Handle(self, number))


def _require_harmless(operation: str, target: object, *rest: Any) -> None:
    """Let a solution only call what the tests gave it, or use public attributes of their own classes."""
    public = operation not in ("getattr", "setattr") or not rest[0].startswith("_")
    is_data = type(target).__module__ == "tests"
    if operation not in ("call", "iter", "next", "bool") and not (is_data and public):
        raise AttributeError("this is the tests' own")


def _forwarding(operation: str) -> Callable[..., Any]:
    return lambda self, *operands: self._peer.ask(operation, self, *operands)


class Handle:
    """A proxy for an object on the other side. It equals only a proxy of the same class and attributes."""

    _peer: Peer
    _number: int

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, *afterwards = self._peer.ask("call", self, arguments, keywords)
        for original, changed in zip((*arguments, *keywords.values()), afterwards, strict=True):
            if type(original) in _MUTABLE and type(changed) is type(original) and original != changed:
                original.clear()
                (original.extend if isinstance(original, list | bytearray) else original.update)(changed)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":  # libraries look for hooks that would be believed
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle):
            return False
        return self is other or bool(self._peer.ask("state", self) == self._peer.ask("state", other))

    def __lt__(self, other: object) -> Any:
        return self._peer.ask("lt", self, other) if isinstance(other, Handle) else NotImplemented

    def __le__(self, other: object) -> Any:
        return self._peer.ask("le", self, other) if isinstance(other, Handle) else NotImplemented

    def __exit__(self, kind: type | None, *_: object) -> None:
        """It cannot swallow an error, which might be a failed assert."""
        self._peer.ask("exit", self, kind)

    def __hash__(self) -> int:
        return self._number

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Handle) and bool(self._peer.ask("isinstance", instance, self))

    __setattr__, __getitem__, __setitem__ = map(_forwarding, ("setattr", "getitem", "setitem"))
    __len__, __iter__, __next__, __enter__ = map(_forwarding, ("len", "iter", "next", "enter"))
    __bool__, __str__, __repr__ = map(_forwarding, ("bool", "str", "repr"))
