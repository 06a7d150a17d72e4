"""Metrics reach TensorBoard and Weights & Biases: each step once, whatever is killed or down."""

import asyncio
import contextlib
import math
import os
import subprocess
import sys
import threading

import psutil
import pytest

import rlctl as package
from benchmarks.stage import Driver, Stage
from rlctl.client import submission
from rlctl.config.load import recipe_file
from rlctl.config.schema.tracking import Tracking
from rlctl.config.validate.notes import recipe_notes
from rlctl.daemon.hooks import trackers
from rlctl.daemon.store.queries import Queries
from rlctl.rpc.protocol import GetEvents, Queueing
from rlctl.run.events import Ended, Metrics, Progress, Rewind, Started
from rlctl.system.paths import Home
from rlctl.trackers.to_tensorboard import TensorBoardTracker
from tests.support import tracked
from tests.support.cli import is_gone, until
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused
from tests.support.standins import Daemon
from tests.support.tracked import Board, same, tracker_processes, warnings
from tests.support.wandb_server import KEY, WandbServer

BEGIN = [Started([]), Rewind(0)]
STEPS = [
    {"step": 0, "eval/reward": 0.1},
    {"step": 1, "loss": -1.5, "time/step": 2.0},
    {"step": 2, "loss": math.nan, "time/step": 2.0, "eval/reward": 0.3, "time/checkpoint": 0.5},
    {"step": 3, "loss": -math.inf, "time/step": 2.0, "a/new one": 1e-9},
]


def metric_events(steps):
    """An event for each metric, as when an evaluation and a checkpoint add to a step."""
    return [Metrics(step["step"], {name: step[name]}) for step in steps for name in step if name != "step"]


@pytest.fixture
def daemons():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def server():
    yield (started := WandbServer())
    started.close()


def test_trackers_and_a_stream_keep_up_through_kills_and_a_rewind(
    cold_rlctl, daemons, plan, server, tmp_path, monkeypatch
):
    rlctl, id, stage = cold_rlctl, "a0000001", Stage(cold_rlctl.home, plan)
    settings = {"wandb_project": "sums", "wandb_entity": "team-a", "wandb_url": server.url}
    path = rlctl.environment["PYTHONPATH"]
    folder = tracked.queue(stage, plan, id, path, tensorboard=str(tmp_path / "boards"), **settings)
    so_far = [*BEGIN, *metric_events(STEPS[:2]), Metrics(2, {"loss": math.nan})]
    driver = Driver(folder, stage.attempt(id, so_far, end=None))
    stage.store.db.close()
    board, streamed = Board(tmp_path / "boards" / f"tracked-{id}"), []

    def write(*events):
        for event in events:
            driver.write(event)

    daemon = daemons.enter_context(Daemon(rlctl, adopting=True))
    daemon.listed(id)
    monkeypatch.setenv("RLCTL_HOME", str(rlctl.home.root))
    monkeypatch.delenv("RLCTL_KEY", raising=False)
    stream = package.Run("tracked").metrics(follow=True)
    (reader := threading.Thread(target=lambda: [*map(streamed.append, stream)], daemon=True)).start()
    until(lambda: board.shows(STEPS[:2]) and same(streamed, STEPS[:2]))  # step 2 is not whole
    until((folder.root / "trackers" / "wandb.json").exists)  # wandb has them too, and uploads every 15 s

    for process in tracker_processes(rlctl):
        if "rlctl.trackers" in process.cmdline():
            process.kill()
    write(*metric_events(STEPS[2:3]), Progress(3, False, "sample", 1, 0))
    until(lambda: board.shows(STEPS[:3]) and same(streamed, STEPS[:3]))
    assert_names(next(text for text in warnings(rlctl, id) if "tensorboard" in text), "signal 9")
    write(*metric_events(STEPS[3:]), Metrics(4, {"loss": 4.0}))
    until(lambda: board.shows(STEPS) and same(streamed, STEPS))

    daemon.process.kill()
    until(lambda: not tracker_processes(rlctl), pause=0.3)
    again = [{"step": 1, "loss": 7.0, "time/step": 3.0}]
    write(Rewind(1), *metric_events(again))
    driver.end()
    daemons.enter_context(Daemon(rlctl, adopting=True))
    reader.join(120)
    assert not reader.is_alive() and same(streamed, STEPS + again)

    history = STEPS[:1] + again
    until(lambda: server.runs.get(f"{id}-2", {}).get("exitcode") == 0 and board.shows(history))
    assert Board(tmp_path / "boards" / f"tracked-{id}").shows(history)
    assert same(server.history(f"{id}-2"), history)
    first, second = server.runs[id], server.runs[f"{id}-2"]
    assert first["tags"] == ["replaced"] and not second.get("tags")
    assert (second["displayName"], second["entity"], second["project"]) == ("tracked", "team-a", "sums")
    assert '"prompts_per_step":3' in second["config"] and server.url not in second["config"]
    assert server.keys - {""} == {f"api:{KEY}"}
    until(lambda: not tracker_processes(rlctl), pause=0.3)
    files = [file for file in rlctl.home.root.rglob("*") if file.is_file()]
    assert [file.name for file in files if KEY.encode() in file.read_bytes()] == ["environment.json"]
    assert "BLOCKED" not in rlctl.notes.read_text()


def test_trackers_that_were_down_catch_up_and_a_resumed_run_goes_on_in_them(
    cold_rlctl, plan, server, tmp_path
):
    rlctl, id, stage = cold_rlctl, "a0000001", Stage(cold_rlctl.home, plan)
    (boards := tmp_path / "boards").write_text("a file is in the way")
    settings = {"tensorboard": str(boards), "wandb_project": "sums", "wandb_url": server.url}
    tracked.queue(stage, plan, id, rlctl.environment["PYTHONPATH"], **settings)
    stage.attempt(id, [*BEGIN, *metric_events(STEPS[:3])], Ended("paused", cause="requested"))
    server.stream_status = 403
    rlctl("daemon", "start")
    until(lambda: len(warnings(rlctl, id)) == 2)
    not_written, not_taken = sorted(warnings(rlctl, id))
    assert_names(not_written, "tensorboard", "NotADirectoryError")
    assert_names(not_taken, "wandb", "ConnectionError")

    server.stream_status = 200
    boards.unlink()
    board = Board(boards / f"tracked-{id}")
    until(lambda: same(server.history(id), STEPS[:3]) and board.shows(STEPS[:3]))
    rlctl("daemon", "stop")
    assert not rlctl.processes()

    stage.attempt(
        id, [Started([]), Rewind(3), *metric_events(STEPS[3:])], Ended("failed", "a guard", cause="guard")
    )
    rlctl("daemon", "stop", "--all")  # which gives them time for the last steps
    assert not rlctl.processes()
    assert same(server.history(id), STEPS) and board.shows(STEPS)
    assert {name: run["exitcode"] for name, run in server.runs.items()} == {id: 1}


def test_offline_files_sync_later_and_rm_ends_a_tracker_that_waits(cold_rlctl, plan, server, tmp_path):
    rlctl, stage, silent = cold_rlctl, Stage(cold_rlctl.home, plan), WandbServer()
    path, silent.status = rlctl.environment["PYTHONPATH"], 503
    offline = tracked.queue(
        stage, plan, "a0000001", path, wandb_project="sums", wandb_url=server.url, wandb_offline=True
    )
    waiting = tracked.queue(stage, plan, "a0000002", path, wandb_project="sums", wandb_url=silent.url)
    for id in ("a0000001", "a0000002"):
        stage.attempt(id, [*BEGIN, *metric_events(STEPS)])
    rlctl("daemon", "start")
    until(lambda: silent.paths and stage.store.scalar("select sum(behind) from trackers") == 1)
    assert tracker_processes(rlctl)
    rlctl("rm", "a0000002")
    assert not tracker_processes(rlctl) and not waiting.root.exists()
    silent.close()

    assert server.paths == []
    (files,) = offline.root.glob("trackers/wandb/offline-run-*")
    variables = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY, "WANDB_ERROR_REPORTING": "false"}
    variables |= {"WANDB_X_DISABLE_MACHINE_INFO": "true", "WANDB_X_DISABLE_STATS": "true"}
    variables |= {"HOME": str(tmp_path), "PYTHONPATH": path}
    subprocess.run([sys.executable, "-m", "wandb", "sync", files], env=variables, cwd=tmp_path, check=True)
    assert same(server.history("a0000001"), STEPS)


def test_a_fork_has_a_board_of_its_own_that_begins_with_its_parents_steps(cold_rlctl, plan, tmp_path):
    stage, own = Stage(cold_rlctl.home, plan), [{"step": 2, "loss": 7.0}]
    for id in ("a0000001", "a0000002"):  # of one name, as runs of one recipe are
        tracked.queue(stage, plan, id, cold_rlctl.environment["PYTHONPATH"], tensorboard=str(tmp_path))
    stage.attempt("a0000001", [*BEGIN, *metric_events(STEPS)])
    stage.store.inherit_history("a0000002", "a0000001", 1)
    stage.attempt("a0000002", [Started([]), Rewind(2), *metric_events(own)])
    cold_rlctl("daemon", "start")
    until(lambda: not stage.store.scalar("select sum(behind) from trackers"))
    assert Board(tmp_path / "tracked-a0000001").shows(STEPS)
    assert Board(tmp_path / "tracked-a0000002").shows(STEPS[:2] + own)


async def test_a_tracker_that_hangs_is_ended_with_its_children_and_at_last_given_up(
    plan, tmp_path, monkeypatch
):
    (stuck := tmp_path / "python").write_text(
        f"#!/bin/sh\nsleep 600 &\necho $! >> {tmp_path}/children\nwait\n"
    )
    stuck.chmod(0o755)
    stage = Stage(home := Home(tmp_path / "home"), plan)
    tracked.queue(stage, plan, "a0000001", interpreter=stuck, tensorboard="unused", timeout_seconds=1.0)
    stage.attempt("a0000001", BEGIN)
    monkeypatch.setattr(trackers, "SPARE_SECONDS", 0)
    queries = Queries(stage.store.db)
    task = asyncio.create_task(trackers.TrackerSupervisor(stage.store, queries, home).supervise())

    async def logged(count):
        async with asyncio.timeout(60):
            while len(records := queries.events(GetEvents(kinds=["log"])).records) < count:
                await asyncio.sleep(0.05)
        return records[-1].event.text

    def is_behind():
        return stage.store.scalar("select behind from trackers")

    assert_names(await logged(1), "tensorboard", "1s")
    assert is_behind()
    monkeypatch.setattr(trackers, "GIVE_UP_SECONDS", 0)
    assert_names(await logged(2), "tensorboard", "1s")
    assert not is_behind()
    task.cancel()
    await asyncio.wait([task])
    children = list(map(int, (tmp_path / "children").read_text().split()))
    assert len(children) == 2
    assert all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in children)
    assert queries.run("a0000001").state == "succeeded"


def test_an_event_file_that_was_cut_anywhere_is_completed(plan, tmp_path):
    stage = Stage(Home(tmp_path / "home"), plan)
    stage.queue("a0000001", name="cut")
    files = TensorBoardTracker(Queries(stage.store.db).run("a0000001"), Tracking(tensorboard=str(tmp_path)))

    def complete():
        files.add(STEPS[files.open(1) :])
        files.close("succeeded")
        return next((tmp_path / "cut-a0000001").iterdir())

    whole = (path := complete()).read_bytes()
    assert Board(path.parent).shows(STEPS)
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        assert complete().read_bytes() == whole


HIDDEN = "import sys; sys.modules['wandb'] = sys.modules['tensorboard'] = None"
ONLINE = ["tracking.wandb_project=sums", "tracking.wandb_url=http://127.0.0.1:0"]


@pytest.mark.parametrize(
    ("overrides", "shell", "place", "value"),
    [
        (
            ["tracking.tensorboard=boards", "env.set.PYTHONPATH={}"],
            {},
            "tensorboard",
            "pip install tensorboard",
        ),
        ([*ONLINE, "env.set.PYTHONPATH={}"], {"WANDB_API_KEY": KEY}, "wandb_project", "pip install wandb"),
        (ONLINE, {}, "wandb_project", "WANDB_API_KEY"),
        (["tracking.tensorboard={}/recipe.toml/boards"], {}, "tensorboard", "recipe.toml"),
        (ONLINE[:1], {"WANDB_BASE_URL": "http://127.0.0.1:0"}, "wandb_url", "WANDB_BASE_URL"),
        ([*ONLINE, "env.set.WANDB_ENTITY=team-a"], {}, "wandb_entity", "WANDB_ENTITY"),
        (ONLINE, {"WANDB_MODE": "offline"}, "wandb_offline", "WANDB_MODE"),
        (["tracking.wandb_project=team/sums"], {}, "wandb_project", "team/sums"),
        (["tracking.wandb_url=http://me:word@127.0.0.1:0"], {}, "wandb_url", "https?://"),
    ],
)
def test_what_a_tracker_lacks_is_refused_by_the_check(
    model, tmp_path, monkeypatch, overrides, shell, place, value
):
    recipe = write_recipe(tmp_path, model)
    (tmp_path / "sitecustomize.py").write_text(HIDDEN)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "RLCTL_"))]:
        monkeypatch.delenv(name)
    for name, setting in (shell | {"RLCTL_HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, setting)
    with refused(f"tracking.{place}", value):
        submission.check(
            recipe_file.load(str(recipe), [override.format(tmp_path) for override in overrides]), Queueing()
        )


def test_a_setting_of_a_tracker_that_is_off_gets_a_note(model, tmp_path):
    recipe = recipe_file.load(str(write_recipe(tmp_path, model, tracking={"wandb_entity": "team-a"})))
    (note,) = recipe_notes(recipe)
    assert_names(note, "tracking.wandb_entity", "tracking.wandb_project")
