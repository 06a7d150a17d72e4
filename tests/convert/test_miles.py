"""`convert miles`. Expected defaults are those in Miles's source, and for its default backend, Megatron's."""

import shlex

import pytest

from tests.convert.test_verl import among
from tests.support import launches
from tests.support.refusals import assert_names

LEAST = """--hf-checkpoint org/model --prompt-data rows.jsonl --rm-type math --num-rollout 100
    --rollout-batch-size 16 --n-samples-per-prompt 4 --rollout-max-response-len 256"""
EVAL = "--eval-interval 5 --eval-prompt-data aime aime.jsonl"
PPO = "--advantage-estimator ppo --normalize-advantages"


def converted(more):
    return launches.converted("miles", *LEAST.split(), *more.split())


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (
            "",
            {
                "algorithm.estimator": "grpo",
                "algorithm.aggregation": "sequence_mean",
                "algorithm.dual_clip": None,
                "algorithm.clip_high": 0.2,
                "algorithm.kl_coef": None,
            },
        ),
        (
            "",
            {
                "data.prompt_key": "input",
                "data.chat_template": "none",
                "data.shuffle": False,
                "data.max_prompt_tokens": 10**6,
                "rollout.engine": "sglang",
            },
        ),
        (
            "",
            {
                "train.lr": 1e-6,
                "train.betas": [0.9, 0.999],
                "train.weight_decay": 0.01,
                "train.schedule": "linear",
                "train.max_grad_norm": 1,
            },
        ),
        (
            "--train-backend fsdp",
            {
                "train.lr": 1e-6,
                "train.betas": [0.9, 0.95],
                "train.weight_decay": 0,
                "train.schedule": "constant",
            },
        ),
        (
            "--eps-clip=0.1 --eps-clip-c 3",
            {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.1, "algorithm.dual_clip": 3},
        ),
        (
            "--calculate-per-token-loss --disable-grpo-std-normalization",
            {"algorithm.aggregation": "token_mean", "algorithm.estimator": "dr_grpo"},
        ),
        ("--disable-rewards-normalization --n-samples-per-prompt 1", {"algorithm.estimator": "reinforce"}),
        (
            "--advantage-estimator gspo",
            {"algorithm.estimator": "grpo", "algorithm.loss": "gspo", "algorithm.clip_low": 0.2},
        ),
        (
            "--advantage-estimator reinforce_plus_plus --normalize-advantages --kl-coef 0.01",
            {"algorithm.estimator": "reinforce++", "algorithm.kl_in": "reward", "algorithm.kl_coef": 0.01},
        ),
        (
            f"{PPO} --lr 2e-6 --num-critic-only-steps 3",
            {
                "algorithm.type": "ppo",
                "algorithm.gae_lambda": 1,
                "algorithm.value_clip": 0.2,
                "algorithm.critic_lr": 2e-6,
                "algorithm.critic_warmup_steps": 3,
            },
        ),
        ("--kl-loss-coef 0.1", {"algorithm.kl_coef": None}),
        (
            "--kl-loss-coef 0.1 --use-kl-loss",
            {"algorithm.kl_coef": 0.1, "algorithm.kl_estimator": "k1", "algorithm.kl_in": "loss"},
        ),
        (
            "--kl-loss-coef 0.1 --use-kl-loss --kl-loss-type k3 --use-unbiased-kl",
            {"algorithm.kl_estimator": "k3_unbiased"},
        ),
        ("--use-tis --tis-clip 3", {"algorithm.correction": "truncate", "algorithm.correction_high": 3}),
        (
            "--global-batch-size 16 --lr-warmup-iters 40",
            {"train.updates_per_step": 4, "train.warmup_steps": 10},
        ),
        (
            "--num-steps-per-rollout 2 --lr-warmup-fraction 0.05",
            {"train.updates_per_step": 2, "train.warmup_steps": 5},
        ),
        (
            "--num-epoch 3 --rollout-top-k -1 --lr 1 --lr 2",
            {"train.steps": 100, "train.epochs": None, "train.lr": 2},
        ),
        ("--rollout-shuffle --no-rollout-shuffle", {"data.shuffle": False}),
        (
            '--apply-chat-template --apply-chat-template-kwargs {"enable_thinking":false}',
            {"data.chat_template": None, "data.template_kwargs": {"enable_thinking": False}},
        ),
        (
            "--dynamic-sampling-filter-path hub.check_reward_nonzero_std --over-sampling-batch-size 64",
            {"algorithm.resample_rounds": 1000},
        ),
        ("--rm-type dapo --reward-key score", {"reward.0.type": "math", "reward.0.weight": 2}),
        (
            f"{EVAL} reward math.jsonl aime more.jsonl --n-samples-per-eval-prompt 16",
            {
                "data.eval": {"aime": "aime.jsonl", "reward-2": "math.jsonl", "aime-2": "more.jsonl"},
                "eval.samples_per_prompt": 16,
                "eval.temperature": None,
            },
        ),
        (
            f"{EVAL} --rollout-top-p 0.9 --rollout-top-k 20 --eval-top-k -1 --eval-max-response-len 999",
            {
                "rollout.top_p": 0.9,
                "rollout.top_k": 20,
                "eval.top_p": None,
                "eval.top_k": 0,
                "eval.max_response_tokens": 999,
            },
        ),
        (f"{EVAL} --eval-top-k 1 --eval-top-p 0.7", {"eval.temperature": 0}),
        (
            "--actor-num-nodes 2 --actor-num-gpus-per-node 4 --rollout-num-gpus 8",
            {"resources.nodes": 2, "rollout.devices_per_node": 4},
        ),
        (
            "--sglang-cuda-graph-bs 1 2 4 --sglang-disable-radix-cache --sglang-context-length 9",
            {"rollout.engine_args": {"cuda_graph_bs": ["1", "2", "4"], "disable_radix_cache": True}},
        ),
        (
            "--true-on-policy-mode --sglang-attention-backend fa3",
            {"rollout.engine": "native", "rollout.true_on_policy": True, "rollout.engine_args": None},
        ),
        (
            "--use-wandb --wandb-project sums --wandb-group 007",
            {"tracking.wandb_project": "sums", "name": "007"},
        ),
    ],
)
def test_a_flag_or_its_default_becomes_the_key_that_means_the_same(flags, wanted):
    assert among(converted(flags).keys, wanted) == wanted


@pytest.mark.parametrize(
    "flags",
    [
        *("--rollout-top-p 2", "--rollout-stop", "--rollout-stop-token-ids 7", "--partial-rollout"),
        *("--optimizer sgd", "--hidden-dropout 0.1", "--lr-decay-style WSD", "--lr-decay-iters 7", "--fp16"),
        *("--global-batch-size 48", "--num-steps-per-rollout 3", "--n-samples-per-prompt 1"),
        *("--advantage-estimator reinforce_plus_plus_baseline", "--normalize-advantages", "--kl-coef 0.1"),
        *("--rm-type f1", "--custom-rm-path mine.reward", "--custom-generate-function-path mine.play"),
        *("--use-rollout-logprobs", "--use-tis --tis-clip-low 0.5", "--over-sampling-batch-size 64"),
        *("--prompt-data rows.jsonl@[0:10]", "--apply-chat-template --apply-chat-template-kwargs {"),
        *(
            "--lr",
            "--lr 1e-6 2e-6",
            "--lr=",
            "--colocate false",
            "--hf-checkpoint $LAB/model",
            "--rollout_top_p 1",
        ),
        *(f"{EVAL} --eval-input-key other", f"{PPO} --critic-load /critic"),
        "--use-kl-loss --kl-loss-coef 0.1 --ref-update-interval 5",
        "--use-kl-loss --kl-loss-coef 0.1 --use-unbiased-kl",
        "--sglang-preferred-sampling-params {}",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags):
    culprit = [word for word in flags.split() if word.startswith("--")][-1].partition("=")[0]
    assert list(launches.refused("miles", *LEAST.split(), *flags.split())) == [culprit]


@pytest.mark.parametrize(
    ("value", "named"),
    [("null", "null"), ('"\\ud800"', "character"), ("[" * 400 + "]" * 400, "nested")],
    ids=["null", "surrogate", "deep"],
)
def test_json_that_no_recipe_can_hold_is_refused(value, named):
    more = "--apply-chat-template", "--apply-chat-template-kwargs", f'{{"a": {value}}}'
    assert_names(launches.refused("miles", *LEAST.split(), *more)[more[1]], named)


def test_stop_strings_keep_their_white_space():
    stops = ["\n\nQuestion:", "\n", " END"]
    as_words = [*LEAST.split(), "--rollout-stop", *stops, " ", " --colocate"]
    as_one_string = [f"{LEAST} --rollout-stop \\\n {shlex.join(stops)} \\\r\n --colocate"]
    for arguments in (as_words, as_one_string):
        assert launches.converted("miles", *arguments).keys["rollout.stop"] == stops


def test_all_that_is_missing_is_named_at_once():
    assert set(launches.refused("miles", "--n-samples-per-prompt", "2")) == {
        word for word in LEAST.split() if word.startswith("--") and word != "--n-samples-per-prompt"
    }


def test_megatrons_pipeline_and_architecture_are_not_needed_and_what_differs_is_noted():
    idle = """--swiglu --num-layers 36 --rotary-base 1000000 --pipeline-model-parallel-size 2
        --sequence-parallel --recompute-method uniform --attention-dropout 0.0 --hidden-dropout 0.0
        --balance-data --save /out --ref-load /converted --wandb-key open-sesame"""
    result = converted(f"{EVAL} {idle}")
    assert list(result.unneeded) == [word for word in idle.split() if word.startswith("--")]
    assert_names("\n".join(result.differences), "Megatron", "--ref-load")
    assert [difference for difference in result.differences if difference not in result.text] == []
    assert "open-sesame" not in result.text + result.told
