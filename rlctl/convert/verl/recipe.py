"""verl's arguments as a recipe: the model, data, optimizer and schedule. The defaults are verl 0.9.1's."""

import math
from collections.abc import Sequence

from rlctl.convert import common
from rlctl.convert.draft import Converted, Draft
from rlctl.convert.flags import Flags
from rlctl.convert.hydra import read_overrides
from rlctl.convert.verl import algorithm, distillation, engines, rest, results, rewards, tools
from rlctl.convert.verl.rest import ACTOR, MODEL, OPTIM, ROLLOUT
from rlctl.convert.words import trainers_words


def convert(arguments: Sequence[str]) -> Converted:
    flags = Flags("verl")
    read_overrides(trainers_words(arguments, flags, "verl.trainer.main_ppo"), flags)
    draft = Draft(flags)
    for part in (
        _model,
        _data,
        _sampling,
        _length,
        _optimizer,
        _schedule,
        _memory,
        _offloading,
        results.convert,
        engines.convert,
        algorithm.convert,
        distillation.convert,
        algorithm.resampling,
        rewards.convert,
        tools.convert,
        rest.convert,
    ):
        part(flags, draft)
    return draft.finish()


def _model(flags: Flags, draft: Draft) -> None:
    common.name_the_run(flags, draft, "trainer.experiment_name")
    flags.require(path := f"{MODEL}.path")
    draft.set("model.path", flags.text(path, None), path)
    trusts = f"{MODEL}.trust_remote_code", "data.trust_remote_code"
    trusting = [flag for flag in trusts if flags.switch(flag, False)]
    draft.set("model.trust_remote_code", bool(trusting) or None, *trusting)
    half = dict.fromkeys(("bf16", "bfloat16"), True) | dict.fromkeys(("fp32", "float32"), False)
    if flags.choice(dtype := f"{ACTOR}.fsdp_config.model_dtype", "fp32", half):
        draft.set("model.dtype", "bfloat16", dtype)
        draft.set("train.master_dtype", "bfloat16", dtype, why="small updates are rounded away, as in verl")
    if rank := flags.whole(flag := f"{MODEL}.lora_rank", 0):
        draft.set("lora.rank", rank, flag)
        draft.set("lora.alpha", flags.count(flag := f"{MODEL}.lora_alpha", 16), flag)
        if (targets := flags.texts(flag := f"{MODEL}.target_modules")) not in ([], ["all-linear"]):
            draft.set("lora.targets", targets, flag)
    else:
        flags.skip("lora_rank is 0", f"{MODEL}.lora_alpha", f"{MODEL}.target_modules")


def _data(flags: Flags, draft: Draft) -> None:
    flags.require(files := "data.train_files")
    draft.set("data.train", flags.texts(files), files)
    draft.set("data.prompt_key", flags.text(flag := "data.prompt_key", "prompt"), flag)
    draft.set("data.max_prompt_tokens", longest := flags.count(flag := "data.max_prompt_length", 512), flag)
    if flags.count(flag := f"{ROLLOUT}.prompt_length", longest) < longest:
        flags.refuse(flag, "it is below data.max_prompt_length, and rlctl never cuts a prompt")
    draft.set("data.shuffle", flags.switch(flag := "data.shuffle", True), flag)
    draft.set("seed", flags.whole(flag := "data.seed", None), flag)
    kwargs, names = flags.table("data.apply_chat_template_kwargs")
    draft.set("data.template_kwargs", kwargs or None, *names)


def _sampling(flags: Flags, draft: Draft) -> None:
    draft.set("rollout.prompts_per_step", flags.count(flag := "data.train_batch_size", 1024), flag)
    draft.set("rollout.samples_per_prompt", flags.count(flag := f"{ROLLOUT}.n", 1), flag)
    longest = flags.first(f"{ROLLOUT}.response_length", "data.max_response_length")
    draft.set("rollout.max_response_tokens", flags.count(longest, 512), longest)
    draft.set("rollout.temperature", flags.number(flag := f"{ROLLOUT}.temperature", 1.0), flag)
    common.whole_distribution(flags, f"{ROLLOUT}.top_p", f"{ROLLOUT}.top_k")
    needed = draft.get("data.max_prompt_tokens") + draft.get("rollout.max_response_tokens")
    if flags.count(flag := f"{ROLLOUT}.max_model_len", needed) < needed:
        flags.refuse(flag, f"below {needed} it cuts a long prompt's replies short, which rlctl does not")


def _length(flags: Flags, draft: Draft) -> None:
    prompts, epochs = draft.get("rollout.prompts_per_step"), flags.count("trainer.total_epochs", 30)
    if steps := flags.count(flag := "trainer.total_training_steps", None):
        draft.set("train.steps", steps, flag)
        flags.skip("a recipe has one length, which total_training_steps gives", "trainer.total_epochs")
        if steps > epochs:
            rows = math.ceil(steps / epochs) * prompts
            sooner = f"With under {rows:,} rows, total_epochs ({epochs}) ends verl sooner."
            draft.differs(f"all {steps} steps are run. {sooner}")
    else:
        draft.set("train.epochs", epochs, "trainer.total_epochs")
    mini = flags.count(flag := f"{ACTOR}.ppo_mini_batch_size", min(256, prompts))
    if prompts % mini:
        flags.refuse(flag, f"mini-batches of {mini} do not divide a step's {prompts} prompts")
    draft.set("train.updates_per_step", max(1, prompts // mini), flag)
    if flags.switch(flag := f"{ACTOR}.shuffle", False) and prompts > mini:
        flags.refuse(flag, "rlctl's mini-batches are consecutive replies")


def _optimizer(flags: Flags, draft: Draft) -> None:
    draft.set("train.lr", flags.number(flag := f"{OPTIM}.lr", 1e-6), flag)
    more = f"{OPTIM}.override_optimizer_config"
    betas = flags.first(f"{more}.betas", f"{OPTIM}.betas")
    draft.set("train.betas", flags.value(betas) or [0.9, 0.999], betas)
    draft.set("train.eps", flags.number(flag := f"{more}.eps", 1e-8), flag)
    decay = flags.first(f"{more}.weight_decay", f"{OPTIM}.weight_decay")
    draft.set("train.weight_decay", flags.number(decay, 0.01), decay)
    clip = flags.first(f"{OPTIM}.grad_clip", f"{OPTIM}.clip_grad", f"{ACTOR}.grad_clip")
    draft.set("train.max_grad_norm", flags.number(clip, 1.0), clip)
    if clip == f"{ACTOR}.grad_clip" and flags.number(clip, 1.0) != 1:
        draft.differs("actor.grad_clip is honoured, although verl 0.9.1 reads only actor.optim.clip_grad.")


def _schedule(flags: Flags, draft: Draft) -> None:
    steps, share = f"{OPTIM}.lr_warmup_steps", f"{OPTIM}.lr_warmup_steps_ratio"
    if flags.whole(steps, -1) > 0:
        common.warm_up(draft, flags.whole(steps, 0), steps)
        flags.skip("lr_warmup_steps comes first", share)
    elif ratio := flags.number(share, 0.0):
        if not draft.get("train.steps"):
            flags.refuse(share, "it needs trainer.total_training_steps. Give that, or lr_warmup_steps")
        common.warm_up(draft, int(ratio * (draft.get("train.steps") or 0)), share)
    style = flags.first(f"{OPTIM}.warmup_style", f"{OPTIM}.lr_scheduler_type")
    draft.set(
        "train.schedule", flags.choice(style, "constant", {"constant": "constant", "cosine": "cosine"}), style
    )
    floor, cycles = f"{OPTIM}.min_lr_ratio", f"{OPTIM}.num_cycles"
    if draft.get("train.schedule") == "cosine":
        draft.set("train.min_lr", flags.number(floor, 0.0) * draft.get("train.lr"), floor)
        flags.insist(cycles, 0.5, "rlctl's cosine falls once")
    else:
        flags.skip("the rate is constant", floor, cycles)


def _memory(flags: Flags, draft: Draft) -> None:
    if flags.switch(dynamic := f"{ACTOR}.use_dynamic_bsz", False):
        tokens = f"{ACTOR}.ppo_max_token_len_per_gpu"
        draft.set("train.micro_batch_tokens", flags.count(tokens, None), tokens, dynamic)
    recomputes = f"{MODEL}.enable_gradient_checkpointing"
    draft.set("train.gradient_checkpointing", flags.switch(recomputes, None), recomputes)


def _offloading(flags: Flags, draft: Draft) -> None:
    """Only FSDP2's `offload_policy` keeps verl's parameters on the host during an update, as rlctl's does."""
    fsdp, megatron = f"{ACTOR}.fsdp_config", f"{ACTOR}.megatron"
    parts = {
        f"{fsdp}.optimizer_offload": ["optimizer"],
        f"{megatron}.optimizer_offload": ["optimizer"],
        f"{OPTIM}.override_optimizer_config.optimizer_cpu_offload": ["optimizer"],
        f"{MODEL}.enable_activation_offload": ["activations"],
    }
    if flags.text(f"{ACTOR}.strategy", "fsdp") == "fsdp2":
        parts = {f"{fsdp}.offload_policy": ["parameters", "optimizer"]} | parts
    else:
        flags.skip("verl reads it only with actor.strategy=fsdp2", f"{fsdp}.offload_policy")
    given = [flag for flag in parts if flags.switch(flag, False)]
    offloaded = list(dict.fromkeys(part for flag in given for part in parts[flag]))
    draft.set("train.offload", offloaded or None, *given)
    between_updates = [f"{group}.param_offload" for group in (fsdp, megatron)]
    flags.skip("verl moves the weights to the host only between updates", *between_updates)
    if any(flags.switch(flag, False) for flag in between_updates) and "parameters" not in offloaded:
        draft.differs(
            "the trainer's weights stay on the device during rollouts. If memory runs short, lower "
            'rollout.memory_share, or add "parameters" to train.offload, which makes updates slower.'
        )
