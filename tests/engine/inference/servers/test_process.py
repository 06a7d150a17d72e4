"""How a server is started, and what follows when it misbehaves. Its part is played from recordings."""

import asyncio
import dataclasses
import gzip
import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import torch

from rlctl.config.recipe import Recipe
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.faults import Fault
from rlctl.engine.common.trajectory import Key, Request
from rlctl.engine.inference.servers import sglang
from rlctl.engine.inference.servers.config import server_config
from rlctl.engine.inference.servers.inside import rlctl_weights
from rlctl.engine.inference.servers.server import BACKENDS
from rlctl.engine.inference.shared_buffer import SharedBuffer
from rlctl.engine.inference.weight_buckets import Bucket
from rlctl.errors import RlctlError
from rlctl.run.plan import Plan
from rlctl.system import machine
from rlctl.system.resources import Load
from tests.engine.inference.servers.test_completions import LIMIT, PROMPT, ROWS
from tests.support import local, servers
from tests.support.cli import is_gone, until
from tests.support.recipes import write_recipe
from tests.support.refusals import assert_names, refused

REQUEST = Request(Key(1, "train", 1), PROMPT, LIMIT, Sampling(0.7))


@pytest.fixture
def folder_for(model, tmp_path, monkeypatch):
    # The recorded server has no workers whose death it could be slow to notice.
    monkeypatch.setattr("rlctl.engine.inference.servers.server._SECONDS_TO_NOTICE", 0.1)

    def stage(engine, *overrides, change=str):
        text = gzip.decompress((servers.RECORDED / f"{engine}-qwen3.json.gz").read_bytes()).decode()
        (recording := tmp_path / "recording").write_bytes(gzip.compress(change(text).encode()))
        rollout = {"engine": engine, "python": str(servers.replaying(recording, tmp_path))}
        recipe = write_recipe(tmp_path, model, rows=ROWS, rollout=rollout, reward=[{"type": "length"}])
        return local.stage(recipe, *overrides)

    return stage


def family_of(replica):
    (server,) = map(psutil.Process, replica.server_pids.values())
    return [server, *server.children(recursive=True), server.parent()]


@pytest.mark.parametrize("engine", servers.ENGINES)
def test_a_killed_server_is_a_fault_of_the_machine_and_takes_its_children_along(engine, folder_for, tmp_path):
    with servers.replica_of(folder_for(engine)) as replica:
        server, child, supervisor = family_of(replica)
        server.kill()
        with refused(engine, kind=Fault) as caught:
            local.sample_all(replica, [REQUEST])
        assert caught.value.kind == "lost_worker"
        until(lambda: is_gone(child) and is_gone(supervisor))
        with refused(engine, "signal", 9, kind=Fault):  # its folder has gone with it
            replica.load_bucket(Bucket(tmp_path, []))


def test_a_frozen_server_is_a_hang_and_is_ended(rlctl, model, tmp_path):
    python = servers.replaying(servers.RECORDED / "vllm-qwen3.json.gz", tmp_path)
    rollout = {"engine": "vllm", "python": str(python), "engine_args": {"freeze_at": "/v1/completions"}}
    tables = {"algorithm": {"type": "eval"}, "data": {"train": None, "eval": "rows.jsonl"}, "train": None}
    rollout |= {"prompts_per_step": None, "samples_per_prompt": None}
    recovery = {"hang_minutes": 0.1, "retries": 0}
    run = rlctl.submit(write_recipe(tmp_path, model, rollout=rollout, recovery=recovery, **tables))
    ended = rlctl.json("wait", run, status=1)
    assert [attempt["cause"] for attempt in ended["attempts"]] == ["hang"]
    assert_names(ended["reason"], "6s", "sampling")
    until(lambda: not any("--freeze-at" in " ".join(one.cmdline()) for one in rlctl.processes()))


def test_a_server_ends_with_the_worker_that_started_it(tmp_path):
    code = f"""if True:
        import os, pathlib, sys
        from rlctl.engine.inference.servers.process import ServerProcess
        command, folder = ["sh", "-c", "sleep 1000 & wait"], pathlib.Path({str(tmp_path)!r})
        print((server := ServerProcess(command, os.environ, folder / "own", folder / "log")).pid, flush=True)
        sys.stdin.read()
    """
    (tmp_path / "own").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        (child,) = until(server.children)
        os.kill(owner.pid, signal.SIGKILL)
    until(lambda: is_gone(server) and is_gone(child) and not (tmp_path / "own").exists())


@pytest.mark.parametrize("engine", servers.ENGINES)
def test_no_telemetry_no_open_port_and_no_key_in_the_command_line(engine, folder_for):
    with servers.replica_of(folder_for(engine)) as replica:
        server, *_ = family_of(replica)
        variables, command = server.environ(), " ".join(server.cmdline())
        addresses = [one.laddr.ip for one in server.net_connections("inet") if one.status == "LISTEN"]
    assert addresses == ["127.0.0.1"] * (engine == "sglang")
    assert (variables["DO_NOT_TRACK"], variables["HF_HUB_OFFLINE"]) == ("1", "1")
    if engine == "vllm":
        assert variables["VLLM_NO_USAGE_STATS"] == "1"
    else:
        assert variables["SGLANG_ADMIN_API_KEY"] not in command and "api-key" not in command


def test_a_port_that_was_taken_meanwhile_is_given_up_for_another(folder_for, monkeypatch):
    timeout = asyncio.timeout  # the program that has the port never answers a request for its health
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: timeout(seconds and min(seconds, 0.5)))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = iter([taken.getsockname()[1], sglang._free_port()])
        monkeypatch.setattr(sglang, "_free_port", lambda: next(ports))
        with servers.replica_of(folder_for("sglang")) as replica:
            assert local.sample_all(replica, [REQUEST])[0].tokens


def test_a_server_that_cannot_start_fails_the_run_with_its_own_words(folder_for):
    folder = folder_for("vllm", "rollout.engine_args.fail=no memory for the KV cache")
    with refused("vllm", "MemoryError: no memory for the KV cache", kind=RlctlError) as caught:
        servers.replica_of(folder).__enter__()
    assert not isinstance(caught.value, Fault)


@pytest.mark.parametrize("route", ["/v1/completions", "/collective_rpc"])
def test_a_server_that_crashes_is_lost_with_the_first_thing_that_it_said_since_it_worked(route, folder_for):
    folder = folder_for("vllm", f"rollout.engine_args.crash_at={route}")
    with servers.replica_of(folder) as replica, refused("vllm", "ValueError: the cause", kind=Fault):
        local.sample_all(replica, [REQUEST])
        replica.begin_weight_update()


def test_a_refused_request_is_an_error_and_no_lost_server(folder_for):
    with servers.replica_of(folder_for("vllm")) as replica, refused("vllm", 400, kind=RlctlError) as caught:
        local.sample_all(replica, [dataclasses.replace(REQUEST, sampling=Sampling(0.123))])
    assert not isinstance(caught.value, Fault)


@pytest.mark.parametrize("engine", servers.ENGINES)
def test_a_completion_from_other_weights_than_were_given_is_refused(engine, folder_for):
    with servers.replica_of(folder_for(engine)) as replica:
        replica.begin_weight_update()
        replica.end_weight_update("label-1")  # the first recorded completions are from before that
        with refused(engine, "'default'", "'label-1'", kind=RlctlError):
            local.sample_all(replica, [REQUEST])


def test_a_completion_that_the_server_cut_short_is_refused(folder_for):
    folder = folder_for(
        "sglang", change=lambda text: text.replace('"max_new_tokens": 12', '"max_new_tokens": 13')
    )
    requests = [
        dataclasses.replace(REQUEST, key=Key(1, "train", 1, sample=n), max_tokens=13) for n in range(5)
    ]
    with servers.replica_of(folder) as replica, refused("sglang", 12, 13, kind=RlctlError):
        local.sample_all(replica, requests)


def test_sglang_gets_the_two_weights_that_it_fuses_in_one_call(monkeypatch):
    calls, names = [], ["0.norm.w", "0.q_a_proj.w", "0.q_b_proj.w", "0.kv_a_proj_with_mqa.w"]
    model = SimpleNamespace(load_weights=lambda named: calls.append({name: int(one) for name, one in named}))
    buffer = SharedBuffer.create(128, torch.device("cpu"))
    monkeypatch.setenv("RLCTL_BUCKET", str(buffer.path))
    for numbers in ([0, 1], [2], [3], [1, 3]):
        buffer.write({names[n]: torch.tensor(n) for n in numbers})
        rlctl_weights.load_into_sglang(model, None)
    assert calls == [{names[n]: n for n in numbers} for numbers in ([0], [2], [1, 3], [1, 3])]


def arguments(folder, accelerator, **rollout):
    plan = msgspec.structs.replace(Plan.read(folder.plan), draft_model=rollout.get("draft_model"))
    recipe = Recipe.model_validate(plan.recipe_table | {"rollout": plan.recipe_table["rollout"] | rollout})
    recipe.resources.accelerator = accelerator
    config = server_config(plan, recipe, "policy", folder.root)
    return BACKENDS[recipe.rollout.engine](config, None).command()


SCALE = {"devices_per_node": 4, "tensor_parallel": 2, "expert_parallel": 2, "memory_share": 0.35}
EAGLE = {"speculation": "eagle3", "draft_model": "/draft", "draft_tokens": 2}


def test_vllm_gets_the_typed_keys_and_any_other_argument(folder_for):
    more = {"max-num-seqs": 3, "enable_prefix_caching": False, "speculative_config": {"max_model_len": 99}}
    found = arguments(folder := folder_for("vllm"), "gpu", **SCALE, **EAGLE, engine_args=more)
    speculation = {"method": "eagle3", "num_speculative_tokens": 2, "model": "/draft", "max_model_len": 99}
    assert {
        *("--tensor-parallel-size=2", "--enable-expert-parallel", "--gpu-memory-utilization=0.35"),
        *("--max-num-seqs=3", "--no-enable-prefix-caching", "--no-enable-sleep-mode"),
        f"--speculative-config={json.dumps(speculation)}",
    } <= set(found)
    assert sum(one.startswith("--max-num-seqs") for one in found) == 1
    beside = {
        "--enable-sleep-mode",
        "--gpu-memory-utilization=0.5",
        '--additional-config={"weight_nz_mode": 0}',
    }
    assert beside <= set(arguments(folder, "npu"))


def test_sglang_gets_the_typed_keys_and_any_other_argument(folder_for):
    more = {"cuda_graph_bs": [1, 2], "skip_server_warmup": False}
    found = arguments(
        folder := folder_for("sglang"), "gpu", **SCALE, **EAGLE, deterministic=True, engine_args=more
    )
    assert {
        *("--tp-size=2", "--ep-size=2", "--mem-fraction-static=0.35", "--enable-deterministic-inference"),
        *("--speculative-algorithm=EAGLE3", "--speculative-draft-model-path=/draft"),
        *("--speculative-num-steps=2", "--speculative-num-draft-tokens=3"),
    } <= set(found)
    assert "--cuda-graph-bs 1 2" in " ".join(found) and "warmup" not in " ".join(found)
    assert {"--enable-memory-saver", "--enable-weights-cpu-backup"} <= set(arguments(folder, "gpu")) - set(
        found
    )


@pytest.mark.parametrize(("used", "fraction"), [(30, 0.8), (60, 0.9), (None, 0.5)])
def test_sglang_is_told_its_share_of_the_device_as_a_share_of_what_the_trainers_leave_free(
    used, fraction, folder_for, monkeypatch
):
    """Half of 80 is 0.8 of the 50 that are free. With only 20 free, a tenth is left for activations."""
    loads = [Load("0", "", 0, 79, 80), Load("1", "", 0, used, 80), Load("2", "", 0, None, 80)]
    monkeypatch.setattr(machine, "measure_loads", lambda: loads)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    assert f"--mem-fraction-static={fraction}" in arguments(folder_for("sglang"), "gpu")


def test_vllm_gets_no_more_sequences_than_a_hybrid_models_states_have_room_for(folder_for, monkeypatch):
    folder = folder_for("vllm", "rollout.prompts_per_step=128", "rollout.max_batch_size=512")
    monkeypatch.setattr(machine, "memory_bytes", lambda kind: 80 * 10**9)
    assert "--max-num-seqs=512" in arguments(folder, "gpu")

    # Qwen3.5-35B-A3B's 30 layers of 32 x 128 x 128 floats, beside 70 GB of weights on two devices.
    plan = Plan.read(folder.plan)
    layer = msgspec.structs.replace(plan.model.shape.layer_shapes[0], count=30, recurrent_state=2**19)
    shape = msgspec.structs.replace(plan.model.shape, parameters=70 * 10**9 // 4, layer_shapes=(layer,))
    hybrid = msgspec.structs.replace(plan, model=msgspec.structs.replace(plan.model, shape=shape))
    folder.plan.write_bytes(msgspec.json.encode(hybrid))
    # Nine tenths of half of 160 GB leave 2 GB beside the weights, and a sequence's states take 63 MB.
    assert "--max-num-seqs=31" in arguments(folder, "gpu", tensor_parallel=2)
