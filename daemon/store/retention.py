"""Deletes samples and logs that are too old, or that exceed the size limit. Metrics are never deleted."""

import asyncio
import time
from collections import Counter

from rlctl.daemon.store.writer import Store, with_retries
from rlctl.system.daemon_settings import Settings

_INTERVAL_SECONDS = 5.0
_BATCH_ROWS = 500
# A table, its key, the rows that expire, their byte counter in `runs`, and their share of space.
_EXPIRING = (
    ("samples", "id", "true", "sample_bytes", 0.9),
    ("events", "seq", "kind = 'log'", "log_bytes", 0.1),
)


def expire(store: Store, settings: Settings, now: float) -> bool:
    """Delete a batch of the oldest expired rows, and return whether there were any."""
    deleted = False
    for table, key, condition, counter, share in _EXPIRING:
        excess = store.scalar(f"select total({counter}) from runs") - share * settings.keep_gib * 2**30
        query = f"select {key}, run, time, length(body) from {table} where {condition} order by {key} limit ?"
        freed: Counter[str] = Counter()
        last = None
        for id, run, at, size in store.db.execute(query, [_BATCH_ROWS]).fetchall():
            if excess <= 0 and at >= now - 86400 * settings.keep_days:
                break
            freed[run] += size
            excess -= size
            last = id
        if last is not None:
            deleted = True
            with store.db.atomic():
                store.db.execute(f"delete from {table} where {condition} and {key} <= ?", [last])
                for run, size in freed.items():
                    store.increment(run, **{counter: -size})
    return deleted


async def enforce_retention(store: Store, settings: Settings) -> None:
    while True:
        deleted = await with_retries(lambda: store.write(lambda: expire(store, settings, time.time())))
        await asyncio.sleep(0 if deleted else _INTERVAL_SECONDS)
