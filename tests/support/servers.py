"""The real vLLM and SGLang where they are installed, and recordings of them everywhere."""

import contextlib
import gzip
import json
import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlctl.engine.inference.servers.server import Server
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.workers.server_worker import ServerWorker
from rlctl.run.plan import Plan
from tests.support.models import load_plain, make_model

ENGINES = ["vllm", "sglang"]
RECORDED = Path(__file__).parents[1] / "engine/inference/servers/recorded"


def real(engine):
    """The engine's interpreter. The test must carry the engine's marker."""
    return os.environ[f"{engine.upper()}_PYTHON"]


def on_real(engine, *values):
    """A test's parameters, of which the first names an engine that must be installed."""
    return pytest.param(engine, *values, marks=getattr(pytest.mark, engine))


def replaying(recording, folder):
    """An interpreter."""
    command = [sys.executable, "-I", Path(__file__).with_name("replay.py"), recording]
    (python := folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    python.chmod(0o700)
    return python


def with_weights(model, seed):
    """From NumPy's stable stream, since the recordings depend on them."""
    chance = np.random.RandomState(seed)
    with torch.no_grad():
        for _, one in sorted(model.named_parameters()):
            one.copy_(torch.tensor(chance.normal(one.dim() == 1, 0.1, one.shape)))
    return model


def stable_model(folder, architecture, **changes):
    plain = with_weights(load_plain(make_model(folder, architecture, **changes)), 0)
    plain.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def replica_of(folder, pool="policy", record_to=None):
    plan, exchanges, send = Plan.read(folder.plan), [], Server._send

    async def recording(server, route, body=None, key=""):
        answer = await send(server, route, body, key)
        kept = "\n".join(re.findall(r".*spec_decode.*", answer)) if route == "/metrics" else answer
        exchanges.append(re.sub(r'(?<!\[)"/[^"]*"', '"/PATH"', json.dumps([route, body, kept])))
        return answer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "_send", recording)
        replica = ServerWorker(plan, pool, folder.root / "server.out")
        replica.load_models(MemorySettings(256, False, 8))
        try:
            yield replica
        finally:
            replica.shut_down()
    if record_to:
        versions = json.dumps({name: plan.versions[name] for name in ENGINES if name in plan.versions})
        text = f'{{"versions": {versions}, "exchanges": [\n' + ",\n".join(exchanges) + "\n]}\n"
        record_to.write_bytes(gzip.compress(text.encode(), mtime=0))


def stored_tensors(folder):
    return load_file(folder / "model.safetensors").items()
