"""How pytest-xdist shares out the tests: whole files, and the long ones first."""

import collections
import os

import pytest

_SLOW_FIXTURES = ("finished", "installed", "ranks", "s3_server")
"""The files that use such a fixture go to one process, since each process would otherwise pay for it."""
_SLOW_FOLDERS = ("tests/tui/", "tests/engine/")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One process more than there are cores, because many tests wait for a timeout or for a daemon."""
    count = yield
    return count if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ else count + 1


def _file_of(item):
    return item.nodeid.partition("::")[0]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    result = yield  # other hooks add the marker `daemon`, and deselect tests
    fixtures = collections.defaultdict(set)
    for item in items:
        fixtures[_file_of(item)].update(item.fixturenames)
    groups = {
        file: next((name for name in _SLOW_FIXTURES if name in names), file)
        for file, names in fixtures.items()
    }
    if config.pluginmanager.has_plugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(groups[_file_of(item)]))
    with_daemon = {_file_of(item) for item in items if item.get_closest_marker("daemon")}
    items.sort(
        key=lambda item: (
            groups[_file_of(item)] not in _SLOW_FIXTURES,
            _file_of(item) not in with_daemon,
            not item.nodeid.startswith(_SLOW_FOLDERS),
        )
    )
    return result
