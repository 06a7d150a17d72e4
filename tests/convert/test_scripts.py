"""What the converters do alike: how they read shell scripts, keep secrets out, and note differences."""

import shlex
from pathlib import Path

import pytest

from rlctl.errors import BadInput
from tests.convert.test_miles import LEAST
from tests.convert.test_verl import GRPO, among
from tests.support import launches
from tests.support.launches import ROLLOUT
from tests.support.refusals import assert_names, refused

SIZES = "--per_device_train_batch_size 8 --gradient_accumulation_steps 1"
COMMANDS = {
    "trl": f"trl grpo --model_name_or_path org/m --dataset_name org/d --reward_funcs accuracy_reward {SIZES}",
    "swift": f"swift rlhf --rlhf_type grpo --model m --dataset rows.jsonl --reward_funcs format {SIZES}",
    "verl": shlex.join(GRPO),
    "miles": " ".join(LEAST.split()),
}
both = pytest.mark.parametrize("tool", ["trl", "swift"])


@pytest.fixture(autouse=True)
def an_empty_folder_and_no_launch_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("NPROC_PER_NODE", "NNODES", "CUDA_VISIBLE_DEVICES", "SEED"):
        monkeypatch.delenv(name, raising=False)


def test_trls_command_is_found_in_a_script_that_is_never_run():
    Path("train.sh").write_text(
        "export CUDA_VISIBLE_DEVICES=0,1 NCCL_DEBUG=WARN\n"
        "python prepare.py && touch ran; echo trl sft\n"
        "trl vllm-serve --model org/m &\n"
        f"MODE=hard nohup {COMMANDS['trl']} \\\n"
        '  --run_name "$(touch ran)" --seed ${SEED:-5} "$@" > log 2>&1\n'
    )
    result = launches.converted("trl", "train.sh")
    wanted = {"rollout.prompts_per_step": 2, "seed": 5, "name": None, "env.set": {"MODE": "hard"}}
    assert among(result.keys, wanted) == wanted
    assert "NCCL_DEBUG" in result.told and not Path("ran").exists()


@both
def test_a_command_that_a_comment_cuts_off_gets_an_error(tool):
    with refused(f"convert {tool}, line 3", "backslash"):
        launches.converted(tool, f"{COMMANDS[tool]} \\\n # --seed 1 \\\n --max_steps 2")


@pytest.mark.parametrize(
    "start",
    ["declare -x NPROC_PER_NODE=4", "set -ae; NPROC_PER_NODE=4", ": ${N:=4}; export NPROC_PER_NODE=${N:-1}"],
)
def test_the_shells_other_ways_to_set_a_variable_are_followed(start):
    assert launches.converted("swift", f"{start}\n{COMMANDS['swift']}").keys["rollout.prompts_per_step"] == 4


@pytest.mark.parametrize(
    ("start", "flags", "culprit"),
    [
        ("SEED=1; read SEED", "--seed $SEED", "--seed"),
        ("MORE=(--beta 1)", '--log_completions "${MORE[@]}"', "${MORE[@]}"),
    ],
)
def test_a_value_that_is_read_in_or_an_array_is_refused(start, flags, culprit):
    assert list(launches.refused("trl", f"{start}\n{COMMANDS['trl']} {flags}")) == [culprit]


@pytest.mark.parametrize(
    ("tool", "flags"), [("trl", "--output_dir a#b --seed 3"), ("verl", "hydra.run.dir=a#b data.seed=3")]
)
def test_only_a_hash_at_the_start_of_a_word_begins_a_comment(tool, flags):
    assert launches.converted(tool, f"{COMMANDS[tool]} {flags} # it's a comment").keys["seed"] == 3


@pytest.mark.parametrize(
    ("tool", "start", "flags", "converts"),
    [
        ("trl", "JUDGE_APIKEY=sesame KEY_2=sesame DB_PASS=sesame", "", True),
        ("trl", "export ANYTHING=sesame &&", "", True),
        ("trl", "JUDGE=$INHERITED_KEY", "", True),
        ("trl", "WANDB_BASE_URL=https://me:sesame@host", "--report_to wandb", False),
        ("swift", "", "--system $INHERITED_KEY", False),
        ("swift", "", """--use_vllm true --vllm_engine_kwargs '{"hf_token": "sesame"}'""", True),
        ("verl", "", f"{ROLLOUT}.name=vllm +{ROLLOUT}.engine_kwargs.vllm.hf_token=sesame", True),
        ("verl", "", "custom_reward_function={path:r.py,reward_kwargs:{api_key:sesame}}", False),
        ("miles", "", "--sglang-admin-api-key sesame", True),
        ("miles", "WANDB_API_KEY=sesame", "", False),
    ],
)
def test_a_secret_reaches_neither_the_recipe_nor_the_report(tool, start, flags, converts, monkeypatch):
    monkeypatch.setenv("INHERITED_KEY", "sesame")
    try:
        result = launches.converted(tool, f"{start} {COMMANDS[tool]} {flags}")
    except BadInput as error:
        assert not converts and "sesame" not in error.cause + error.fix
    else:
        assert converts and "sesame" not in result.text + result.told


def test_a_setting_that_only_looks_like_a_secret_is_kept():
    kwargs = "{eos_token:end,answer_key:label,api_key:EMPTY}"
    result = launches.converted("verl", *GRPO, f"custom_reward_function={{path:r.py,reward_kwargs:{kwargs}}}")
    assert result.keys["reward.0.kwargs"] == {"eos_token": "end", "answer_key": "label", "api_key": "EMPTY"}


@pytest.mark.parametrize(
    ("tool", "flags", "named"),
    [
        ("trl", "--use_vllm --vllm_max_model_length 600", "--vllm_max_model_length"),
        ("trl", "--use_peft --load_in_4bit --use_bnb_nested_quant", "double"),
        ("trl", "--group_by_length", "similar length"),
        ("trl", "--average_tokens_across_devices false", "all devices"),
        ("swift", "--use_vllm true --vllm_max_model_len 600", "--vllm_max_model_len"),
        ("swift", "--use_vllm true --top_p 0.9", "truncated"),
        ("swift", "--quant_method bnb --quant_bits 4", "double"),
        ("swift", "--max_model_len 9000", "RoPE"),
    ],
)
def test_a_flag_that_changes_the_result_a_little_is_pointed_out(tool, flags, named):
    assert_names(" ".join(launches.converted(tool, f"{COMMANDS[tool]} {flags}").differences), named)
