"""verl's evaluation, checkpoints and trackers as a recipe's."""

from rlctl.convert import common
from rlctl.convert.draft import Draft
from rlctl.convert.flags import Flags
from rlctl.convert.verl.rest import ACTOR, ROLLOUT


def convert(flags: Flags, draft: Draft) -> None:
    _evaluation(flags, draft)
    _checkpoints(flags, draft)
    _trackers(flags, draft)


def _evaluation(flags: Flags, draft: Draft) -> None:
    every, first = flags.whole("trainer.test_freq", -1), flags.switch("trainer.val_before_train", True)
    own = f"{ROLLOUT}.val_kwargs"
    if (every <= 0 and not first) or not (files := flags.texts("data.val_files")):
        flags.skip(
            common.NO_EVALUATION, "data.val_*", "trainer.test_freq", "trainer.val_before_train", f"{own}.*"
        )
        return
    flags.skip("rlctl always evaluates before the first step", "trainer.val_before_train")
    draft.set("data.eval", files, "data.val_files")
    draft.set("eval.every_steps", every if every > 0 else common.NEVER, "trainer.test_freq")
    draft.set("eval.samples_per_prompt", flags.count(flag := f"{own}.n", 1), flag)
    draft.set("eval.temperature", flags.number(flag := f"{own}.temperature", 0.0), flag)
    flags.skip("verl 0.9.1 goes by val_kwargs.temperature alone", f"{own}.do_sample")
    if draft.get("eval.temperature"):
        common.whole_distribution(flags, f"{own}.top_p", f"{own}.top_k")
    else:
        flags.skip("evaluation is greedy", f"{own}.top_p", f"{own}.top_k")
    if (most := flags.whole(flag := "data.val_max_samples", -1)) > 0:
        draft.set("eval.max_prompts", most, flag)
        draft.differs("evaluation takes a fixed sample of the rows, which is not the one that verl takes.")


def _checkpoints(flags: Flags, draft: Draft) -> None:
    contents = flags.texts(flag := f"{ACTOR}.checkpoint.save_contents")
    if contents and "optimizer" not in contents:
        draft.set("checkpoint.save", "weights", flag)
    keep = flags.count(flag := "trainer.max_actor_ckpt_to_keep", None)
    draft.set("checkpoint.keep", keep, flag)
    if (every := flags.whole(flag := "trainer.save_freq", -1)) > 0:
        draft.set("checkpoint.every_steps", every, flag)
        draft.set("checkpoint.keep_every_steps", None if keep else every, why="verl keeps every checkpoint")
    flags.skip("rlctl saves anyway, so that there is a model to export", flag)


def _trackers(flags: Flags, draft: Draft) -> None:
    """Only those that are named: verl's default would contact a server."""
    loggers, project = flags.texts(flag := "trainer.logger"), "trainer.project_name"
    if "wandb" in loggers:
        draft.set("tracking.wandb_project", flags.text(project, "verl_examples"), flag, project)
    if "tensorboard" in loggers:
        draft.set("tracking.tensorboard", "tensorboard_log", flag)
    if others := [name for name in loggers if name not in ("console", "wandb", "tensorboard")]:
        draft.differs(f"metrics do not go to {', '.join(others)}.")
