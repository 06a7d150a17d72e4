"""A run's libraries download no compiled kernel from the hub."""

import json
import subprocess
import sys

from rlctl.system.environment import Environment
from tests.support.hub import Hub

# bitsandbytes asks for its kernel only on some CPUs, so the program also asks in the library's place.
PROGRAM = """
import contextlib, inspect, re
import rlctl.engine.models
import kernels
from bitsandbytes.backends.cpu import ops
from transformers.integrations.hub_kernels import lazy_load_kernel

(repository,) = re.findall(r'get_kernel\\(\\s*"(.+?)"', inspect.getsource(ops))
with contextlib.suppress(Exception):
    kernels.get_kernel(repository, version=1)
with contextlib.suppress(Exception):
    lazy_load_kernel("finegrained-fp8")
"""


def test_neither_a_new_run_nor_a_stored_run_asks_the_hub_for_a_kernel(tmp_path):
    hub = Hub()
    online = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    new = Environment.capture(online, ())
    older = {name: value for name, value in new.variables.items() if "KERNELS" not in name}
    (tmp_path / "stored").write_text(json.dumps({"variables": older, "secrets": {}, "interpreter": "python"}))
    assert Environment.read(tmp_path / "stored").variables == new.variables

    def run(variables):
        return subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True, check=True)

    assert b"kernel" not in run(new.variables).stderr
    assert hub.requests == []
    run(older)
    assert hub.requests
    hub.shutdown()
