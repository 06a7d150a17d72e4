import atexit
import functools
import gc
import os
import shutil
import signal
import sys
import tempfile
from types import SimpleNamespace

gc.disable()  # until the imports are done

# Before torch and Triton are imported.
os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
os.environ["HF_MODULES_CACHE"] = (_modules := tempfile.TemporaryDirectory(prefix="modules-")).name
os.environ["XDG_CACHE_HOME"] = (_cache := tempfile.TemporaryDirectory(prefix="cache-")).name
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # numpy's threads would spin on the cores of the other tests
# With this variable, each of the thousands of processes that the tests start would compile rlctl anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from rlctl.config.schema.guard import BUILT_IN
from rlctl.system.environment import WARM
from tests.support.cli import Cli, running_daemon
from tests.support.installs import install
from tests.support.models import make_model
from tests.support.recipes import write_recipe

torch.set_num_threads(1)  # pytest-xdist gives each core a process
os.fsync = os.fstat  # no test cuts the power, and a descriptor is still checked

# A shell's background job ignores Ctrl-C, and so would the commands that tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.markers", "tests.support.s3", "tests.support.schedule"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    result = yield
    gc.freeze()  # each full collection would otherwise walk all of torch and transformers
    atexit.register(gc.unfreeze)
    gc.enable()
    return result


@pytest.fixture(autouse=True)
def no_worker_settings_left():
    """A worker sets these for as long as its process lasts. With offloading, it makes a group of one rank."""
    yield
    torch.set_num_threads(1)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture
def any_server(monkeypatch):
    """For tests of a trainer beside a server, which they never start."""
    monkeypatch.setattr("rlctl.engine.jobs.servers._installed", lambda *_: "99")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model, by architecture."""
    return functools.cache(
        lambda architecture: make_model(tmp_path_factory.mktemp(architecture), architecture)
    )


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("qwen3")


@pytest.fixture(scope="session")
def four_ranks():
    """Shared, since each process takes seconds for its first training step."""
    from tests.support.ranks import Ranks

    yield (four := Ranks(4))
    four.close()


@pytest.fixture(scope="session")
def rlctl(tmp_path_factory):
    """The command line of the daemon that most tests share."""
    with running_daemon(tmp_path_factory.mktemp("shared"), "--cpus=2") as cli:
        yield cli


@pytest.fixture
def own_rlctl(tmp_path):
    """A home with no daemon yet, for tests that stop or break one."""
    cli = Cli(tmp_path)
    yield cli
    cli.close()


@pytest.fixture
def cold_rlctl(own_rlctl):
    """A home of its own with no fork server, for tests that would fork little or nothing from it."""
    own_rlctl.environment[WARM] = "0"
    return own_rlctl


@pytest.fixture
def restarted_rlctl(rlctl):
    """The shared home, for a test that replaces its daemon. Ray and the fork servers outlive a daemon."""
    yield rlctl
    rlctl("daemon", "stop")
    rlctl("daemon", "start")


@pytest.fixture
def installed(tmp_path_factory):
    """A copy of rlctl that a test can change. All copies have one path, and so share a fork server."""
    folder = tmp_path_factory.getbasetemp() / "installed"
    shutil.rmtree(folder, ignore_errors=True)
    return install(folder)


@pytest.fixture(autouse=True)
def no_runs_left(request):
    """A run that a test leaves active, as a failed test may, would keep the shared daemon's cores."""
    shared = request.getfixturevalue("rlctl") if "rlctl" in request.fixturenames else None
    yield
    if shared:
        shared.cancel_active_runs()


@pytest.fixture(scope="session")
def finished(rlctl, model, tmp_path_factory):
    """A run that went from `submit --follow` to its end, and what that command printed."""
    folder = tmp_path_factory.mktemp("finished")
    rows = [{"question": f"{n} [/bold] \x1b[31m 漢字", "answer": str(n)} for n in range(6)]
    code = """
        import itertools, os
        from helper import LETTERS

        calls = itertools.count(1)

        def compute_score(data_source, solution_str, ground_truth, extra_info, judge):
            print("[/bold] \\x1b[2J", *map(os.environ.get, ["GREETING", "MY_KEY", "STRAY"]))
            if ground_truth == "5" and next(calls) % 8 == 0:  # too few errors to fail the run
                raise ValueError(f"odd, says {os.environ['MY_KEY']}")
            share = sum(letter in LETTERS for letter in solution_str) / max(1, len(solution_str))
            return {"score": share, "length": len(solution_str)}
    """
    recipe = write_recipe(
        folder,
        model,
        code,
        rows,
        name="letters",
        reward=[{"type": "python", "path": "reward.py", "kwargs": {"judge": "a-private-address"}}],
        data={"eval": "rows.jsonl"},
        rollout={"samples_per_prompt": 8},
        train={"steps": 20, "lr": 1e-2},
        eval={"every_steps": 10, "samples_per_prompt": 4},
        checkpoint={"every_steps": 5},
        guard=[{"name": name, "action": "off"} for name in BUILT_IN],  # one that fires holds checkpoints
        env={"set": {"GREETING": "hello"}, "secrets": ["MY_KEY"]},
    )
    (folder / "helper.py").write_text("LETTERS = 'abcdefghijklmnopqrstuvwxyz'\n")
    secret = "key-of-the-letters-run"  # tests search the shared home for it, so no other run may use it
    result = rlctl("submit", recipe, "--follow", env={"MY_KEY": secret, "STRAY": "leaked"})
    return SimpleNamespace(id=result.stdout.strip(), printed=result.stderr, recipe=recipe, secret=secret)
