"""Under default settings a run repeats bit for bit, on a GPU too."""

import pytest

from rlctl.config.load import recipe_file
from tests.support import local
from tests.support.recipes import write_recipe
from tests.support.reference import distance


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["resources.accelerator=gpu"], True),
        (["resources.accelerator=gpu", "train.deterministic=false"], False),
        (["resources.accelerator=gpu", "rollout.true_on_policy=false"], False),
        (["resources.accelerator=gpu", "rollout.true_on_policy=false", "train.deterministic=true"], True),
        (["resources.accelerator=npu"], False),
    ],
)
def test_a_gpu_run_is_deterministic_unless_it_asks_for_the_fastest_kernels(
    overrides, expected, model, tmp_path
):
    assert recipe_file.load(str(write_recipe(tmp_path, model)), overrides).is_deterministic is expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    "architecture", ["qwen3", "qwen3_5_moe", "mixtral", "odd_qwen3_5", "gpt2", "capped_gemma2"]
)
def test_a_default_gpu_run_resumes_bit_for_bit(architecture, model_of, tmp_path):
    tables = {"resources": {"accelerator": "gpu"}, "train": {"steps": 2}, "checkpoint": {"every_steps": 1}}
    rollout = {"prompts_per_step": 6, "samples_per_prompt": 16, "max_response_tokens": 64}
    recipe = write_recipe(tmp_path, model_of(architecture), rollout=rollout, **tables)
    unbroken, folder = local.run(recipe), local.stage(recipe)
    local.crash(folder, after=2)
    assert distance(local.attempt(folder).tensors(2), unbroken.tensors(2)) == 0
