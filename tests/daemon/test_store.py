"""Writing journals, and ingesting them into SQLite."""

import json
import math
import time

import msgspec
import pytest
from sqlite_utils import Database

from rlctl.daemon.store.access import Access
from rlctl.daemon.store.ingest import Ingester
from rlctl.daemon.store.migrations import migrations
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.retention import expire
from rlctl.daemon.store.writer import Store, open_database
from rlctl.errors import RlctlError
from rlctl.rpc import protocol
from rlctl.run import events, journal
from rlctl.system.daemon_settings import Settings
from rlctl.system.paths import Home
from rlctl.text.display import to_json
from tests.support.refusals import assert_names, refused


@pytest.fixture
def database(plan, tmp_path):
    db = open_database(tmp_path / "db")
    store = Store(db)
    store.add_run(tmp_path / "abc", plan, "owner")
    store.begin_attempt("abc", [])
    return store, Queries(db)


def write(path, *entries):
    written = journal.Journal(path)
    for entry in entries:
        written.write(entry)
    written.close()
    return path


def test_a_journal_cut_anywhere_gives_its_whole_entries_and_no_others(tmp_path):
    entries = [events.Metrics(step, {"loss": step / 2}) for step in range(3)]
    whole = (write(tmp_path / "journal", *entries) / "0").read_bytes()
    (tmp_path / "cut").mkdir()
    ends = [entry.end for entry in journal.read(tmp_path / "journal")]
    for length in range(len(whole) + 1):
        for tail in (b"", bytes(64)) if length in ends else (b"",):  # a crash can leave zeros
            (tmp_path / "cut" / "0").write_bytes(whole[:length] + tail)
            assert [entry.event for entry in journal.read(tmp_path / "cut")] == entries[
                : sum(end <= length for end in ends)
            ]


def test_a_journal_of_another_version_is_refused(tmp_path):
    (tmp_path / "0").write_bytes(b"rlctl journal 2\n")
    with refused(tmp_path, "Upgrade", kind=RlctlError):
        list(journal.read(tmp_path))


def test_a_database_of_the_first_schema_keeps_its_errored_samples(tmp_path):
    old = Database(tmp_path / "db")
    migrations.apply(old, stop_before="tell_errors_from_absent_rewards")
    sample = dict.fromkeys(("run", "attempt", "step", "eval", "provisional", "time", "body"), 0)
    old["samples"].insert_all([sample | {"row": 1, "reward": 0.0}, sample | {"row": 2, "reward": None}])
    old.close()
    rows = open_database(tmp_path / "db").execute("select row, errored from samples").fetchall()
    assert rows == [(1, 0), (2, 1)]


def test_entries_are_ingested_exactly_once_though_the_daemon_dies_midway(database, tmp_path):
    store, queries = database
    path = write(tmp_path / "journal", *(events.Log("driver", "info", str(n)) for n in range(3)))

    def dying():
        yield next(journal.read(path))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Ingester(store, "abc", 1).ingest(dying())
    for _ in range(2):
        Ingester(store, "abc", 1).ingest(journal.read(path, Ingester(store, "abc", 1).offset()))
    assert [entry.event.text for entry in queries.events(protocol.GetEvents(kinds=["log"])).records] == [
        "0",
        "1",
        "2",
    ]


def test_a_diverged_loss_stays_visible(database, tmp_path):
    store, queries = database
    values = {"loss": math.nan, "grad_norm": math.inf}
    Ingester(store, "abc", 1).ingest(journal.read(write(tmp_path / "journal", events.Metrics(1, values))))
    printed = to_json(queries.metrics(protocol.GetMetrics("abc")))
    assert json.loads(printed) == [{"step": 1, "loss": "NaN", "grad_norm": "Infinity"}]


def test_a_rewind_replaces_steps_and_they_stay_readable_under_their_attempt(database, tmp_path):
    store, queries = database
    first = [events.Metrics(step, {"time/step": 1.0, "loss": 1.0}) for step in (1, 2, 3)]
    Ingester(store, "abc", 1).ingest(journal.read(write(tmp_path / "one", *first)))
    second = [events.Rewind(2), events.Metrics(2, {"time/step": 1.0, "loss": 2.0})]
    Ingester(store, "abc", store.begin_attempt("abc", [])).ingest(
        journal.read(write(tmp_path / "two", *second))
    )
    assert [step["loss"] for step in queries.metrics(protocol.GetMetrics("abc"))] == [1.0, 2.0]
    assert queries.run("abc").step == 2
    recorded = queries.events(protocol.GetEvents(kinds=["metrics"])).records
    assert [(entry.attempt, entry.event.step) for entry in recorded] == [(1, 1), (1, 2), (1, 3), (2, 2)]
    assert queries.run("abc").step_seconds == 1
    assert store.scalar("select redone_seconds from runs") == 2


def test_a_journal_is_read_across_segments_and_ingested_segments_can_be_deleted(tmp_path):
    written, entries = journal.Journal(path := tmp_path / "journal", 150), []
    offset, read = 0, []
    for step in range(20):
        entries.append(events.Metrics(step, {"loss": 1.0}))
        written.write(entries[-1])
        if step % 7 == 5:
            for entry in journal.read(path, offset):
                offset, read = entry.end, [*read, entry.event]
            assert len(list(path.iterdir())) > 1
            journal.discard(path, offset)
            assert len(list(path.iterdir())) == 1
    assert read == entries


def test_a_guards_pause_stands_though_the_attempt_is_then_lost(database, tmp_path):
    store, _ = database
    entries = (
        events.GuardFired(3, "mine", "pause", "why"),
        events.Ended("queued", "lost", cause="lost_worker"),
    )
    Ingester(store, "abc", 1).ingest(journal.read(write(tmp_path / "journal", *entries)))
    ending = store.reported_ending("abc", 1)
    assert (ending.state, ending.cause) == ("paused", "guard")
    assert_names(ending.reason, "mine", 3, "why")


def test_samples_and_logs_go_by_age_and_by_size_oldest_first_and_metrics_stay(database, tmp_path):
    store, queries = database
    fields = {field.name: 0 for field in msgspec.structs.fields(events.Sample) if field.required} | {
        "eval": False,
        "prompt": "",
        "response": "x" * 10_000,
    }
    fields |= {
        "rewards": {},
        "finish": "stop",
        "error": None,
        "segments": [],
        "arrays": {},
    }
    for step in range(1, 6):
        entries = (
            events.Samples(step, [events.Sample(**fields | {"step": step})]),
            events.Log("driver", "info", str(step)),
        )
        path = write(tmp_path / str(step), *entries, events.Metrics(step, {"loss": 1.0}))
        Ingester(store, "abc", 1).ingest(journal.read(path))

    def left():
        steps = [step for step in range(1, 6) if queries.samples(protocol.GetSamples("abc", step))]
        return steps, len(queries.events(protocol.GetEvents(kinds=["log"])).records)

    assert not expire(store, Settings(), time.time() + 29 * 86400)
    assert expire(store, Settings(keep_gib=25_000 / 2**30), time.time())
    assert left() == ([4, 5], 5)
    assert expire(store, Settings(), time.time() + 31 * 86400)
    assert left() == ([], 0)
    assert queries.stored_bytes(["abc"])[0][2] == 0
    assert len(queries.metrics(protocol.GetMetrics("abc"))) == 5


def test_an_existing_user_key_gets_the_default_priority_as_its_highest_and_an_admin_keeps_all(tmp_path):
    old = Database(tmp_path / "db")
    migrations.apply(old, stop_before="add_key_limits")
    with old.atomic():
        old.execute("insert into keys values ('a', 'admin', 'A', null), ('u', 'user', 'U', 8)")
    old.close()
    members = Access(open_database(tmp_path / "db"), Home(tmp_path)).members()
    assert [(member.max_priority, member.max_devices) for member in members] == [(1000, None), (0, 8)]
