"""The sandbox that a recipe asks for, local or remote, with its limit on programs at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rlctl.config.schema.tool import Sandbox
from rlctl.engine.sandbox.local import LocalSandbox
from rlctl.engine.sandbox.remote import RemoteSandbox
from rlctl.engine.sandbox.results import Result, SandboxDown
from rlctl.errors import BadInput
from rlctl.system import machine

T = TypeVar("T")
Blocking = LocalSandbox | RemoteSandbox
_REMOTE_CONCURRENCY = 32


class SandboxService:
    """It starts nothing until it is used. Its calls raise SandboxDown."""

    def __init__(self, settings: Sandbox) -> None:
        self._settings = settings
        self.blocking: Blocking = (RemoteSandbox if settings.url else LocalSandbox)(settings)
        usual = _REMOTE_CONCURRENCY if settings.url else machine.count_cpus()
        self._threads = ThreadPoolExecutor(settings.concurrency or usual, "sandbox")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.blocking.close()

    async def call(self, work: Callable[..., T], *arguments: object) -> T:
        """Do `work(sandbox, *arguments)` in a thread, when it is its turn."""
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, work, self.blocking, *arguments
        )

    async def run(self, code: str, stdin: str = "", *, eager: bool = False) -> Result:
        result: Result = await self.call(lambda sandbox: sandbox.run(code, stdin, eager=eager))
        return result

    def require(self) -> str:
        """Run a program, and refuse if that cannot be done. Returns what kind of sandbox this is."""
        try:
            result = self.blocking.run("print(int(input()) * 7)", "6")
        except SandboxDown as error:
            if self._settings.url:
                raise BadInput("sandbox.url", str(error), "Start the server, or mend the address.") from None
            raise BadInput(
                "sandbox",
                f"a model's code cannot be isolated on this machine ({error})",
                "It needs Linux 5.13 or later with Landlock on, and libseccomp. Or set sandbox.url, or "
                "on a machine that you can lose, sandbox.isolation = false.",
            ) from None
        if result.stdout.strip() != "42":
            cause = f"a trivial program failed: {result.trouble or 'it printed something else'}"
            raise BadInput("sandbox", cause, "Raise its limits.")
        return self.blocking.name
