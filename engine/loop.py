"""One attempt at a run, from its newest checkpoint to its end: steps, evaluations and checkpoints."""

import time
from collections.abc import Callable

import msgspec

from rlctl import events
from rlctl.engine.algorithms.evaluation import evaluate
from rlctl.engine.algorithms.grpo import Grpo
from rlctl.engine.algorithms.verbs import Algorithm, Outcome
from rlctl.engine.checkpoints import CheckpointFolder
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.group import Group, on_all
from rlctl.engine.health import Health
from rlctl.engine.live_verbs import LiveVerbs
from rlctl.engine.models import files
from rlctl.engine.models.sizing import Tuning
from rlctl.engine.recorder import Recorder
from rlctl.engine.rewards.pool import RewardPool
from rlctl.paths import RunFolder, write_whole
from rlctl.plan import Plan
from rlctl.recipe import Recipe
from rlctl.text import number


class Loop:
    def __init__(
        self, folder: RunFolder, plan: Plan, workers: Group, rewards: RewardPool, record: Recorder
    ) -> None:
        self._folder, self._plan, self._workers, self._record = folder, plan, workers, record
        self._recipe = Recipe.model_validate(plan.recipe)
        self._verbs = LiveVerbs(workers, rewards, files.load_tokenizer(folder.tokenizer))
        self._algorithm: Algorithm = Grpo(self._recipe, Prompts(folder.prompts("train")), plan.steps)
        self._held_out = list(Prompts(folder.prompts("eval"))) if plan.eval_rows else []
        self._health = Health(self._recipe, plan.steps)
        self._checkpoints = CheckpointFolder(folder.checkpoints)

    async def prepare(self) -> None:
        """Load the models, and the newest whole checkpoint if there is one."""
        files.require_unchanged(self._plan.model)
        if not self._folder.tuning.exists():
            write_whole(self._folder.tuning, msgspec.json.encode(await self._workers.call(0, "tune")))
        tuning = msgspec.json.decode(self._folder.tuning.read_bytes(), type=Tuning)
        for line in (await on_all(self._workers, "load_models", tuning))[0]:
            self._record.log(line)

        for step in reversed(self._checkpoints.steps()):
            if manifest := self._checkpoints.manifest(step):
                await on_all(self._workers, "restore", self._checkpoints.path(step))
                self._algorithm.state, self._verbs.version = manifest.state, step
                self._record.log(f"resuming from the checkpoint of step {step}")
                break
            moved = self._checkpoints.set_aside(step)
            self._record.log(f"the checkpoint of step {step} is damaged, and was moved to {moved}", "warning")
        self._record.write(events.Rewind(self._verbs.version + 1 if self._verbs.version else 0))
        self._prune()

    async def run(self, pause_wanted: Callable[[], bool]) -> events.State:
        recipe, last, saved_at = self._recipe, self._plan.steps, time.monotonic()
        if self._verbs.version == 0:
            await self._evaluate(0)
        for step in range(self._verbs.version + 1, last + 1):
            await self._step(step)
            if step % recipe.eval.every_steps == 0 or step == last:
                await self._evaluate(step)
            pausing = pause_wanted()
            overdue = time.monotonic() - saved_at >= 60 * recipe.checkpoint.every_minutes
            if pausing or overdue or step % recipe.checkpoint.every_steps == 0 or step == last:
                await self._save(step)
                saved_at = time.monotonic()
            if pausing and step < last:
                return "paused"
        return "succeeded"

    async def _step(self, step: int) -> None:
        self._verbs.clock.lap()
        outcome = await self._algorithm.step(self._verbs, step)
        self._verbs.version = step
        self._keep_samples(step, outcome, eval=False)
        peak = max(await on_all(self._workers, "take_peak_memory"))
        times = self._verbs.clock.lap()
        seconds = sum(times.values())
        tokens = sum(one.trajectory.sampled_count for group in outcome.groups for one in group)
        metrics = outcome.metrics | {f"time/{phase}": spent for phase, spent in times.items()}
        metrics |= {"time/step": seconds, "tokens_per_s": tokens / seconds, "memory/peak_gib": peak / 2**30}
        self._record.write(events.Metrics(step, metrics))
        shown = ", ".join(f"{name} {number(metrics[name])}" for name in ("reward/mean", "loss", "grad_norm"))
        self._record.log(f"step {step}/{self._plan.steps} in {seconds:.1f} s: {shown}")
        if warning := self._health.judge(step, metrics):
            self._record.log(f"step {step}: {warning}", "warning")

    async def _evaluate(self, step: int) -> None:
        if self._held_out:
            start = time.perf_counter()
            outcome = await evaluate(self._verbs, self._recipe, self._held_out, step)
            self._keep_samples(step, outcome, eval=True)
            self._record.write(
                events.Metrics(step, outcome.metrics | {"time/eval": time.perf_counter() - start})
            )
            self._record.log(f"step {step}: eval/reward {number(outcome.metrics['eval/reward'])}")

    def _keep_samples(self, step: int, outcome: Outcome, *, eval: bool) -> None:
        self._record.samples(step, outcome.groups, self._verbs.text, eval=eval)
        for warning in outcome.warnings:
            self._record.log(f"step {step}: {warning}", "warning")

    async def _save(self, step: int) -> None:
        start = time.perf_counter()
        self._record.sync()  # a checkpoint must never be ahead of the history
        await self._checkpoints.save(
            step, self._algorithm.state, lambda folder: on_all(self._workers, "save", folder)
        )
        self._prune()
        self._record.write(events.Metrics(step, {"time/checkpoint": time.perf_counter() - start}))
        self._record.log(f"step {step}: checkpoint saved")

    def _prune(self) -> None:
        self._checkpoints.prune(self._recipe.checkpoint.keep)
        self._record.write(events.Checkpoints(self._checkpoints.steps()))
