"""From a journal on disk to the record in SQLite."""

import json
import math

import pytest

from rlctl import events, journal, protocol
from rlctl.daemon.queries import Queries
from rlctl.daemon.store import Store, open_database
from rlctl.errors import RlctlError
from rlctl.text import to_json
from tests.support.local import plan_of
from tests.support.recipes import write_recipe


@pytest.fixture
def record(model, tmp_path):
    db = open_database(tmp_path / "db")
    store = Store(db)
    store.add_run(tmp_path / "abc", plan_of(write_recipe(tmp_path, model)))
    store.begin_attempt("abc")
    return store, Queries(db)


def write(path, *entries):
    written = journal.Journal(path)
    for entry in entries:
        written.write(entry)
    written.close()
    return path


def test_a_journal_cut_anywhere_gives_its_whole_entries_and_no_others(tmp_path):
    entries = [events.Metrics(step, {"loss": step / 2}) for step in range(3)]
    whole = write(tmp_path / "journal", *entries).read_bytes()
    ends = [entry.end for entry in journal.read(tmp_path / "journal")]
    for length in range(len(whole) + 1):
        for tail in (b"", bytes(64)) if length in ends else (b"",):  # a crash can leave zeros
            (tmp_path / "cut").write_bytes(whole[:length] + tail)
            assert [entry.event for entry in journal.read(tmp_path / "cut")] == entries[
                : sum(end <= length for end in ends)
            ]


def test_a_journal_of_another_version_is_refused(tmp_path):
    (tmp_path / "journal").write_bytes(b"rlctl journal 2\n")
    with pytest.raises(RlctlError, match="Upgrade"):
        list(journal.read(tmp_path / "journal"))


def test_entries_are_taken_in_exactly_once_though_the_daemon_dies_midway(record, tmp_path):
    store, queries = record
    path = write(tmp_path / "journal", *(events.Log("driver", "info", str(n)) for n in range(3)))

    def dying():
        yield next(journal.read(path))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.take_in("abc", 1, dying())
    for _ in range(2):
        store.take_in("abc", 1, journal.read(path, store.journal_offset("abc", 1)))
    assert [one.event.text for one in queries.events(protocol.GetEvents(kind="log")).records] == [
        "0",
        "1",
        "2",
    ]


def test_a_diverged_loss_stays_visible(record, tmp_path):
    store, queries = record
    values = {"loss": math.nan, "grad_norm": math.inf}
    store.take_in("abc", 1, journal.read(write(tmp_path / "journal", events.Metrics(1, values))))
    printed = to_json(queries.metrics(protocol.GetMetrics("abc")))
    assert json.loads(printed) == [{"step": 1, "loss": "NaN", "grad_norm": "Infinity"}]


def test_a_rewind_replaces_steps_and_they_stay_readable_under_their_attempt(record, tmp_path):
    store, queries = record
    first = [events.Metrics(step, {"time/step": 1.0, "loss": 1.0}) for step in (1, 2, 3)]
    store.take_in("abc", 1, journal.read(write(tmp_path / "one", *first)))
    second = [events.Rewind(2), events.Metrics(2, {"time/step": 1.0, "loss": 2.0})]
    store.take_in("abc", store.begin_attempt("abc"), journal.read(write(tmp_path / "two", *second)))
    assert [step["loss"] for step in queries.metrics(protocol.GetMetrics("abc"))] == [1.0, 2.0]
    assert queries.run("abc").step == 2
    recorded = queries.events(protocol.GetEvents(kind="metrics")).records
    assert [(one.attempt, one.event.step) for one in recorded] == [(1, 1), (1, 2), (1, 3), (2, 2)]
