"""The `[recovery]` table."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import (
    Table,
    Whole,
)


class Recovery(Table):
    retries: Whole = 5
    """How many faults of the machine in a row, with no new checkpoint between them, are retried."""
    backoff_seconds: Annotated[float, Field(ge=0, le=86400)] = 10.0
    """The first retry is at once, and the second after this long. The wait then doubles, up to 32-fold."""
    hang_minutes: Annotated[float, Field(gt=0, le=1e5)] = 30.0
    """A run that makes no progress for this long is restarted. Each micro-batch, decoded token and reward
    counts, as does each tensor that is loaded, saved or synced. Start-up has at least 10 minutes."""
