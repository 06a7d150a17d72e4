"""Spreads the experts of a sampled model over ranks, each of which schedules its own requests.

The ranks make different numbers of forward passes in a call, and every pass needs all of them. So they meet
before each pass, and a rank that is done runs its experts for the others until no rank has another pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from rlctl.engine.common.trajectory import Key, Trajectory
from rlctl.engine.models import meta_model
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layers.feed_forwards import MixtureOfExperts
from rlctl.engine.parallel.experts import ExpertParallel
from rlctl.engine.parallel.replica import Replica


class ExpertShare(Replica):
    is_split = True
    captures_graphs = False  # the host reads how many rows go to each rank

    def __init__(self, mesh: DeviceMesh, stage: Replica, replicas: int, dtype: torch.dtype) -> None:
        """The ranks of `mesh` have the layers of `stage`. The driver deals requests to so many `replicas`."""
        self._mesh, self._group, self._stage = mesh, mesh.get_group(), stage
        self._replicas, self._dtype = replicas, dtype
        self._scores = self._group.rank() == self._group.size() - 1
        self.is_last, self.reports = self._scores and stage.is_last, stage.reports

    def split(self, model: LanguageModel) -> LanguageModel:
        meta_model.cast(self._stage.split(model), self._dtype, self._dtype)  # `cast` cannot change a DTensor
        layers = model.decoder_layers()
        own = [layers[index] for index in self.layers(len(layers))]
        own[0].register_forward_pre_hook(self._announce_pass)
        self._dispatchers = [
            ExpertParallel(layer.feed_forward, model.kernels.moe, self._mesh)
            for layer in own
            if isinstance(layer.feed_forward, MixtureOfExperts)
        ]
        self._embedding: Tensor = model.hf.get_input_embeddings().weight
        return model

    def layers(self, count: int) -> range:
        return self._stage.layers(count)

    def runs(self, key: Key) -> bool:
        return key.prompt // self._replicas % self._group.size() == self._group.rank()

    def to_score(self, trajectories: Sequence[Trajectory]) -> Sequence[Trajectory]:
        return self._stage.to_score(trajectories) if self._scores else []

    @contextmanager
    def forward_passes(self) -> Iterator[None]:
        yield
        with torch.no_grad():
            while self._any_rank_has_pass(False):
                for dispatcher in self._dispatchers:
                    dispatcher.serve(like=self._embedding)

    def _announce_pass(self, layer: nn.Module, arguments: object) -> None:
        self._any_rank_has_pass(True)

    def _any_rank_has_pass(self, has_pass: bool) -> bool:
        count = torch.tensor([int(has_pass)])
        dist.all_reduce(count, group=self._group)
        return bool(count)

    def largest(self, *values: float) -> Sequence[float]:
        return self._stage.largest(*values)

    def share(self, tensor: Tensor) -> None:
        self._stage.share(tensor)
