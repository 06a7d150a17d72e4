"""`rlctl convert trl`: how commands are read, and the keys whose values follow from TRL's source."""

import json

import pytest

from tests.convert.trl_runs.cases import HERE
from tests.support import launches
from tests.support.refusals import refused

RECORDED = json.loads((HERE / "recorded.json").read_text())
REQUIRED = {"model_name_or_path": "org/model", "dataset_name": "org/rows"}
BASE = "--model_name_or_path org/model --dataset_name org/rows"
GRPO = f"grpo {BASE} --reward_funcs accuracy_reward"
SFT = f"sft {BASE}"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def converted(command):
    return launches.converted("trl", *command.split())


def assert_keys(command, expected):
    keys = converted(command).keys
    assert {key: keys.get(key) for key in expected} == expected


@pytest.mark.parametrize("command", RECORDED["defaults"])
def test_every_field_is_known_and_at_trls_default_changes_nothing(command, folder):
    needed = REQUIRED | ({"reward_funcs": ["accuracy_reward"]} if command in ("grpo", "rloo") else {})
    (folder / "all.yaml").write_text(json.dumps(RECORDED["defaults"][command] | needed))
    (folder / "few.yaml").write_text(json.dumps(needed))
    assert converted(f"{command} --config all.yaml").keys == converted(f"{command} --config few.yaml").keys


def test_the_saved_config_of_a_python_script_converts(folder):
    (folder / "args.json").write_text(json.dumps(RECORDED["saved_config"]))
    expected = {"rollout.prompts_per_step": 4, "train.lr": 5e-6, "algorithm.kl_coef": 0.04}
    assert_keys(f"{GRPO} --config args.json", expected)


@pytest.mark.parametrize(
    ("flags", "prompts", "updates", "epochs", "steps"),
    [
        ("", 1, None, None, 12),
        ("--num_processes 2 --gradient_accumulation_steps 4", 8, None, None, 12),
        ("--gradient_accumulation_steps 2 --steps_per_generation 6", 6, 3, None, 4),
        ("--generation_batch_size 32 --num_generations 4 --num_iterations 3", 8, 4, 3, 1),
        ("--gradient_accumulation_steps 4 --steps_per_generation 2", 4, None, None, 12),
    ],
)
def test_batch_sizes_count_completions_and_max_steps_counts_updates(flags, prompts, updates, epochs, steps):
    expected = {"rollout.prompts_per_step": prompts, "train.updates_per_step": updates, "train.steps": steps}
    assert_keys(f"{GRPO} --max_steps 12 {flags}", expected | {"train.epochs_per_step": epochs})


def test_a_batch_that_unsloth_would_enlarge_is_refused_with_unsloths_size():
    command = f"{GRPO} --per_device_train_batch_size 1 --num_generations 6"
    assert "--per_device_train_batch_size 6" in launches.refused("trl", *command.split())["--num_generations"]


@pytest.mark.parametrize(
    ("start", "nodes", "devices"),
    [
        ("trl sft --accelerate_config zero2", None, 8),
        ("CUDA_VISIBLE_DEVICES=0,3,5 trl sft", None, 3),
        ("accelerate launch --config_file cluster.yaml trl/scripts/sft.py", 2, 3),
        ("accelerate launch --config_file=cluster.yaml --num_processes 4 -m trl.scripts.sft", 2, 2),
        ("torchrun --nnodes 3 --nproc-per-node 2 --master_port 29500 sft.py", 3, 2),
        ("deepspeed --num_nodes 2 --num_gpus 4 sft.py", 2, 4),
        ("python -m trl.scripts.sft", None, 1),
    ],
)
def test_the_launcher_gives_the_number_of_processes(start, nodes, devices, folder):
    (folder / "cluster.yaml").write_text("distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 6")
    expected = {"resources.nodes": nodes, "resources.devices_per_node": devices}
    assert_keys(f"{start} {BASE}", expected | {"train.batch_size": 8 * (nodes or 1) * devices})


def test_processes_that_share_a_row_count_once_in_the_batch(folder):
    (folder / "cp.yaml").write_text("num_processes: 8\nparallelism_config: {parallelism_config_cp_size: 4}")
    assert_keys(f"{SFT} --config_file cp.yaml", {"train.context_parallel": 4, "train.batch_size": 16})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--use_peft", {"lora.rank": 16, "lora.alpha": 32, "lora.targets": ["q_proj", "v_proj"]}),
        (
            "--use_peft --use_rslora --lora_target_modules all-linear",
            {"lora.alpha": 32, "lora.rslora": True, "lora.targets": None},
        ),
        (
            "--use_peft --load_in_4bit --dtype bfloat16",
            {"model.quantization": "nf4", "train.master_dtype": None},
        ),
        ('--generation_kwargs {"do_sample":true,"top_k":-1}', {"rollout.top_k": 0}),
        ("--dtype bfloat16", {"model.dtype": "bfloat16", "train.master_dtype": "bfloat16"}),
        ("--bf16 no --no_shuffle_dataset", {"model.dtype": "float32", "data.shuffle": False}),
        ("--warmup-steps=0.1", {"train.warmup_ratio": 0.1, "train.schedule_unit": "update"}),
        ("--warmup_steps 5 --lr_scheduler_type constant", {"train.warmup_steps": None}),
        (
            '--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs {"min_lr_rate":0.5}',
            {"train.schedule": "cosine", "train.min_lr": 5e-7},
        ),
        (
            "--eval_strategy steps --eval_steps 6 --num_iterations 2 --dataset_config main",
            {"data.eval": ["hf:org/rows/main:test"], "eval.every_steps": 3, "eval.samples_per_prompt": 8},
        ),
        (
            '--top_k 50 --min_p 0.1 --generation_kwargs {"stop_strings":["</a>"]}',
            {"rollout.top_k": 50, "rollout.min_p": 0.1, "rollout.stop": ["</a>"]},
        ),
        (
            "--reward_model_name_or_path org/judge --reward_funcs lib.rewards.f --reward_weights 1 -2",
            {"reward.0.type": "classifier", "reward.1.path": "lib/rewards.py", "reward.1.weight": -2},
        ),
    ],
)
def test_flags_become_keys(flags, expected):
    assert_keys(f"{GRPO} {flags}", expected)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flags_take_precedence_over_the_file_whose_secrets_stay_out(encoding, newline, folder):
    text = """
        env: {MODE: 1, JUDGE_API_KEY: hunter2, WANDB_PROJECT: sums}
        model_name_or_path: org/model
        learning_rate: 1e-5
        seed: 3
        report_to: [wandb]
        save_strategy: no
        hub_token: hunter2
        datasets:
          - {path: org/rows, name: hard, split: all, fraction: 3}
          - {path: json, data_dir: more, data_files: {train: a.jsonl, test: b.jsonl}, fraction: 1}
        test_split_size: 50
    """
    (folder / "config.yaml").write_text(text, encoding, newline=newline)
    command = "dpo --seed 4 --config config.yaml"
    expected = {"seed": 4, "train.lr": 1e-5, "tracking.wandb_project": "sums", "env.set": {"MODE": "1"}}
    expected |= {"data.train": ["hf:org/rows/hard:all", "more/a.jsonl"], "data.weights": [3, 1]}
    assert_keys(command, expected | {"eval.max_prompts": 50, "env.secrets": ["HF_TOKEN", "JUDGE_API_KEY"]})
    assert "hunter2" not in converted(command).text + converted(command).told


@pytest.mark.parametrize(("prompt", "template"), [("Hi", "none"), (CHAT, None)])
def test_a_folder_is_split_by_file_name_and_text_prompts_get_no_template(prompt, template, folder):
    (folder / "rows").mkdir()
    for name in ("train-1.json", "train-2.json", "eval.json"):
        (folder / "rows" / name).write_text(json.dumps([{"prompt": prompt}]))
    expected = {"data.train": ["rows/train-1.json", "rows/train-2.json"], "data.eval": ["rows/eval.json"]}
    assert_keys(
        f"{GRPO} --dataset_name rows --eval_strategy epoch", expected | {"data.chat_template": template}
    )


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (GRPO, "--loss_type sapo --repetition_penalty 1.1 --optim adafactor --top_entropy_quantile 0.2"),
        (GRPO, "--per_device_train_batch_size 3 --reward_weights 1 2 --lr_scheduler_type polynomial"),
        (f"{GRPO} --beta 0.1", "--sync_ref_model --learning_rat 1 --bf16 maybe --resume_from_checkpoint out"),
        (f"{GRPO} --gradient_accumulation_steps 2", "--steps_per_generation 3 --reward_funcs accuracy"),
        (f"{SFT} --use_peft", "--packing --use_dora --completion_only_loss false --lora_target_modules .*q"),
        (f"dpo {BASE}", "--loss_type ipo --num_generations 4 --learning_rate $LR"),
        ("sft --model_name_or_path m --dataset_train_split train[:5%]", "--dataset_name org/rows"),
    ],
)
def test_all_flags_that_would_change_the_result_are_refused_at_once(command, flags):
    named = {word for word in flags.split() if word.startswith("--")}
    assert launches.refused("trl", *f"{command} {flags}".split()).keys() == named


@pytest.mark.parametrize(
    ("row", "flag"), [({"messages": CHAT}, "--assistant_only_loss"), ({"text": "Hi"}, "--dataset_text_field")]
)
def test_sft_is_refused_where_trl_would_train_on_the_prompt(row, flag, folder):
    (folder / "rows.jsonl").write_text(json.dumps(row))
    assert list(launches.refused("trl", *f"{SFT} --dataset_name rows.jsonl".split())) == [flag]


def test_flags_that_only_change_how_the_update_is_computed_are_listed():
    flags = "--use_vllm --vllm_mode server --use_liger_kernel --output_dir out --attn_implementation sdpa"
    listed = converted(f"{GRPO} {flags}")
    assert listed.unneeded.keys() == {word for word in flags.split() if word.startswith("--")}
    assert listed.keys == converted(GRPO).keys


@pytest.mark.parametrize(
    ("command", "text", "place"),
    [
        ("kto --config c.yaml", "", "convert trl"),
        ("python train.py --config c.yaml", "", "convert trl"),
        ("sft --config absent.yaml", "", "absent.yaml"),
        ("sft --config c.yaml", "seed: 1\n  bad: [", "c.yaml:2"),
        ("sft --config c.yaml", "- 1", "c.yaml"),
        ("sft --config c.yaml", "datasets: &again [*again]", "c.yaml"),
    ],
)
def test_a_bad_command_or_file_is_named(command, text, place, folder):
    (folder / "c.yaml").write_text(text)
    with refused(place):
        converted(command)
