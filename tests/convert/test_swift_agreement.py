"""Converted recipes give the rewards and advantages that ms-swift 4.6's own functions gave, and train."""

import json
import tomllib

import pytest
import torch

from rlctl.config.load import recipe_file
from rlctl.engine.losses.advantages import advantages
from rlctl.rewards.types import RewardInput, Truth
from tests.docs.pages import DOCS, code_blocks_in
from tests.support import launches, local
from tests.support.models import make_phrase_model
from tests.support.refusals import refused

GRPO = "NPROC_PER_NODE=1 NNODES=1 CUDA_VISIBLE_DEVICES= swift rlhf --rlhf_type grpo --model model"
GRPO += " --dataset rows.jsonl --per_device_train_batch_size 8 --max_completion_length 40"
# Each has a completion, its row's solution, and its number of tokens.
SAMPLES = [
    ("<think>a b c\nA B C</think>\n<answer>4</answer>", "<think>2+2=4, not 5</think><answer>4</answer>", 10),
    ("<think>a</think><answer>3</answer> no <answer>4</answer>", "4", 25),
    ("<think>so so so so so</think><answer>4</answer>\n", "Two plus 2 is 4.", 40),
    ("<think>a</think>\nAction: f\nAction Input: 4", "4", 31),
    ("It is $\\boxed{\\frac{1}{2}}$.", "We halve. $\\boxed{0.5}$", 1),
    ("", "no answer", 36),
]


def recipe_of(flags):
    return recipe_file.validate(tomllib.loads(launches.converted("swift", f"{GRPO} {flags}").text), "")


@pytest.mark.parametrize(
    ("flags", "recorded"),
    [
        ("accuracy", [1, 0, 1, 0, 1, 0]),
        ("format", [1, 1, 0, 0, 0, 0]),
        ("react_format", [0, 0, 0, 1, 0, 0]),
        ("cosine", [0.926777, -0.154329, 0.5, -0.059899, 0.999229, -0.012236]),
        (
            "cosine --cosine_max_len 50 --cosine_max_len_value_wrong -0.1",
            [0.952254, -0.3, 0.547746, -0.226375, 0.999507, -0.172515],
        ),
        ("repetition", [0, 0, 0, 0, 0, 0]),
        ("repetition --repetition_n_grams 2 --repetition_max_penalty -0.5", [0, 0, -0.125, 0, 0, 0]),
        ("soft_overlong --soft_cache_length 10", [0, 0, -1, -0.1, 0, -0.6]),
        ("soft_overlong --soft_cache_length 4 --soft_max_length 32", [0, 0, -3, -0.75, 0, -2]),
    ],
)
def test_a_built_in_reward_gives_ms_swifts_scores(flags, recorded):
    (reward,) = recipe_of(f"--reward_funcs {flags}").reward
    score = reward.build(40)
    scores = [score(RewardInput(text, Truth("", truth, {}), tokens)).value for text, truth, tokens in SAMPLES]
    assert scores == pytest.approx(recorded, abs=1e-6)


@pytest.mark.parametrize("options", [{"cosine_max_len": 3}, {"repetition_n_grams": 0}])
def test_an_option_that_the_function_cannot_use_is_refused(options):
    table = recipe_of("--reward_funcs repetition").model_dump(exclude_unset=True)
    table["reward"][0]["options"] = options
    with refused("reward repetition", *options):
        recipe_file.validate(table, "")


@pytest.mark.parametrize(
    ("flags", "recorded"),
    [
        ("grpo", [1.154501, -0.57725, 0, -0.7559, 1.133851]),
        ("grpo --scale_rewards batch", [0.419288, -0.209644, 0, -1.257863, 1.886794]),
        ("rloo", [1, -0.5, 0, -3, 4.5]),
        ("reinforce_plus_plus", [0.49233, -0.246165, 0, -1.476989, 2.215483]),
        ("reinforce_plus_plus --scale_rewards none", [0.666667, -0.333333, 0, -2, 3]),
    ],
)
def test_an_estimator_gives_ms_swifts_advantages(flags, recorded):
    settings = recipe_of(f"--reward_funcs format --advantage_estimator {flags}").algorithm
    rewards = torch.tensor([[1, 0, 0], [2, 2, 2], [0, 1, 5]], dtype=torch.float64)
    found = advantages(settings.estimator, [list(group[:, None]) for group in rewards], settings.std_epsilon)
    assert [found[index].item() for index in (0, 1, 3, 6, 8)] == pytest.approx(recorded, abs=1e-6)


def test_grpo_trains_on_chat_rows_with_the_manuals_wrapper_around_an_orm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = code_blocks_in((DOCS / "guides/from-swift.md").read_text())
    (plugin,) = (block for block in blocks if block.file_name == "plugin.py")
    (tmp_path / "plugin.py").write_text(plugin.text)
    make_phrase_model(tmp_path / "model", [" " * (n // 2) + ("no", "yes")[n % 2] for n in range(200)])
    rows = [{"messages": [{"role": "user", "content": f"{n}?"}], "solution": "yes"} for n in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--external_plugins plugin.py --reward_funcs exact_match soft_overlong --soft_cache_length 4"
    flags += " --max_completion_length 1 --generation_batch_size 16 --max_steps 2 --use_cpu true"
    (tmp_path / "my.toml").write_text(launches.converted("swift", f"{GRPO} {flags}").text)
    result = local.run(tmp_path / "my.toml")
    assert result.state == "succeeded", result.end
    samples = result.samples(1)
    # One token at a limit of 1 has the whole penalty.
    assert [sample.reward for sample in samples] == [(s.response.strip() == "yes") - 1 for s in samples]
    assert {sample.reward for sample in samples} == {-1, 0} and result.metrics[1]["grad_norm"] > 0
