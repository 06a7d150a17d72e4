"""The training loop of one attempt: live edits, steps, evaluations, guards and checkpoints."""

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
from rlctl.engine.common.faults import OOM_REMEDIES, Fault, OutOfHostMemory, OutOfMemory
from rlctl.engine.common.trajectory import Sample
from rlctl.engine.data.prompts import Prompts
from rlctl.engine.driver.checkpoint_manager import CheckpointManager
from rlctl.engine.driver.context import DriverContext, DriverWeights
from rlctl.engine.driver.learning_signal import LearningSignal
from rlctl.engine.driver.live_edits import LiveEdits
from rlctl.engine.driver.mirror import Mirror
from rlctl.engine.driver.progress import Paused, ProgressReporter
from rlctl.engine.driver.recorder import Recorder
from rlctl.engine.driver.reward_inputs import RewardInputs
from rlctl.engine.models import files, memory_estimate
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.profiling.step_timer import StepTimer
from rlctl.engine.rewards.pool import RewardPool
from rlctl.engine.rollout.agents.processes import AgentProcesses
from rlctl.engine.rollout.agents.runner import AgentRunner
from rlctl.engine.rollout.episodes import EpisodeRunner
from rlctl.engine.rollout.router import RolloutRouter
from rlctl.engine.rollout.tools.toolbox import Toolbox
from rlctl.engine.workers.interface import NativeWorker
from rlctl.engine.workers.parts.profiler import Profiler
from rlctl.engine.workers.run_workers import RunWorkers
from rlctl.engine.workers.train_worker import TrainWorker
from rlctl.errors import RlctlError
from rlctl.run import checkpoints, events, guards
from rlctl.run.checkpoints import CheckpointFolder, Manifest
from rlctl.run.folder import RunFolder
from rlctl.run.plan import Plan
from rlctl.system.files import write_atomically
from rlctl.text.display import number

_SALVAGE_SECONDS = 30.0  # a rank may be stuck waiting for the one that failed


def _summarize(metrics: dict[str, float], *names: str) -> str:
    return ", ".join(f"{name} {number(metrics[name])}" for name in names if name in metrics)


class TrainingLoop:
    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        workers: RunWorkers,
        rewards: RewardPool,
        tools: Toolbox,
        agents: AgentProcesses,
        recorder: Recorder,
        beat: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._plan = plan
        self._workers = workers
        self._trainers = workers.trainers
        self._recorder = recorder
        self._beat = beat
        self._edits = LiveEdits(folder, plan, recorder)
        self._mirror = Mirror(folder, plan, recorder) if plan.recipe.checkpoint.mirror else None
        self._checkpoints = CheckpointManager(
            CheckpointFolder(folder.checkpoints), self._trainers, self._edits, recorder, self._mirror
        )
        self._step = 0
        self._recipe = self._edits.recipe(0)
        tokenizer = files.load_tokenizer(folder.tokenizer, plan.model.trusted)
        renderer = Renderer(
            tokenizer, self._recipe, plan.model.stop_tokens, plan.rendered_at, plan.tool_format
        )

        def episodes(sample: Sample) -> EpisodeRunner | AgentRunner | None:
            if self._recipe.has_agent:
                return AgentRunner(self._recipe, agents, renderer, sample)
            return EpisodeRunner(self._recipe, tools, renderer, sample) if self._recipe.tool else None

        scratch = folder.checkpoints / f"partial-{secrets.token_hex(4)}"  # a later attempt clears those away
        self._timer = StepTimer(beat)
        self._router = RolloutRouter(workers, self._recipe, plan, scratch, self._timer)
        self._chat = ChatText(renderer)
        self._progress = ProgressReporter(recorder, self._timer, self._chat.decode)
        inputs = RewardInputs(plan, renderer, tools.schemas, needs_trl_form=rewards.scores_groups)
        self._reward_inputs = inputs
        context = DriverContext(
            workers,
            self._router,
            rewards,
            inputs,
            self._chat,
            episodes,
            self._progress,
            self._timer,
            self._recipe,
        )
        weights = DriverWeights(workers, self._router)
        self._runtime = Runtime(context, weights, self._chat, self._progress, context.run_program)
        self._algorithm = algorithm_class(type(self._recipe.algorithm))(folder, self._recipe, self._runtime)
        self._held_out = list(Prompts(folder.prompts("eval"))) if plan.eval_rows else []
        self._guard_state: dict[str, Any] = {}
        self._signal = LearningSignal().carried_to(self._recipe)
        self._reward_errors = RecentRewardErrors()
        self._score: float | None = None
        """The score of this step's evaluation."""
        self._unevaluated: dict[str, str] | None = None
        """The metrics of a step whose evaluation must be repeated. They are strings, as JSON has no NaN."""
        self.guard_has_halted = False
        """Whether the daemon has a guard's verdict to halt, which stands whatever else goes wrong."""

    async def prepare(self, workers_started: Awaitable[object], loss: str = "") -> None:
        """Load the models, and the newest intact checkpoint if there is one. `loss` is as in `Rewind`."""
        folder = self._folder
        start = folder.start if self._plan.start_kind else None
        for name, model in {"model": self._plan.model, **self._plan.scorers}.items():
            files.require_unchanged(model, name)
        if start and not await asyncio.to_thread(checkpoints.verify, start):
            raise RlctlError(str(start), "the weights to start from are damaged", "Submit the run again.")
        manifest = await asyncio.to_thread(self._checkpoints.find_resumable)
        for leftover in folder.traces.glob("partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        self._step = manifest.step if manifest else 0
        self._router.mark_stale(self._step)
        self._edits.record_layout(self._step + 1)
        self._recipe = self._edits.recipe(self._step)

        await workers_started
        if not folder.memory_settings.exists():
            settings = memory_estimate.most_frugal(await self._trainers.call_all(NativeWorker.tune))
            write_atomically(folder.memory_settings, msgspec.json.encode(settings))
        self._first_memory = msgspec.json.decode(folder.memory_settings.read_bytes(), type=MemorySettings)
        self._memory = self._edited_memory_settings()
        colocated = [name for name, pool in self._recipe.pools.items() if not pool.devices_per_node]
        reports = await self._workers.load_models(self._memory, start, colocated)
        report = min(reports, key=lambda report: report.exact)  # nodes may differ, and an inexact one counts
        for line in report.lines:
            self._recorder.log(line)
        true_on_policy = report.exact and (self._recipe.rollout.true_on_policy or "auto")
        self._guards = guards.active_guards(self._recipe.guard, true_on_policy=true_on_policy)
        if manifest:
            await self._trainers.call_all(TrainWorker.restore, self._checkpoints.folder.path(manifest.step))
            self._restore_state(manifest)
            self._recorder.log(f"resuming from the checkpoint of step {manifest.step}")
        self._algorithm.restore(self._checkpoints.folder.path(manifest.step) if manifest else None)
        self._recorder.write(events.Rewind(manifest.step + 1 if manifest else 0, loss))
        await self._checkpoints.prune(self._recipe.checkpoint)

    def _state(self) -> dict[str, Any]:
        state = {
            "algorithm": self._algorithm.state,
            "guards": self._guard_state,
            "learning_signal": dataclasses.asdict(self._signal),
            "reward_errors": self._reward_errors.counts,
            "unevaluated": self._unevaluated,
        }
        return copy.deepcopy(state)

    def _restore_state(self, manifest: Manifest) -> None:
        """Undo `_state`. A checkpoint of 0.1.0 has only the algorithm's and guards' state, and no decay."""
        state = manifest.state
        self._score = manifest.score
        self._algorithm.state = state["algorithm"]
        self._guard_state = state["guards"]
        if "decay" not in self._algorithm.state:
            self._algorithm.update_schedule(self._step_with(self._recipe))
        self._signal = LearningSignal(**state.get("learning_signal", {"seen": True})).carried_to(self._recipe)
        self._reward_errors = RecentRewardErrors(state.get("reward_errors", []))
        self._unevaluated = state.get("unevaluated")

    async def run(self, pause_wanted: Callable[[], bool]) -> events.Ended:
        training = self._run_to_end(pause_wanted)
        return await (self._mirror.during(training) if self._mirror else training)

    async def _run_to_end(self, pause_wanted: Callable[[], bool]) -> events.Ended:
        try:
            return await self._run(pause_wanted)
        except Paused:
            await self._checkpoints.wait_published()
            return events.Ended("paused", cause="requested")
        except Exception as error:
            if not isinstance(error, Fault):
                await self._checkpoints.salvage(_SALVAGE_SECONDS)
            if isinstance(error, OutOfHostMemory):
                self._blame_host_memory(error)
            if isinstance(error, OutOfMemory):
                self._retry_smaller(error)
            raise
        finally:
            await self._algorithm.close()

    async def _run(self, pause_wanted: Callable[[], bool]) -> events.Ended:
        if not self._recipe.algorithm.trains:
            self._progress.should_pause = pause_wanted
            await self._evaluate()
            await asyncio.to_thread(self._recorder.sync)
            self._algorithm.clean_up()
            return events.Ended("succeeded")
        if self._step == 0:
            await self._evaluate()
            if self._checkpoints.is_due(0, self._score, self._recipe.checkpoint, last=False):
                await self._save(to_resume=False, wait=False)
        elif self._unevaluated is not None:
            metrics = {name: float(value) for name, value in self._unevaluated.items()}
            if halt := await self._end_step(metrics, pause_wanted):
                return halt
        self._progress.should_pause = lambda: (
            self._checkpoints.can_resume_at(self._step - 1) and pause_wanted()
        )
        while True:
            recipe = self._edits.apply_due(self._step + 1)
            if self._is_last(recipe):
                break
            if recipe.rollout.sampling != self._recipe.rollout.sampling:
                await self._algorithm.discard_prefetched()
                self._progress.discard_prefetched()
            self._step += 1
            self._recipe = recipe
            self._score = None
            if halt := await self._end_step(await self._train(), pause_wanted):
                return halt
        # An edit can make a step the last after it was done.
        if self._signal.is_missing:
            raise self._signal.failure(self._algorithm, self._step_with(recipe))
        if self._score is None:
            await self._evaluate()
        if self._checkpoints.is_due(self._step, self._score, recipe.checkpoint, last=True):
            await self._save(to_resume=False, wait=True)
        await self._checkpoints.wait_published()
        await self._checkpoints.prune(recipe.checkpoint, final_step=self._step)
        return events.Ended("succeeded")

    async def _end_step(
        self, metrics: dict[str, float], pause_wanted: Callable[[], bool]
    ) -> events.Ended | None:
        """Evaluate, check the guards and save, where due. Returns how the attempt ends, if it does."""
        recipe, step = self._recipe, self._step
        last = self._is_last(recipe)
        milestone = self._algorithm.at_milestone or step == recipe.sft_warmup_steps
        if last and self._signal.is_missing:
            # No checkpoint is saved, so that a fixed reward has steps left to run.
            raise self._signal.failure(self._algorithm, self._step_with(recipe))
        is_repeated = self._unevaluated is not None
        self._unevaluated = None
        if step % recipe.eval.every_steps == 0 or last or milestone or is_repeated:
            try:
                metrics = metrics | await self._evaluate()
            except TooManyRewardErrors:  # the training is good, so a resumed run repeats only the evaluation
                self._unevaluated = {name: repr(float(value)) for name, value in metrics.items()}
                await self._save(to_resume=True, wait=True)
                raise
        halt = await self._check_guards(metrics)
        if not halt and self._signal.is_overdue:
            halt = faults.ending(self._signal.failure(self._algorithm, self._step_with(recipe)))
        if not halt and pause_wanted() and not last:
            halt = events.Ended("paused", cause="requested")
        due = self._checkpoints.is_due(step, self._score, recipe.checkpoint, last=last)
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
        traced = self._is_traced()
        if traced:
            await self._trainers.call_all(Profiler.begin_trace)
        self._timer.lap()
        self._algorithm.update_schedule(current)
        settings = self._edited_memory_settings()
        if settings != self._memory:
            self._memory = settings
            await self._workers.set_memory_settings(settings)
        self._reward_inputs.begin(step, self._recipe, self._algorithm.state["prompts_drawn"])
        async with self._progress.reporting(step, eval=False):
            try:
                if step <= self._recipe.sft_warmup_steps:
                    output = await sft_warmup_step(self._runtime, self._folder, current)
                else:
                    output = await self._algorithm.step(current)
            except StepFailed as failure:
                self._record_samples(failure.output, eval=False)
                raise
        self._router.mark_stale(step)
        self._record_samples(output, eval=False)
        peak = max(await self._trainers.call_all(Profiler.take_peak_memory))
        speculation = await self._router.take_metrics()
        phases = self._timer.phase_spans()
        times = self._timer.lap()
        seconds = sum(times.values())
        tokens = self._progress.counts.sampled_tokens or output.metrics["trained_tokens"]
        metrics = output.metrics | speculation | {f"time/{phase}": spent for phase, spent in times.items()}
        metrics |= {"time/step": seconds, "tokens_per_s": tokens / seconds, "memory/peak_gib": peak / 2**30}
        self._recorder.write(events.Metrics(step, metrics))
        summary = _summarize(metrics, "reward/mean", "divergence", "loss", "grad_norm")
        steps = self._progress.announced_steps or self._recipe.steps
        self._recorder.log(f"step {step}/{steps} in {seconds:.1f} s: {summary}")
        if traced:
            for path in await self._trainers.call_all(Profiler.end_trace, self._folder.traces, step, phases):
                self._recorder.log(f"step {step}: a trace for Perfetto is in {path}")
        if step > self._recipe.sft_warmup_steps:
            samples_again = self._recipe.algorithm.is_on_policy and not self._is_last(self._recipe)
            self._reward_errors.require_few(step, output.errors, samples_next_step=samples_again)
            self._signal.observe(self._algorithm, current, output)
        return metrics

    async def _evaluate(self) -> dict[str, float]:
        if not self._held_out:
            return {}
        start = time.perf_counter()
        self._reward_inputs.begin(self._step, self._recipe, self._algorithm.state["prompts_drawn"])
        async with self._progress.reporting(self._step, eval=True):
            output = await self._algorithm.evaluate(self._step_with(self._recipe), self._held_out)
        self._record_samples(output, eval=True)
        metrics = output.metrics | {"time/eval": time.perf_counter() - start}
        self._recorder.write(events.Metrics(self._step, metrics))
        summary = _summarize(metrics, "eval/reward", "eval/divergence", "eval/loss")
        self._recorder.log(f"step {self._step}: {summary}")
        output.errors.require_few(self._step, "in the evaluation")
        self._score = output.score if output.score is not None and math.isfinite(output.score) else None
        return metrics

    def _record_samples(self, output: StepOutput, *, eval: bool) -> None:
        self._recorder.samples(self._step, output.groups, self._chat.decode, eval=eval)
        if output.errors.errors:
            self._recorder.log(f"step {self._step}: {output.errors.warning()}", "warning")

    async def _check_guards(self, metrics: dict[str, float]) -> events.Ended | None:
        """Return how the attempt ends, if a guard ends it. A stop outweighs a pause."""
        self._guard_state, fired = guards.evaluate_guards(
            self._guards, self._guard_state, self._step, metrics
        )
        halt = None
        for alert in sorted(fired, key=lambda alert: alert.action == "stop"):
            await self._checkpoints.wait_published()
            self._edits.protect_checkpoints(alert.guard, self._checkpoints.folder.steps())
            self._recorder.write(alert)
            self._recorder.log(f"step {alert.step}: guard {alert.guard}: {alert.text}", "warning")
            halt = alert.ending() or halt
            self.guard_has_halted = halt is not None
        return halt

    async def _save(self, *, to_resume: bool, wait: bool) -> None:
        start = time.perf_counter()
        settings = self._recipe.checkpoint
        self._beat("save")
        manifest = Manifest(self._step, self._state(), self._score, {})
        full = to_resume or (settings.save == "full" and self._step > 0)  # step 0 has no optimizer state yet
        await self._checkpoints.begin(manifest, self._algorithm.checkpoint_files(), settings, full=full)
        self._recorder.write(events.Metrics(self._step, {"time/checkpoint": time.perf_counter() - start}))
        if wait:
            await self._checkpoints.wait_published()
            self._recorder.write(events.Metrics(self._step, {"time/checkpoint": time.perf_counter() - start}))

    def _edited_memory_settings(self) -> MemorySettings:
        return memory_estimate.apply_edits(self._first_memory, self._edits.values(self._step), self._plan)

    def _blame_host_memory(self, error: OutOfHostMemory) -> None:
        """Blame a checkpoint or a trace that is in host memory, which a smaller batch would not shrink."""
        if self._checkpoints.has_host_copy:
            raise OutOfMemory("saving", error.cause, OOM_REMEDIES["saving"]) from error
        if self._is_traced():
            raise OutOfMemory("tracing", error.cause, OOM_REMEDIES["tracing"]) from error

    def _is_traced(self) -> bool:
        last = self._recipe.steps or self._plan.steps
        return self._step in {min(step, last) for step in self._recipe.train.profile_steps}

    def _retry_smaller(self, error: OutOfMemory) -> None:
        """Record a smaller budget for this step on, if there is one left to try."""
        if values := memory_estimate.edit_after_oom(self._memory, error.place, self._plan):
            edit = events.Edit(self._step, values, by="rlctl")
            self._edits.add(edit)
            cause = f"{error.cause}; from step {self._step} on, {edit.describe()}"
            raise Fault(error.place, cause, "out_of_memory") from error
