"""The `[recovery]` table."""

from typing import Annotated

from pydantic import Field

from rlctl.fields import Table, Whole


class Recovery(Table):
    retries: Whole = 5
    """How many infrastructure failures in a row are retried. A new checkpoint resets the count."""
    backoff_seconds: Annotated[float, Field(ge=0, le=86400)] = 10.0
    """The wait before the second retry; the first retry is immediate. The wait then doubles, up to 32 times
    this value."""
    hang_minutes: Annotated[float, Field(gt=0, le=1e5)] = 30.0
    """A run that makes no progress for this long is restarted. Each micro-batch, decoded token and reward
    counts as progress, as does each tensor that is loaded, saved or synced. Start-up gets at least 10
    minutes."""
