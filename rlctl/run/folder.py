"""Names the files in a run's folder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Entry:
    """An attribute of `RunFolder` that gives the path of a fixed name in the folder."""

    name: str

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.root / self.name


@dataclass(frozen=True)
class RunFolder:
    """Everything that a run needs and makes."""

    root: Path

    plan = _Entry("plan.json")
    environment = _Entry("environment.json")
    memory_settings = _Entry("tuning.json")
    tokenizer = _Entry("tokenizer")
    requested_edits = _Entry("orders.json")
    applied_edits = _Entry("ledger.json")
    checkpoints = _Entry("checkpoints")
    traces = _Entry("traces")
    seed_tasks = _Entry("seed-tasks.json")
    tasks = _Entry("tasks.json")
    """Self-play's buffers after the newest step, for clients. A checkpoint has its own copy."""
    rounds = _Entry("rounds")
    """What each round of rejection sampling selected, and the cache of its samples."""
    library = _Entry("library")
    """A copy of each version of rlctl that an attempt has run."""
    start = _Entry("start")
    """The run's starting weights, if they come from another run or from a peft adapter."""
    layout_trial = _Entry("layout-trial")
    """A run folder in which a new layout is checked, before its plan replaces the run's."""
    metric_names = _Entry("metric-names.json")
    """The name of each metric that the run has recorded, with its first step."""
    mirror_state = _Entry("mirror/state.json")
    mirror_history = _Entry("mirror/history")
    """The events that `checkpoint.mirror` does not have yet."""
    lock = _Entry("driver.lock")
    """The lock that the driver holds for as long as it lives, so that two attempts never overlap."""
    command_lock = _Entry("command.lock")
    """The lock that `rlctl serve` or `rlctl chat` holds. The model is served only while the lock is held."""
    api_key = _Entry("api-key")
    """The key of a served model, for as long as the model is served."""
    chat_output = _Entry("chat-tools.out")
    """What the tools of `rlctl chat` print."""

    @property
    def code(self) -> Path:
        """The newest version of the user's code. Versions that were replaced stay beside it."""
        numbers = (int(path.name) for path in (self.root / "code").glob("*") if path.name.isdecimal())
        return self.root / "code" / str(max(numbers, default=1))

    def prompts(self, split: str) -> Path:
        return self.root / f"{split}.arrow"

    def served_checkpoint(self, index: int) -> Path:
        return self.start / str(index)

    def attempt(self, number: int) -> Path:
        return self.root / "attempts" / str(number)

    def journal(self, attempt: int) -> Path:
        return self.attempt(attempt) / "journal"

    def output(self, attempt: int, role: str) -> Path:
        """The stdout and stderr of a process."""
        return self.attempt(attempt) / f"{role}.out"

    def pause_request(self, attempt: int) -> Path:
        return self.attempt(attempt) / "pause"

    def placement(self, attempt: int) -> Path:
        """The nodes that the daemon chose."""
        return self.attempt(attempt) / "nodes.json"

    def rendezvous(self, attempt: int) -> Path:
        """The file through which the train workers' ranks find one another."""
        return self.attempt(attempt) / "ranks"

    def heartbeat(self, attempt: int) -> Path:
        """The file that changes whenever the attempt makes progress, and names the current phase."""
        return self.attempt(attempt) / "pulse"
