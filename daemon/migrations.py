"""The database's schema, as steps. A step's name is its identity: never edit or rename a released one."""

from sqlite_utils import Database, Migrations

migrations = Migrations("rlctl")


@migrations()
def create_tables(db: Database) -> None:
    for statement in (
        """create table runs (
            number integer primary key,
            id text not null unique,
            name text not null,
            dir text not null,
            state text not null,
            reason text not null default '',
            wish text,  -- 'paused' or 'cancelled', while the run's processes are being brought to that
            step integer not null default 0,
            steps integer not null,
            cpus integer not null,
            gpus integer not null,
            submitted_at real not null,
            queued_at real not null,
            reward real,
            eval_reward real,
            step_seconds real,
            checkpoints text not null default '[]'
        )""",
        "create index runs_by_state on runs (state, queued_at)",
        "create index runs_by_name on runs (name)",
        """create table attempts (
            run text not null references runs (id),
            number integer not null,
            started_at real not null,
            ended_at real,
            outcome text,
            cause text not null default '',
            traceback text not null default '',
            workers text not null default '[]',
            journal_offset integer not null default 0,
            primary key (run, number)
        )""",
        # Everything that ever happened, also in steps that a later attempt replaced. The body is msgpack.
        """create table events (
            seq integer primary key autoincrement,
            run text not null references runs (id),
            attempt integer not null,
            time real not null,
            kind text not null,
            body blob not null
        )""",
        "create index events_by_run on events (run, seq)",
        # The run's history as it stands. SQLite stores NaN as null; a metric that is absent has no row.
        """create table metrics (
            run text not null references runs (id),
            name text not null,
            step integer not null,
            value real,
            primary key (run, name, step)
        ) without rowid""",
        """create table samples (
            id integer primary key,
            run text not null references runs (id),
            attempt integer not null,
            step integer not null,
            eval integer not null,
            replaced integer not null default 0,
            reward real,
            body blob not null
        )""",
        "create index samples_by_step on samples (run, eval, replaced, step)",
    ):
        db.execute(statement)
