"""The driver with hundreds of episodes at once: delivering their turns, and forking their environments."""

import asyncio
from contextlib import closing

import psutil

from rlctl.config.schema.sampling import Sampling
from rlctl.config.schema.tool import EnvironmentTool
from rlctl.engine.common.trajectory import Key, Request
from rlctl.engine.rollout.dispatch import Dispatcher
from rlctl.engine.rollout.tools import sessions
from rlctl.engine.workers.group import WorkerGroup

ENVIRONMENT = """
import os

class Environment:
    def reset(self, ground_truth, extra_info, seed):
        return f"{os.getppid()} {seed}"

    def step(self, action): ...
"""


class EchoingWorker(WorkerGroup):
    """Ends every request within its call, with the request's key in place of a completion."""

    size = 1

    def __init__(self):
        self.batch_sizes = []

    async def send(self, rank, call):
        await asyncio.sleep(0)
        self.batch_sizes.append(len(call.args[0]))
        return {id: request.key for id, request in call.args[0].items()}


async def test_the_worker_gets_next_turns_before_the_driver_has_handled_all_that_ended_together():
    worker = EchoingWorker()
    dispatcher = Dispatcher(worker)

    async def play(episode):
        for turn in range(2):
            key = Key(1, "train", 1, sample=episode, turn=turn)
            assert await dispatcher.sample(Request(key, [1], 1, Sampling())) == key

    await asyncio.gather(*map(play, range(200)))
    first, second, *_ = worker.batch_sizes
    assert (first, sum(worker.batch_sizes)) == (200, 400) and second < 50


async def test_episodes_that_find_their_host_dead_all_fork_from_one_new_host(tmp_path, monkeypatch):
    (path := tmp_path / "world.py").write_text(ENVIRONMENT)
    monkeypatch.setattr(sessions, "copy_of", lambda *_: path)
    settings = EnvironmentTool.model_construct(type="environment", path=str(path))
    host = sessions.ToolHost("tool.0", settings, tmp_path / "a/b", None, max_forks=100)

    async def reset(seed):
        with closing(sessions.Session(host)) as session:
            (message,) = await session.ask("reset", None, None, seed)
            return tuple(map(int, message["content"].split()))

    await host.start()
    try:
        first_host, _ = await reset(0)
        psutil.Process(first_host).kill()
        hosts, seeds = zip(*await asyncio.gather(*map(reset, range(100))), strict=True)
    finally:
        await host.stop()
    assert seeds == tuple(range(100))
    assert len(set(hosts)) == 1 and first_host not in hosts
