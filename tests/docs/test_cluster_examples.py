"""The set-ups of the cluster guide. No systemd, Slurm or Kubernetes runs them: scripts take their place."""

import configparser
import os
import re
import subprocess
from pathlib import Path

from rlctl.cli.machine_options import parse_address

GUIDE = (Path(__file__).parents[2] / "docs" / "guides" / "cluster.md").read_text()
_PROGRAMS = {
    "hostname": "echo fd00::7 10.1.0.7",
    "kubectl": 'shift 3; exec "$@"',
    "srun": 'printf "%s\\n" "$@"',
    "rlctl": 'printf "%s\\n" "$@"',
}


def example(naming):
    (block,) = (block for block in re.findall(r"```\w+\n(.*?)```", GUIDE, re.DOTALL) if naming in block)
    return block


def arguments_of(script, folder, **variables):
    for name, body in _PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o700)
    variables["PATH"] = f"{folder}{os.pathsep}{os.defpath}"
    return subprocess.check_output(["sh", "-euc", script], env=variables, text=True).splitlines()


def test_the_systemd_unit_locks_memory_survives_an_oom_kill_and_keeps_its_state_private():
    unit = configparser.ConfigParser()
    unit.read_string(example("[Service]"))
    settings = [unit["Service"].get(name) for name in ("LimitMEMLOCK", "OOMPolicy", "StateDirectoryMode")]
    assert settings == ["infinity", "continue", "0700"]


def test_the_slurm_job_asks_for_memory_and_hands_its_cores_to_the_node(tmp_path):
    script = example("#SBATCH")
    asked = dict(re.findall(r"--([\w-]+)=(\S+)", " ".join(re.findall("#SBATCH.*", script))))
    assert "mem" in asked
    arguments = arguments_of(script, tmp_path, SLURM_CPUS_PER_TASK=asked["cpus-per-task"])
    assert "--cpus-per-task=64" in arguments[: arguments.index("rlctl")]


def test_the_kuberay_command_names_one_address_in_a_pod_that_has_two(tmp_path):
    arguments = arguments_of(example("kubectl exec"), tmp_path, POD_IP="10.1.0.7")
    assert parse_address("--ray", arguments[arguments.index("--ray") + 1], 6379) == "10.1.0.7:6379"
