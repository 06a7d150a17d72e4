"""The rules for the trainer's layout that need no model. `engine/jobs/layout_checks.py` has the others."""

from rlctl.config.recipe import Recipe
from rlctl.errors import BadInput


def check_layout(recipe: Recipe) -> None:
    train, resources = recipe.train, recipe.resources
    for key, size in (
        ("context_parallel", train.context_parallel),
        ("expert_parallel", train.expert_parallel),
    ):
        if resources.ranks % size:
            raise BadInput(
                f"train.{key}",
                f"the run's ranks ({resources.ranks}) make no whole number of groups of {size}",
                "Change it, or resources.devices_per_node.",
            )
    if train.sharding == "hybrid" and resources.devices_per_node % train.expert_parallel:
        raise BadInput(
            "train.expert_parallel",
            f"with hybrid sharding, each node holds all experts on its {resources.devices_per_node} devices",
            'Set it to a divisor of that number, or set train.sharding to "full".',
        )
