"""The fields of `TrainingArguments` that map to no recipe key: those refused, and those not needed."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.training_arguments.arguments import Arguments

DEEPSPEED_FILE = "DeepSpeed's file is not read. If it has an optimizer or a schedule, set them in [train]."
_FIXED = (
    ("--optim_args", "", "rlctl's AdamW takes only its betas, its epsilon and a weight decay"),
    ("--label_smoothing_factor", 0, "rlctl has no label smoothing"),
    ("--neftune_noise_alpha", 0, "rlctl adds no noise to the embeddings"),
    (
        "--resume_from_checkpoint",
        False,
        "rlctl cannot read that optimizer state. To start from the weights, give the checkpoint as the model",
    ),
)
_UNNEEDED = {
    common.ONLY_TUNES_SPEED: """
        --tf32 --torch_compile* --use_liger_kernel --liger_kernel_config --use_cache --torch_empty_cache_steps
        --auto_find_batch_size --activation_checkpointing_kwargs --gradient_checkpointing_kwargs
        --per_device_eval_batch_size --eval_accumulation_steps --eval_do_concat_batches
        --eval_use_gather_object --batch_eval_metrics --bf16_full_eval --fp16_full_eval
        --dataloader_num_workers --dataloader_pin_memory --dataloader_persistent_workers
        --dataloader_prefetch_factor --dataloader_multiprocessing_context --dataloader_in_order
        --length_column_name""",
    common.FSDP_ONLY: "--ddp_* --fsdp --fsdp_config --deepspeed --parallelism_config --local_rank",
    common.RUN_KEEPS_LOGS: """
        --logging_* --log_on_each_node --log_level* --disable_tqdm --include_num_input_tokens_seen --project
        --trackio_* --include_for_metrics --prediction_loss_only --skip_memory_metrics --debug""",
    common.RUN_KEEPS_CHECKPOINTS: """
        --output_dir --overwrite_output_dir --save_on_each_node --save_safetensors --push_to_hub --hub_*""",
    "rlctl keeps the step with the best evaluation, which is run:NAME@best": """
        --load_best_model_at_end --metric_for_best_model --greater_is_better""",
    "rlctl saves when it is stopped, and resumes exactly": """
        --enable_jit_checkpoint --ignore_data_skip --restore_callback_states_from_checkpoint""",
    "rlctl trains, and evaluates from the start if there is evaluation data": """
        --do_train --do_eval --do_predict --eval_delay""",
    "rlctl fills the last batch from the next epoch": "--dataloader_drop_last",
    "rlctl keeps every column, and finds the labels itself": "--remove_unused_columns --label_names",
    "only other optimizers read it": "--optim_target_modules",
    "rlctl always averages over the tokens of all devices": "--average_tokens_across_devices",
}


def convert(flags: Arguments, recipe: RecipeBuilder) -> None:
    for name, allowed, why in _FIXED:
        if flags.value(name) not in (None, allowed) and str(flags.value(name)).lower() != "false":
            flags.refuse(name, why)
    common.check_unmapped(flags, (), _UNNEEDED)
    if flags.mapping("--accelerator_config").get("split_batches"):
        flags.refuse("--accelerator_config", "split_batches changes the batch size. Give each device's size")
    flags.skip(common.FSDP_ONLY, "--accelerator_config")
    strategy = "--train_sampling_strategy"
    if flags.text(strategy, "") == "sequential":
        recipe.set("data.shuffle", False, strategy)
    by_length = flags.boolean("--group_by_length", False) or flags.boolean("--sortish_sampler", False)
    if by_length or flags.text(strategy, "") == "group_by_length":
        recipe.differs("a batch has random rows, and not rows of similar length.")
    why = "rlctl shuffles the rows, and packs its micro-batches without padding"
    flags.skip(why, strategy, "--group_by_length", "--sortish_sampler")
    if not flags.boolean("--average_tokens_across_devices", True):
        recipe.differs("the loss is a mean over the tokens of all devices, and not over each device's.")
    if flags.value("--deepspeed") or flags.value("--deepspeed_config_file"):
        recipe.differs(DEEPSPEED_FILE)
