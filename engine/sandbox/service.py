"""The sandbox that a recipe asks for, local or remote, with its concurrency limit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rlctl.config.schema.tool import Sandbox
from rlctl.engine.sandbox.local import LocalSandbox, Preload
from rlctl.engine.sandbox.remote import RemoteSandbox
from rlctl.engine.sandbox.results import ProgramResult, SandboxDown
from rlctl.errors import BadInput
from rlctl.system import machine

T = TypeVar("T")
BlockingSandbox = LocalSandbox | RemoteSandbox
_REMOTE_CONCURRENCY = 32


class SandboxService:
    """The async interface to a sandbox. It starts nothing until it is used. Its calls raise SandboxDown."""

    def __init__(self, settings: Sandbox, preload: Preload | None = None) -> None:
        """A remote sandbox ignores `preload`."""
        self._settings = settings
        self.blocking: BlockingSandbox = (
            RemoteSandbox(settings) if settings.url else LocalSandbox(settings, preload)
        )
        default = _REMOTE_CONCURRENCY if settings.url else machine.count_cpus()
        self._threads = ThreadPoolExecutor(settings.concurrency or default, "sandbox")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.blocking.close()

    async def call(self, work: Callable[..., T], *arguments: object) -> T:
        """Run `work(sandbox, *arguments)` in one of the sandbox's threads."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, work, self.blocking, *arguments)

    async def run(self, code: str, stdin: str = "", *, eager: bool = False) -> ProgramResult:
        result: ProgramResult = await self.call(lambda sandbox: sandbox.run(code, stdin, eager=eager))
        return result

    def require(self) -> str:
        """Run a test program, and raise BadInput if that fails. Returns the sandbox's description."""
        try:
            result = self.blocking.run("print(int(input()) * 7)", "6")
        except SandboxDown as error:
            if self._settings.url:
                raise BadInput("sandbox.url", str(error), "Start the server, or fix the address.") from None
            raise BadInput(
                "sandbox",
                f"a model's code cannot be isolated on this machine ({error})",
                "It needs Linux 5.13 or later with Landlock on, and libseccomp. Or set sandbox.url, or "
                "on a machine that you can lose, sandbox.isolation = false.",
            ) from None
        if result.stdout.strip() != "42":
            cause = f"a trivial program failed: {result.failure or 'it printed something else'}"
            raise BadInput("sandbox", cause, "Raise its limits.")
        return self.blocking.name
