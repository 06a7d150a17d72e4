"""The driver's process, which `launch.py` starts.

Once started, the driver needs nothing from the daemon, and reports everything through its journal.
"""

import asyncio
import gc
import os
import signal
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import rlctl
from rlctl.config.recipe import Recipe
from rlctl.engine.common import faults
from rlctl.engine.driver.command_watch import end_with_command
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.driver.replacement import TrainerReplacement
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.agents.processes import AgentProcesses
from rlctl.engine.rollout.tools.toolbox import Toolbox
from rlctl.engine.workers.heartbeat import Heartbeat
from rlctl.engine.workers.pools import Pool
from rlctl.engine.workers.ray_placement import start_workers
from rlctl.run import edits, events
from rlctl.run.folder import RunFolder
from rlctl.run.journal import Journal
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.files import is_disk_full
from rlctl.system.processes import DISK_FULL, LOCK_DESCRIPTOR
from rlctl.system.remote.variables import credentials_withheld

# A step's turns all live until it ends, and a collection walks through each of their lists of tokens.
_OBJECTS_PER_COLLECTION = 50_000


async def drive(folder: RunFolder, attempt: int, recorder: Recorder) -> events.Ended:
    plan = Plan.read(folder.plan)
    if plan.serving:
        end_with_command(folder, recorder)

    def with_all_edits() -> Recipe:
        return edits.recipe_with(plan, edits.RequestedEdits.read(folder.requested_edits).edits)

    recipe = with_all_edits()
    heartbeat = Heartbeat(folder.heartbeat(attempt), recipe.recovery.hang_minutes)
    heartbeat.beat()
    for note in plan.notes:
        recorder.log(f"note: {note}")
    for name in ("torch", "transformers"):
        now = version(name)
        if now != plan.versions[name]:
            recorder.log(f"{name} is {now}, and was {plan.versions[name]}: results may differ", "warning")
    recorder.log(f"attempt {attempt}: starting the workers")

    def announce() -> None:
        driver = events.Worker("driver", socket.gethostname(), os.getpid())
        code = f"{rlctl.__version__}+{Path(rlctl.__file__).parents[1].name}"
        recorder.write(events.Started([driver, *trainers.processes], code))

    def report_pool_loss(loss: faults.Fault | None) -> None:
        if loss:
            recorder.log(f"{loss}; it is being replaced", "warning")
        else:
            announce()

    trainers = start_workers(folder, attempt, plan, recipe, heartbeat)

    # These import torch, which the driver does only now, while the workers do the same.
    from rlctl.engine.driver.loop import TrainingLoop
    from rlctl.engine.workers.run_workers import RunWorkers

    pools = {
        name: Pool(group, report_pool_loss, recipe.ranks_per_replica(name))
        for name, group in trainers.pools.items()
    }
    workers = RunWorkers(trainers, pools)
    if plan.serving:
        from rlctl.engine.driver.model_server import ModelServer

        server = ModelServer(folder, attempt, plan, workers, recorder, heartbeat.beat)
        return await server.run(trainers.wait_started(), announce)
    reward_log, tool_log = folder.output(attempt, "reward"), folder.output(attempt, "tool")
    async with (
        RewardPool(recipe, folder.code, reward_log, workers.reward) as rewards,
        Toolbox(recipe, folder.code, rewards.sandbox, tool_log, recorder.redact) as tools,
        AgentProcesses(recipe, folder.code, folder.output(attempt, "agent"), recorder.redact) as agents,
    ):
        terminated = asyncio.Event()
        loss = ""
        replacement = TrainerReplacement(trainers, folder.checkpoints)
        while True:
            loop = TrainingLoop(folder, plan, workers, rewards, tools, agents, recorder, heartbeat.beat)
            await loop.prepare(asyncio.ensure_future(trainers.wait_started()), loss)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
            announce()
            try:
                end = await loop.run(lambda: terminated.is_set() or folder.pause_request(attempt).exists())
                break
            except faults.WorkerDied as death:
                if loop.guard_has_halted or not replacement.is_possible(with_all_edits().recovery):
                    raise
                recorder.log(f"{death}; the trainers are being replaced", "warning")
                loss = str(death)
            await replacement.replace()
    if end.cause == "requested" and terminated.is_set():
        return events.Ended("queued", "the driver got SIGTERM, and saved a checkpoint", cause="preempted")
    return end


def main() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    folder, attempt = RunFolder(Path(sys.argv[1])), int(sys.argv[2])
    os.set_inheritable(int(os.environ.pop(LOCK_DESCRIPTOR)), False)
    try:
        redact = Environment.read(folder.environment).redact
        recorder = Recorder(Journal(folder.journal(attempt)), redact, folder.metric_names)
        try:
            recipe = Plan.read(folder.plan).recipe
            with (
                credentials_withheld(recipe.store_schemes, recipe.named_secrets),
                recorder.relaying(folder.attempt(attempt)),
            ):
                end = asyncio.run(drive(folder, attempt, recorder))
        except Exception as error:
            end = faults.ending(error)
        recorder.end(end)
    except OSError as error:
        if not is_disk_full(error):
            raise
        os._exit(DISK_FULL)
    os._exit(0)  # Ray's own shutdown can wait on a stuck worker; the daemon ends what is left


if __name__ == "__main__":
    main()
