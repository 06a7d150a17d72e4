"""`convert verl`. Expected defaults are those of verl 0.9.1's configuration and source."""

import tomllib

import pytest

from rlctl.engine.jobs import grade
from tests.convert.test_runs import write_parquet
from tests.support import launches
from tests.support.launches import ACTOR, LOSS, MODEL, ROLLOUT, TEACHER, under
from tests.support.recipes import write_rows
from tests.support.refusals import assert_names

LEAST = [f"{MODEL}.path=org/model", "data.train_files=/absent/train.parquet"]
GRPO = [*LEAST, "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=4", "data.val_files=/absent/test.parquet"]
GAE = "algorithm.adv_estimator=gae"
DISTILL = f"distillation.enabled=True {TEACHER}.model_path=org/big distillation.n_gpus_per_node=2"
TURNS = f"{ROLLOUT}.multi_turn"
TOOLS = f"{TURNS}.enable=True {TURNS}.tool_config_path=/absent/tools.yaml"
OVERLONG = "+reward.reward_kwargs.overlong_buffer_cfg"
DAPO = f"reward.reward_manager.name=dapo {OVERLONG}.enable=True {OVERLONG}.len=128"
IS = "algorithm.rollout_correction.rollout_is"


def converted(*more, start=GRPO):
    return launches.converted("verl", *start, *more)


def among(keys, wanted):
    return {key: keys.get(key) for key in wanted}


def test_verls_defaults_are_kept_where_no_flag_is_given():
    wanted = {
        "algorithm.type": "ppo",
        "algorithm.gamma": 1,
        "algorithm.gae_lambda": 1,
        "algorithm.value_clip": 0.5,
        "algorithm.critic_lr": 1e-5,
        "algorithm.kl_coef": None,
        "algorithm.clip_low": 0.2,
        "algorithm.clip_high": 0.2,
        "algorithm.dual_clip": 3,
        "algorithm.aggregation": "token_mean",
        "algorithm.entropy_coef": 0,
        "data.max_prompt_tokens": 512,
        "data.shuffle": True,
        "data.prompt_key": "prompt",
        "rollout.prompts_per_step": 1024,
        "rollout.samples_per_prompt": 1,
        "rollout.temperature": 1,
        "rollout.max_response_tokens": 512,
        "train.epochs": 30,
        "train.updates_per_step": 4,
        "train.lr": 1e-6,
        "train.betas": [0.9, 0.999],
        "train.eps": 1e-8,
        "train.weight_decay": 0.01,
        "train.max_grad_norm": 1,
        "train.schedule": "constant",
        "train.warmup_steps": None,
        "eval.temperature": 0,
        "eval.samples_per_prompt": 1,
        "tracking.wandb_project": None,
    }
    assert among(converted("data.val_files=test.parquet", start=LEAST).keys, wanted) == wanted


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", {"algorithm.estimator": "grpo", "algorithm.kl_coef": None, "reward.0.type": "math"}),
        (f"{ROLLOUT}.n=1", {"algorithm.estimator": "reinforce"}),
        (
            "algorithm.norm_adv_by_std_in_grpo=False",
            {"algorithm.estimator": "dr_grpo", "algorithm.aggregation": "token_mean"},
        ),
        ("algorithm.adv_estimator=rloo", {"algorithm.estimator": "rloo"}),
        (
            f"algorithm.adv_estimator=reinforce_plus_plus {ROLLOUT}.n=1",
            {"algorithm.estimator": "reinforce++"},
        ),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-mean", {"algorithm.aggregation": "sequence_mean"}),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-sum", {"algorithm.aggregation": "sequence_sum"}),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", {"algorithm.aggregation": "constant"}),
        (
            f"{ACTOR}.policy_loss.loss_mode=gspo",
            {
                "algorithm.loss": "gspo",
                "algorithm.dual_clip": None,
                "algorithm.clip_low": 0.2,
                "algorithm.aggregation": "token_mean",
            },
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
            {"algorithm.loss": "cispo", "algorithm.clip_low": 1},
        ),
        (
            f"{ACTOR}.clip_ratio=0.3 {ACTOR}.clip_ratio_high=null",
            {"algorithm.clip_low": 0.2, "algorithm.clip_high": 0.3},
        ),
        (
            f"{ACTOR}.clip_ratio_c=10.0 {ACTOR}.entropy_coeff=1e-3",
            {"algorithm.dual_clip": 10, "algorithm.entropy_coef": 0.001},
        ),
        (f"{ACTOR}.kl_loss_coef=0.1 algorithm.kl_ctrl.kl_coef=0.1", {"algorithm.kl_coef": None}),
        (
            f"{ACTOR}.use_kl_loss=True",
            {"algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "k3", "algorithm.kl_in": "loss"},
        ),
        (
            "algorithm.use_kl_in_reward=True",
            {"algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "k1", "algorithm.kl_in": "reward"},
        ),
        (
            f"{GAE} {ACTOR}.use_kl_loss=true {ACTOR}.kl_loss_type=mse",
            {"algorithm.kl_estimator": "k2", "algorithm.kl_in": "loss"},
        ),
        (
            f"{GAE} trainer.critic_warmup=10 critic.model.path=org/model "
            "critic.optim.lr=2e-5 algorithm.lam=0.9",
            {"algorithm.critic_warmup_steps": 9, "algorithm.critic_lr": 2e-5, "algorithm.gae_lambda": 0.9},
        ),
        (
            f"{IS}=sequence",
            {
                "algorithm.correction": "truncate",
                "algorithm.correction_level": "sequence",
                "algorithm.correction_high": 2,
            },
        ),
        (
            f"{IS}=token {IS}_threshold=0.5_5.0",
            {"algorithm.correction": "mask", "algorithm.correction_low": 0.5, "algorithm.correction_high": 5},
        ),
        (
            f"{DAPO} algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=10",
            {"algorithm.overlong_buffer_tokens": 128, "algorithm.resample_rounds": 9},
        ),
        (f"{OVERLONG}.enable=True {OVERLONG}.len=128", {"algorithm.overlong_buffer_tokens": None}),
        (f"data.train_batch_size=96 {ACTOR}.ppo_mini_batch_size=32", {"train.updates_per_step": 3}),
        (
            f"trainer.total_training_steps=50 trainer.total_epochs=9 "
            f"{ACTOR}.optim.lr_warmup_steps_ratio=0.11",
            {"train.steps": 50, "train.epochs": None, "train.warmup_steps": 5},
        ),
        (
            f"{ACTOR}.optim.lr_scheduler_type=cosine {ACTOR}.optim.min_lr_ratio=0.5 {ACTOR}.optim.lr=4e-6",
            {"train.schedule": "cosine", "train.min_lr": 2e-6},
        ),
        (
            f"{ACTOR}.optim.betas=[0.8,0.9] {ACTOR}.grad_clip=0.5 "
            f"{ACTOR}.optim.override_optimizer_config={{eps:1e-15}}",
            {"train.betas": [0.8, 0.9], "train.max_grad_norm": 0.5, "train.eps": 1e-15},
        ),
        (
            f"{MODEL}.lora_rank=8 {MODEL}.target_modules=all-linear",
            {"lora.rank": 8, "lora.alpha": 16, "lora.targets": None},
        ),
        (f"{ROLLOUT}.val_kwargs.top_p=0.7 {ROLLOUT}.top_p=1.0 {ROLLOUT}.top_k=-1", {"eval.temperature": 0}),
        (
            f"{ROLLOUT}.val_kwargs.temperature=0.6 {ROLLOUT}.val_kwargs.n=4",
            {"eval.temperature": 0.6, "eval.samples_per_prompt": 4},
        ),
        (
            f"{ROLLOUT}.val_kwargs.temperature=1 {ROLLOUT}.val_kwargs.top_p=0.7",
            {"eval.top_p": 0.7, "eval.top_k": None, "rollout.top_p": None},
        ),
        (
            f"{ROLLOUT}.top_p=0.9 {ROLLOUT}.top_k=20 {ROLLOUT}.val_kwargs.temperature=1",
            {"rollout.top_p": 0.9, "rollout.top_k": 20, "eval.top_p": 1, "eval.top_k": 0},
        ),
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=k3+", {"algorithm.kl_estimator": "k2"}),
        (f"{GAE} {ACTOR}.ppo_epochs=2", {"train.epochs_per_step": 2}),
        (f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1", {"train.warmup_ratio": 0.1, "train.warmup_steps": None}),
        (f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp32", {"model.dtype": "float32"}),
        (
            f"{MODEL}.lora_adapter_path=/adapter {MODEL}.lora_rank=8",
            {"model.path": "/adapter", "model.base": "org/model", "lora.rank": None},
        ),
        (
            f"{ROLLOUT}.name=trtllm trainer.nnodes=2 {ROLLOUT}.tensor_model_parallel_size=16",
            {"rollout.engine": "vllm", "rollout.tensor_parallel": 8},
        ),
        (f"{TURNS}.tool_config_path=/absent/tools.yaml", {"tool.0.type": "verl"}),
        (f"{TOOLS} {TURNS}.enable=False", {"tool.0.type": None}),
        (
            "data.val_files=[gsm8k/test.parquet,math/test.parquet]",
            {"data.eval": {"gsm8k": "gsm8k/test.parquet", "math": "math/test.parquet"}},
        ),
        (
            "data.val_files=[a.parquet,b.parquet] data.val_max_samples=9",
            {"data.eval": ["a.parquet", "b.parquet"], "eval.max_prompts": 9},
        ),
        ("trainer.val_before_train=False", {"data.eval": None}),
        (
            "+data.apply_chat_template_kwargs.enable_thinking=False data.seed=5",
            {"data.template_kwargs": {"enable_thinking": False}, "seed": 5},
        ),
        (
            "trainer.logger=[console,wandb,tensorboard] trainer.project_name=sums",
            {"tracking.wandb_project": "sums", "tracking.tensorboard": "tensorboard_log"},
        ),
        (
            f"{ROLLOUT}.name=sglang +{ROLLOUT}.engine_kwargs.sglang={{attention_backend:triton,port:1234}}",
            {"rollout.engine": "sglang", "rollout.engine_args": {"attention_backend": "triton"}},
        ),
        (
            f"{TOOLS} {TURNS}.max_user_turns=3",
            {"tool.0.type": "verl", "episode.max_turns": 4, "episode.max_calls_per_turn": 1},
        ),
        (
            DISTILL,
            {
                "algorithm.divergence": "k3",
                "algorithm.policy_gradient": False,
                "algorithm.task_rewards": True,
                "algorithm.max_divergence": 1e30,
                "teacher.0.devices_per_node": 2,
            },
        ),
        (
            f"{DISTILL} {LOSS}.use_task_rewards=False {ACTOR}.use_kl_loss=True "
            f"{LOSS}.distillation_loss_coef=5",
            {"algorithm.kl_coef": None, "algorithm.distill_coef": None},
        ),
        (
            f"{DISTILL} {LOSS}.loss_mode=forward_kl_topk {LOSS}.topk=8",
            {"algorithm.divergence": "top_k_kl", "algorithm.top_k": 8, "algorithm.min_logprob": -1e30},
        ),
        (
            "distillation.enabled=True +distillation.teacher_models={a:{key:math,model_path:x},"
            "b:{key:code,model_path:y,num_replicas:3}}",
            {
                "teacher.0.key": "math",
                "teacher.1.path": "y",
                "teacher.1.devices_per_node": 3,
                "data.teacher_key": "data_source",
            },
        ),
    ],
)
def test_a_flag_becomes_the_key_that_means_the_same(flags, wanted):
    assert among(converted(*flags.split()).keys, wanted) == wanted


@pytest.mark.parametrize(
    "flags",
    [
        *under(ROLLOUT, "top_p=1.5 do_sample=False ignore_eos=True temperature=0 max_model_len=600"),
        *under(ACTOR, "ppo_epochs=0 ppo_mini_batch_size=300 shuffle=True loss_agg_mode=token-sum"),
        *under(ACTOR, "policy_loss.loss_mode=clip_cov optim.optimizer=SGD"),
        *under(ACTOR, "optim.lr=fast optim.lr=nan optim.lr=-1 optim.betas=[2,3] use_kl_loss=yes"),
        *under(ACTOR, "optim.override_optimizer_config.amsgrad=True fsdp_config.dtype=float16"),
        *under("algorithm", "adv_estimator=remax use_pf_ppo=True rollout_correction.bypass_mode=True"),
        *under("data", "train_max_samples=100 custom_cls.path=mine.py train_batch_size=0"),
        *under("reward_model", "enable=True reward_manager=batch"),
        *under("trainer", "critic_warmup=5 val_only=True"),
        "trainer.resume_mode=resume_path trainer.resume_from_path=/old/global_step_5",
        *under(ROLLOUT, "quantization=fp8 logprobs_mode=raw_logprobs"),
        f"{ROLLOUT}.name=vllm {ROLLOUT}.engine_kwargs.vllm.override_generation_config.min_p=0.1",
        f"{ROLLOUT}.name=sglang {ROLLOUT}.engine_kwargs.sglang.dtype=half",
        f"{ACTOR}.use_kl_loss=True algorithm.use_kl_in_reward=True",
        f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=full",
        "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive",
        "algorithm.adv_estimator=reinforce_plus_plus algorithm.gamma=0.99",
        f"{GAE} critic.model.path=org/other",
        f"{GAE} critic.optim.lr_warmup_steps_ratio=0.05",
        f"{GAE} critic.ppo_epochs=4",
        f"{DAPO} {OVERLONG}.penalty_factor=0.5",
        f"{TOOLS} {TURNS}.format=pythonic",
        f"{TOOLS} {TURNS}.tool_response_truncate_side=left",
        f"{DISTILL} {GAE}",
        f"{DISTILL} {LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=False",
        f"{DISTILL} {LOSS}.use_policy_gradient=True {LOSS}.clip_ratio_high=0.3",
        f"{ROLLOUT}.name=vllm {ROLLOUT}.tensor_model_parallel_size=3",
        "reward.custom_reward_function.path=r.py +reward.custom_reward_function.reward_kwargs.limit=null",
        f"{ROLLOUT}.prompt_length=100",
        "--config-name=my_own",
        "--config-path=/my/configs",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(flags):
    culprit = flags.split()[-1].partition("=")[0].lstrip("+")
    assert list(launches.refused("verl", *GRPO, *flags.split())) == [culprit]


def test_a_default_that_cannot_be_honoured_is_refused_too():
    assert list(launches.refused("verl", *LEAST, f"{ACTOR}.optim.weight_decay=0.1")) == [
        "critic.optim.weight_decay"
    ]
    assert list(launches.refused("verl", GAE, "trainer.nnodes=2")) == [f"{MODEL}.path", "data.train_files"]


def test_flags_that_leave_the_update_as_it_is_are_not_needed():
    idle = [
        *under("data", "image_key=images truncation=left"),
        *under(f"{ACTOR}.fsdp_config.mixed_precision", "param_dtype=bf16 reduce_dtype=bf16"),
        f"{MODEL}.lora.merge=True",
        "trainer.resume_from_path=/old",
    ]
    result = converted(*idle)
    assert result.keys == converted().keys
    assert list(result.unneeded) == [flag.partition("=")[0] for flag in idle]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{ROLLOUT}.top_k=20", ["native", "truncated distribution", "verl"]),
        ("data.filter_overlong_prompts=False", ["dropped", 512]),
        (f"{MODEL}.lora_adapter_path=/adapter", ["KL", "adapter"]),
    ],
)
def test_what_verl_does_differently_is_noted(flags, named):
    start = [*GRPO, "data.filter_overlong_prompts=True", f"{ACTOR}.use_kl_loss=True"]
    (note,) = set(converted(flags, start=start).differences) - set(converted(start=start).differences)
    assert_names(note, *named)


def test_a_clip_ratio_that_verl_ignores_is_pointed_out():
    result = converted(f"{ACTOR}.clip_ratio=0.3")
    assert result.keys["algorithm.clip_high"] == 0.2
    assert_names("\n".join(result.differences), f"{ACTOR}.clip_ratio", 0.3)


@pytest.mark.parametrize(
    ("sources", "wanted"),
    [
        (["openai/gsm8k"], {"reward.0.type": "regex", "reward.0.match_answer": True}),
        (
            ["openai/gsm8k", "lighteval/MATH"],
            {"reward.0.type": "math", "reward.0.weight": None, "reward.1.sources": ["openai/gsm8k"]},
        ),
        (["math_dapo", "aime24"], {"reward.0.type": "math", "reward.0.weight": 2}),
        (["taco", "apps"], {"reward.0.type": "code", "sandbox.url": "http://127.0.0.1:1/run_code"}),
        (["taco", "openai/gsm8k"], {"reward.1.type": "code", "reward.1.sources": ["taco"]}),
        (["searchR1_nq"], None),
    ],
)
def test_with_no_reward_file_the_datas_source_picks_the_reward(tmp_path, sources, wanted):
    rows = write_parquet(tmp_path / "rows.parquet", [{"data_source": text} for text in sources])
    more = f"data.train_files={rows}", "reward.sandbox_fusion.url=http://127.0.0.1:1/run_code"
    if wanted:
        assert among(converted(*more).keys, wanted) == wanted
    else:
        assert sources[0] in launches.refused("verl", *GRPO, *more)["data.train_files"]


@pytest.mark.parametrize("flags", [f"{ROLLOUT}.n=1", f"{GAE} algorithm.gamma=0.99"])
def test_dapos_signed_reward_is_refused_where_a_constant_does_not_cancel(tmp_path, flags):
    rows = write_parquet(tmp_path / "rows.parquet", [{"data_source": "math_dapo"}])
    reasons = launches.refused("verl", *GRPO, f"data.train_files={rows}", *flags.split())
    assert_names(reasons["algorithm.adv_estimator"], "DAPO", -1)


def test_dapos_signed_reward_beside_another_needs_a_groups_baseline(tmp_path):
    rows = write_parquet(tmp_path / "rows.parquet", [{"data_source": "math_dapo"}, {"data_source": "taco"}])
    assert converted(f"data.train_files={rows}").keys["reward.0.weight"] == 2
    assert list(launches.refused("verl", *GRPO, f"data.train_files={rows}", GAE)) == [
        "algorithm.adv_estimator"
    ]


def test_each_data_source_is_graded_by_its_own_scorer_in_training_and_evaluation(tmp_path):
    train = write_parquet(tmp_path / "train.parquet", [{"data_source": "openai/gsm8k"}])
    held = write_parquet(tmp_path / "held.parquet", [{"data_source": "aime24"}])
    rows = [
        {"data_source": source, "response": r"\boxed{18}", "answer": "18"}
        for source in ("openai/gsm8k", "aime24")
    ]
    recipe = tomllib.loads(converted(f"data.train_files={train}", f"data.val_files={held}").text)
    graded = grade.run(recipe, str(write_rows(tmp_path / "completions.jsonl", rows)), True)
    assert [row["reward"] for row in graded] == [0, 1]


def test_it_notes_when_the_epochs_would_end_verl_before_its_steps():
    """2 epochs hold 5 steps only with 3 whole batches in each."""
    length = "trainer.total_training_steps=5 data.train_batch_size=8 trainer.total_epochs="
    short, enough = (converted(*f"{length}{epochs}".split()) for epochs in (2, 5))
    (difference,) = set(short.differences) - set(enough.differences)
    assert_names(difference, 24, "total_epochs", 2)
    assert difference in short.text and "total_epochs" not in "".join(enough.differences)


def test_the_reward_for_gsm8k_takes_the_last_number_after_the_marker_as_verls_does(tmp_path):
    rows = write_parquet(tmp_path / "rows.parquet", [{"data_source": "openai/gsm8k"}])
    scores = {"So #### 18": 1, "#### 17 or #### 18 eggs": 1, "#### 18 or #### 17": 0, r"\boxed{18}": 0}
    completions = write_rows(
        tmp_path / "completions.jsonl", [{"response": text, "answer": "18"} for text in scores]
    )
    recipe = tomllib.loads(converted(f"data.train_files={rows}").text)
    assert [row["reward"] for row in grade.run(recipe, str(completions), True)] == [*scores.values()]


def test_the_usual_flags_of_ppo_are_all_known():
    usual = [
        *under("critic", "optim.lr=1e-5 ppo_micro_batch_size_per_gpu=32 ppo_max_token_len_per_gpu=98304"),
        *under("critic.model", "path=org/model use_remove_padding=True enable_gradient_checkpointing=True"),
        *under("critic.model.fsdp_config", "param_offload=False optimizer_offload=False"),
        *under(ROLLOUT, "enforce_eager=True free_cache_engine=True enable_chunked_prefill=False"),
        *under(ACTOR, "strategy=fsdp2 ulysses_sequence_parallel_size=1"),
        "+ray_kwargs.ray_init.num_gpus=4",
    ]
    assert len(converted(*usual, start=LEAST).unneeded) == len(usual) - 1  # only the critic's rate is a key


@pytest.mark.parametrize("content", [None, b"not Parquet"])
def test_the_reward_is_noted_as_assumed_if_the_data_cannot_be_read(tmp_path, content):
    if content:
        (tmp_path / "rows").write_bytes(content)
    differences = converted(f"data.train_files={tmp_path / 'rows'}").differences
    assert_names("\n".join(differences), "data_source", "`math`")


@pytest.mark.parametrize(
    ("entry", "wanted"),
    [
        ("{class_name: mine.Search}", {"tool.0.type": "verl", "sandbox.url": None}),
        ("[not, closed", {"tool.0.type": "verl"}),
        (
            "{class_name: verl.tools.sandbox_fusion_tools.SandboxFusionTool, tool_schema: {function: "
            "{name: run}}, config: {sandbox_fusion_url: 'http://127.0.0.1:1/run_code'}}",
            {"tool.0.type": "code", "tool.0.name": "run", "sandbox.url": "http://127.0.0.1:1/run_code"},
        ),
    ],
)
def test_verls_sandbox_tool_becomes_the_interpreter_and_others_stay(tmp_path, entry, wanted):
    (tmp_path / "tools.yaml").write_text(f"tools:\n  - {entry}")
    keys = converted(*TOOLS.split(), f"{TURNS}.tool_config_path={tmp_path / 'tools.yaml'}").keys
    assert among(keys, wanted) == wanted


@pytest.mark.parametrize(
    ("group", "path"), [("reward.reward_model", "model_path"), ("reward_model", "model.path")]
)
def test_a_reward_model_replaces_the_scorers_and_the_overlong_penalty(group, path):
    flags = under(group, f"enable=True {path}=org/judge rollout.name=vllm n_gpus_per_node=1")
    overlong = "reward.reward_manager.name=dapo", *under(OVERLONG, "enable=True len=9")
    wanted = {"reward.0.type": "classifier", "reward.0.path": "org/judge", "reward.1.type": None}
    wanted |= {"algorithm.overlong_buffer_tokens": None}
    assert among(converted(*flags, *overlong).keys, wanted) == wanted
    with_function = launches.refused("verl", *GRPO, *flags, "custom_reward_function.path=r.py")
    assert list(with_function) == [f"{group}.enable"]
