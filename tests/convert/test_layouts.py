"""How the other trainers' parallel sizes become the recipe's layout, and where their remote files go."""

import pytest

from tests.convert.test_miles import LEAST
from tests.convert.test_verl import GRPO, among
from tests.support import launches
from tests.support.launches import ACTOR, REF, ROLLOUT, under
from tests.support.refusals import assert_names

KEYS = ("context_parallel", "expert_parallel", "sharding", "micro_batch_tokens")
TRL = "trl sft --model_name_or_path org/m --dataset_name org/d --completion_only_loss --num_processes 16"


def layout(result):
    return tuple(result.keys.get(f"train.{key}") for key in KEYS)


@pytest.mark.parametrize(
    ("backend", "group", "sizes", "wanted"),
    [
        ("dp", "fsdp_config", "fsdp_size=-1", (None, None, None, 1000)),
        ("dp", "fsdp_config", "ulysses_sequence_parallel_size=4 fsdp_size=4", (4, None, "hybrid", 4000)),
        ("dp", "fsdp_config", "fsdp_size=16", (None, None, "full", 1000)),
        # Tensor parallelism splits a micro-batch too, but verl's budget does not grow with it.
        (
            "megatron",
            "megatron",
            "tensor_model_parallel_size=4 context_parallel_size=2",
            (8, None, None, 2000),
        ),
        (
            "megatron",
            "megatron",
            "pipeline_model_parallel_size=2 expert_model_parallel_size=16",
            (None, 16, None, 1000),
        ),
        (
            "veomni",
            "veomni",
            "ulysses_parallel_size=2 fsdp_size=4 expert_parallel_size=8",
            (2, 8, "hybrid", 2000),
        ),
        ("veomni", "veomni", "ulysses_parallel_size=2 fsdp_size=8", (2, None, "full", 2000)),
        ("veomni", "veomni", "fsdp_size=8 expert_parallel_size=16", (None, 16, "full", 1000)),
        (
            "torchtitan",
            "torchtitan",
            "context_parallel_size=2 data_parallel_replicate_size=4",
            (2, None, "hybrid", 1000),
        ),
    ],
)
def test_each_of_verls_backends_gives_its_layout_and_token_budget(backend, group, sizes, wanted):
    budget = under(ACTOR, "use_dynamic_bsz=True ppo_max_token_len_per_gpu=1000")
    flags = f"model_engine={backend}", "trainer.nnodes=4", *budget, *under(f"{ACTOR}.{group}", sizes)
    result = launches.converted("verl", *GRPO, *flags, *under(f"{REF}.{group}", sizes))
    assert layout(result) == wanted


def test_verls_older_ulysses_key_wins_and_one_node_needs_no_sharding():
    sizes = "ulysses_sequence_parallel_size=2 fsdp_config.ulysses_sequence_parallel_size=4"
    result = launches.converted("verl", *GRPO, *under(ACTOR, f"{sizes} fsdp_config.fsdp_size=4"))
    assert layout(result) == (2, None, None, None)


def test_experts_that_verl_spreads_beyond_a_replica_are_pointed_out():
    sizes = "name=vllm tensor_model_parallel_size=2 data_parallel_size=4 expert_parallel_size=8"
    result = launches.converted("verl", *GRPO, *under(ROLLOUT, sizes))
    assert result.keys["rollout.expert_parallel"] == 2
    assert_names(" ".join(result.differences), "rollout.expert_parallel", "8")


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (
            "--tensor-model-parallel-size 2 --context-parallel-size 4 --pipeline-model-parallel-size 2 "
            "--expert-model-parallel-size 8 --use-dynamic-batch-size --max-tokens-per-gpu 1000",
            (8, 8, None, 4000),
        ),
        ("--train-backend fsdp --dp-replicate-size 4", (None, None, "hybrid", None)),
        ("--train-backend fsdp --dp-replicate-size 2", (None, None, "full", None)),
    ],
)
def test_miless_sizes_give_the_layout_and_token_budget(flags, wanted):
    assert layout(launches.converted("miles", f"{LEAST} --actor-num-nodes 4 {flags}")) == wanted


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("16 --sglang-ep-size 16", (8, 8, None, 8)),
        ("4 --sglang-ep-size 4 --true-on-policy-mode", (None, 4, None, 8)),
        ("4 --sglang-ep-size 2 --true-on-policy-mode", (None, None, 4, 8)),
    ],
)
def test_a_replica_keeps_the_devices_of_miless_engine_within_a_node(flags, wanted):
    pool = "--actor-num-nodes 2 --rollout-num-gpus 12 --rollout-num-gpus-per-engine"
    keys = launches.converted("miles", f"{LEAST} {pool} {flags}").keys
    names = "tensor_parallel", "expert_parallel", "pipeline_parallel", "devices_per_node"
    assert tuple(keys.get(f"rollout.{name}") for name in names) == wanted


@pytest.mark.parametrize(
    ("flags", "context", "sharding"),
    [
        ("""--parallelism_config '{"cp_size": 2, "tp_size": 2, "dp_replicate_size": 2}'""", 4, "hybrid"),
        ("--use_parallelism_config --parallelism_config_sp_size 4", 4, None),
        ("--parallelism_config_sp_size 4", None, None),
    ],
)
def test_accelerates_sizes_count_where_accelerate_reads_them(flags, context, sharding):
    result = launches.converted("trl", f"{TRL} --num_machines 2 {flags}")
    assert layout(result) == (context, None, sharding, None)
    assert result.keys["train.batch_size"] == 8 * 16 // (context or 1)


def test_a_size_that_does_not_divide_the_ranks_is_blamed_on_its_flag():
    flag = f"{ACTOR}.ulysses_sequence_parallel_size"
    assert list(launches.refused("verl", *GRPO, f"{flag}=3")) == [flag]


def test_urls_carry_over_and_verls_remote_folder_becomes_the_mirror():
    flags = {
        "model.path": "actor_rollout_ref.model.path=hdfs://host/model",
        "checkpoint.mirror": "trainer.default_hdfs_dir=hdfs://host/out",
        "data.train": "data.train_files=hdfs://host/train.parquet",
    }
    wanted = {key: flag.partition("=")[2] for key, flag in flags.items()}
    wanted |= {"data.train": [wanted["data.train"]], "checkpoint.save": None}
    result = launches.converted("verl", *GRPO, *flags.values(), f"{ACTOR}.checkpoint.save_contents=[model]")
    assert among(result.keys, wanted) == wanted
    assert_names(" ".join(result.differences), "mirror")
    keys = launches.converted("miles", f"{LEAST} --hf-checkpoint s3://b/m --prompt-data s3://b/a.jsonl").keys
    assert (keys["model.path"], keys["data.train"]) == ("s3://b/m", "s3://b/a.jsonl")
