"""Bins metrics for charts, in about the same time for a run of any length.

Each block of 64 steps is aggregated once it is complete, so 100,000 steps are read as 1,600 rows.
"""

from sqlite_utils import Database

from rlctl.rpc.reports import Curve

BLOCK = 64
# This finds each metric name with one look-up in the primary key, where `distinct` would read every row.
_NAMES = """with recursive names (it) as (
        select min(name) from metrics where run = :run union all
        select (select min(name) from metrics where run = :run and name > it) from names where it not null
    ) select it from names where it not null"""
_FINITE = "iif(abs(value) < 9e999, value, null)"
_FIRST_UNSUMMED = f"(select coalesce(max(step) + {BLOCK}, 0) from blocks where run = :run and name = :name)"
_POINTS = f"""select step, step as last, {_FINITE} not null as finite, {_FINITE} is null as broken,
    {_FINITE} as total, {_FINITE} as low, {_FINITE} as high from metrics where run = :run and name = :name"""
_BLOCKS = "select first, last, finite, broken, total, low, high from blocks where run = :run and name = :name"


def metric_names(db: Database, run: str) -> list[str]:
    return [name for (name,) in db.execute(_NAMES, {"run": run})]


def roll_up(db: Database, run: str, first: int, until: int) -> None:
    """Aggregate the blocks that are complete before step `until`, starting with the block of step `first`."""
    db.execute(
        f"""insert or replace into blocks
        select run, name, step / {BLOCK} * {BLOCK}, min(step), max(step), count({_FINITE}),
            count(*) - count({_FINITE}), total({_FINITE}), min({_FINITE}), max({_FINITE})
        from metrics where run = :run and name in ({_NAMES}) and step >= :first and step < :until
        group by name, step / {BLOCK}""",
        {"run": run, "first": first // BLOCK * BLOCK, "until": until // BLOCK * BLOCK},
    )


def delete_from(db: Database, run: str, step: int) -> None:
    """Delete a run's metrics from a step on."""
    for table, first in (("blocks", step // BLOCK * BLOCK), ("metrics", step)):
        query = f"delete from {table} where run = :run and name in ({_NAMES}) and step >= :first"
        db.execute(query, {"run": run, "first": first})


def curve(db: Database, run: str, name: str, first: int, last: int, points: int) -> Curve:
    """Bin one metric. Bins are a power of two wide and aligned, so they do not shift as a run grows."""
    width = 1 << ((last - first) // points).bit_length() if last >= first else 1
    first, last = first // width * width, (last // width + 1) * width - 1
    rows = f"{_POINTS} and step between :first and :last"
    if width >= BLOCK:
        rows = f"""{_POINTS} and step between max(:first, {_FIRST_UNSUMMED}) and :last
            union all {_BLOCKS} and step between :first and :last"""
    query = f"""select min(step), max(last), total(total) / nullif(sum(finite), 0), min(low), max(high),
        sum(broken) from ({rows}) group by step / :width order by 1"""
    bins = db.execute(query, {"run": run, "name": name, "first": first, "last": last, "width": width})
    return Curve(run, name, width, *(list(column) for column in zip(*bins, strict=True)))


def total(db: Database, run: str, name: str, after: int) -> float:
    """Sum a metric over the steps after `after`."""
    query = f"""select (select total(total) from blocks where run = :run and name = :name and step > :after)
        + (select total(value) from metrics where run = :run and name = :name
            and step > :after and step < min((:after + {BLOCK}) / {BLOCK} * {BLOCK}, {_FIRST_UNSUMMED}))
        + (select total(value) from metrics where run = :run and name = :name
            and step >= max(:after + 1, {_FIRST_UNSUMMED}))"""
    return float(db.execute(query, {"run": run, "name": name, "after": after}).fetchone()[0])
