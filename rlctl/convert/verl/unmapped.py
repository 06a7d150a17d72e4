"""Checks verl's flags that map to no recipe key: some must keep one value, and the others are not needed."""

from pathlib import PurePosixPath

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import MODEL, ROLLOUT

_CORRECTION = "algorithm.rollout_correction"
_CUSTOM_CODE = "rlctl cannot call code that extends verl itself"

# `common.check_unmapped` describes both tables.
_FIXED: tuple[tuple[str, object, str], ...] = (
    ("data.train_max_samples", -1, "rlctl trains on every row. Make a smaller file"),
    ("data.reward_fn_key", "data_source", "a reward is given the column data_source"),
    ("data.custom_cls.path", None, "rlctl reads the rows itself. Write them to a file first"),
    ("data.sampler.class_path", None, "rlctl takes each row once in an epoch"),
    ("data.tokenizer", None, "rlctl takes the tokenizer from the model's folder"),
    (f"{MODEL}.tokenizer_path", None, "rlctl takes the tokenizer from the model's folder"),
    (f"{MODEL}.hf_config_path", None, "rlctl takes the configuration from the model's folder"),
    (f"{MODEL}.custom_chat_template", None, "put it in a file, and set the recipe's data.chat_template"),
    (f"{MODEL}.exclude_modules", None, "list the layers to adapt in target_modules"),
    ("actor_rollout_ref.ref.model.path", None, "rlctl's reference is the starting model"),
    ("*.optim.optimizer_impl", "torch.optim", "rlctl has only torch's AdamW"),
    ("*.optim.override_optimizer_config", {}, "it takes a table"),
    ("*.fsdp_config.dtype", "bfloat16", "leave it out. For float32, set the recipe's model.dtype"),
    (f"{ROLLOUT}.dtype", "bfloat16", "leave it out. For float32, set the recipe's model.dtype"),
    (f"{ROLLOUT}.do_sample", True, "rlctl trains only on sampled completions"),
    (f"{ROLLOUT}.ignore_eos", False, "a completion ends at its end-of-sequence token"),
    (f"{ROLLOUT}.over_sample_rate", 0, "rlctl waits for every completion"),
    (f"{ROLLOUT}.multi_turn.function_tool_path", None, 'give each function a [[tool]] of type "python"'),
    (f"{ROLLOUT}.multi_turn.interaction_config_path", None, 'write it as a [[tool]] of type "environment"'),
    (f"{ROLLOUT}.agent.agent_loop_config_path", None, 'write it as a [[tool]] of type "environment"'),
    (f"{ROLLOUT}.logprobs_mode", "processed_logprobs", "rlctl's log-probs include the temperature"),
    ("*.quantization", None, "rlctl's sampler has the trainer's weights. For QLoRA, see model.quantization"),
    ("*.qat.enable", False, "rlctl has no quantization-aware training. For QLoRA, see model.quantization"),
    ("*.override_config*_pdrop", 0, "rlctl trains with no dropout"),
    ("*.override_config*_dropout", 0, "rlctl trains with no dropout"),
    ("algorithm.use_pf_ppo", False, "rlctl does not resample by reward"),
    (f"{_CORRECTION}.rollout_rs", None, "rlctl weights or masks tokens with rollout_is only"),
    (f"{_CORRECTION}.bypass_mode", False, "rlctl always recomputes the old log-probs in the trainer"),
    (f"{_CORRECTION}.rollout_is_batch_normalize", False, "rlctl does not normalize the importance weights"),
    ("trainer.val_only", False, 'leave it out, and see the algorithm "eval"'),
    ("*.model.external_lib", None, _CUSTOM_CODE),
    ("*.custom_async_server.path", None, _CUSTOM_CODE),
    ("*.custom_sampler.path", None, _CUSTOM_CODE),
    ("trainer.checkpoint_callback_class", None, _CUSTOM_CODE),
    ("reward.reward_manager.source", "register", _CUSTOM_CODE),
    ("reward_model.reward_loop_source", "register", _CUSTOM_CODE),
    ("*.model.override_config", {}, "it takes a table"),
    ("*.sync_refill_failed_groups", False, "rlctl does not replace a group that failed"),
    ("skip.*.enable", False, "rlctl samples every step, and replays no stored rollouts"),
    ("trainer.v1.trainer_mode", "sync", "leave it out, and see the recipe's rollout.max_staleness_steps"),
)

_UNNEEDED = {
    "rlctl always drops a long prompt, and counts it": "data.filter_overlong_prompts* data.truncation",
    "rlctl trains on text, and `check` refuses a row with an image, a video or audio": "data.image_* "
    "data.video_key data.audio_key data.mm_processor_kwargs* *.freeze_vision_tower *.limit_images",
    "rlctl has its own data loader": "data.return_* data.dataloader_num_workers data.val_batch_size "
    "data.validation_shuffle data.gen_batch_size",
    "rlctl sizes the server from the longest prompt and completion": "*.max_model_len *.inference.*_length",
    "rlctl has one seed, which data.seed gives": "*.seed *.data_loader_seed",
    common.FSDP_ONLY: "*model_engine *.strategy *.turbo_config.* *.use_no_sync_for_gradient_accumulation "
    "*.ulysses_sequence_parallel_size *.fsdp_size *.wrap_policy.* *.reshard_after_forward *.use_orig_params",
    "a server's replicas fill its devices": "*.data_parallel_size *.pipeline_model_parallel_size "
    "*.moe_tensor_parallel_size",
    "it changes only the rounding": "*.mixed_precision.reduce_dtype *.mixed_precision.buffer_dtype",
    "see the recipe's train.deterministic and rollout.deterministic": "*.full_determinism",
    common.ONLY_TUNES_SPEED: "*micro_batch_size* *use_dynamic_bsz *max_token_len_per_gpu *_offload "
    "*.offload_policy *.use_remove_padding *.use_torch_compile *.use_liger *.use_fused_kernels *.use_shm "
    "*.fused_kernel_options.* *.forward_prefetch *.entropy_checkpointing *.entropy_from_logits_* "
    "*.tiled_mlp.* *.enable_gradient_checkpointing *.override_config.*attn_implementation "
    "*.override_optimizer_config.foreach *.override_optimizer_config.fused "
    "*.use_prefix_grouper *.pad_to_length* *num_workers trainer.balance_batch *.launch_reward_fn_async",
    "rlctl manages the inference server itself": "*.load_format *.enforce_eager *.free_cache_engine "
    "*.enable_chunked_prefill *.enable_prefix_caching *.layered_summon *.cudagraph_capture_sizes "
    "*.max_num_batched_tokens *.max_num_seqs *.multi_stage_wake_up *.checkpoint_engine.* "
    "*.scheduling_policy *.skip_tokenizer_init *.disaggregation.* *.router_config_path "
    f"*.update_weights_bucket_megabytes {ROLLOUT}.mode actor_rollout_ref.hybrid_engine",
    "the reference computes as the actor does": "actor_rollout_ref.ref.fsdp_config.model_dtype "
    "actor_rollout_ref.ref.fsdp_config.mixed_precision.*",
    "verl sets it itself": "*.forward_only *.optim.total_training_steps",
    "the feature that it tunes is off": "*.qat.* *.quantization_config_file algorithm.pf_ppo.* "
    f"{_CORRECTION}.rollout_rs_threshold {_CORRECTION}.loss_type data.custom_cls.name "
    f"trainer.v1.* {ROLLOUT}.nnodes {ROLLOUT}.n_gpus_per_node skip.* *.custom_async_server.name "
    "reward.reward_manager.module.* reward_model.reward_loop_*",
    "`check` says if a prompt and its completion exceed the model's positions": (
        "*.override_config*.max_position_embeddings"
    ),
    "it only shifts the learning-rate schedule by one step": "*.optim.zero_indexed_step",
    "the reference is not trained": "actor_rollout_ref.ref.optim.*",
    common.RUN_KEEPS_LOGS: "trainer.logger trainer.project_name trainer.log_val_generations "
    "trainer.*_data_dir *.disable_log_stats *.calculate_log_probs *.calculate_entropy *_metrics_interval "
    "*.calculate_sum_pi_squared "
    f"{ROLLOUT}.trace.* {ROLLOUT}.prometheus.*",
    "see the recipe's train.profile_steps": "global_profiler.* *.profiler.*",
    common.RUN_KEEPS_CHECKPOINTS: "trainer.default_*_dir *.checkpoint.save_contents *.checkpoint.async_save "
    "*.checkpoint.strict *.checkpoint.mbridge_config* trainer.max_critic_ckpt_to_keep "
    "trainer.esi_redundant_time",
    "verl reads it only with resume_mode=resume_path": "trainer.resume_from_path",
    "a run resumes only from its own checkpoints": "trainer.resume_mode *.checkpoint.load_contents "
    "trainer.del_local_ckpt_after_load",
    "give the run's variables in env.set or env.secrets": "ray_kwargs.*.env_vars.*",
    "the daemon runs Ray and the workers": "ray_kwargs.* ray_init.* transfer_queue.* *.nccl_timeout "
    "trainer.ray_wait_register_center_timeout trainer.use_legacy_worker_impl trainer.use_v1",
    "there is no reward model": "reward.reward_model.* reward_model.model.* reward_model.rollout.* "
    "reward_model.enable_resource_pool reward_model.n_gpus_per_node reward_model.nnodes",
    "it is for Hydra itself": "hydra.* hydra/*",
}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    common.check_unmapped(flags, _FIXED, _UNNEEDED)
    if flags.text("trainer.resume_mode", "auto") == "resume_path":
        why = "rlctl cannot read verl's checkpoints. Merge this one, and start from the merged model"
        flags.refuse("trainer.resume_from_path", why)
    _config_file(flags)


def _config_file(flags: Flags) -> None:
    why = "rlctl knows only verl's own configuration. Give these settings as KEY=VALUE"
    name = flags.text("--config-name", "ppo_trainer").removesuffix(".yaml")
    if name not in ("ppo_trainer", "ppo_megatron_trainer"):
        flags.refuse("--config-name", why)
    folder = PurePosixPath(flags.text("--config-path", "config")).parts
    if folder != ("config",) and folder[-2:] != ("trainer", "config"):
        flags.refuse("--config-path", why)
    flags.allow_only("--config-dir", None, why)
    flags.skip("it is verl's own configuration", "--config-name", "--config-path")
