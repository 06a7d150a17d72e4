"""Running the engine in the test's own process, with no daemon and no Ray."""

import asyncio
import itertools
from dataclasses import dataclass

import msgspec
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader, load

from rlctl import events, journal, machine, recipe_file
from rlctl.engine.checkpoints import CheckpointFolder
from rlctl.engine.jobs.check import check
from rlctl.engine.loop import Loop
from rlctl.engine.recorder import Recorder
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.worker import Worker
from rlctl.paths import RunFolder
from rlctl.plan import Plan
from rlctl.recipe import Recipe
from rlctl.recipe_messages import idle_values

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
_numbers = itertools.count()


def lay_out(recipe_path, *overrides):
    """Check a recipe as `submit` does, and return its run folder."""
    loaded = recipe_file.load(str(recipe_path), overrides)
    recipe, demand = machine.place(loaded, machine.Slots(cpus=1, gpus=torch.cuda.device_count()))
    folder = RunFolder(recipe_path.parent / f"run-{next(_numbers)}")
    folder.root.mkdir()
    check(recipe, demand, idle_values(loaded), folder, weights=True)
    return folder


def plan_of(recipe_path, *overrides):
    return Plan.read(lay_out(recipe_path, *overrides).plan)


def loaded_worker(folder, **tuning):
    worker = Worker(Plan.read(folder.plan), 0, None)
    worker.load_models(msgspec.structs.replace(worker.tune(), **tuning))
    return worker


def sample_all(worker, requests):
    replies = worker.sample(dict(enumerate(requests)), [])
    while len(replies) < len(requests):
        replies |= worker.sample({}, [])
    return [replies[index] for index in range(len(requests))]


class LocalGroup:
    size = 1

    def __init__(self, worker):
        self.worker = worker

    async def call(self, rank, method, *arguments):
        await asyncio.sleep(0)
        return getattr(self.worker, method)(*arguments)


@dataclass
class Result:
    folder: RunFolder
    state: str
    events: list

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
    entries = FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(entry.size) for name, entry in entries.items() if name.startswith(f"{kind}/")
    }
    load(tensors, checkpoint_id=path, no_dist=True)
    return {name.removeprefix(f"{kind}/"): tensor for name, tensor in tensors.items()}


def attempt(folder, pause_after=None):
    """One attempt, from the folder's newest checkpoint. `pause_after` counts this attempt's steps."""
    plan, path, steps = Plan.read(folder.plan), folder.root / f"journal-{next(_numbers)}", itertools.count(1)
    written = journal.Journal(path)

    async def drive():
        async with RewardPool(Recipe.model_validate(plan.recipe), folder.code) as rewards:
            loop = Loop(folder, plan, LocalGroup(Worker(plan, 0, None)), rewards, Recorder(written, str))
            await loop.prepare()
            return await loop.run(lambda: next(steps) == pause_after)

    try:
        state = asyncio.run(drive())
    finally:
        written.close()
    return Result(folder, state, [entry.event for entry in journal.read(path)])


def run(recipe_path, *overrides):
    return attempt(lay_out(recipe_path, *overrides))
