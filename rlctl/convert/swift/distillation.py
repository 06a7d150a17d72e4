"""Converts ms-swift's on-policy distillation: GKD, and GRPO with a teacher."""

from rlctl.convert import common
from rlctl.convert.builder import RecipeBuilder
from rlctl.convert.swift import hubs
from rlctl.convert.training_arguments.arguments import Arguments
from rlctl.convert.training_arguments.losses import MICRO_BATCH_MEAN

_TEACHER = "--teacher_model"
_NO_LIMIT = 1e30
_ON_POLICY = "rlctl distills only on the student's own completions"
_GKD_FIXED = (
    ("--seq_kd", False, f'{_ON_POLICY}. To train on the teacher\'s, see the algorithm "rft"'),
    ("--gkd_logits_topk", None, "rlctl does not renormalize the teacher's top tokens. Leave it out"),
)


def gkd(flags: Arguments, recipe: RecipeBuilder) -> None:
    recipe.set("algorithm.type", "distill", "--rlhf_type")
    if flags.number("--lmbda", 0.5) != 1:
        flags.refuse("--lmbda", f"{_ON_POLICY}. Give --lmbda 1")
    common.check_unmapped(flags, _GKD_FIXED, {"all completions are the student's": "--lmbda --sft_alpha"})
    beta = flags.number("--beta", 0.5)
    divergence = {0.0: "forward_kl", 1.0: "reverse_kl"}.get(beta, "jsd")
    recipe.set("algorithm.divergence", divergence, "--beta")
    if divergence == "jsd":
        recipe.set("algorithm.jsd_alpha", beta, "--beta")
    # ms-swift takes the mean over each micro-batch's tokens.
    is_single = flags.count("--per_device_train_batch_size", 1) == 1
    recipe.set("algorithm.aggregation", "sequence_mean" if is_single else "token_mean")
    if not is_single:
        recipe.differs(MICRO_BATCH_MEAN)
    if flags.value("--teacher_model_server") is None:
        flags.require(_TEACHER, 'it is required. For self-distillation, see the algorithm "sdpo"')
    _teacher(flags, recipe)


def teacher_advantage(flags: Arguments, recipe: RecipeBuilder) -> None:
    """Convert GRPO's teacher, whose log-probability minus the student's is added to each advantage."""
    if flags.value(_TEACHER) is None and flags.value("--teacher_model_server") is None:
        return
    has_rewards = recipe.get("reward.0.type") is not None
    recipe.set("algorithm.type", "distill", "--rlhf_type", _TEACHER)
    recipe.set("algorithm.divergence", "k1", _TEACHER)
    recipe.set("algorithm.max_divergence", _NO_LIMIT, why="ms-swift has no limit")
    recipe.copy("algorithm.distill_coef", flags.number, "--teacher_kl_coef", 1.0)
    recipe.set("algorithm.task_rewards", has_rewards, "--reward_funcs")
    recipe.remove("algorithm.std_epsilon")
    if not has_rewards:
        flags.skip("there are no rewards", *recipe.remove("algorithm.estimator"))
    else:
        recipe.differs("the rewards' advantage and the teacher's are clipped apart, and not as their sum.")
    _teacher(flags, recipe)


def _teacher(flags: Arguments, recipe: RecipeBuilder) -> None:
    hubs.set_model(flags, recipe, "teacher.0.path", _TEACHER, flags.text(_TEACHER, None))
    hubs.set_revision(flags, recipe, "teacher.0.revision", "--teacher_model_revision")
    flags.allow_only("--teacher_model_server", None, f"rlctl starts the teacher itself. Give {_TEACHER}")
    flags.allow_only("--teacher_adapters", [], "merge the adapter into the teacher")
    if recipe.get("rollout.temperature") != 1:
        why = "ms-swift divides the teacher's logits by it too, and rlctl does not. Give --temperature 1"
        flags.refuse("--temperature", why)
