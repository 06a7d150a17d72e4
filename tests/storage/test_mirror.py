"""A mirror is whole after any fault, and a run that is restored from it equals a run that was left alone."""

import asyncio
import functools
import itertools
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from rlctl.client.staging import new_id
from rlctl.config.layout_keys import with_layout
from rlctl.engine.common.faults import Fault
from rlctl.engine.driver.mirror import Mirror
from rlctl.engine.jobs import layout
from rlctl.run import events, journal
from rlctl.run.checkpoints import CheckpointFolder, verify
from rlctl.run.edits import RequestedEdits
from rlctl.run.folder import RunFolder
from rlctl.run.mirror import commits, download
from rlctl.run.mirror.upload import Outcome, Request, Superseded, Upload
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.remote.folder import RemoteFolder, StoreError
from rlctl.system.remote.variables import credentials_withheld
from tests.support import local
from tests.support.algorithms import recipe_of
from tests.support.cli import without_timings
from tests.support.models import make_shallow
from tests.support.pure_rewards import pure
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import distance
from tests.support.refusals import assert_names, refused
from tests.support.s3 import KEY_ID, SECRET

REWARD = pure("""
    import os, zlib

    def compute_score(data_source, solution_str, ground_truth, extra_info):
        assert "AWS_SECRET_ACCESS_KEY" not in os.environ
        return zlib.crc32(solution_str.encode()) % 100 / 100
""")
EDIT = events.Edit(2, {"train.lr": 0.01}, "tester", 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_shallow(tmp_path_factory.mktemp("shallow"))


@pytest.fixture(scope="module")
def recipe(model, tmp_path_factory):
    tables = {"train": {"steps": 4}, "checkpoint": {"every_steps": 1, "keep": 3}}
    return write_recipe(tmp_path_factory.mktemp("recipe"), model, rollout=SHORT, **tables)


@pytest.fixture(scope="module")
def paused(recipe):
    """It has the checkpoints of steps 1, 2 and 3, and no mirror yet."""
    return local.attempt(local.stage(recipe), pause_after=3).folder


class Mirrored:
    """A copy of that run, whose mirror is a folder. Uploads run in the test's own process."""

    def __init__(self, paused, tmp_path):
        self.folder = RunFolder(shutil.copytree(paused.root, tmp_path / new_id()))
        self.url, self.remote = f"file://{tmp_path}/store", tmp_path / "store" / self.folder.root.name
        self.checkpoints = CheckpointFolder(self.folder.checkpoints)
        self._homes = (tmp_path / f"home-{number}" for number in itertools.count())
        self.warnings = []

    def upload(self, *steps, folder=None, spared=(), **rules):
        upload = Upload(
            folder or self.folder, Request({"mirror": self.url} | rules, [*steps], {*spared}, False)
        )
        upload.run()
        self.warnings += upload.warnings

    def restore(self):
        store, id = download.locate(f"file://{self.remote}")
        folder = RunFolder(next(self._homes) / id)
        folder.root.mkdir(parents=True)
        download.Download(store, folder, self.warnings.append).run()
        return folder

    def restored_steps(self):
        stored = CheckpointFolder(self.restore().checkpoints)
        assert all(verify(stored.path(step)) for step in stored.steps())
        return stored.steps()

    def object_of(self, path):
        return self.remote / "objects" / commits.Blob.of(path).sha256

    def weights(self, step):
        return self.checkpoints.path(step) / "weights-0.safetensors"


@pytest.fixture
def run(paused, tmp_path):
    return Mirrored(paused, tmp_path)


def damage(path):
    data = path.read_bytes()
    path.unlink()  # it may be a hard link
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_an_upload_that_breaks_off_at_any_request_leaves_a_mirror_that_restores(run, monkeypatch):
    run.upload(1, keep=1)
    before = shutil.copytree(run.remote, run.remote.with_name("before"))
    state = run.folder.mirror_state.read_bytes()
    upload, delete, seen = RemoteFolder.upload, RemoteFolder.delete, set()
    monkeypatch.setattr("rlctl.run.mirror.upload.TRANSFER_THREADS", 1)

    def breaking(call):
        def broken(store, *arguments):
            if next(requests) < limit:
                return call(store, *arguments)
            if call is upload:  # a store with real folders keeps what it has got
                (run.remote.parent / arguments[1]).write_bytes(arguments[0].read_bytes()[:50])
            raise StoreError("checkpoint.mirror", "killed")

        return broken

    for limit in itertools.count():  # noqa: B007 (`broken` reads it)
        requests = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(RemoteFolder, "upload", breaking(upload))
            patch.setattr(RemoteFolder, "delete", breaking(delete))
            try:
                run.upload(2, keep=1)
                break
            except StoreError:
                seen.add(tuple(run.restored_steps()))
        run.upload(2, keep=1)
        assert run.restored_steps() == [2] and not run.object_of(run.weights(1)).exists()
        shutil.rmtree(run.remote)
        shutil.copytree(before, run.remote)
        run.folder.mirror_state.write_bytes(state)
    assert seen == {(1,), (2,)}


def test_the_mirror_rotates_by_the_rules_among_the_checkpoints_that_it_has(run):
    run.upload(1)
    run.upload(3, keep=2)  # the store was too slow for step 2
    assert run.restored_steps() == [1, 3]
    run.upload(2, 3, keep=2, spared=[1])
    assert run.restored_steps() == [1, 2, 3]
    run.upload(3, keep=1, keep_every_steps=2)
    assert run.restored_steps() == [2, 3]
    assert not run.object_of(run.weights(1)).exists() and len(list(run.remote.glob("commits/*"))) == 2


def test_rotation_in_the_run_folder_does_not_spoil_an_upload(run, monkeypatch):
    upload = RemoteFolder.upload

    def rotating(store, source, name):
        if "objects" in name:
            for step in (2, 3):
                shutil.rmtree(run.checkpoints.path(step), ignore_errors=True)
        upload(store, source, name)

    monkeypatch.setattr(RemoteFolder, "upload", rotating)
    run.upload(1, 2, 3)
    assert run.restored_steps() == [1, 3]


def test_a_local_loss_never_replaces_what_the_mirror_has(run):
    run.upload(2)
    damage(run.weights(3))
    with refused("step-000003", "damaged", kind=Exception):
        run.upload(3, keep=1)
    run.upload(1, keep=1)  # the run has gone back to an older checkpoint
    assert_names(run.warnings[0], 2, "rlctl resume")
    assert run.restored_steps() == [2]


def test_what_is_deleted_from_the_store_is_sent_again(run):
    run.upload(3)
    shutil.rmtree(run.remote.parent)
    run.upload(3)
    assert run.restored_steps() == [3]


def test_a_damaged_checkpoint_is_passed_over_and_later_sent_again(run):
    run.upload(2, 3)
    damage(run.object_of(run.weights(3)))
    restored = run.restore()
    assert CheckpointFolder(restored.checkpoints).steps() == [2]
    assert_names(run.warnings[0], "damaged", 3)
    assert events.Rewind(3) in [entry.event for entry in journal.read(restored.journal(1))]

    shutil.copytree(run.checkpoints.path(3), CheckpointFolder(restored.checkpoints).path(3))
    run.upload(2, 3, folder=restored)
    assert run.restored_steps() == [2, 3]
    for step in (2, 3):
        run.object_of(run.weights(step)).unlink()
    with refused("file", "none of its checkpoints"):
        run.restore()


def test_a_damaged_commit_is_passed_over_for_the_commit_before_it(run):
    run.upload(1)
    run.upload(1, 2)
    damage(max(run.remote.glob("commits/*")))
    assert run.restored_steps() == [1]
    damage(run.object_of(run.folder.prompts("train")))
    with refused("file", "no intact commit"):
        run.restore()


def test_a_store_that_fails_is_not_taken_for_a_damaged_checkpoint(run, monkeypatch):
    run.upload(2, 3)
    failing, fetch = run.object_of(run.weights(3)).name, RemoteFolder.download

    def flaky(store, name, target):
        if name.endswith(failing):
            raise StoreError("RUN", "the network is down")
        fetch(store, name, target)

    monkeypatch.setattr(RemoteFolder, "download", flaky)
    with refused("RUN", "network"):
        run.restore()


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("files", "tokenizer/../../../escaped"),
        ("files", "environment.json"),
        ("files", "library/1/rlctl/__init__.py"),
        ("checkpoint", "../../../../escaped"),
        ("model", "TMP/escaped"),
    ],
)
def test_a_commit_cannot_write_outside_the_files_of_a_run(run, tmp_path, part, name):
    run.upload(3)
    commit, name = commits.State.read(run.folder).commit, name.replace("TMP", str(tmp_path))
    files = {
        "files": commit.files,
        "checkpoint": commit.checkpoints[3].files,
        "model": commit.models["model"],
    }
    files[part][name] = next(iter(files[part].values()))
    commits.write_commit(RemoteFolder("test", run.url), run.remote.name, 99, commit)
    with refused("file", name):
        run.restore()
    assert not list(tmp_path.rglob("escaped"))


def test_runs_share_a_url_and_their_model_and_only_one_copy_of_a_run_writes(run, paused, tmp_path):
    other = Mirrored(paused, tmp_path)
    run.upload(2)
    models = {path: path.stat().st_mtime_ns for path in tmp_path.glob("store/models/*")}
    other.upload(3, keep=1)
    assert models and models == {path: path.stat().st_mtime_ns for path in tmp_path.glob("store/models/*")}
    with refused("file", f"{run.remote}: recipe, step 2", f"{other.remote}: recipe, step 3"):
        download.locate(run.url)

    first, second = run.restore(), run.restore()
    run.upload(2, folder=first)
    for superseded in (run.folder, second):
        with pytest.raises(Superseded):
            run.upload(3, folder=superseded, keep=1)
    assert (run.restored_steps(), other.restored_steps()) == ([2], [3])


def test_a_run_is_restored_within_a_round_and_with_its_teachers(tmp_path):
    lost = tmp_path / "lost"
    model_of = functools.cache(lambda architecture: make_shallow(lost / architecture, architecture))
    recipe = recipe_of("rft-teacher", tmp_path / "recipe", model_of, rollout=SHORT, checkpoint={"keep": 9})
    unbroken = local.run(recipe)
    run = Mirrored(unbroken.folder, tmp_path)
    run.upload(1)
    shutil.rmtree(lost)
    restored = run.restore()
    plan = Plan.read(restored.plan)
    plan.recipe_table["checkpoint"]["mirror"] = None  # no upload is needed from here on
    restored.plan.write_bytes(msgspec.json.encode(plan))
    # The teachers' own folders are gone, and a change of their layout must not look for them.
    table = with_layout(plan.recipe_table, {"teacher.0.devices_per_node": 1})
    layout.run(str(restored.root), table, msgspec.to_builtins(plan.demand), "me", here=False)
    assert Plan.read(RunFolder(restored.layout_trial).plan).recipe.teacher[0].devices_per_node == 1
    resumed, last = local.attempt(restored), max(unbroken.metrics)
    assert not resumed.samples(2)  # the round's selection came from the mirror
    assert min(resumed.metrics) == 2 and distance(resumed.tensors(last), unbroken.tensors(last)) == 0


def test_an_attempt_that_fails_during_an_upload_says_that_the_mirror_is_behind(recipe, tmp_path, monkeypatch):
    folder = local.stage(recipe, f"checkpoint.mirror=file://{tmp_path}/store", into=tmp_path / new_id())
    Environment.capture({}, ()).write(folder.environment)
    monkeypatch.setattr(Mirror, "_upload", lambda *_: asyncio.Event().wait())

    def lose_a_worker(step):
        raise Fault("trainer 0", "it was lost", "lost_worker")

    (status,) = local.attempt(folder, after_step=lose_a_worker).of_kind(events.Mirrored)
    assert status.steps == [] and status.error


def test_a_store_that_is_down_stops_no_step_and_keeps_the_run_from_succeeding(recipe, tmp_path, monkeypatch):
    settings = (
        f"checkpoint.mirror=file://{tmp_path}/store",
        "recovery.retries=0",
        "recovery.hang_minutes=0.005",
    )
    folder = local.stage(recipe, *settings, into=tmp_path / new_id())
    Environment.capture({}, ()).write(folder.environment)

    async def down(mirror, recovery):
        return Outcome("the network is down")

    with monkeypatch.context() as patch:
        patch.setattr(Mirror, "_upload", down)
        ended = local.attempt(folder)
    assert (ended.state, ended.end.cause, list(ended.metrics)) == ("paused", "lost_storage", [1, 2, 3, 4])
    assert_names(ended.end.reason, "network is down", "rlctl resume")
    assert ended.of_kind(events.Mirrored)[0].error == "the network is down" and "behind" in ended.log

    # A FIFO that nobody writes to blocks its reader, as a mount that hangs does.
    (tmp_path / "store" / folder.root.name).mkdir()
    os.mkfifo(owner := tmp_path / "store" / folder.root.name / "owner")
    assert_names(local.attempt(folder).end.reason, "no progress")
    owner.unlink()

    RequestedEdits(edits=[events.Edit(0, {"recovery.hang_minutes": 30.0}, "me", 1)]).write(
        folder.requested_edits
    )
    ended = local.attempt(folder)
    assert (ended.state, ended.of_kind(events.Mirrored)[-1].steps) == ("succeeded", [2, 3, 4])


def test_a_run_that_has_lost_everything_ends_bit_for_bit_like_an_unbroken_run(
    rlctl, bucket, model, tmp_path, monkeypatch
):
    lost = tmp_path / "lost"
    tables = {"train": {"steps": 4}, "algorithm": {"kl_coef": 0.1}, "checkpoint": {"every_steps": 4}}
    recipe = write_recipe(lost, shutil.copytree(model, lost / "model"), REWARD, rollout=SHORT, **tables)
    folder = local.stage(recipe, f"checkpoint.mirror={bucket.url}/runs", into=lost / new_id())
    Environment.capture({}, bucket.variables).write(folder.environment)
    with credentials_withheld(["s3"], ()):  # as in a driver's own process
        unbroken = local.stage(recipe, into=tmp_path / "unbroken")
        for each in (unbroken, folder):
            RequestedEdits(edits=[EDIT]).write(each.requested_edits)
        unbroken, id = local.attempt(unbroken), folder.root.name
        assert local.attempt(folder, pause_after=2).state == "paused"
    shutil.rmtree(lost)

    monkeypatch.setattr(rlctl, "environment", rlctl.environment | bucket.variables)
    rlctl("resume", f"{bucket.url}/runs", "--follow")
    shown = rlctl.show(id)
    assert (shown["state"], rlctl.causes(id)) == ("succeeded", ["restored", ""])
    assert shown["mirror"].items() >= {"url": f"{bucket.url}/runs/{id}", "steps": [2, 4], "error": ""}.items()
    for name in ("weights-0.safetensors", "optimizer-0.safetensors"):
        ours, theirs = (
            Path(root, "checkpoints/step-000004", name) for root in (shown["dir"], unbroken.folder.root)
        )
        assert ours.read_bytes() == theirs.read_bytes()
    expected = without_timings({"step": step} | values for step, values in unbroken.metrics.items())
    assert without_timings(rlctl.json("metrics", id)) == expected
    responses = [sample["response"] for sample in rlctl.json("samples", id, "--step=1")]
    assert responses == [sample.response for sample in unbroken.samples(1)]
    everything = b"".join(map(bucket.get, bucket.keys()))
    assert KEY_ID.encode() not in everything and SECRET.encode() not in everything
    rlctl.refuses("resume", shown["mirror"]["url"], at=id, naming=[f"rlctl resume {id}"])

    # A finished run comes back as finished, with the history of both machines.
    rlctl("rm", id)
    assert rlctl.json("resume", shown["mirror"]["url"])["state"] == "succeeded"
    assert without_timings(rlctl.json("metrics", id)) == expected
    assert rlctl("export", id, f"{bucket.url}/out").stdout.strip() == f"{bucket.url}/out"
    assert {"out/config.json", "out/model.safetensors", "out/README.md"} < set(bucket.keys("out/"))
    assert not any(key.startswith("out/.") for key in bucket.keys("out/"))
