"""Defines the schema as migrations. A step's name is its identity: never edit or rename a released step."""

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
            -- 'paused', 'cancelled' or, to make room, 'queued': while its processes are being brought to that
            wish text,
            wish_reason text not null default '',
            owner text not null,
            priority integer not null,
            step integer not null default 0,
            steps integer not null,
            cpus integer not null,
            gpus integer not null,
            npus integer not null,
            nodes integer not null,
            trainers_per_node integer not null,
            submitted_at real not null,
            queued_at real not null,  -- its place in the queue, which a retry or a preemption keeps
            changed_at real not null,
            not_before real not null default 0,
            failures integer not null default 0,  -- in a row, with no new checkpoint between them
            forked_at integer not null default -1,  -- the last step that is its parent's
            queued_seconds real not null default 0,
            redone_seconds real not null default 0,
            sample_bytes integer not null default 0,
            log_bytes integer not null default 0,
            hooks text not null default '[]',
            reward real,
            eval_reward real,
            step_seconds real,
            warnings text not null default '',  -- names of guards, between spaces
            checkpoints text not null default '[]'
        )""",
        "create index runs_by_state on runs (state, queued_at)",
        "create index runs_by_name on runs (name)",
        # A run's rows stay here until its parents have succeeded.
        "create table dependencies (run text not null, parent text not null, primary key (run, parent))",
        """create table attempts (
            run text not null references runs (id),
            number integer not null,
            started_at real not null,
            running_at real,
            progress_at real,
            ended_at real,
            outcome text,
            cause text not null default '',
            reason text not null default '',
            traceback text not null default '',
            blamed text not null default '',  -- a node
            nodes text not null,
            version text not null default '',
            workers text not null default '[]',
            journal_offset integer not null default 0,
            primary key (run, number)
        )""",
        "create index attempts_by_blame on attempts (ended_at) where blamed != ''",
        # Everything that ever happened, also in steps that a later attempt replaced. The body is msgpack.
        """create table events (
            seq integer primary key autoincrement,
            run text not null,
            attempt integer not null,
            time real not null,
            kind text not null,
            body blob not null
        )""",
        "create index events_by_run on events (run, seq)",
        "create index events_by_kind on events (run, kind, seq)",
        "create index logs_by_age on events (seq) where kind = 'log'",
        # The run's history as it stands. SQLite stores NaN as null; a metric that is absent has no row.
        """create table metrics (
            run text not null references runs (id),
            name text not null,
            step integer not null,
            value real,
            primary key (run, name, step)
        ) without rowid""",
        # The metrics, aggregated over blocks of 64 steps: see curves.py.
        """create table blocks (
            run text not null references runs (id),
            name text not null,
            step integer not null,
            first integer not null,
            last integer not null,
            finite integer not null,
            broken integer not null,
            total real,
            low real,
            high real,
            primary key (run, name, step)
        ) without rowid""",
        """create table samples (
            id integer primary key autoincrement,
            run text not null references runs (id),
            attempt integer not null,
            step integer not null,
            eval integer not null,
            row integer not null,
            replaced integer not null default 0,
            provisional integer not null,  -- its step is under way
            time real not null,
            reward real,
            body blob not null
        )""",
        "create index samples_by_step on samples (run, eval, replaced, step)",
        "create index samples_by_row on samples (run, eval, replaced, row)",
        "create index provisional_samples on samples (run) where provisional",
        "create table nodes (name text primary key, drained integer not null, forgiven_at real not null)",
        """create table keys (
            name text primary key, role text not null, public text not null unique, max_devices integer
        )""",
        # The notifications for hooks. `due` is null once a notification is delivered or given up.
        """create table notices (
            id integer primary key,
            run text not null references runs (id),
            hook text not null,
            subject text not null,
            body text not null,
            tries integer not null default 0,
            due real,
            unique (run, hook, subject)
        )""",
        "create index notices_due on notices (due) where due not null",
    ):
        db.execute(statement)


@migrations()
def tell_errors_from_absent_rewards(db: Database) -> None:
    db.execute("alter table samples add column errored integer not null default 0")
    db.execute("update samples set errored = 1 where reward is null")


@migrations()
def add_trackers(db: Database) -> None:
    db.execute(
        """create table trackers (
            run text not null references runs (id),
            name text not null,
            behind integer not null default 0,  -- from an attempt's start until it has the run's last step
            primary key (run, name)
        )"""
    )
    db.execute("create index trackers_behind on trackers (run) where behind")


@migrations()
def add_backlog(db: Database) -> None:
    # Why a part of the run's journals is not recorded yet. Empty if nothing waits.
    db.execute("alter table runs add column backlog text not null default ''")
    db.execute("create index runs_with_backlog on runs (id) where backlog != ''")


@migrations()
def add_key_limits(db: Database) -> None:
    db.execute("alter table keys add column max_priority integer not null default 0")
    db.execute("update keys set max_priority = 1000 where role = 'admin'")
    # The device cap of a removed key, which still holds for the runs that its owner left behind.
    db.execute("create table removed_keys (name text primary key, max_devices integer not null)")
