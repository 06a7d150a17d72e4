"""The files in a run's folder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunFolder:
    """Everything that a run needs and makes."""

    root: Path

    @property
    def plan(self) -> Path:
        return self.root / "plan.json"

    @property
    def environment(self) -> Path:
        return self.root / "environment.json"

    @property
    def memory_settings(self) -> Path:
        return self.root / "tuning.json"

    @property
    def tokenizer(self) -> Path:
        return self.root / "tokenizer"

    @property
    def code(self) -> Path:
        """The newest version of the user's code. Those that were mended stay beside it."""
        numbers = (int(path.name) for path in (self.root / "code").glob("*") if path.name.isdecimal())
        return self.root / "code" / str(max(numbers, default=1))

    @property
    def library(self) -> Path:
        """A copy of each version of rlctl that an attempt has run."""
        return self.root / "library"

    @property
    def start(self) -> Path:
        """The weights that it starts from, if they are another run's."""
        return self.root / "start"

    @property
    def requested_edits(self) -> Path:
        return self.root / "orders.json"

    @property
    def applied_edits(self) -> Path:
        return self.root / "ledger.json"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def rounds(self) -> Path:
        """What each round of rejection sampling selected, and the cache of its samples."""
        return self.root / "rounds"

    @property
    def seed_tasks(self) -> Path:
        return self.root / "seed-tasks.json"

    @property
    def tasks(self) -> Path:
        """Self-play's buffers after the newest step, for readers. A checkpoint has its own copy."""
        return self.root / "tasks.json"

    @property
    def metric_names(self) -> Path:
        """The name of each metric that the run has recorded, with its first step."""
        return self.root / "metric-names.json"

    @property
    def traces(self) -> Path:
        return self.root / "traces"

    @property
    def lock(self) -> Path:
        """Held by the driver for as long as it lives, so that two attempts never overlap."""
        return self.root / "driver.lock"

    def prompts(self, split: str) -> Path:
        return self.root / f"{split}.arrow"

    def attempt(self, number: int) -> Path:
        return self.root / "attempts" / str(number)

    def journal(self, attempt: int) -> Path:
        return self.attempt(attempt) / "journal"

    def output(self, attempt: int, role: str) -> Path:
        """What a process prints."""
        return self.attempt(attempt) / f"{role}.out"

    def pause_request(self, attempt: int) -> Path:
        return self.attempt(attempt) / "pause"

    def placement(self, attempt: int) -> Path:
        """The nodes that the daemon chose."""
        return self.attempt(attempt) / "nodes.json"

    def rendezvous(self, attempt: int) -> Path:
        """The file through which the trainers' ranks find one another."""
        return self.attempt(attempt) / "ranks"

    def heartbeat(self, attempt: int) -> Path:
        """Changes whenever the attempt makes progress, and says what it is doing."""
        return self.attempt(attempt) / "pulse"
