"""Made-up runs that have trackers, and reading back what those were given."""

import json
import sys

import msgspec
import psutil
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from rlctl.config.schema.tracking import Tracking
from rlctl.rpc import protocol
from rlctl.system.environment import Environment
from tests.support.wandb_server import KEY


def queue(stage, plan, id, python_path="", interpreter=sys.executable, **tracking):
    """Every run's W&B server is on loopback: by default, at a port that nothing can listen on."""
    table = Tracking(**{"wandb_url": "http://127.0.0.1:0"} | tracking).model_dump()
    folder = stage.queue(id, name="tracked", recipe_table=plan.recipe_table | {"tracking": table})
    environment = Environment.capture({"PYTHONPATH": python_path}, ["WANDB_API_KEY"], {"WANDB_API_KEY": KEY})
    msgspec.structs.replace(environment, interpreter=str(interpreter)).write(folder.environment)
    return folder


class Board:
    """TensorBoard's own reader, which keeps what it has read, as a TensorBoard that is left open does."""

    def __init__(self, folder):
        self._folder, self._reader = folder, EventAccumulator(str(folder), {"tensors": 0})

    def points(self):
        if not self._folder.exists():
            return []
        tags = self._reader.Reload().Tags()["tensors"]
        points = [(tag, event) for tag in tags for event in self._reader.Tensors(tag)]
        return sorted((event.step, tag, event.tensor_proto.float_val[0]) for tag, event in points)

    def shows(self, steps):
        """Exactly these, as far as 32 bits go, and none twice."""
        wanted = sorted((step["step"], name, step[name]) for step in steps for name in step if name != "step")
        return self.points() == [(*at, pytest.approx(value, nan_ok=True)) for *at, value in wanted]


def same(steps, others):
    """Where NaN equals NaN."""

    def as_text(steps):
        return json.dumps([{name: float(step[name]) for name in sorted(step)} for step in steps])

    return as_text(steps) == as_text(others)


def warnings(rlctl, id):
    return [record.event.text for record in rlctl.ask(protocol.FindLogs(id, level="warning")).records]


def tracker_processes(rlctl):
    return [process for process in rlctl.processes() if _is_tracker(process)]


def _is_tracker(process):
    try:
        return bool(
            {"rlctl.trackers", "wandb-core"} & {word.rpartition("/")[2] for word in process.cmdline()}
        )
    except psutil.Error:
        return False
