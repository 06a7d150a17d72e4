"""Checks ms-swift's flags that map to no recipe key: some must keep one value, and others are not needed."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift.launch import Launch
from rlctl.convert.training_arguments import unmapped
from rlctl.convert.training_arguments.arguments import Arguments

CUSTOM_CODE = "rlctl cannot run code that was written for ms-swift"
ALL_WEIGHTS = "rlctl trains all weights of the text model, or an adapter"
_ORIGINAL_ROWS = "rlctl reads the rows themselves. Give their files in --dataset"
_UNCHANGED_MODEL = "rlctl loads the model as it is. Save a changed copy, and give its folder"

# `common.check_unmapped` describes both tables.
_FIXED: tuple[tuple[str, object, str], ...] = (
    ("--task_type", "causal_lm", "rlctl trains only causal language models"),
    ("--num_labels", None, "rlctl trains only causal language models"),
    ("--new_special_tokens", [], _UNCHANGED_MODEL),
    ("--rope_scaling", None, _UNCHANGED_MODEL),
    ("--init_strategy", None, _UNCHANGED_MODEL),
    ("--load_args", False, "rlctl does not read a checkpoint's args.json. Give its settings as flags"),
    ("--freeze_llm", False, ALL_WEIGHTS),
    ("--trainable_parameters", [], ALL_WEIGHTS),
    ("--trainable_parameters_regex", None, ALL_WEIGHTS),
    ("--lisa_activated_layers", 0, ALL_WEIGHTS),
    ("--lora_modules", [], "give the layers in --target_modules"),
    ("--optimizer", "default", "rlctl's only optimizer is AdamW"),
    ("--use_galore", False, "rlctl's only optimizer is AdamW"),
    (
        "--packing",
        False,
        "a batch of packs has more rows than its size says. Leave it out, and raise "
        "--gradient_accumulation_steps to the same number of rows. rlctl packs its micro-batches anyway",
    ),
    ("--cached_*dataset", [], _ORIGINAL_ROWS),
    ("--custom_dataset_info", [], _ORIGINAL_ROWS),
    ("--custom_register_path", [], CUSTOM_CODE),
    ("--callbacks", [], CUSTOM_CODE),
    ("--response_prefix", None, "end each prompt with an assistant message, which rlctl takes as a prefill"),
    ("--enable_dft_loss", False, "rlctl's SFT has only the cross-entropy"),
    ("--router_aux_loss_coef", 0, "rlctl's loss differs. Leave it out, and see train.load_balancing_coef"),
    ("--max_epochs", None, "rlctl's schedule spans the whole run. Give --num_train_epochs"),
    ("--early_stop_interval", 0, "leave it out, and add a [[guard]] with gain_below to the recipe"),
    (
        "--use_ray",
        False,
        "the batch size depends on its device groups. Leave it out, and give NPROC_PER_NODE",
    ),
)

_UNNEEDED = {
    common.ONLY_TUNES_SPEED: """
        --padding_free --padding_side --lazy_tokenize --use_logits_to_keep --dataset_num_proc --streaming
        --shuffle_buffer_size --load_from_cache_file --enable_cache --download_mode --load_dataset_config
        --device_map --max_memory --max_model_len --sleep_level --move_model_batches --offload_model
        --offload_optimizer --offload_teacher_model --gc_collect_after_offload --enable_flattened_weight_sync
        --ds3_gather_for_generation --vllm_* --num_infer_workers --tensor_parallel_size --mini_batch_size
        --use_lmdeploy --lmdeploy_* --is_binary_loss_scale""",
    "rlctl has its own kernels": """
        --attn_impl --experts_impl --tuner_backend --use_swift_lora --enable_npu_model_patch --lora_dtype""",
    common.FSDP_ONLY: """
        --zero_hpz_partition_size --teacher_deepspeed --sequence_parallel_size --fsdp_num --ray_exp_name
        --device_groups""",
    "the architecture is read from the model's folder": "--*model_type --local_repo_path --check_model",
    common.RUN_KEEPS_LOGS: """
        --swanlab_* --log_completions --log_entropy --log_rollout_offpolicy_metrics --wandb_log_unique_prompts
        --enable_channel_loss --acc_strategy --acc_steps --metric_warmup_step""",
    common.RUN_KEEPS_CHECKPOINTS: """
        --add_version --create_checkpoint_symlink --safe_serialization --max_shard_size --use_flash_ckpt""",
    "rlctl evaluates on data.eval, by the loss or the rewards": """
        --eval_use_evalscope --eval_dataset* --eval_limit --eval_generation_config --extra_eval_args
        --eval_metric --metric --predict_with_generate --generation_max_length --generation_num_beams
        --generation_config --val_dataset_shuffle --num_generations_eval""",
    "rlctl trains on text only": """
        --freeze_vit --freeze_aligner --vit_* --aligner_lr --max_pixels --norm_bbox --model_kwargs""",
    "rlctl checks every row and flag, and finds the columns itself": """
        --strict --ignore_args_error --disable_auto_column_mapping""",
    "the model's chat template decides where thinking goes": """
        --add_non_thinking_prefix --disable_ignore_empty_think""",
    "ms-swift reads it only for inference": "--num_beams --stream --logprobs --top_logprobs --ckpt_dir",
    "ms-swift reads it only for its self-cognition dataset": "--model_name --model_author",
    "ms-swift reads it only for other tuners": """
        --lora_ga_* --fourier_* --boft_* --vera_* --adapter_act --adapter_length --adalora_* --llamapro_*
        --reft_* --galore_* --lisa_step_interval --hqq_axis --init_weights""",
    "ms-swift reads it only for other tasks": "--problem_type --mrl_dims --decision_*",
    "it belongs to a feature that is off": """
        --packing_* --stopping_strategy --resume_only_model --load_data_args --chord_* --rlsd_* --sdar_*
        --fipo_* --tau_pos --tau_neg --real_tau --cosine_* --repetition_n_grams --repetition_max_penalty
        --soft_* --max_turns --completion_length_limit_scope --ref_model_sync_steps --ref_model_mixup_alpha
        --teacher_* --reward_adapters --reward_model_* --reward_template --discopop_tau""",
    "ms-swift reads it only for PPO, KTO, CPO or reward models": """
        --num_ppo_epochs --whiten_rewards --kl_coef --cliprange* --vf_coef --gamma --lam --num_mini_batches
        --local_rollout_forward_batch_size --num_sample_generations --missing_eos_penalty --cpo_alpha
        --simpo_gamma --*desirable_weight --center_rewards_coefficient""",
}

# Each row has the kinds of training that read some flags, and those flags.
_READERS = {
    ("grpo", "gkd"): """
        --temperature --top_p --top_k --min_p --repetition_penalty --stop_words --structured_outputs_regex
        --max_completion_length --max_new_tokens --response_length --generation_batch_size
        --steps_per_generation --multi_turn_* --gym_env --use_gym_env""",
    ("grpo",): """
        --num_generations --num_iterations --reward_* --advantage_* --scale_rewards --kl_in_reward --epsilon*
        --delta --importance_sampling_level --rollout_importance_sampling_* --dynamic_sample
        --max_resample_times --overlong_filter --top_entropy_quantile --off_policy_sequence_mask_delta""",
    ("grpo", "dpo"): "--ref_* --sync_ref_model",
    ("grpo", "dpo", "gkd"): "--beta",
    ("grpo", "dpo", "sft"): "--loss_type",
    ("dpo",): "--label_smoothing --rpo_alpha --ld_alpha --loss_weights",
    ("gkd",): "--lmbda --sft_alpha --seq_kd --gkd_logits_topk",
}


def convert(flags: Arguments, recipe: RecipeBuilder, launch: Launch) -> None:
    for kinds, patterns in _READERS.items():
        if launch.kind not in kinds:
            flags.skip(f"ms-swift does not read it for {launch.kind}", *patterns.split())
    common.check_unmapped(flags, _FIXED, _UNNEEDED)
    if flags.boolean("--eval_use_evalscope", False) or flags.boolean("--predict_with_generate", False):
        recipe.differs("EvalScope's benchmarks and ms-swift's text metrics are not computed.")
    unmapped.convert(flags, recipe)
