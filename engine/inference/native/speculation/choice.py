"""Builds the drafter that a recipe asks for."""

from pathlib import Path

from rlctl.engine.devices import Device
from rlctl.engine.inference.native.speculation.drafter import Drafter
from rlctl.engine.inference.native.speculation.ngram import NgramDrafter, NgramTable
from rlctl.engine.inference.native.speculation.step_cost import StepCost
from rlctl.engine.models.exactness import why_no_speculation
from rlctl.engine.models.language_model import LanguageModel
from rlctl.run.plan import ModelInfo, Plan


def build_drafter(
    plan: Plan, info: ModelInfo, model: LanguageModel, device: Device, batch_size: int
) -> Drafter:
    """`info` describes `model`. A teacher takes n-gram drafts while they pay, unless speculation is off."""
    rollout = plan.recipe.rollout
    if rollout.speculation == "none" or why_no_speculation(info, plan.recipe):
        return Drafter()
    is_policy = info is plan.model
    if is_policy and plan.draft_model:
        # This imports transformers' Llama, which a run of another family has no other use for.
        from rlctl.engine.inference.native.speculation.eagle3 import Eagle3Drafter

        return Eagle3Drafter(Path(plan.draft_model), model, rollout.draft_tokens)
    table = NgramTable(device, info.shape.vocabulary, batch_size * plan.longest_sequence)
    is_fixed = is_policy and rollout.speculation == "ngram"
    return NgramDrafter(device, table, rollout.draft_tokens if is_fixed else StepCost.of(model, device))
