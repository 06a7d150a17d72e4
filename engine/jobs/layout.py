"""Checks an existing run under another layout, and writes the plan that the run would then have."""

from pathlib import Path
from typing import Any

import msgspec

from rlctl.config.layout_keys import layout_of, with_layout
from rlctl.engine.jobs import check
from rlctl.run.folder import RunFolder
from rlctl.run.plan import LayoutChange, Plan
from rlctl.system.files import write_atomically


def run(
    folder: str, recipe: dict[str, Any], demand: object, by: str, here: bool, cluster: object = None
) -> None:
    """Write the new plan into the folder's `layout_trial`, and change nothing else.

    The check is a fork's. The new plan takes from it only what depends on the layout, so the run keeps its
    length, and its teachers' revisions.
    """
    origin = RunFolder(Path(folder))
    trial = RunFolder(origin.layout_trial)
    trial.code.parent.mkdir(parents=True)
    trial.code.symlink_to(origin.code)
    checked = check.run(
        recipe, demand, str(trial.root), None, folder, cluster, notes=[], weights=False, here=here
    )
    plan = Plan.read(origin.plan)
    before = layout_of(plan.recipe.model_dump(mode="json"))
    after = layout_of(checked.recipe_table)
    values = {key: value for key, value in after.items() if value != before[key]}
    if values:
        change = LayoutChange(values, {key: before[key] for key in values}, by)
        plan = msgspec.structs.replace(
            plan,
            # Every layout key is written, since an absent key would be read as an older release meant it.
            recipe_table=with_layout(plan.recipe_table, after),
            layout_changes=[*plan.layout_changes, change],
            demand=checked.demand,
            layout=checked.layout,
            memory_bytes=checked.memory_bytes,
            other_memory_bytes=checked.other_memory_bytes,
            notes=checked.notes,
        )
    write_atomically(trial.plan, msgspec.json.format(msgspec.json.encode(plan)))
