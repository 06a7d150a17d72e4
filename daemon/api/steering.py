"""Handles an owner's requests for a run: pause, resume, cancel, live edits, new code and pins."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from rlctl.client.checkpoint_history import CheckpointHistory
from rlctl.client.jobs import run_job
from rlctl.config.layout_keys import is_layout_key
from rlctl.config.load import recipe_file
from rlctl.config.recipe import LIVE_KEYS
from rlctl.daemon.files import folders
from rlctl.daemon.scheduling.supervisor import Supervisor
from rlctl.daemon.store.access import Access, Caller
from rlctl.daemon.store.lineage import checkpoint_history
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.transitions import RequestedAction
from rlctl.daemon.store.writer import Store
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run
from rlctl.run import code, edits
from rlctl.run.checkpoints import CheckpointFolder, is_step, read_manifest
from rlctl.run.code import Code
from rlctl.run.edits import RequestedEdits
from rlctl.run.events import Edit, UserAction
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.files import sync

_SHORT_NAMES = {key.partition(".")[2]: key for key in LIVE_KEYS if not key.endswith("every_steps")}


class Steering:
    def __init__(self, store: Store, queries: Queries, supervisor: Supervisor, access: Access) -> None:
        self._store = store
        self._queries = queries
        self._supervisor = supervisor
        self._access = access

    async def resume(self, run: Run, caller: Caller) -> Run:
        self._require_inactive(run)
        self._access.require_devices(run.owner, run.demand)
        remark = await self.require_resumable(run)
        self._require_inactive(run)  # a check of new code or of a new layout may have begun meanwhile
        self._store.write(lambda: self.requeue(run, caller, remark))
        return self._queries.run(run.id)

    async def require_resumable(self, run: Run) -> str:
        """Refuse an inactive run that cannot resume. Returns a remark if the run will repeat steps."""
        if run.state == "succeeded" and run.step >= run.steps:
            fix = "Give it more steps with --steps, or if it has rounds, more of them with --set rounds=N."
            raise BadInput(run.id, "the run has succeeded already", fix)
        step = await self._resume_step(run)
        if step < run.step:
            return f"step {run.step} was not saved in full, so the run starts again from step {step + 1}"
        return ""

    def requeue(self, run: Run, caller: Caller, remark: str) -> None:
        remarks = filter(None, [remark, self.limit_priority(run, caller)])
        self._store.add_event(run.id, UserAction(caller.name, "resume", "; ".join(remarks)))
        self._store.requeue(run.id)

    def limit_priority(self, run: Run, caller: Caller) -> str:
        """Lower a run's priority to the highest that the caller may give. Returns a remark if it did so."""
        highest = self._access.max_priority(caller)
        if run.priority <= highest:
            return ""
        self._store.update(run.id, priority=highest)
        return f"the priority is lowered from {run.priority} to {highest}, the limit of {caller.name}'s key"

    def halt(self, run: Run, action: str, by: str) -> Run:
        """Pause or cancel a run."""
        if not (run.active or run.state == "paused" or (run.state == "cancelled" and action == "cancel")):
            fix = "`rlctl ls` shows which runs are active."
            raise BadInput(run.id, f"the run has already ended: {run.state}", fix)

        def record() -> None:
            self._store.add_event(run.id, UserAction(by, action))
            self._supervisor.halt(run, RequestedAction("paused" if action == "pause" else "cancelled"))

        self._store.write(record)
        return self._queries.run(run.id)

    async def _resume_step(self, run: Run) -> int:
        """Return the step from which the run would resume, or raise `BadInput` if it cannot resume."""
        history = checkpoint_history(self._store.db, run.id)
        stored = CheckpointFolder(RunFolder(Path(run.dir)).checkpoints)
        return await folders.call(Path(run.dir), lambda: history.resume_step(stored))

    def _require_inactive(self, run: Run) -> None:
        if run.active:
            fix = "Only a run that is paused or has ended resumes."
            raise BadInput(run.id, f"the run is {run.state}", fix)
        self._require_unoccupied(run)

    def _require_unoccupied(self, run: Run) -> None:
        if activity := self._supervisor.occupied.get(run.id):
            raise BadInput(run.id, f"the run is {activity}", "Try again when that has ended.")

    @contextmanager
    def occupying(self, run: Run, activity: str) -> Iterator[None]:
        """Keep a run from being resumed or started during a check that is too slow for the run's lock."""
        self._require_unoccupied(run)
        self._supervisor.occupied[run.id] = activity
        try:
            yield
        finally:
            del self._supervisor.occupied[run.id]

    async def edit(self, run: Run, request: protocol.EditRun, caller: Caller) -> Run:
        """Change a run's priority, which takes effect at once, or request a live edit of its recipe."""
        texts = parse_overrides(request.overrides)
        first = run.step + (2 if run.state == "running" else 1)  # the current step has applied its edits
        if request.at and ({"priority", "train.steps"} & set(texts) or not first <= request.at <= run.steps):
            fix = f"Give a step from {first} to {run.steps}. Set priority and train.steps without it."
            raise BadInput("--at", "the edit cannot be made at this step", fix)
        columns = {"priority": _priority(texts.pop("priority"))} if "priority" in texts else {}
        if columns:
            self._access.require_priority(caller, columns["priority"])
        detail = " ".join(request.overrides) + (f" at step {request.at}" if request.at else "")

        def record(changes: dict[str, int]) -> None:
            self._store.add_event(run.id, UserAction(caller.name, "set", detail))
            self._store.update(run.id, **changes)

        if texts:
            if not run.active:  # `resume --steps` edits first, and must leave no edit behind if it is refused
                await self._resume_step(run)
            await folders.change(
                Path(run.dir),
                lambda: _request_edit(run, texts, request.at, caller.name),
                lambda steps: self._store.write(lambda: record(columns | {"steps": steps})),
            )
        else:
            self._store.write(lambda: record(columns))
        return self._queries.run(run.id)

    async def replace_code(self, run: Run, user_code: Code, by: str) -> str:
        """Try new user code in a subprocess, make it the run's current code, and return its hash."""
        self._require_inactive(run)
        folder = RunFolder(Path(run.dir))
        trial = folder.root / "code" / "trial"

        def try_code(plan: Plan, environment: Environment) -> str:
            shutil.rmtree(trial, ignore_errors=True)
            try:
                digest = code.unpack(user_code, plan.recipe_table, trial)
                run_job("trial", environment, quiet=True, folder=run.dir, code=str(trial))
            except BaseException:
                shutil.rmtree(trial, ignore_errors=True)
                raise
            return digest

        def publish() -> Path:
            target = trial.rename(trial.with_name(str(int(folder.code.name) + 1)))
            sync(target.parent)
            return target

        def record(target: Path) -> None:
            detail = f"new code {digest}, in {target}, from the last checkpoint on"
            event = UserAction(by, "reload-code", detail)
            self._store.write(lambda: self._store.add_event(self._queries.run(run.id).id, event))

        with self.occupying(run, "having its code replaced"):
            await self._resume_step(run)
            plan = await folders.call(folder.root, lambda: Plan.read(folder.plan))
            environment = await folders.call(folder.root, lambda: Environment.read(folder.environment))
            digest = await folders.call_long(folder.root, lambda: try_code(plan, environment))
            await folders.change(folder.root, publish, record)
            return digest

    async def pin(self, run: Run, request: protocol.Pin, by: str) -> int:
        """Pin or unpin a checkpoint. A step that is still to come gets a checkpoint when it is reached."""

        def record(step: int) -> None:
            event = UserAction(by, "unpin" if request.remove else "pin", f"step {step}")
            self._store.write(lambda: self._store.add_event(run.id, event))

        history = checkpoint_history(self._store.db, run.id)
        return await folders.change(Path(run.dir), lambda: _pin(history, request), record)


def _pin(history: CheckpointHistory, request: protocol.Pin) -> int:
    run = history.run
    which = request.which
    folder = RunFolder(Path(run.dir))
    requested = RequestedEdits.read(folder.requested_edits)
    if is_step(which) and (int(which) in requested.pinned or run.step < int(which) <= run.steps):
        step = int(which)
    else:
        place = f"{run.id}@{which}".rstrip("@")
        step = history.choose_stored(CheckpointFolder(folder.checkpoints), place, which)
    pinned = set(requested.pinned)
    requested.pinned = sorted(pinned - {step} if request.remove else pinned | {step})
    requested.write(folder.requested_edits)
    return step


def parse_overrides(overrides: list[str]) -> dict[str, str]:
    """Return the text of each value by its full key, and refuse the keys that cannot be edited."""
    texts = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        key = _SHORT_NAMES.get(key.strip(), key.strip())
        if equals and is_layout_key(key):
            fix = "Pause the run, and give the key to `rlctl resume --set`."
            raise BadInput(key[:80], "the layout cannot be edited live", fix)
        if not equals or key not in (*LIVE_KEYS, "priority"):
            cause = "this key cannot change in a run" if equals else "expected KEY=VALUE"
            fix = f"Use `rlctl fork --set`, or one of: priority, {', '.join(LIVE_KEYS)}."
            fix += " `rlctl resume --set` can also change the devices and the layout."
            raise BadInput(key[:80], cause, fix)
        texts[key] = text
    return texts


def _request_edit(run: Run, texts: dict[str, str], at: int | None, by: str) -> int:
    """Validate an edit, write it down for the driver, and return the run's new length in steps."""
    folder = RunFolder(Path(run.dir))
    requested, applied = edits.read_edits(folder)
    plan = Plan.read(folder.plan)
    plan.require_not_serving(run.id)
    table = edits.recipe_table_with(plan, applied.edits + applied.pending(requested))
    keys = [recipe_file.override(table, f"{key}={text}") for key, text in texts.items()]
    recipe = recipe_file.validate(table, run.id, keys)
    if "train.steps" in keys and recipe.steps < run.step:
        cause = f"the run is at step {run.step} already"
        raise BadInput("train.steps", cause, "To go back, use `rlctl fork`.")
    if run.state == "succeeded":
        last = read_manifest(CheckpointFolder(folder.checkpoints).path(run.step))
        if not last or not last.resumable:
            fix = f'Start a new run from its weights, with model.path = "run:{run.id}".'
            raise BadInput(run.id, f"it has no full checkpoint of step {run.step} to resume from", fix)
        recipe.algorithm.require_more_steps(recipe, last.step, last.state["algorithm"])
    validated = recipe.model_dump(mode="json")
    values = {}
    for key in keys:
        section, _, name = key.partition(".")
        values[key] = validated[section][name]
    # If the run crashes first, the steps that it repeats must not get the edit.
    earliest = at or (run.step + 1 if run.state == "running" else 0)
    requested.edits.append(Edit(earliest, values, by, len(requested.edits) + 1))
    requested.write(folder.requested_edits)
    # An algorithm that sets its own length reports the length from the driver.
    return max(run.steps, run.step + 1) if recipe.algorithm.sets_own_length else recipe.steps


def _priority(text: str) -> int:
    try:
        priority: int = msgspec.convert(text.strip(), protocol.Priority, strict=False)
    except msgspec.ValidationError:
        fix = "Give a whole number from -1000 to 1000."
        raise BadInput("priority", f"{text!r:.40} is not allowed", fix) from None
    return priority
