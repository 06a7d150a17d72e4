"""One attempt, from the run's newest checkpoint to its end: edits, steps, evaluations, guards and saves."""

import asyncio
import copy
import dataclasses
import math
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from rlctl.config.algorithms.base import AlgorithmSettings
from rlctl.config.recipe import Recipe
from rlctl.engine.algorithms.chat_text import ChatText
from rlctl.engine.algorithms.context import Runtime
from rlctl.engine.algorithms.registry import algorithm_class
from rlctl.engine.algorithms.reward_errors import RecentRewardErrors, TooManyRewardErrors
from rlctl.engine.algorithms.step import Step, StepFailed, StepOutput
from rlctl.engine.algorithms.supervised import sft_warmup_step
from rlctl.engine.chat.renderer import Renderer
from rlctl.engine.common import faults
from rlctl.engine.common.faults import REMEDIES, Fault, OutOfHostMemory, OutOfMemory
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.driver.checkpoint_manager import CheckpointManager
from rlctl.engine.driver.context import DriverContext, DriverWeights
from rlctl.engine.driver.learning_signal import LearningSignal
from rlctl.engine.driver.live_edits import LiveEdits
from rlctl.engine.driver.progress import Paused, ProgressReporter
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.models import files, memory_estimate
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.episodes import Episodes
from rlctl.engine.rollout.router import RolloutRouter
from rlctl.engine.rollout.tools.toolbox import Toolbox
from rlctl.engine.workers.group import WorkerGroup, everywhere, load_models, on_all
from rlctl.errors import RlctlError
from rlctl.run import checkpoints, events, guards
from rlctl.run.checkpoints import CheckpointFolder, Manifest
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.files import write_atomically
from rlctl.text.display import number

_SALVAGE_SECONDS = 30.0  # a rank may be stuck waiting for the one that failed


def _shown(metrics: dict[str, float], *names: str) -> str:
    return ", ".join(f"{name} {number(metrics[name])}" for name in names if name in metrics)


class Loop:
    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        workers: WorkerGroup,
        rewards: RewardPool,
        tools: Toolbox,
        record: Recorder,
        beat: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._plan = plan
        self._workers = workers
        self._record = record
        self._beat = beat
        self._editor = LiveEdits(folder, plan, record)
        self._saver = CheckpointManager(CheckpointFolder(folder.checkpoints), workers, self._editor, record)
        self._step, self._recipe = 0, self._editor.recipe(0)
        tokenizer = files.load_tokenizer(folder.tokenizer, plan.model.trusted)
        renderer = Renderer(
            tokenizer, self._recipe, plan.model.stop_tokens, plan.rendered_at, plan.tool_format
        )
        episodes = Episodes(self._recipe, tools, renderer) if self._recipe.tool else None
        scratch = folder.checkpoints / f"partial-{secrets.token_hex(4)}"  # a later attempt clears those away
        self._samplers = RolloutRouter(workers, self._recipe, plan, scratch, clock := StepTimer(beat))
        self._chat = ChatText(renderer)
        self._progress = ProgressReporter(record, clock, self._chat.decode)
        self._context = DriverContext(
            workers, self._samplers, rewards, self._chat, episodes, self._progress, clock
        )
        weights = DriverWeights(workers, self._samplers)
        self._runtime = Runtime(self._context, weights, self._chat, self._progress, self._context.run_program)
        self._algorithm = algorithm_class(type(self._recipe.algorithm))(folder, self._recipe, self._runtime)
        self._held_out = list(Prompts(folder.prompts("eval"))) if plan.eval_rows else []
        self._guard_state: dict[str, Any] = {}
        self._signal, self._reward_errors = LearningSignal().carried_to(self._recipe), RecentRewardErrors()
        self._score: float | None = None
        """Of this step's evaluation."""
        self._unevaluated: dict[str, str] | None = None
        """The metrics of a step whose evaluation failed, and is to be done again. JSON has no NaN."""
        self.guard_has_halted = False
        """The daemon then has the guard's verdict, which stands whatever else goes wrong."""

    async def prepare(self, workers_started: Awaitable[object], loss: str = "") -> None:
        """Load the models, and the newest whole checkpoint if there is one. `loss` is as in `Rewind`."""
        folder, start = self._folder, self._folder.start if self._plan.source else None
        for name, model in {"model": self._plan.model, **self._plan.scorers}.items():
            files.require_unchanged(model, name)
        if start and not await asyncio.to_thread(checkpoints.verify, start):
            raise RlctlError(str(start), "the weights to start from are damaged", "Submit the run again.")
        manifest = await asyncio.to_thread(self._saver.find_whole)
        for leftover in folder.traces.glob("partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        self._step = manifest.step if manifest else 0
        self._samplers.outdate(self._step)
        self._recipe = self._editor.recipe(self._step)

        await workers_started
        if not folder.memory_settings.exists():
            write_atomically(folder.memory_settings, msgspec.json.encode(await self._workers.call(0, "tune")))
        self._first_tuning = msgspec.json.decode(
            folder.memory_settings.read_bytes(), type=memory_estimate.MemorySettings
        )
        self._tuning = self._tuning_now()
        guests = [name for name, one in self._recipe.pools.items() if not one.devices_per_node]
        loaded = await load_models(self._workers, guests, self._tuning, start)
        shown = min(loaded, key=lambda one: one.exact)  # nodes may differ
        for line in shown.lines:
            self._record.log(line)
        self._guards = guards.in_force(
            self._recipe.guard, true_on_policy=shown.exact and (self._recipe.rollout.true_on_policy or "auto")
        )
        if manifest:
            await on_all(self._workers, "restore", self._saver.folder.path(manifest.step))
            self._take_state(manifest)
            self._record.log(f"resuming from the checkpoint of step {manifest.step}")
        self._algorithm.restore(self._saver.folder.path(manifest.step) if manifest else None)
        self._record.write(events.Rewind(manifest.step + 1 if manifest else 0, loss))
        await self._saver.prune(self._recipe.checkpoint)

    def _state(self) -> dict[str, Any]:
        state = {
            "algorithm": self._algorithm.state,
            "guards": self._guard_state,
            "learning_signal": dataclasses.asdict(self._signal),
            "reward_errors": self._reward_errors.counts,
            "unevaluated": self._unevaluated,
        }
        return copy.deepcopy(state)

    def _take_state(self, manifest: Manifest) -> None:
        """A checkpoint of 0.1.0 has only the algorithm's and the guards' state, and no decay."""
        state, self._score = manifest.state, manifest.score
        self._algorithm.state, self._guard_state = state["algorithm"], state["guards"]
        if "decay" not in self._algorithm.state:
            self._algorithm.update_schedule(self._step_with(self._recipe))
        self._signal = LearningSignal(**state.get("learning_signal", {"seen": True})).carried_to(self._recipe)
        self._reward_errors = RecentRewardErrors(state.get("reward_errors", []))
        self._unevaluated = state.get("unevaluated")

    async def run(self, pause_wanted: Callable[[], bool]) -> events.Ended:
        try:
            return await self._run(pause_wanted)
        except Paused:
            await self._saver.settle()
            return events.Ended("paused", cause="requested")
        except Exception as error:
            if not isinstance(error, Fault):
                await self._saver.salvage(_SALVAGE_SECONDS)
            if isinstance(error, OutOfHostMemory):
                self._blame_what_filled_the_host(error)
            if isinstance(error, OutOfMemory):
                self._retry_smaller(error)
            raise
        finally:
            await self._algorithm.close()

    async def _run(self, pause_wanted: Callable[[], bool]) -> events.Ended:
        if not self._recipe.algorithm.trains:
            self._progress.should_pause = pause_wanted
            await self._evaluate()
            await asyncio.to_thread(self._record.sync)
            self._algorithm.clean_up()
            return events.Ended("succeeded")
        if self._step == 0:
            await self._evaluate()
            if self._saver.is_due(0, self._score, self._recipe.checkpoint, last=False):
                await self._save(to_resume=False, wait=False)
        elif self._unevaluated is not None:
            metrics = {name: float(value) for name, value in self._unevaluated.items()}
            if halt := await self._end_step(metrics, pause_wanted):
                return halt
        self._progress.should_pause = lambda: self._saver.can_resume_at(self._step - 1) and pause_wanted()
        while not self._is_last(recipe := self._editor.take(self._step + 1)):
            if recipe.rollout.temperature != self._recipe.rollout.temperature:
                await self._algorithm.discard_prefetched()
                self._progress.discard_prefetched()
            self._step, self._recipe, self._score = self._step + 1, recipe, None
            if halt := await self._end_step(await self._train(), pause_wanted):
                return halt
        # An edit can make a step the last after it was done.
        if self._signal.is_missing:
            raise self._signal.failure(self._algorithm, self._step_with(recipe))
        if self._score is None:
            await self._evaluate()
        if self._saver.is_due(self._step, self._score, recipe.checkpoint, last=True):
            await self._save(to_resume=False, wait=True)
        await self._saver.settle()
        await self._saver.prune(recipe.checkpoint, final_step=self._step)
        return events.Ended("succeeded")

    async def _end_step(
        self, metrics: dict[str, float], pause_wanted: Callable[[], bool]
    ) -> events.Ended | None:
        """Evaluate, judge the guards and save, where due. Returns how the attempt ends, if it does."""
        recipe, step = self._recipe, self._step
        last, milestone = (
            self._is_last(recipe),
            self._algorithm.at_milestone or step == recipe.sft_warmup_steps,
        )
        if last and self._signal.is_missing:
            # No checkpoint is saved, so that a fixed reward has steps left to run.
            raise self._signal.failure(self._algorithm, self._step_with(recipe))
        is_repeated, self._unevaluated = self._unevaluated is not None, None
        if step % recipe.eval.every_steps == 0 or last or milestone or is_repeated:
            try:
                metrics = metrics | await self._evaluate()
            except TooManyRewardErrors:  # the training is good, so a resumed run repeats only the evaluation
                self._unevaluated = {name: repr(float(value)) for name, value in metrics.items()}
                await self._save(to_resume=True, wait=True)
                raise
        halt = await self._judge(metrics)
        if not halt and self._signal.is_overdue:
            halt = faults.ending(self._signal.failure(self._algorithm, self._step_with(recipe)))
        if not halt and pause_wanted() and not last:
            halt = events.Ended("paused", cause="requested")
        due = self._saver.is_due(step, self._score, recipe.checkpoint, last=last)
        if halt or due or is_repeated or (milestone and recipe.checkpoint.save != "off"):
            await self._save(to_resume=bool(halt) or is_repeated, wait=bool(halt) or last)
        return halt

    def _step_with(self, recipe: Recipe) -> Step[AlgorithmSettings]:
        return Step(self._step, recipe, recipe.algorithm)

    def _is_last(self, recipe: Recipe) -> bool:
        return self._algorithm.is_finished(self._step_with(recipe))

    async def _train(self) -> dict[str, float]:
        step = self._step
        current = self._step_with(self._recipe)
        if traced := self._is_traced():
            await on_all(self._workers, "begin_trace")
        self._context.clock.lap()
        self._algorithm.update_schedule(current)
        if (tuning := self._tuning_now()) != self._tuning:
            self._tuning = tuning
            await everywhere(self._workers, "retune", tuning)
        async with self._progress.reporting(step, eval=False):
            try:
                if step <= self._recipe.sft_warmup_steps:
                    outcome = await sft_warmup_step(self._runtime, self._folder, current)
                else:
                    outcome = await self._algorithm.step(current)
            except StepFailed as failure:
                self._keep_samples(failure.output, eval=False)
                raise
        self._samplers.outdate(step)
        self._keep_samples(outcome, eval=False)
        peak = max(await on_all(self._workers, "take_peak_memory"))
        guesses = await self._samplers.take_metrics()
        phases, times = self._context.clock.stretches(), self._context.clock.lap()
        seconds = sum(times.values())
        tokens = self._progress.counts.sampled_tokens or outcome.metrics["trained_tokens"]
        metrics = outcome.metrics | guesses | {f"time/{phase}": spent for phase, spent in times.items()}
        metrics |= {"time/step": seconds, "tokens_per_s": tokens / seconds, "memory/peak_gib": peak / 2**30}
        self._record.write(events.Metrics(step, metrics))
        shown = _shown(metrics, "reward/mean", "divergence", "loss", "grad_norm")
        self._record.log(
            f"step {step}/{self._progress.announced_steps or self._recipe.steps} in {seconds:.1f} s: {shown}"
        )
        if traced:
            for path in await on_all(self._workers, "end_trace", self._folder.traces, step, phases):
                self._record.log(f"step {step}: a trace for Perfetto is in {path}")
        if step > self._recipe.sft_warmup_steps:
            goes_on = self._recipe.algorithm.is_on_policy and not self._is_last(self._recipe)
            self._reward_errors.require_few(step, outcome.errors, samples_next_step=goes_on)
            self._signal.observe(self._algorithm, current, outcome)
        return metrics

    async def _evaluate(self) -> dict[str, float]:
        if not self._held_out:
            return {}
        start = time.perf_counter()
        async with self._progress.reporting(self._step, eval=True):
            outcome = await self._algorithm.evaluate(self._step_with(self._recipe), self._held_out)
        self._keep_samples(outcome, eval=True)
        metrics = outcome.metrics | {"time/eval": time.perf_counter() - start}
        self._record.write(events.Metrics(self._step, metrics))
        self._record.log(
            f"step {self._step}: {_shown(metrics, 'eval/reward', 'eval/divergence', 'eval/loss')}"
        )
        outcome.errors.require_few(self._step, "in the evaluation")
        self._score = outcome.score if outcome.score is not None and math.isfinite(outcome.score) else None
        return metrics

    def _keep_samples(self, outcome: StepOutput, *, eval: bool) -> None:
        self._record.samples(self._step, outcome.groups, self._chat.decode, eval=eval)
        if outcome.errors.errors:
            self._record.log(f"step {self._step}: {outcome.errors.warning()}", "warning")

    async def _judge(self, metrics: dict[str, float]) -> events.Ended | None:
        """How the attempt ends, if a guard ends it. A stop outweighs a pause."""
        self._guard_state, fired = guards.judge(self._guards, self._guard_state, self._step, metrics)
        halt = None
        for one in sorted(fired, key=lambda one: one.action == "stop"):
            await self._saver.settle()
            self._editor.hold(one.guard, self._saver.folder.steps())
            self._record.write(one)
            self._record.log(f"step {one.step}: guard {one.guard}: {one.text}", "warning")
            halt = one.ending() or halt
            self.guard_has_halted = halt is not None
        return halt

    async def _save(self, *, to_resume: bool, wait: bool) -> None:
        start, settings = time.perf_counter(), self._recipe.checkpoint
        self._beat("save")
        manifest = Manifest(self._step, self._state(), self._score, {})
        full = to_resume or (settings.save == "full" and self._step > 0)  # step 0 has no optimizer state yet
        await self._saver.begin(manifest, self._algorithm.checkpoint_files(), settings, full=full)
        self._record.write(events.Metrics(self._step, {"time/checkpoint": time.perf_counter() - start}))
        if wait:
            await self._saver.settle()
            self._record.write(events.Metrics(self._step, {"time/checkpoint": time.perf_counter() - start}))

    def _tuning_now(self) -> memory_estimate.MemorySettings:
        return memory_estimate.edited(self._first_tuning, self._editor.values(self._step), self._plan)

    def _blame_what_filled_the_host(self, error: OutOfHostMemory) -> None:
        """A smaller batch would not make room for a checkpoint or a trace."""
        if self._saver.holds_a_copy:
            raise OutOfMemory("saving", error.cause, REMEDIES["saving"]) from error
        if self._is_traced():
            raise OutOfMemory("tracing", error.cause, REMEDIES["tracing"]) from error

    def _is_traced(self) -> bool:
        last = self._recipe.steps or self._plan.steps
        return self._step in {min(one, last) for one in self._recipe.train.profile_steps}

    def _retry_smaller(self, error: OutOfMemory) -> None:
        """Record a smaller budget for this step on, if there is one left to try."""
        if values := memory_estimate.smaller(self._tuning, error.place, self._plan):
            self._editor.add(edit := events.Edit(self._step, values, by="rlctl"))
            cause = f"{error.cause}; from step {self._step} on, {edit.describe()}"
            raise Fault(error.place, cause, "out_of_memory") from error
