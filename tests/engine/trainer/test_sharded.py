"""Two ranks under FSDP2 against one. `test_layouts.py` has further architectures, on four ranks."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from rlctl.run.checkpoints import CheckpointFolder
from rlctl.run.plan import Plan
from tests.support import local
from tests.support.models import make_model
from tests.support.own_code import make_own_model
from tests.support.ranks import Ranks, peak_bytes_in_loading, values_held, weights_of
from tests.support.recipes import SHORT, write_recipe
from tests.support.reference import GRADIENT_IN_CHECKPOINT, distance

ALL = 'train.offload=["parameters", "optimizer", "activations"]'


@pytest.fixture(scope="module")
def ranks():
    yield (two := Ranks(2))
    two.close()


def two_steps(folder, model, **tables):
    """The ranks get different numbers of micro-batches, so one of them runs dummy micro-batches."""
    train = GRADIENT_IN_CHECKPOINT | {"steps": 2, "micro_batch_tokens": 60, "eps": 1e-3, "lr": 1e-2}
    tables = {"algorithm": {"kl_coef": 0.5}, "checkpoint": {"every_steps": 1}} | tables
    return write_recipe(folder, model, train=train, rollout=SHORT, **tables)


def assert_alike(two, one):
    assert [sample.response for sample in two.samples(2)] == [sample.response for sample in one.samples(2)]
    assert distance(two.tensors(2, "exp_avg"), one.tensors(2, "exp_avg")) < 1e-3
    assert two.metrics[2]["grad_norm"] == pytest.approx(one.metrics[2]["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("qwen3", ["lora.rank=1", "rollout.true_on_policy=true", "train.gradient_checkpointing=true"]),
        ("qwen3", [ALL, "rollout.true_on_policy=true", "rollout.devices_per_node=1"]),
        ("qwen3_moe", ["lora.rank=3", ALL, "train.gradient_checkpointing=true"]),
        ("qwen3_5", ["lora.rank=2", "rollout.true_on_policy=true"]),
        ("gpt_oss", ["lora.rank=2", "rollout.true_on_policy=true"]),
        ("qwen3", ["lora.rank=2", "model.quantization=nf4", "rollout.true_on_policy=true"]),
        ("olmo3", ["algorithm.type=ppo", "rollout.true_on_policy=true"]),
        ("mixtral", ["lora.rank=3", ALL, "train.gradient_checkpointing=true"]),
        ("gpt2", ["lora.rank=3", "algorithm.type=ppo"]),
    ],
)
def test_two_ranks_train_as_one_does(architecture, overrides, ranks, model_of, tmp_path):
    recipe = two_steps(tmp_path, model_of(architecture))
    two = ranks.run(recipe, *overrides)
    assert_alike(two, one := local.run(recipe, *overrides))
    assert two.metrics[1].get("moe/entropy") == one.metrics[1].get("moe/entropy")
    assert two.metrics[2]["kl"] > 0
    assert two.metrics[2]["logprob_gap/max"] <= (0 if "rollout.true_on_policy=true" in overrides else 1e-4)


def test_an_expert_that_gets_no_token_on_one_rank_does_not_upset_the_others(ranks, tmp_path):
    recipe = two_steps(tmp_path, make_own_model(tmp_path / "model"))
    assert_alike(*(group.run(recipe, "model.trust_remote_code=true") for group in (ranks, local)))


def test_a_checkpoint_of_two_ranks_resumes_on_one_and_back(ranks, model_of, tmp_path):
    recipe = two_steps(tmp_path, model_of("qwen3_moe"))
    two, one = ranks.run(recipe), local.run(recipe)
    for source, group in ((two, local), (one, ranks)):
        folder = group.stage(recipe)
        shutil.copytree(*(CheckpointFolder(each.checkpoints).path(1) for each in (source.folder, folder)))
        resumed = group.attempt(folder)
        assert list(resumed.metrics) == [2]
        assert_alike(resumed, source)
        assert distance(resumed.tensors(2), source.tensors(2)) < 1e-4


def test_ranks_get_as_many_tokens_each_and_not_as_many_completions(ranks, model, tmp_path):
    rows = [{"question": "word " * length, "answer": "1"} for length in (60, 1, 2, 3)]
    ranks.run(
        write_recipe(tmp_path, model, rows=rows, data={"shuffle": False}, rollout={"prompts_per_step": 4})
    )
    shares = [arguments[0] for _, method, arguments in ranks.calls if method == "train"]
    first, second = (sum(len(sample.prompt) + sample.response_length for sample in share) for share in shares)
    assert abs(first - second) < 330 < first  # the longest completion with its prompt
    assert len(shares[0]) < len(shares[1]) / 3


def test_no_rank_has_the_whole_model_at_any_moment_of_loading(ranks, tmp_path, any_server):
    """A native model loads with no collective. The profiler misses what gloo's threads free."""
    model = make_model(tmp_path / "model", "qwen3", num_hidden_layers=12)
    recipe = write_recipe(tmp_path, model, rollout={"engine": "vllm"}, lora={"rank": 2, "targets": "q_proj"})
    plan = Plan.read(ranks.stage(recipe).plan)
    for peak in ranks.open(plan).on_all(peak_bytes_in_loading, (model / "model.safetensors").stat().st_size):
        assert 0.5 < peak / (4 * plan.model.shape.parameters) < 0.65


@pytest.mark.parametrize(("architecture", "lora"), [("qwen3", 0), ("llama", 2), ("qwen3_moe", 0)])
def test_where_others_sample_a_rank_holds_only_its_share_and_still_gives_every_weight(
    architecture, lora, ranks, model_of, tmp_path, any_server
):
    recipe = write_recipe(tmp_path, model := model_of(architecture), rollout={"engine": "vllm"})
    plan = Plan.read(ranks.stage(recipe, f"lora.rank={lora}").plan)
    ranks.open(plan).on_all("load_models", ranks.on_all("tune")[0])
    assert ranks.on_all(values_held) == [(plan.model.shape.parameters + plan.model.shape.adapter) // 2] * 2
    for actual in ranks.on_all(weights_of, True):
        tensors = {name: torch.from_numpy(tensor) for name, tensor in actual.items()}
        assert distance(tensors, load_file(model / "model.safetensors")) == 0
    alone = local.loaded_worker(local.stage(recipe))
    assert ranks.on_all("fingerprint", "policy") == [alone.fingerprint("policy")] * 2
