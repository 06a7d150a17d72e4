"""The driver's process: `python -m rlctl.engine.driver FOLDER ATTEMPT LOCK_DESCRIPTOR`.

It needs nothing from the daemon once started, and says all that it has to say in the journal.
"""

import asyncio
import os
import socket
import sys
import traceback
from pathlib import Path

from rlctl import events
from rlctl.engine.ray_group import RayGroup
from rlctl.engine.recorder import Recorder
from rlctl.engine.rewards.pool import RewardPool
from rlctl.environment import Environment
from rlctl.errors import RlctlError, describe
from rlctl.journal import Journal
from rlctl.paths import RunFolder
from rlctl.plan import Plan
from rlctl.recipe import Recipe


async def drive(folder: RunFolder, attempt: int, record: Recorder) -> events.State:
    plan = Plan.read(folder.plan)
    for note in plan.notes:
        record.log(f"note: {note}")
    record.log(f"attempt {attempt}: starting the workers")
    workers = RayGroup(folder, attempt, plan)

    from rlctl.engine.loop import Loop  # this brings in torch, while the workers do the same

    async with RewardPool(
        Recipe.model_validate(plan.recipe), folder.code, folder.output(attempt, "reward")
    ) as rewards:
        loop = Loop(folder, plan, workers, rewards, record)
        trainers = await workers.started()
        await loop.prepare()
        record.write(events.Started([events.Worker("driver", socket.gethostname(), os.getpid()), *trainers]))
        return await loop.run(folder.pause_request(attempt).exists)


def main() -> None:
    folder, attempt = RunFolder(Path(sys.argv[1])), int(sys.argv[2])
    os.set_inheritable(int(sys.argv[3]), False)
    record = Recorder(Journal(folder.journal(attempt)), Environment.read(folder.environment).redact)
    try:
        with record.relaying(folder.attempt(attempt)):
            state = asyncio.run(drive(folder, attempt, record))
        record.end(state)
    except RlctlError as error:
        record.end("failed", str(error), "".join(getattr(error, "__notes__", [])).strip())
    except Exception as error:
        record.end("failed", describe(error), traceback.format_exc())
    os._exit(0)  # Ray's own shutdown can wait on a stuck worker; the daemon ends what is left


if __name__ == "__main__":
    main()
