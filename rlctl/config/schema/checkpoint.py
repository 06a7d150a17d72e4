"""The `[checkpoint]` table."""

from typing import Literal

from rlctl.fields import Count, Positive, StoreUrl, Table, Text, Whole


class Checkpoint(Table):
    save: Literal["full", "weights", "off"] = "full"
    """What a checkpoint holds. `weights` leaves out the optimizer state: the checkpoint is a third of the
    size, but a crash then starts the run over. A pause always writes a full checkpoint."""
    every_steps: Count = 20
    """The number of steps between checkpoints. A checkpoint is also written on a pause and at the end."""
    every_minutes: Positive = 30.0
    """The longest time between two checkpoints, checked after each step."""
    keep: Count = 2
    """How many of the newest checkpoints are kept."""
    keep_best: Whole = 1
    """How many of the best steps, by `eval/reward`, are also saved and kept. Step 0 counts. Without a reward,
    the best step has the lowest `eval/loss` or `eval/divergence`."""
    best_metric: Text | None = None
    """Ranks the steps in place of `eval/reward`: the reward, a pass@k or the majority vote, of the whole
    evaluation or of a named set, such as `eval/aime/pass@4`."""
    keep_every_steps: Count | None = None
    """At every multiple of this step, a checkpoint is saved that is never rotated out."""
    mirror: StoreUrl | None = None
    """A URL such as `s3://bucket/runs`. The checkpoints, and all else that the run needs, are copied there in
    the background, under the run's id. `rlctl resume URL` continues the run on any machine."""
