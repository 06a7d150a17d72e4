"""Samples and logs go when they are old, or when all runs together have too many. Metrics stay."""

import asyncio
import time
from collections import Counter

from rlctl.daemon.store.writer import Store, persistently
from rlctl.system.daemon_settings import Settings

_REST_SECONDS = 5.0
_ROWS_AT_ONCE = 500
# The table, its key, which of its rows, the column of `runs` that counts them, and their share of the room.
_KINDS = (("samples", "id", "true", "sample_bytes", 0.9), ("events", "seq", "kind = 'log'", "log_bytes", 0.1))


def expire(store: Store, settings: Settings, now: float) -> bool:
    """Delete some of the oldest rows that are due. Returns whether there were any."""
    found = False
    for table, key, which, counter, share in _KINDS:
        excess = store.one(f"select total({counter}) from runs") - share * settings.keep_gib * 2**30
        query = f"select {key}, run, time, length(body) from {table} where {which} order by {key} limit ?"
        freed: Counter[str] = Counter()
        last = None
        for id, run, at, size in store.db.execute(query, [_ROWS_AT_ONCE]).fetchall():
            if excess <= 0 and at >= now - 86400 * settings.keep_days:
                break
            freed[run] += size
            last, excess = id, excess - size
        if last is not None:
            found = True
            with store.db.atomic():
                store.db.execute(f"delete from {table} where {which} and {key} <= ?", [last])
                for run, size in freed.items():
                    store.add_to(run, **{counter: -size})
    return found


async def keep_within_limits(store: Store, settings: Settings) -> None:
    while True:
        found = await persistently(lambda: store.write(lambda: expire(store, settings, time.time())))
        await asyncio.sleep(0 if found else _REST_SECONDS)
