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
from rlctl.engine.inference.servers.backend import ServerBackend
from rlctl.engine.inference.servers.config import ServerConfig
from rlctl.engine.inference.servers.process import ServerProcess, end_leftovers
from rlctl.engine.inference.servers.sglang import Sglang
from rlctl.engine.inference.servers.vllm import Vllm
from rlctl.errors import RlctlError, describe

T = TypeVar("T")
BACKENDS: dict[str, type[ServerBackend]] = {"vllm": Vllm, "sglang": Sglang}
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_SECONDS_TO_NOTICE = 3.0  # for the server to notice that one of its workers has died
# The end of the first traceback, with pydantic's reason if it has one; or what argparse says.
_ERROR_MESSAGE = re.compile(
    r"Traceback \(most recent call last\)[\s\S]*?\b(\w*(?:Error|Exception): .*)(?:\n.*?(, .*?) \[type=)?"
    r"|: error: (.*)"
)


def _environment(backend: ServerBackend, python: str) -> dict[str, str]:
    variables = os.environ | {"OMP_NUM_THREADS": str(backend.config.threads)} | _PRIVATE | backend.variables()
    search_paths = {"PYTHONPATH": Path(__file__).with_name("inside"), "PATH": Path(python).parent}
    for name, first in search_paths.items():
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"):
        if "expandable_segments" in variables.get(name, ""):  # neither engine can sleep with those
            del variables[name]
    return variables


async def start_server(configure: Callable[[Path], ServerConfig], log: Path) -> "Server":
    """Start a server in the event loop that will use it. `configure` is given the server's private folder."""
    while True:
        end_leftovers(log)
        # A socket's path must be short, as Ray's folder is.
        folder = Path(tempfile.mkdtemp(prefix="server-", dir=os.environ.get("RAY_TMPDIR")))
        server = Server(configure(folder), log)
        if await server.wait_started():
            return server


class Server:
    def __init__(self, config: ServerConfig, log: Path) -> None:
        self.name = config.settings.engine
        self.backend = BACKENDS[self.name](config, self._send)
        self._log = log
        python = config.settings.python or sys.executable
        variables = _environment(self.backend, python)
        self._process = ServerProcess([python, "-P", *self.backend.command()], variables, config.folder, log)
        self.pid = self._process.pid
        address = self.backend.address
        options: dict[str, Any] = {"limit": 0, "force_close": True}  # an idle connection may be closed
        connector: aiohttp.BaseConnector
        if isinstance(address, int):
            url, connector = f"http://127.0.0.1:{address}", aiohttp.TCPConnector(**options)
        else:
            url, connector = "http://localhost", aiohttp.UnixConnector(str(address), **options)
        self._session = aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout())

    async def wait_started(self) -> bool:
        """Wait until the server answers. Returns False if its port was taken in the meantime."""
        while self._process.status() is None:
            if await self._is_healthy():
                self._process.healthy_until = self._process.log_size()
                return True
            await asyncio.sleep(0.25)
        status = self._process.status() or 0
        await self.shut_down()
        if "address already in use" in self._process.failure_output().lower():
            return False
        message = self._logged_error()
        if not message and status < 0:
            raise self._lost(f"signal {-status} ended it")
        raise RlctlError(
            self.name,
            f"it did not start ({message or f'exit status {status}'})",
            f"See {self._log}. Its arguments come from engine_args, memory_share and tensor_parallel.",
        )

    async def supervise(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work on the server. If the server is dying, any failure is reported as a lost worker."""
        task = asyncio.ensure_future(work)
        while not (await asyncio.wait([task], timeout=1))[0]:
            self._require_alive()
        error = task.exception()
        if error and not isinstance(error, Fault):
            await asyncio.sleep(_SECONDS_TO_NOTICE)
            self._require_alive()
            if not await self._is_healthy():
                raise self._lost(describe(error)[:300])
        self._require_alive()
        return task.result()

    def _require_alive(self) -> None:
        if (status := self._process.status()) is not None:
            raise self._lost(f"signal {-status} ended it" if status < 0 else f"exit status {status}")

    async def shut_down(self) -> None:
        await self._session.close()
        self._process.end()

    def _logged_error(self) -> str:
        match = _ERROR_MESSAGE.search(self._process.failure_output())
        return "".join(match.groups(""))[:500] if match else ""

    def _lost(self, how: str) -> Fault:
        cause = f"its server was lost ({how})"
        if message := self._logged_error():
            cause += f", and said {message}"
        return Fault(self.name, cause, "lost_worker")

    async def _is_healthy(self) -> bool:
        try:
            async with asyncio.timeout(10), self._session.get("/health") as response:
                return response.ok
        except (aiohttp.ClientError, OSError):
            return False

    async def _send(self, route: str, body: object = None, key: str = "") -> Any:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        log_size = self._process.log_size()
        try:
            async with self._session.request(method, route, data=data, headers=headers) as response:
                content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost(describe(error)[:200]) from None
        if response.ok:
            self._process.healthy_until = max(self._process.healthy_until, log_size)
            is_json = response.content_type.endswith("json")
            return msgspec.json.decode(content) if is_json else content.decode()
        cause = f"{route} answered {response.status}: {content.decode(errors='replace')[:500]}"
        raise RlctlError(self.name, cause, f"See {self._log}.")
