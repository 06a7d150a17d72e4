"""The `[checkpoint]` table."""

from typing import Literal

from rlctl.fields import Count, Positive, Table, Whole


class Checkpoint(Table):
    save: Literal["full", "weights", "off"] = "full"
    """`weights` leaves out the optimizer: a third of the size, but a crash then starts the run over. A pause
    always writes a full checkpoint."""
    every_steps: Count = 20
    """A checkpoint is also written on a pause and at the end."""
    every_minutes: Positive = 30.0
    """The longest time between two checkpoints, checked after each step."""
    keep: Count = 2
    """How many of the newest are kept."""
    keep_best: Whole = 1
    """This many steps with the highest `eval/reward` are saved and kept as well. Step 0 counts. With no
    reward, the lowest `eval/loss` or `eval/divergence` is the best."""
    keep_every_steps: Count | None = None
    """Milestones: every this many steps, a checkpoint is saved and kept for good."""
