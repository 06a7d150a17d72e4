"""Running the engine in the test's own process, with no daemon and no Ray."""

import asyncio
import itertools
import json
import shutil
from dataclasses import dataclass
from functools import partial
from unittest import mock

import msgspec
import pytest
import torch
from safetensors import safe_open

from rlctl.config.load import recipe_file
from rlctl.config.placement import place
from rlctl.config.validate.notes import recipe_notes
from rlctl.engine.common import faults
from rlctl.engine.driver.loop import TrainingLoop
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.jobs.check import check
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.agents.processes import AgentProcesses
from rlctl.engine.rollout.tools.toolbox import Toolbox
from rlctl.engine.workers.group import TrainerGroup
from rlctl.engine.workers.pools import Pool
from rlctl.engine.workers.roles import open_role, open_worker
from rlctl.engine.workers.run_workers import RunWorkers
from rlctl.engine.workers.train_worker import TrainWorker
from rlctl.errors import RlctlError
from rlctl.run import code, events, journal
from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system import resources
from tests.support import pure_rewards

ACCELERATORS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
_numbers = itertools.count()
_SAVE_SECONDS = 0.01  # about what a tiny checkpoint takes


def stage(recipe_path, *overrides, into=None):
    """Check a recipe as `submit` does, and return its run folder."""
    loaded = recipe_file.load(str(recipe_path), overrides)
    recipe, demand = place(loaded, [resources.Slots(cpus=1, gpus=torch.cuda.device_count())])
    folder = RunFolder(into or recipe_path.parent / f"run-{next(_numbers)}")
    folder.root.mkdir()
    code.unpack(code.collect([recipe.model_dump()]), recipe.model_dump(), folder.code)
    with pure_rewards.in_this_process():
        check(recipe, demand, folder, recipe_notes(loaded))
    return folder


def copy_of(folder):
    """Another run folder with the same plan and checkpoints, beside the first."""
    return RunFolder(shutil.copytree(folder.root, folder.root.parent / f"run-{next(_numbers)}"))


def plan_of(recipe_path, *overrides):
    return Plan.read(stage(recipe_path, *overrides).plan)


def loaded_worker(folder, **tuning):
    worker = TrainWorker(Plan.read(folder.plan), 0, None)
    worker.load_models(msgspec.structs.replace(worker.tune(), **tuning))
    return worker


def sample_all(worker, requests):
    completions = worker.sample(dict(enumerate(requests)), [])
    while len(completions) < len(requests):
        completions |= worker.sample({}, [])
    return [completions[index] for index in range(len(requests))]


def run_call(worker, call):
    return call.run([worker, *worker.parts])


class LocalGroup(TrainerGroup):
    size, devices = 1, ("",)

    def __init__(self, worker, before_call=None):
        self.worker, self.before_call = worker, before_call

    async def send(self, rank, call):
        await asyncio.sleep(0)
        if self.before_call:
            self.before_call(call.name, *call.args)
        return run_call(self.worker, call)


class LocalPool:
    def __init__(self, open_one, size, before_call=None):
        self.open, self.size, self.before_call = open_one, size, before_call
        self.workers = [open_one(rank) for rank in range(size)]

    async def send(self, rank, call):
        await asyncio.sleep(0)
        if self.before_call:
            self.before_call(rank, call.name, *call.args)
        return run_call(self.workers[rank], call)

    async def restart(self, rank):
        await asyncio.sleep(0)
        self.workers[rank] = self.open(rank)


@dataclass
class Result:
    folder: RunFolder
    end: events.Ended
    events: list

    @property
    def state(self):
        return self.end.state

    def of_kind(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def metrics(self):
        steps = {}
        for event in self.events:
            if isinstance(event, events.Metrics):
                steps.setdefault(event.step, {}).update(event.values)
        return steps

    @property
    def log(self):
        return "\n".join(event.text for event in self.events if isinstance(event, events.Log))

    def samples(self, step, eval=False):
        batches = (event.samples for event in self.events if isinstance(event, events.Samples))
        return [one for batch in batches for one in batch if (one.step, one.eval) == (step, eval)]

    def tensors(self, step, kind="weight"):
        return read_checkpoint(self.folder.root, step, kind)


def read_checkpoint(run_folder, step, kind="weight"):
    path = CheckpointFolder(RunFolder(run_folder).checkpoints).path(step)
    file, prefix = ("weights", "") if kind == "weight" else ("optimizer", f"{kind}/")
    shares = [safe_open(share, "pt") for share in sorted(path.glob(f"{file}-*.safetensors"))]
    first_rows = [json.loads((share.metadata() or {}).get("first_rows", "{}")) for share in shares]
    tensors = {}
    for name in shares[0].keys():  # noqa: SIM118
        if name.startswith(prefix):
            order = sorted(range(len(shares)), key=lambda rank: first_rows[rank].get(name, 0))
            parts = [shares[rank].get_tensor(name) for rank in order]
            tensors[name.removeprefix(prefix)] = torch.cat(parts) if parts[0].dim() else parts[0]
    return tensors


class Crash(Exception):
    pass


def attempt(
    folder, pause_after=None, after_step=None, before_call=None, before_pool_call=None, may_fail=False
):
    """One attempt, from the folder's newest checkpoint. The first two options count this attempt's steps.

    An error that fails the run is raised, unless `may_fail`.
    """
    plan, path, steps = Plan.read(folder.plan), folder.root / f"journal-{next(_numbers)}", itertools.count(1)
    record = Recorder(written := journal.Journal(path), str, folder.metric_names)

    def pause_wanted():
        step = next(steps)
        if after_step:
            after_step(step)
        return step == pause_after

    async def drive():
        trainers = LocalGroup(open_worker(plan, "trainer", 0, None, {}), before_call)
        recipe, pools = plan.recipe, {}
        for name, settings in recipe.pools.items():
            open_one = partial(open_role, plan, name, folder=folder, attempt=1, teachers={})
            pool = LocalPool(open_one, settings.devices_per_node or 1, before_pool_call)
            pools[name] = Pool(
                pool, lambda loss: loss and record.log(f"replaced: {loss}"), recipe.ranks_per_replica(name)
            )
        workers = RunWorkers(trainers, pools)
        async with (
            RewardPool(recipe, folder.code, models=workers.reward) as rewards,
            Toolbox(recipe, folder.code, rewards.sandbox) as tools,
            AgentProcesses(recipe, folder.code) as agents,
        ):
            loop = TrainingLoop(folder, plan, workers, rewards, tools, agents, record, str)
            await loop.prepare(asyncio.create_task(asyncio.sleep(0)))
            return await loop.run(pause_wanted)

    try:
        with (
            pure_rewards.in_this_process(),
            mock.patch("rlctl.engine.driver.checkpoint_manager._POLL_SECONDS", _SAVE_SECONDS),
        ):
            end = asyncio.run(drive())
    except (Crash, faults.Fault) as error:
        end = faults.ending(error)
    except RlctlError as error:
        if not may_fail:
            raise
        end = faults.ending(error)
    finally:
        record.sync()
        written.close()
    return Result(folder, end, [entry.event for entry in journal.read(path)])


def crash(folder, after):
    """An attempt that breaks off after a number of steps, before that step's checkpoint."""

    def after_step(step):
        if step == after:
            raise Crash

    return attempt(folder, after_step=after_step)


def run(recipe_path, *overrides, may_fail=False):
    return attempt(stage(recipe_path, *overrides), may_fail=may_fail)
