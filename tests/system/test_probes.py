"""The cache of start-up probes: when an entry is used, and when it is not."""

import itertools
import os
import shutil

import pytest

from rlctl.system import probe_cache


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "rlctl" / "probes"


@pytest.fixture
def ask():
    """Asks a probe whose result is the number of times that it has run, as a new process would."""
    runs = itertools.count(1)

    def ask(name="probe", causes="causes"):
        probe_cache._software_hash.cache_clear()
        return probe_cache.cached_probe(name, causes, lambda: next(runs))

    yield ask
    probe_cache._software_hash.cache_clear()


def test_a_probe_runs_once_for_each_name_and_cause(ask):
    assert [ask(), ask(), ask(causes="others"), ask(name="other"), ask()] == [1, 1, 2, 3, 1]


def test_a_probe_that_raises_runs_again(ask):
    with pytest.raises(ZeroDivisionError):
        probe_cache.cached_probe("probe", "causes", lambda: 1 / 0)
    assert ask() == 1


def test_a_copy_of_rlctl_shares_the_entries_until_its_source_changes(ask, tmp_path, monkeypatch):
    assert ask() == 1
    left_out = shutil.ignore_patterns("__pycache__", "cli", "daemon", "tui", "recipes")
    monkeypatch.setattr(
        probe_cache, "PACKAGE", shutil.copytree(probe_cache.PACKAGE, tmp_path / "a", ignore=left_out)
    )
    assert ask() == 1
    (tmp_path / "a/engine/kernels/matmul.py").write_text("")
    assert ask() == 2
    (tmp_path / "a/plan.py").write_text("")
    assert ask() == 3


def test_an_installed_or_upgraded_library_has_a_probe_run_again(ask, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert ask() == 1
    (tmp_path / "library-1.0.dist-info").mkdir()
    assert ask() == 2
    (tmp_path / "library-1.0.dist-info").rename(tmp_path / "library-1.1.dist-info")
    assert [ask(), ask()] == [3, 3]


def test_another_interpreter_has_a_probe_run_again(ask, monkeypatch):
    assert ask() == 1
    monkeypatch.setattr("sys.version", "4.0")
    assert ask() == 2


def test_nothing_is_cached_while_a_library_comes_from_a_checkout(ask, tmp_path, monkeypatch):
    (tmp_path / "edited").mkdir()
    (tmp_path / "edited" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(probe_cache, "_PROBED_LIBRARIES", ("absent", "edited"))
    assert [ask(), ask()] == [1, 2]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"7", lambda data: b"7"]
)
def test_a_damaged_entry_is_replaced(damage, ask, entries):
    ask()
    (entry,) = entries.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [ask(), ask()] == [2, 2]


def test_an_entry_under_the_name_of_another_is_not_used(ask, entries):
    ask(name="first"), ask(name="second")
    first, second = sorted(entries.iterdir())
    first.replace(second)
    assert ask(name="second") == 3


def test_another_users_entry_is_not_used(ask, monkeypatch):
    ask()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert ask() == 2


def test_a_cache_that_cannot_be_written_only_has_the_probe_run_again(ask, entries, tmp_path):
    ask()
    (entry,) = entries.iterdir()
    entry.unlink()
    entry.mkdir()
    assert ask() == 2
    assert list(entries.iterdir()) == [entry]
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert [ask(), ask()] == [3, 4]
