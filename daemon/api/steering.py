"""What an owner can ask of a run, on the record: pause, resume, cancel, edits, mended code and pins."""

import shutil
from pathlib import Path

import msgspec

from rlctl.client.checkpoint_history import CheckpointHistory
from rlctl.client.jobs import run_job
from rlctl.config.load import recipe_file
from rlctl.config.recipe import LIVE_KEYS
from rlctl.daemon.files import folders
from rlctl.daemon.scheduling.supervisor import Supervisor
from rlctl.daemon.store.lineage import checkpoint_history
from rlctl.daemon.store.queries import Queries
from rlctl.daemon.store.transitions import RequestedAction
from rlctl.daemon.store.writer import Store
from rlctl.errors import BadInput
from rlctl.rpc import protocol
from rlctl.rpc.reports import Run
from rlctl.run import code, edits
from rlctl.run.checkpoints import CheckpointFolder, is_step
from rlctl.run.code import Code
from rlctl.run.edits import AppliedEdits, RequestedEdits
from rlctl.run.events import Edit, Steered
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.environment import Environment
from rlctl.system.files import sync

_SHORT_NAMES = {key.partition(".")[2]: key for key in LIVE_KEYS if not key.endswith("every_steps")}


class Steering:
    def __init__(self, store: Store, queries: Queries, supervisor: Supervisor) -> None:
        self._store, self._queries, self._supervisor = store, queries, supervisor
        self._mending: set[str] = set()

    async def steer(self, run: Run, action: str, by: str) -> None:
        detail = ""
        if action == "resume":
            self._require_still(run)
            if run.state == "succeeded" and run.step >= run.steps:
                fix = "Give it more steps with --steps; or for rft, more rounds with --set rounds=N."
                raise BadInput(run.id, "the run has succeeded already", fix)
            step = await self._resume_step(run)
            self._require_still(run)  # mending may have begun meanwhile
            if step < run.step:
                detail = (
                    f"step {run.step} was not saved in full, so the run starts again from step {step + 1}"
                )
        elif not (run.active or run.state == "paused" or (run.state, action) == ("cancelled", "cancel")):
            fix = "`rlctl ls` shows which runs are active."
            raise BadInput(run.id, f"the run has already ended: {run.state}", fix)

        def record() -> None:
            self._store.add_event(run.id, Steered(by, action, detail))
            if action == "resume":
                self._store.requeue(run.id)
            else:
                self._supervisor.halt(run, RequestedAction("paused" if action == "pause" else "cancelled"))

        self._store.write(record)

    async def _resume_step(self, run: Run) -> int:
        """Refuses a run that cannot be resumed."""
        folder, history = RunFolder(Path(run.dir)), checkpoint_history(self._store.db, run.id)
        return await folders.call(
            folder.root, lambda: history.resume_step(CheckpointFolder(folder.checkpoints))
        )

    def _require_still(self, run: Run) -> None:
        if run.active or run.id in self._mending:
            state = run.state if run.active else "having its code replaced"
            raise BadInput(run.id, f"the run is {state}", "Only a run that is paused or has ended resumes.")

    async def change(self, run: Run, request: protocol.Change, by: str) -> None:
        texts = {}
        for override in request.overrides:
            key, equals, text = override.partition("=")
            key = _SHORT_NAMES.get(key.strip(), key.strip())
            if not equals or key not in (*LIVE_KEYS, "priority"):
                cause = "this key cannot change in a run" if equals else "expected KEY=VALUE"
                raise BadInput(
                    key[:80], cause, f"Use `rlctl fork --set`, or one of: priority, {', '.join(LIVE_KEYS)}."
                )
            texts[key] = text
        first = run.step + 1 + (run.state == "running")  # the step under way has taken its edits
        if request.at and ({"priority", "train.steps"} & set(texts) or not first <= request.at <= run.steps):
            fix = f"Give a step from {first} to {run.steps}. Set priority and train.steps without it."
            raise BadInput("--at", "the edit cannot be made at this step", fix)
        fields = {"priority": _priority(texts.pop("priority"))} if "priority" in texts else {}
        detail = " ".join(request.overrides) + (f" at step {request.at}" if request.at else "")

        def record(changes: dict[str, int]) -> None:
            self._store.add_event(run.id, Steered(by, "set", detail))
            self._store.update(run.id, **changes)

        if not texts:
            self._store.write(lambda: record(fields))
            return
        if not run.active:  # `resume --steps` edits first, and must leave no edit behind if it is refused
            await self._resume_step(run)
        overrides = [f"{key}={text}" for key, text in texts.items()]
        await folders.change(
            Path(run.dir),
            lambda: self._order(run, overrides, request.at, by),
            lambda steps: self._store.write(lambda: record(fields | {"steps": steps})),
        )

    def _order(self, run: Run, overrides: list[str], at: int | None, by: str) -> int:
        """Check an edit, and leave it for the driver. Returns the run's new length."""
        folder = RunFolder(Path(run.dir))
        orders, ledger = RequestedEdits.read(folder.requested_edits), AppliedEdits.read(folder.applied_edits)
        table = edits.applied(Plan.read(folder.plan), ledger.edits + ledger.pending(orders))
        keys = [recipe_file.override(table, override) for override in overrides]
        recipe = recipe_file.validate(table, run.id, keys)
        if "train.steps" in keys and recipe.steps < run.step:
            raise BadInput(
                "train.steps", f"the run is at step {run.step} already", "To go back, use `rlctl fork`."
            )
        if run.state == "succeeded":
            kept = CheckpointFolder(folder.checkpoints).manifests()
            if not (last := next((one for one in kept if one.step == run.step and one.resumable), None)):
                fix = f'Start a new run from its weights, with model.path = "run:{run.id}".'
                raise BadInput(run.id, f"it has no full checkpoint of step {run.step} to go on from", fix)
            recipe.algorithm.require_more_steps(recipe, last.step, last.state["algorithm"])
        checked = recipe.model_dump(mode="json")
        values = {key: checked[key.partition(".")[0]][key.partition(".")[2]] for key in keys}
        # If it crashes first, the steps that it does again must not get the edit.
        earliest = at or (run.step + 1) * (run.state == "running")
        orders.edits.append(Edit(earliest, values, by, len(orders.edits) + 1))
        orders.write(folder.requested_edits)
        # An algorithm that sets its own length reports the length from the driver.
        return max(run.steps, run.step + 1) if recipe.algorithm.sets_own_length else recipe.steps

    async def mend(self, run: Run, reward_code: Code, by: str) -> str:
        self._require_still(run)
        folder = RunFolder(Path(run.dir))
        trial = folder.root / "code" / "trial"

        def try_code(plan: Plan, environment: Environment) -> str:
            shutil.rmtree(trial, ignore_errors=True)
            try:
                digest = code.unpack(reward_code, plan.recipe_table, trial)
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
            event = Steered(by, "reload-code", detail)
            self._store.write(lambda: self._store.add_event(self._queries.run(run.id).id, event))

        self._mending.add(run.id)
        try:
            await self._resume_step(run)
            plan = await folders.call(folder.root, lambda: Plan.read(folder.plan))
            environment = await folders.call(folder.root, lambda: Environment.read(folder.environment))
            digest = await folders.call_long(folder.root, lambda: try_code(plan, environment))
            await folders.change(folder.root, publish, record)
            return digest
        finally:
            self._mending.remove(run.id)

    async def pin(self, run: Run, request: protocol.Pin, by: str) -> int:
        """A step that is still to come gets a checkpoint when it does."""

        def record(step: int) -> None:
            event = Steered(by, "unpin" if request.remove else "pin", f"step {step}")
            self._store.write(lambda: self._store.add_event(run.id, event))

        history = checkpoint_history(self._store.db, run.id)
        return await folders.change(Path(run.dir), lambda: _pin(history, request), record)


def _pin(history: CheckpointHistory, request: protocol.Pin) -> int:
    run, which = history.run, request.which
    folder = RunFolder(Path(run.dir))
    orders = RequestedEdits.read(folder.requested_edits)
    if is_step(which) and (int(which) in orders.pinned or run.step < int(which) <= run.steps):
        step = int(which)
    else:
        place = f"{run.id}@{which}".rstrip("@")
        step = history.choose_stored(CheckpointFolder(folder.checkpoints), place, which)
    orders.pinned = sorted({*orders.pinned, step} - ({step} if request.remove else set()))
    orders.write(folder.requested_edits)
    return step


def _priority(text: str) -> int:
    try:
        priority: int = msgspec.convert(text.strip(), protocol.Priority, strict=False)
    except msgspec.ValidationError:
        raise BadInput(
            "priority", f"{text!r:.40} is not allowed", "Give a whole number from -1000 to 1000."
        ) from None
    return priority
