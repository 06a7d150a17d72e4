"""Runs teachers over the student's trajectories, for their log-probabilities or their hidden states."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rlctl.engine.common.trajectory import Floats, Trajectory
from rlctl.engine.devices import upload
from rlctl.engine.models.batches import collate, per_trajectory, split_by_tokens
from rlctl.engine.models.chunks import in_chunks
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.memory_estimate import MemorySettings
from rlctl.engine.models.teacher_outputs import LmHead, teacher_logprobs
from rlctl.engine.models.weight_source import WeightSource
from rlctl.engine.profiling.phases import phase
from rlctl.engine.workers.interface import Teacher
from rlctl.engine.workers.parts.generator import Generator
from rlctl.engine.workers.parts.loader import ModelLoader
from rlctl.run.events import Segment
from rlctl.system.liveness import note_progress


def _teacher_input(trajectory: Trajectory, last_token: int) -> Trajectory:
    """Swap in the teacher's prompt, and clamp the ids: a student can have the larger padded vocabulary."""
    segments = [Segment("prompt", trajectory.teacher_prompt or trajectory.prompt)]
    for segment in trajectory.segments[1:]:
        segments.append(Segment(segment.role, np.minimum(segment.tokens, last_token).tolist()))
    return Trajectory(trajectory.key, segments, trajectory.finish, tied=trajectory.tied)


class TeacherScorer(Teacher):
    def __init__(self, loader: ModelLoader, generator: Generator, *, to_host: bool) -> None:
        """`to_host` is for a worker of a pool, whose tensors are sent to another process."""
        self._loader, self._generator = loader, generator
        self._output_device = torch.device("cpu") if to_host else loader.device.torch

    def load(self, name: str) -> None:
        loader, info = self._loader, self._loader.model_info(name)
        # On a CPU, batch-invariant kernels would only slow the teacher's scoring down.
        exact = not loader.why_inexact and loader.device.accelerator != "cpu"
        model = LanguageModel(info, loader.device, loader.recipe.model.dtype, exact=exact)
        model = loader.models.loaded[name] = loader.placement.frozen(loader.replica(name).split(model))
        WeightSource(info).fill(model.base_parameters(), model.base_buffers())
        loader.probe(model, samples=not loader.recipe.algorithm.is_on_policy)
        model.real_tokens = loader.plan.real_tokens

    def configure(self, settings: MemorySettings) -> None:
        self._token_budget = settings.micro_batch_tokens

    def _forward(
        self, trajectories: Sequence[Trajectory], name: str
    ) -> Iterator[tuple[Tensor, Sequence[Trajectory]]]:
        """Yield each micro-batch's hidden states, with its trajectories. Nothing waits for the device.

        Of a split teacher's ranks, only the last yields anything.
        """
        model, replica = self._loader.models.on_device(name), self._loader.replica(name)
        last_token = self._loader.model_info(name).shape.vocabulary - 1
        self._generator.release()
        inputs = replica.to_score([_teacher_input(trajectory, last_token) for trajectory in trajectories])
        start = 0
        with replica.forward_passes():
            for part in split_by_tokens(inputs, self._token_budget, packed=model.is_native):
                states = model.hidden_states(collate(part, self._loader.device.torch, packed=model.is_native))
                if replica.is_last:
                    yield states, trajectories[start : start + len(part)]
                start += len(part)
                note_progress()

    @phase("scoring")
    @torch.no_grad()
    def logprobs(self, trajectories: Sequence[Trajectory], name: str, temperature: float) -> list[Floats]:
        model = self._loader.models.on_device(name)
        head, real_tokens = model.detached_lm_head(), self._loader.plan.real_tokens

        def score_batch(states: Tensor, members: Sequence[Trajectory]) -> Tensor:
            tokens = [token for trajectory in members for token in trajectory.sampled_tokens]
            targets = upload(np.array(tokens, np.int64), states.device).split(model.chunk_rows)

            def score_chunk(index: int, chunk: Tensor) -> tuple[Tensor]:
                logits = head.logits(chunk, real_tokens)
                return (teacher_logprobs(logits, targets[index], temperature, real_tokens),)

            return in_chunks(score_chunk, states, [len(chunk) for chunk in targets], ())[0]

        logprobs = [score_batch(states, members) for states, members in self._forward(trajectories, name)]
        return per_trajectory(logprobs, trajectories) if logprobs else []

    @phase("scoring")
    @torch.no_grad()
    def hidden_states(self, trajectories: Sequence[Trajectory], model: str) -> Tensor:
        states = [states for states, _ in self._forward(trajectories, model)]
        return torch.cat(states).to(self._output_device) if states else torch.empty(0)

    @phase("scoring")
    def lm_head(self, model: str) -> LmHead:
        return self._loader.models.on_device(model).detached_lm_head().to(self._output_device)
