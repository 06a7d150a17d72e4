"""The arguments of three kinds of launch, for verl and Miles, and what `rlctl convert` makes of arguments."""

import contextlib
import io
import tomllib
from types import SimpleNamespace

from rlctl.cli.convert import convert
from rlctl.errors import BadInput

MODEL, ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout", "ref"))
TEACHER, LOSS = "distillation.teacher_models.teacher_model", "distillation.distillation_loss"


def under(group, settings):
    return [f"{group}.{setting}" for setting in settings.split()]


def converted(tool, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        convert([tool, *map(str, arguments)], exit_on_error=False, result_action="return_value")
    lines = [line.split(": ", 2) for line in err.getvalue().splitlines()]
    return SimpleNamespace(
        text=out.getvalue(),
        told=err.getvalue(),
        keys=dict(_flat(tomllib.loads(out.getvalue()))),
        differences=[": ".join(line[1:]) for line in lines if line[0] == "differs"],
        unneeded={line[1]: line[2] for line in lines if line[0] == "not needed"},
    )


def refused(tool, *arguments):
    """Each flag that is refused, with the reason."""
    try:
        converted(tool, *arguments)
    except BadInput as error:
        return reasons_of(error)
    return {}


def reasons_of(error):
    return dict(line.strip().split(": ", 1) for line in error.cause.splitlines()[1:])


def _flat(recipe):
    for name, value in recipe.items():
        if isinstance(value, list):
            yield from ((f"{name}.{n}.{key}", one[key]) for n, one in enumerate(value) for key in one)
        elif isinstance(value, dict):
            yield from ((f"{name}.{key}", value[key]) for key in value)
        else:
            yield name, value


def code_with_tools(tools="tools.yaml", sandbox="http://127.0.0.1:8080"):
    """GRPO on NPUs, with an interpreter, a sandbox server's reward and a draft model."""
    draft = "{speculative_config: {method: eagle3, num_speculative_tokens: 2, model: /models/draft}}"
    return [
        *under("trainer", "device=npu nnodes=1 n_gpus_per_node=8 total_epochs=15 test_freq=20 save_freq=20"),
        *under("trainer", "project_name=code experiment_name=1.7B-temp0.9 logger=[console] critic_warmup=0"),
        *under("data", "train_files=/data/train.parquet val_files=/data/held.parquet train_batch_size=128"),
        *under("data", "max_prompt_length=2048 max_response_length=16384 truncation=error"),
        *under("data", f"filter_overlong_prompts=True return_raw_chat=True tool_config_path={tools}"),
        *under(MODEL, "path=/models/policy enable_gradient_checkpointing=True use_remove_padding=True"),
        *under(ACTOR, "optim.lr=1e-6 ppo_mini_batch_size=32 clip_ratio=0.2 clip_ratio_high=0.28"),
        *under(ACTOR, "use_kl_loss=True kl_loss_type=low_var_kl kl_loss_coef=0.001"),
        *under(ACTOR, "use_dynamic_bsz=True ppo_max_token_len_per_gpu=18432 use_torch_compile=False"),
        *under(f"{ACTOR}.fsdp_config", "optimizer_offload=True param_offload=True"),
        *under(REF, "fsdp_config.param_offload=True use_torch_compile=False"),
        *under(ROLLOUT, "name=vllm mode=async n=8 temperature=0.9 load_format=auto disable_log_stats=false"),
        *under(ROLLOUT, "tensor_model_parallel_size=1 gpu_memory_utilization=0.7"),
        *under(ROLLOUT, "max_model_len=18432 max_num_batched_tokens=18432"),
        *under(f"{ROLLOUT}.agent", "default_agent_loop=tool_agent num_workers=8"),
        *under(f"{ROLLOUT}.multi_turn", f"enable=True format=hermes tool_config_path={tools}"),
        *under(f"{ROLLOUT}.multi_turn", "max_assistant_turns=16 max_user_turns=16"),
        f"+{ROLLOUT}.engine_kwargs.vllm={draft}",
        *under("custom_reward_function", "name=compute_score path=reward.py"),
        *under("+custom_reward_function.reward_kwargs", "return_dict=True"),
        f"+custom_reward_function.reward_kwargs.sandbox_fusion_url={sandbox}/common_evaluate_batch",
        "reward_model.reward_manager=naive",
        "algorithm.adv_estimator=grpo",
    ]


def distillation():
    """An MoE model, held near its starting weights by a teacher in a server."""
    scoring = "log_prob_use_dynamic_bsz=True log_prob_micro_batch_size_per_gpu=1"
    scoring += " log_prob_max_token_len_per_gpu=4354"
    server = "name=vllm max_model_len=2177 max_num_seqs=1 max_num_batched_tokens=2048"
    clips = "clip_ratio=0.2 clip_ratio_low=0.2 clip_ratio_high=0.2"
    return [
        *under("trainer", "nnodes=1 n_gpus_per_node=2 total_training_steps=5 total_epochs=1 logger=console"),
        *under("trainer", "val_before_train=False test_freq=-1 save_freq=-1 max_actor_ckpt_to_keep=1"),
        *under(
            "trainer", "project_name=agents experiment_name=held default_local_dir=/out balance_batch=False"
        ),
        *under("data", "train_files=/data/train.parquet val_files=/data/held.parquet train_batch_size=2"),
        *under("data", "max_prompt_length=2048 max_response_length=128 shuffle=False"),
        *under("data", "truncation=error filter_overlong_prompts=True"),
        *under(MODEL, "path=/models/policy trust_remote_code=True use_remove_padding=True"),
        *under(MODEL, "enable_activation_offload=True enable_gradient_checkpointing=True"),
        *under(ACTOR, f"{clips} optim.lr=1e-6 ppo_mini_batch_size=2 ppo_micro_batch_size_per_gpu=1"),
        *under(ACTOR, "use_dynamic_bsz=True ppo_max_token_len_per_gpu=4354 use_torch_compile=False"),
        *under(ACTOR, "optim.override_optimizer_config={foreach:false}"),
        *under(f"{ACTOR}.fsdp_config", "model_dtype=bfloat16 optimizer_offload=True param_offload=True"),
        *under(f"{ACTOR}.checkpoint", "load_contents=['model'] save_contents=['model','hf_model']"),
        *under(REF, scoring),
        *under(ROLLOUT, f"{server} {scoring} n=1 agent.num_workers=1 gpu_memory_utilization=0.35"),
        *under(ROLLOUT, "tensor_model_parallel_size=2 expert_parallel_size=2"),
        *under("reward.custom_reward_function", "path=reward.py name=compute_score"),
        *under("algorithm", "use_kl_in_reward=False adv_estimator=grpo"),
        *under("distillation", "enabled=True nnodes=1 n_gpus_per_node=1 teacher_key=data_source"),
        *under(TEACHER, "model_path=/models/policy key=agents/trajectories num_replicas=1"),
        *under(f"{TEACHER}.inference", f"{server} gpu_memory_utilization=0.9"),
        *under(f"{TEACHER}.inference", "tensor_model_parallel_size=1 expert_parallel_size=1"),
        *under(LOSS, f"{clips} loss_mode=k1 use_policy_gradient=True use_task_rewards=True topk=32"),
        *under(LOSS, "distillation_loss_coef=1.0 loss_max_clamp=10.0 log_prob_min_clamp=-10.0"),
    ]


def arithmetic(exact):
    """Miles's GRPO on one GPU, with and without its exact mode."""
    text = """
        --train-backend fsdp --colocate --actor-num-gpus-per-node 1 --actor-num-nodes 1
        --hf-checkpoint /models/policy --seed 7 --rollout-seed 7 --save-debug-event-data /out/events
        --rm-type math --prompt-data /data/train.parquet --label-key label --input-key messages
        --rollout-shuffle --apply-chat-template --rollout-temperature 1 --rollout-max-response-len 1024
        --global-batch-size 256 --n-samples-per-prompt 8 --rollout-batch-size 32 --num-rollout 12
        --eps-clip-high 0.28 --eps-clip 0.2 --entropy-coef 0.00 --advantage-estimator grpo
        --kl-coef 0.00 --kl-loss-type low_var_kl --kl-loss-coef 0.00
        --lr 1e-6 --adam-beta2 0.98 --adam-beta1 0.9 --weight-decay 0.1 --optimizer adam
        --lr-decay-style constant --update-weight-buffer-size 536870912 --rollout-num-gpus-per-engine 1
        --sglang-mem-fraction-static 0.4 --sglang-enable-metrics --sglang-decode-log-interval 1000
    """
    more = """
        --true-on-policy-mode --deterministic-mode --attn-implementation flash_attention_3
        --sglang-attention-backend fa3 --sglang-rl-on-policy-target fsdp
        --sglang-enable-deterministic-inference
    """
    return (text + more * exact).split()
