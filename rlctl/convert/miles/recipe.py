"""Miles's arguments as a recipe: the model, data, optimizer and schedule."""

import json
from collections.abc import Sequence

from rlctl.convert import common
from rlctl.convert.draft import Converted, Draft
from rlctl.convert.flags import Flag, Flags
from rlctl.convert.miles import algorithm, engines, rest, results
from rlctl.convert.words import number_or_text, trainers_words

_NEGATABLE = ("rollout-shuffle", "gradient-checkpointing", "deterministic-mode", "fsdp-cpu-offload")


def convert(arguments: Sequence[str]) -> Converted:
    flags = Flags("Miles")
    _read_options(trainers_words(arguments, flags, "train.py"), flags)
    draft = Draft(flags)
    for part in (
        _data,
        _sampling,
        _length,
        _optimizer,
        _schedule,
        results.convert,
        algorithm.convert,
        engines.convert,
        rest.convert,
    ):
        part(flags, draft)
    return draft.finish()


def _read_options(words: Sequence[str], flags: Flags) -> None:
    """As argparse does: a flag has the words up to the next one, and the last of its kind wins."""
    options: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            options.append((name, [value] if equals else []))
        elif options and not word.endswith("[@]}"):
            options[-1][1].append(word)
        else:
            flags.refuse(word, "this is not a flag. If it is a variable, write its value out")
    for name, values in options:
        if name.removeprefix("--no-") in _NEGATABLE and not values:
            flags.given[name.replace("no-", "", 1)] = Flag(False)
        elif len(values) == 1:
            flags.given[name] = Flag(number_or_text(values[0]), values[0])
        else:
            flags.given[name] = Flag(values or True)


def _data(flags: Flags, draft: Draft) -> None:
    common.name_the_run(flags, draft, "--wandb-group")
    seed = flags.first("--rollout-seed", "--seed")
    draft.set("seed", flags.whole(seed, None), seed)
    for key, flag in (("model.path", "--hf-checkpoint"), ("data.train", "--prompt-data")):
        flags.require(flag)
        draft.set(key, flags.text(flag, None), flag)
    if "@[" in flags.text(flag := "--prompt-data", ""):
        flags.refuse(flag, "rlctl trains on every row. Make a smaller file")
    draft.set("data.prompt_key", flags.text(flag := "--input-key", "input"), flag)
    draft.set("data.answer_key", flags.text(flag := "--label-key", None), flag)
    longest = flags.count(flag := "--rollout-max-prompt-len", common.NEVER)
    draft.set("data.max_prompt_tokens", longest, flag, why="Miles has no limit" * (longest == common.NEVER))
    draft.set("data.shuffle", flags.switch(flag := "--rollout-shuffle", False), flag)
    if flag not in flags.given:
        draft.differs("rows keep their order. Some versions of Miles shuffle them unless told not to.")
    _template(flags, draft)


def _template(flags: Flags, draft: Draft) -> None:
    switch, file, kwargs = "--apply-chat-template", "--chat-template-path", "--apply-chat-template-kwargs"
    if not flags.switch(switch, False):
        draft.set("data.chat_template", "none", why=f"there is no {switch}")
        flags.skip("no template is applied", file, kwargs)
        return
    flags.skip("rlctl applies the chat template by default", switch)
    draft.set("data.chat_template", flags.text(file, None), file)
    try:
        draft.set("data.template_kwargs", json.loads(flags.text(kwargs, "{}")) or None, kwargs)
    except (ValueError, RecursionError):
        flags.refuse(kwargs, "it takes a JSON object")


def _sampling(flags: Flags, draft: Draft) -> None:
    flags.require(flag := "--rollout-batch-size")
    draft.set("rollout.prompts_per_step", flags.count(flag, 1), flag)
    draft.set("rollout.samples_per_prompt", flags.count(flag := "--n-samples-per-prompt", 1), flag)
    flags.require(flag := "--rollout-max-response-len", "Miles has no limit by default, and rlctl needs one")
    draft.set("rollout.max_response_tokens", flags.count(flag, 1), flag)
    draft.set("rollout.temperature", flags.number(flag := "--rollout-temperature", 1.0), flag)
    common.whole_distribution(flags, "--rollout-top-p", "--rollout-top-k")


def _length(flags: Flags, draft: Draft) -> None:
    flags.require(length := flags.first("--num-rollout", "--num-epoch"), "it, or --num-epoch, is required")
    draft.set("train.steps" if length == "--num-rollout" else "train.epochs", flags.count(length, 1), length)
    replies = draft.get("rollout.prompts_per_step") * draft.get("rollout.samples_per_prompt")
    size, count = "--global-batch-size", "--num-steps-per-rollout"
    each = flags.count(size, max(1, replies // flags.count(count, 1)))
    is_known = not {"--rollout-batch-size", "--n-samples-per-prompt"} & {*flags.refused}
    if is_known and (replies % each or flags.count(count, replies // each) != replies // each):
        flags.refuse(flags.first(size, count), f"it does not split a step's {replies} replies evenly")
    why = "" if {size, count} & {*flags.given} else f"there is no {size}"
    if why:
        draft.differs(f"with no {size}, a step is one update. Give it, if Miles made more.")
    draft.set("train.updates_per_step", max(1, replies // each), size, count, why=why)
    if flags.switch(flag := "--use-dynamic-batch-size", False):
        tokens = "--max-tokens-per-gpu"
        draft.set("train.micro_batch_tokens", flags.count(tokens, None), tokens, flag)


def _optimizer(flags: Flags, draft: Draft) -> None:
    """Each backend has its own defaults."""
    is_fsdp = rest.is_fsdp(flags)
    draft.set("train.lr", flags.number(flag := "--lr", 1e-6), flag)
    betas = [flags.number("--adam-beta1", 0.9), flags.number("--adam-beta2", 0.95 if is_fsdp else 0.999)]
    draft.set("train.betas", betas, "--adam-beta1", "--adam-beta2")
    draft.set("train.eps", flags.number(flag := "--adam-eps", 1e-8), flag)
    draft.set("train.weight_decay", flags.number(flag := "--weight-decay", 0.0 if is_fsdp else 0.01), flag)
    draft.set("train.max_grad_norm", flags.number(flag := "--clip-grad", 1.0), flag)
    if flags.switch(flag := "--disable-fp32-master", False):
        draft.set("model.dtype", "bfloat16", flag)
        draft.set("train.master_dtype", "bfloat16", flag)
    if not is_fsdp and draft.get("train.weight_decay"):
        draft.differs(common.MEGATRONS_DECAY)


def _schedule(flags: Flags, draft: Draft) -> None:
    """Miles counts updates, and rlctl steps."""
    styles, usual = ("constant", "linear", "cosine"), "constant" if rest.is_fsdp(flags) else "linear"
    style = flags.choice(flag := "--lr-decay-style", usual, {one: one for one in styles})
    draft.set("train.schedule", style, flag)
    updates, steps = draft.get("train.updates_per_step"), draft.get("train.steps")
    if style != "constant":
        draft.set("train.min_lr", flags.number(flag := "--min-lr", 0.0), flag)
    flags.skip("the rate is constant", "--min-lr")
    flags.insist("--lr-decay-iters", steps and steps * updates, "rlctl's schedule spans the whole run")
    if share := flags.number(flag := "--lr-warmup-fraction", None):
        if not steps:
            flags.refuse(flag, "it needs --num-rollout. Give that, or --lr-warmup-iters")
        common.warm_up(draft, round(share * (steps or 0)), flag)
        flags.skip("--lr-warmup-fraction comes first", "--lr-warmup-iters")
    else:
        common.warm_up(draft, -(-flags.whole(flag := "--lr-warmup-iters", 0) // updates), flag)
    if updates > 1 and (style != "constant" or draft.get("train.warmup_steps")):
        draft.differs("the rate changes once a step, where Miles changes it at each update.")
