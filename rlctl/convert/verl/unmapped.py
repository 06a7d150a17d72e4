"""Checks verl's flags that map to no recipe key: some must keep one value, and the others are not needed."""

from pathlib import PurePosixPath

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.flags import Flags
from rlctl.convert.verl.prefixes import ACTOR, MODEL, ROLLOUT

_CORRECTION = "algorithm.rollout_correction"

# `common.check_unmapped` describes both tables.
_FIXED: tuple[tuple[str, object, str], ...] = (
    ("data.truncation", "error", "rlctl never truncates. Leave it out to drop and count long prompts"),
    ("data.train_max_samples", -1, "rlctl trains on every row. Make a smaller file"),
    ("data.reward_fn_key", "data_source", "a reward is given the column data_source"),
    ("data.custom_cls.path", None, "rlctl reads the rows itself. Write them to a file first"),
    ("data.sampler.class_path", None, "rlctl takes each row once in an epoch"),
    ("data.tokenizer", None, "rlctl takes the tokenizer from the model's folder"),
    (f"{MODEL}.tokenizer_path", None, "rlctl takes the tokenizer from the model's folder"),
    (f"{MODEL}.hf_config_path", None, "rlctl takes the configuration from the model's folder"),
    (f"{MODEL}.custom_chat_template", None, "put it in a file, and set the recipe's data.chat_template"),
    (f"{MODEL}.exclude_modules", None, "list the layers to adapt in target_modules"),
    (f"{MODEL}.lora_adapter_path", None, "rlctl starts a new adapter. Merge this one into the model first"),
    ("actor_rollout_ref.ref.model.path", None, "rlctl's reference is the starting model"),
    ("*.ppo_epochs", 1, "rlctl makes one pass over a step's completions"),
    ("*.optim.optimizer", "AdamW", "rlctl has only AdamW"),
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
    ("*.quantization", None, "rlctl does not quantize"),
    ("*.qat.enable", False, "rlctl does not quantize"),
    ("algorithm.use_pf_ppo", False, "rlctl does not resample by reward"),
    (f"{_CORRECTION}.rollout_rs", None, "rlctl weights or masks tokens with rollout_is only"),
    (f"{_CORRECTION}.bypass_mode", False, "rlctl always recomputes the old log-probs in the trainer"),
    (f"{_CORRECTION}.rollout_is_batch_normalize", False, "rlctl does not normalize the importance weights"),
    ("*reward_model.enable", False, 'leave it out, and give the recipe a [[reward]] of type "classifier"'),
    ("trainer.val_only", False, 'leave it out, and see the algorithm "eval"'),
    ("trainer.resume_from_path", None, "rlctl cannot read verl's checkpoints. Start from a merged model"),
    ("trainer.v1.trainer_mode", "sync", "leave it out, and see the recipe's rollout.max_staleness_steps"),
)

_UNNEEDED = {
    "rlctl always drops a long prompt, and counts it": "data.filter_overlong_prompts* data.truncation",
    "rlctl has its own data loader": "data.return_* data.dataloader_num_workers data.val_batch_size "
    "data.validation_shuffle data.gen_batch_size",
    "rlctl sizes the server from the longest prompt and completion": "*.max_model_len *.inference.*_length",
    "rlctl has one seed, which data.seed gives": "*.seed *.data_loader_seed",
    common.FSDP_ONLY: "model_engine *.strategy *.megatron.*_parallel_size *.megatron.sequence_parallel "
    "*.ulysses_sequence_parallel_size *.fsdp_size *.wrap_policy.* *.reshard_after_forward *.use_orig_params",
    "a server's replicas fill its devices": "*.data_parallel_size *.pipeline_model_parallel_size",
    common.ONLY_TUNES_SPEED: "*micro_batch_size* *use_dynamic_bsz *max_token_len_per_gpu *_offload "
    "*.offload_policy *.use_remove_padding *.use_torch_compile *.use_liger *.use_fused_kernels *.use_shm "
    "*.fused_kernel_options.* *.forward_prefetch *.entropy_checkpointing *.entropy_from_logits_* "
    "*.tiled_mlp.* *.enable_gradient_checkpointing *.override_config.attn_implementation "
    "*.override_optimizer_config.foreach *.override_optimizer_config.fused *.megatron.use_mbridge "
    "*.use_prefix_grouper *.pad_to_length* *num_workers trainer.balance_batch *.launch_reward_fn_async",
    "rlctl manages the inference server itself": "*.load_format *.enforce_eager *.free_cache_engine "
    "*.enable_chunked_prefill *.enable_prefix_caching *.layered_summon *.cudagraph_capture_sizes "
    "*.max_num_batched_tokens *.max_num_seqs *.multi_stage_wake_up *.checkpoint_engine.* "
    f"*.update_weights_bucket_megabytes {ROLLOUT}.mode actor_rollout_ref.hybrid_engine",
    "the reference computes as the actor does": "actor_rollout_ref.ref.fsdp_config.model_dtype",
    common.RUN_KEEPS_LOGS: "trainer.logger trainer.project_name trainer.log_val_generations "
    "trainer.*_data_dir *.disable_log_stats *.calculate_log_probs *.calculate_entropy "
    f"{ROLLOUT}.trace.* {ROLLOUT}.prometheus.*",
    "see the recipe's train.profile_steps": "global_profiler.* *.profiler.*",
    common.RUN_KEEPS_CHECKPOINTS: "trainer.default_*_dir *.checkpoint.save_contents *.checkpoint.async_save "
    "trainer.max_critic_ckpt_to_keep",
    "a run resumes only from its own checkpoints": "trainer.resume_mode *.checkpoint.load_contents "
    "trainer.del_local_ckpt_after_load",
    "give the run's variables in env.set or env.secrets": "ray_kwargs.*.env_vars.*",
    "the daemon runs Ray and the workers": "ray_kwargs.* ray_init.* transfer_queue.* *.nccl_timeout "
    "trainer.ray_wait_register_center_timeout trainer.use_legacy_worker_impl trainer.use_v1",
    "there is no reward model": "reward.reward_model.* reward_model.model.* reward_model.rollout.*",
    "it is for Hydra itself": "hydra.* hydra/*",
}


def convert(flags: Flags, recipe: RecipeBuilder) -> None:
    common.check_unmapped(flags, _FIXED, _UNNEEDED)
    _config_file(flags, recipe)


def _config_file(flags: Flags, recipe: RecipeBuilder) -> None:
    why = "rlctl knows only verl's own configuration. Give these settings as KEY=VALUE"
    name = flags.text("--config-name", "ppo_trainer").removesuffix(".yaml")
    if name not in ("ppo_trainer", "ppo_megatron_trainer"):
        flags.refuse("--config-name", why)
    folder = PurePosixPath(flags.text("--config-path", "config")).parts
    if folder != ("config",) and folder[-2:] != ("trainer", "config"):
        flags.refuse("--config-path", why)
    flags.allow_only("--config-dir", None, why)
    flags.skip("it is verl's own configuration", "--config-name", "--config-path")
    if "megatron" in (name + flags.text("model_engine", "") + flags.text(f"{ACTOR}.strategy", "")):
        recipe.differs(common.MEGATRON_WEIGHT_DECAY)
