"""Splits a model's layers over the ranks of a replica, which then work in lockstep.

Each rank has all requests and makes the same decisions, so only hidden states and sampled tokens travel. A
hidden state passes from stage to stage unchanged, so the results have the bits of a single rank's.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlctl.engine.common.trajectory import Trajectory, pack, unpack
from rlctl.engine.models.language_model import LanguageModel
from rlctl.engine.models.layers.context import ForwardContext
from rlctl.engine.models.layers.decoder_layer import LayerOutput
from rlctl.engine.parallel.replica import Replica


def _skip_layer(x: Tensor, residual: Tensor, context: ForwardContext) -> LayerOutput:
    return LayerOutput(x, residual, None)


class PipelineStage(Replica):
    """The first stage has the embedding, and the last stage has lm_head."""

    is_split = True

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._stage, self._stages = group, group.rank(), group.size()
        self.is_last = self.reports = self._stage == self._stages - 1

    def layers(self, count: int) -> range:
        """If the layers do not divide, the last stage gets the smaller number, since it has the logits."""
        first, end = (-(-count * stage // self._stages) for stage in (self._stage, self._stage + 1))
        return range(first, end)

    def split(self, model: LanguageModel) -> LanguageModel:
        """The parameters of other stages keep their names, and have no rows. Only the last stage's forward
        pass returns the model's hidden states."""
        decoder, layers = model.hf.get_decoder(), model.decoder_layers()
        own = [layers[index] for index in self.layers(len(layers))]
        for layer in layers:
            if layer not in own:
                layer.forward = _skip_layer
        held = [*own, decoder.norm]
        if self._stage == 0:
            held.append(decoder.embed_tokens)
        else:
            embedding = decoder.embed_tokens.weight
            decoder.embed_tokens.forward = lambda tokens: self._receive(len(tokens), embedding)
        if self.is_last:
            held.append(model.hf.get_output_embeddings())
        else:
            own[-1].register_forward_hook(self._send)
        kept = {id(parameter) for module in held for parameter in module.parameters()}
        for parameter in model.parameters():
            if id(parameter) not in kept:
                parameter.data = parameter.data[:0]
        return model

    def _receive(self, rows: int, embedding: Tensor) -> Tensor:
        hidden = embedding.new_empty(rows, embedding.shape[1])
        dist.recv(hidden, group=self._group, group_src=self._stage - 1)
        return hidden

    def _send(self, layer: nn.Module, arguments: object, out: LayerOutput) -> None:
        dist.send(out.x + out.residual, group=self._group, group_dst=self._stage + 1)

    def to_score(self, trajectories: Sequence[Trajectory]) -> Sequence[Trajectory]:
        data = bytearray(pack(trajectories) if self.is_last else b"")
        (size,) = self.largest(len(data))
        data = data.ljust(int(size))
        self.share(torch.frombuffer(data, dtype=torch.uint8))
        return unpack(bytes(data), list[Trajectory])

    def largest(self, *values: float) -> Sequence[float]:
        maxima = torch.tensor(values, dtype=torch.float64)  # on the host, so that no kernel is waited for
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self._group)
        return maxima.tolist()

    def share(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, group=self._group, group_src=self._stages - 1)
