"""`rlctl convert swift`. Expected values come from ms-swift 4.6's source, or were worked on paper."""

import json
import shlex
from pathlib import Path

import pytest

from tests.convert.test_verl import among
from tests.support import launches
from tests.support.refusals import assert_names, refused

DATA = "--model model --dataset rows.jsonl"
SFT, DPO = f"sft {DATA}", f"rlhf {DATA}"
GRPO = f"rlhf --rlhf_type grpo {DATA} --reward_funcs format --per_device_train_batch_size 8"
GKD = f"rlhf --rlhf_type gkd {DATA} --teacher_model teacher --lmbda 1 --temperature 1"
SCRIPT = """\
#!/bin/bash
# swift rlhf --rlhf_type kto, in a comment that doesn't count
export NPROC_PER_NODE=${GPUS:-4}
MODEL=/models/policy; SIZES="--num_generations 4 --per_device_train_batch_size 2"
SYSTEM="Spend \\$5 on
\\"$MODEL\\"."
CUDA_VISIBLE_DEVICES=4,5,6,7 nohup swift rollout --model $MODEL \\
    --vllm_tensor_parallel_size 2 --vllm_data_parallel_size 2 > server.log 2>&1 &
until [ -s server.log ]; do touch ran; done

CUDA_VISIBLE_DEVICES=0,1,2,3 \\
swift rlhf --rlhf_type grpo --model "${MODEL}" $SIZES \\
    --dataset rows.jsonl#640 --num_train_epochs 1 --system "$SYSTEM" --stop_words '$ ' \\
    --gradient_accumulation_steps $(expr 16 / $NPROC_PER_NODE) --reward_funcs accuracy \\
    --use_vllm true --vllm_mode server --vllm_server_host 127.0.0.1 "$@" | tee train.log  # the end
"""


@pytest.fixture(autouse=True)
def an_empty_folder_and_no_launch_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("NPROC_PER_NODE", "NNODES", "CUDA_VISIBLE_DEVICES", "USE_HF", "GPUS"):
        monkeypatch.delenv(name, raising=False)


def converted(command):
    return launches.converted("swift", *shlex.split(command))


def reasons(command):
    return launches.refused("swift", *shlex.split(command))


def assert_keys(command, wanted):
    assert among(converted(command).keys, wanted) == wanted


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_script_is_read_as_the_shell_would_and_never_run(start, line_end):
    Path("train.sh").write_bytes((start + SCRIPT.replace("\n", line_end)).encode())
    wanted = {
        "model.path": "/models/policy",
        "data.system": 'Spend $5 on\n"/models/policy".',
        "rollout.stop": ["$ "],
        "rollout.prompts_per_step": 8,  # 2 x 4 x 4 completions, in groups of 4
        "train.steps": 80,
        "resources.devices_per_node": 4,
        "rollout.devices_per_node": 4,
        "rollout.tensor_parallel": 2,
    }
    assert_keys("train.sh", wanted)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("script", "culprit"),
    [
        (f"NPROC_PER_NODE=$(nproc) swift {SFT}", "NPROC_PER_NODE"),
        (f"R=8\nif true; then R=4; fi\nswift {SFT} --lora_rank $R", "--lora_rank"),
        (f"R=8\nfalse && R=4\nswift {SFT} --lora_rank $R", "--lora_rank"),
        (f"R=8\nfor R in 1 2; do swift {SFT} --lora_rank $R; done", "--lora_rank"),
        (f"swift {SFT} --logging_steps 5 $MORE_FLAGS", "${MORE_FLAGS}"),
        (f"accelerate launch swift/cli/sft.py {DATA}", "accelerate"),
        (
            f"swift rollout --multi_turn_scheduler mine &\nswift {GRPO} --use_vllm true --vllm_mode server",
            "swift rollout --multi_turn_scheduler",
        ),
    ],
)
def test_what_only_running_the_script_would_tell_is_refused(script, culprit):
    assert list(launches.refused("swift", script)) == [culprit]


@pytest.mark.parametrize(
    ("script", "place", "named"),
    [
        (f"swift {SFT} \\\n  # --lora_rank 4 \\\n  --lora_alpha 8", "train.sh, line 3", "backslash"),
        (f"\nswift {SFT} --system 'open", "train.sh, line 2", "quote"),
        (f"swift {SFT}\nswift {DPO}", "train.sh", 2),
        (f"megatron {SFT}", "train.sh", 0),
        pytest.param("true;" * 2001, "train.sh", 2000, id="many commands"),
        ("A=aa\n" + "A=$A$A\n" * 40, "train.sh", "256 KiB"),
    ],
)
def test_a_script_without_one_whole_command_gets_an_error(script, place, named):
    Path("train.sh").write_text(script)
    with refused(place, named):
        converted("train.sh")


def test_the_processes_come_from_the_environment_the_command_torchrun_or_the_file(monkeypatch):
    settings = {"model": "model", "dataset": ["rows.jsonl"], "gradient_accumulation_steps": 3}
    Path("sft.json").write_text(json.dumps(settings | {"ENV": {"NPROC_PER_NODE": 2, "NNODES": 2}}))
    flags = f"{DATA} --gradient_accumulation_steps 3"
    wanted = {"train.batch_size": 12, "resources.nodes": 2, "resources.devices_per_node": 2}
    assert_keys("sft sft.json", wanted)
    assert_keys(f"NNODES=2 NPROC_PER_NODE=2 swift sft {flags}", wanted)
    assert_keys(f"torchrun --nnodes=2 --nproc-per-node 2 swift/cli/sft.py {flags}", wanted)
    unexported = launches.converted("swift", f"NPROC_PER_NODE=2\nswift sft {flags}")
    assert unexported.keys["train.batch_size"] == 3
    monkeypatch.setenv("NPROC_PER_NODE", "5")
    assert_keys("sft sft.json", {"train.batch_size": 30})


def test_a_sourced_file_is_not_read_and_the_recipe_says_so():
    Path("env.sh").write_text("export NPROC_PER_NODE=2")
    result = launches.converted("swift", f". env.sh && swift {DPO}")
    assert result.keys["resources.devices_per_node"] == 1
    assert_names(result.differences[0], "source")


def test_flags_override_a_file_except_that_of_version_3():
    Path("sft.yaml").write_text("model: model\ndataset: rows.jsonl\nlearning_rate: 2e-5\nsave_strategy: no\n")
    assert_keys("sft sft.yaml --learning_rate 1", {"train.lr": 1})
    assert_keys("sft --config sft.yaml --learning_rate 1", {"train.lr": 2e-5})


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        (SFT, {"lora.rank": 8, "lora.alpha": 32, "train.lr": 1e-4, "train.batch_size": 16, "seed": 42}),
        (SFT, {"train.schedule": "cosine", "train.weight_decay": 0.1, "train.betas": [0.9, 0.95]}),
        (f"{SFT} --train_type full", {"lora.rank": None, "train.lr": 1e-5, "train.epochs": 3}),
        (f"NPROC_PER_NODE=3 swift {SFT} --per_device_train_batch_size 2", {"train.batch_size": 18}),
        (
            f"NPROC_PER_NODE=4 swift {SFT} --sequence_parallel_size 2",
            {"train.batch_size": 8, "train.context_parallel": 2},
        ),
        (f"CUDA_VISIBLE_DEVICES=0,1 swift {SFT}", {"train.batch_size": 16, "resources.devices_per_node": 2}),
        (f"{SFT} --quant_method bnb --quant_bits 8", {"model.quantization": "int8"}),
        (f"{SFT} --adapters old", {"model.path": "old", "model.base": "model", "lora.rank": None}),
        (f"{SFT} --deepspeed zero2_offload", {"train.offload": ["optimizer"]}),
        (f"{SFT} --val_dataset test.jsonl --save_steps 7", {"eval.every_steps": 7}),
        (f"{SFT} --val_dataset test.jsonl --save_strategy no", {"data.eval": None}),
        (f"{SFT} --report_to wandb", {"tracking.wandb_project": "ms-swift"}),
        (f"{SFT} --max_length 99", {"data.max_example_tokens": 99}),
        (rf"{SFT} --system 'a\nb'", {"data.system": "a\nb"}),
        (DPO, {"algorithm.type": "dpo", "algorithm.beta": 0.1, "train.batch_size": 16}),
        (f"""{DPO} --columns '{{"bad": "rejected_response"}}'""", {"data.rejected_key": "bad"}),
        (GRPO, {"rollout.prompts_per_step": 1, "rollout.temperature": 0.9, "rollout.top_k": None}),
        (GRPO, {"algorithm.kl_coef": 0.04, "algorithm.kl_in": "loss", "rollout.max_response_tokens": 512}),
        (GRPO, {"algorithm.aggregation": "sequence_mean", "algorithm.correction": "none"}),
        (f"{GRPO} --stop_words ' Q:' '\n'", {"rollout.stop": [" Q:", "\n"]}),
        (f"{GRPO} --train_type lora", {"rollout.top_p": 0.9, "rollout.top_k": 50}),
        (
            f"{GRPO} --gradient_accumulation_steps 2 --steps_per_generation 6 "
            "--num_iterations 2 --max_steps 60",
            {"rollout.prompts_per_step": 6, "train.updates_per_step": 3, "train.steps": 10},
        ),
        (f"{GRPO} --advantage_estimator rloo", {"algorithm.estimator": "rloo", "algorithm.kl_in": "reward"}),
        (
            f"{GRPO} --scale_rewards none",
            {"algorithm.estimator": "dr_grpo", "algorithm.aggregation": "sequence_mean"},
        ),
        (
            f"{GRPO} --importance_sampling_level sequence --generation_batch_size 16",
            {"algorithm.loss": "gspo", "algorithm.clip_low": 0.2, "algorithm.clip_high": 0.2},
        ),
        (
            f"{GRPO} --loss_type cispo --epsilon_high 5 --num_iterations 2",
            {"algorithm.loss": "cispo", "algorithm.clip_low": 1, "algorithm.clip_high": 4},
        ),
        (
            f"{GRPO} --dynamic_sample true --overlong_filter true",
            {"algorithm.resample_rounds": 2, "algorithm.mask_truncated": True},
        ),
        (
            f"{GRPO} --use_vllm true --vllm_mode server --async_generate true",
            {"rollout.engine": "vllm", "rollout.devices_per_node": 1, "rollout.max_staleness_steps": 1},
        ),
        (f"{GRPO} --use_vllm true --vllm_server_host host", {"rollout.devices_per_node": 1}),
        (
            f"""{GRPO} --use_vllm true --vllm_engine_kwargs '{{"max_model_len": 9000, "block_size": 32}}'""",
            {"rollout.engine_args": {"block_size": 32}},
        ),
        (
            f"{GRPO} --gradient_accumulation_steps 4 --steps_per_generation 2",
            {"rollout.prompts_per_step": 4, "train.updates_per_step": None},
        ),
        (
            f"{GRPO} --use_vllm true --rollout_importance_sampling_mode token_mask",
            {"algorithm.correction": "mask", "algorithm.correction_low": 0, "algorithm.correction_high": 2},
        ),
        (
            f"{GRPO} --reward_model judge --reward_weights 0.5 2",
            {"reward.0.weight": 0.5, "reward.1.type": "classifier", "reward.1.weight": 2},
        ),
        (
            f"{GRPO} --teacher_model teacher --temperature 1 --teacher_kl_coef 0.5",
            {"algorithm.divergence": "k1", "algorithm.distill_coef": 0.5, "algorithm.task_rewards": True},
        ),
        (GKD, {"algorithm.jsd_alpha": 0.5, "rollout.prompts_per_step": 16, "rollout.samples_per_prompt": 1}),
        (f"{GKD} --beta 1", {"algorithm.divergence": "reverse_kl", "teacher.0.path": "teacher"}),
    ],
)
def test_flags_and_their_defaults_become_keys(command, wanted):
    assert_keys(command, wanted)


@pytest.mark.parametrize(
    ("datasets", "wanted"),
    [
        ("org/name:a/b", {"data.train": ["hf:org/name/a:train", "hf:org/name/b:train"]}),
        ("hf::swift/name", {"data.train": "hf:swift/name:train"}),
        ("modelscope/gsm8k", {"data.train": "hf:openai/gsm8k/main:train"}),
        ("a.jsonl#100 b.csv#300", {"data.weights": [100, 300], "train.steps": 25, "train.epochs": None}),
        ("a.jsonl#1000 --split_dataset_ratio 0.05", {"eval.max_prompts": 50, "train.steps": 60}),
        ("rows.jsonl --split_dataset_ratio 0.1", {"eval.max_prompts": 3, "data.eval": "rows.jsonl"}),
    ],
)
def test_a_datasets_name_gives_its_source_and_its_number_of_rows(datasets, wanted):
    Path("rows.jsonl").write_text("{}\n" * 39)
    assert_keys(f"{SFT} --num_train_epochs 1 --dataset {datasets}", wanted)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (SFT, "--packing true --use_dora true --loss_scale last_round --truncation_strategy right"),
        (SFT, "--model LLM-Research/Llama --dataset swift/self-cognition --system missing.txt"),
        (SFT, "--dataset rows.jsonl#500 --tuner_type vera --learning_rat 1 --external_plugins mine.py"),
        (DPO, "--rpo_alpha 1 --loss_type ipo --ref_model other --label_smoothing 0.1"),
        (DPO, "--rlhf_type kto"),
        (GRPO, "--loss_type sapo --scale_rewards gdpo --reward_funcs toolbench --repetition_penalty 1.1"),
        (GRPO, "--num_generations 3 --sync_ref_model true --reward_weights 1 2"),
        (f"{GRPO} --gradient_accumulation_steps 2", "--steps_per_generation 3"),
        (GKD, "--lmbda 0.5 --temperature 0.9 --gkd_logits_topk 8"),
    ],
)
def test_every_flag_that_would_change_the_result_is_named(command, flags):
    assert set(reasons(f"{command} {flags}")) == {word for word in flags.split() if word.startswith("--")}


def test_flags_for_speed_logging_or_another_algorithm_are_listed_without_their_values():
    flags = (
        "--deepspeed zero3 --padding_free true --num_generations 3 --swanlab_token sesame --hub_token sesame"
    )
    result = converted(f"{DPO} {flags}")
    assert set(result.unneeded) == set(flags.split()[::2])
    assert result.text == converted(DPO).text and "sesame" not in result.told


def test_an_orm_class_is_refused_even_under_a_built_in_name():
    Path("plugin.py").write_text("raise SystemExit\ndef format(completions): ...\norms['format'] = Mine\n")
    assert_names(reasons(f"{GRPO} --external_plugins plugin.py")["--reward_funcs"], "format", "solution_str")
