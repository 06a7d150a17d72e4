"""Miles's evaluation, checkpoints and trackers as a recipe's."""

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags


def convert(flags: Flags, draft: Draft) -> None:
    _evaluation(flags, draft)
    _checkpoints(flags, draft)
    _trackers(flags, draft)


def _evaluation(flags: Flags, draft: Draft) -> None:
    given = flags.texts(data := "--eval-prompt-data")
    if not (every := flags.count("--eval-interval", None)) or not given:
        flags.insist("--eval-config", None, "rlctl does not read it. Give --eval-prompt-data")
        flags.skip(
            common.NO_EVALUATION, "--eval-*", "--n-samples-per-eval-prompt", "--skip-eval-before-train"
        )
        return
    if len(given) > 1 and len(given) % 2:
        flags.refuse(data, "it takes pairs of a name and a file")
    draft.set("data.eval", given[1::2] or given, data)
    if len(given) > 2:
        draft.differs("the evaluation files give one figure. The recipe's eval.group_by breaks it down.")
    draft.set("eval.every_steps", every, "--eval-interval")
    draft.set("eval.samples_per_prompt", flags.count(flag := "--n-samples-per-eval-prompt", 1), flag)
    draft.set("eval.temperature", flags.number(flag := "--eval-temperature", None), flag)
    if flags.whole("--eval-top-k", -1) == 1:
        draft.set("eval.temperature", 0.0, "--eval-top-k")
    if draft.get("eval.temperature") == 0:
        flags.skip("evaluation is greedy", "--eval-top-p", "--eval-top-k", "--eval-temperature")
    else:
        common.whole_distribution(flags, "--eval-top-p", "--eval-top-k")
    longest = draft.get("rollout.max_response_tokens")
    if flags.count(flag := "--eval-max-response-len", longest) != longest:
        draft.differs(f"evaluation's replies are cut at {longest} tokens too, whatever {flag} says.")
    flags.skip("evaluation has the limit of training", flag)
    flags.skip("rlctl always evaluates before the first step", "--skip-eval-before-train")
    for flag, key in (("--eval-input-key", "data.prompt_key"), ("--eval-label-key", "data.answer_key")):
        flags.insist(flag, draft.get(key), "rlctl reads the same column in training and evaluation")


def _checkpoints(flags: Flags, draft: Draft) -> None:
    if flags.switch(flag := "--no-save-optim", False):
        draft.set("checkpoint.save", "weights", flag)
    if every := flags.count(flag := "--save-interval", None):
        draft.set("checkpoint.every_steps", every, flag)
        draft.set("checkpoint.keep_every_steps", every, why="Miles keeps every checkpoint")


def _trackers(flags: Flags, draft: Draft) -> None:
    if flags.switch(switch := "--use-wandb", False) and flags.text(mode := "--wandb-mode", "") != "disabled":
        draft.set("tracking.wandb_project", flags.text(flag := "--wandb-project", "miles"), switch, flag)
        draft.set("tracking.wandb_entity", flags.text(flag := "--wandb-team", None), flag)
        draft.set("tracking.wandb_url", flags.text(flag := "--wandb-host", None), flag)
        draft.set("tracking.wandb_offline", flags.text(mode, "") == "offline" or None, mode)
    if flags.switch(switch := "--use-tensorboard", False):
        draft.set(
            "tracking.tensorboard", flags.text(flag := "--tensorboard-dir", "tensorboard_log"), switch, flag
        )
