"""One running server, and the requests to it. A request that fails says whether the server is lost."""

import asyncio
import os
import re
import sys
import tempfile
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec

from rlctl.engine.common.faults import Fault
from rlctl.engine.inference.servers.backend import Launch, ServerBackend
from rlctl.engine.inference.servers.process import ServerProcess, end_leftovers
from rlctl.engine.inference.servers.sglang import Sglang
from rlctl.engine.inference.servers.vllm import Vllm
from rlctl.errors import RlctlError, describe

T = TypeVar("T")
DIALECTS: dict[str, type[ServerBackend]] = {"vllm": Vllm, "sglang": Sglang}
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_SECONDS_TO_NOTICE = 3.0  # that one of its workers has died
# The end of the first traceback, with pydantic's reason if it has one; or what argparse says.
_COMPLAINT = re.compile(
    r"Traceback \(most recent call last\)[\s\S]*?\b(\w*(?:Error|Exception): .*)(?:\n.*?(, .*?) \[type=)?"
    r"|: error: (.*)"
)


class Server:
    """Make it within the event loop that will use it."""

    def __init__(self, launch_in: Callable[[Path], Launch], variables: dict[str, str], log: Path) -> None:
        end_leftovers(log)
        # A socket's path must be short, as Ray's folder is.
        launch = launch_in(Path(tempfile.mkdtemp(prefix="server-", dir=os.environ.get("RAY_TMPDIR"))))
        self.name, self._log = launch.settings.engine, log
        self.dialect = DIALECTS[self.name](launch, self._send)
        python = launch.settings.python or sys.executable
        whole = os.environ | variables | _PRIVATE | self.dialect.variables()
        for name, first in (
            ("PYTHONPATH", Path(__file__).with_name("inside")),
            ("PATH", Path(python).parent),
        ):
            whole[name] = os.pathsep.join(filter(None, [str(first), whole.get(name)]))
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"):
            if "expandable_segments" in whole.get(name, ""):  # neither kind can sleep with those
                del whole[name]
        self._process = ServerProcess([python, "-P", *self.dialect.command()], whole, launch.folder, log)
        self.pid, address = self._process.pid, self.dialect.address
        options: dict[str, Any] = {"limit": 0, "force_close": True}  # it may just have closed an idle one
        self._session = aiohttp.ClientSession(
            f"http://127.0.0.1:{address}" if isinstance(address, int) else "http://localhost",
            connector=aiohttp.TCPConnector(**options)
            if isinstance(address, int)
            else aiohttp.UnixConnector(str(address), **options),
            timeout=aiohttp.ClientTimeout(),
        )

    async def started(self) -> bool:
        """Waits until it answers. False if its port was taken in the meantime."""
        while (status := self._process.status()) is None:
            if await self._is_healthy():
                self._process.well_until = self._process.logged()
                return True
            await asyncio.sleep(0.25)
        await self.end()
        if "address already in use" in self._process.last_words().lower():
            return False
        if not (complaint := self._complaint()) and status < 0:
            raise self._lost(f"signal {-status} ended it")
        raise RlctlError(
            self.name,
            f"it did not start ({complaint or f'exit status {status}'})",
            f"See {self._log}. Its arguments come from engine_args, memory_share and tensor_parallel.",
        )

    async def watching(self, work: Coroutine[Any, Any, T]) -> T:
        """Whatever goes wrong with a server that is dying is its loss, and nobody's error."""
        task = asyncio.ensure_future(work)
        while not (await asyncio.wait([task], timeout=1))[0]:
            self._require_alive()
        if (error := task.exception()) and not isinstance(error, Fault):
            await asyncio.sleep(_SECONDS_TO_NOTICE)
            self._require_alive()
            if not await self._is_healthy():
                raise self._lost(describe(error)[:300])
        self._require_alive()
        return task.result()

    def _require_alive(self) -> None:
        if (status := self._process.status()) is not None:
            raise self._lost(f"signal {-status} ended it" if status < 0 else f"exit status {status}")

    async def end(self) -> None:
        await self._session.close()
        self._process.end()

    def _complaint(self) -> str:
        found = _COMPLAINT.search(self._process.last_words())
        return "".join(found.groups(""))[:500] if found else ""

    def _lost(self, how: str) -> Fault:
        said = f", and said {complaint}" if (complaint := self._complaint()) else ""
        return Fault(self.name, f"its server was lost ({how}){said}", "lost_worker")

    async def _is_healthy(self) -> bool:
        try:
            async with asyncio.timeout(10), self._session.get("/health") as response:
                return response.ok
        except (aiohttp.ClientError, OSError):
            return False

    async def _send(self, route: str, body: object = None, key: str = "") -> Any:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        logged = self._process.logged()
        try:
            async with self._session.request(method, route, data=data, headers=headers) as response:
                answer = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost(describe(error)[:200]) from None
        if response.ok:
            self._process.well_until = max(self._process.well_until, logged)
            return msgspec.json.decode(answer) if response.content_type.endswith("json") else answer.decode()
        said = f"{route} answered {response.status}: {answer.decode(errors='replace')[:500]}"
        raise RlctlError(self.name, said, f"See {self._log}.")
