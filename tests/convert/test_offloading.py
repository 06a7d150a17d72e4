"""Which of verl's and Miles's offload flags mean that state stays on the host during an update."""

import pytest

from tests.support import launches
from tests.support.launches import ACTOR, MODEL

VERL = [f"{MODEL}.path=org/model", "data.train_files=/absent/train.parquet"]
MILES = """--hf-checkpoint org/model --prompt-data a.jsonl --rollout-batch-size 2 --n-samples-per-prompt 2
    --num-rollout 2 --rollout-max-response-len 8 --rm-type math"""


@pytest.mark.parametrize(
    ("settings", "offload"),
    [
        ("fsdp_config.param_offload=True", None),
        ("fsdp_config.param_offload=True fsdp_config.optimizer_offload=True", ["optimizer"]),
        ("megatron.param_offload=True megatron.optimizer_offload=True", ["optimizer"]),
        ("strategy=fsdp2 fsdp_config.offload_policy=True", ["parameters", "optimizer"]),
        ("strategy=fsdp fsdp_config.offload_policy=True", None),
    ],
)
def test_only_verls_offload_policy_keeps_parameters_on_the_host(settings, offload):
    result = launches.converted("verl", *VERL, *launches.under(ACTOR, settings))
    assert result.keys.get("train.offload") == offload
    assert any("train.offload" in line for line in result.differences) == ("param_offload" in settings)


@pytest.mark.parametrize(
    ("flag", "offload"),
    [
        ("--offload-train", None),
        ("--optimizer-cpu-offload", ["optimizer"]),
        ("--fsdp-cpu-offload", ["parameters", "optimizer"]),
    ],
)
def test_only_miless_fsdp_cpu_offload_keeps_parameters_on_the_host(flag, offload):
    assert launches.converted("miles", *MILES.split(), flag).keys.get("train.offload") == offload
