"""A transformers model as the trainer and the sampler use it: hidden states first, then logits in chunks."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig

from rlctl.config.schema.lora import Lora
from rlctl.config.schema.sampling import Sampling
from rlctl.engine.devices import Device, runs_triton
from rlctl.engine.kernels import vocabulary
from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.kernels.moe.inputs import Routing
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.rowwise import NormSettings
from rlctl.engine.kernels.suites import torch_kernels, triton_kernels
from rlctl.engine.models import library_internals
from rlctl.engine.models.architectures.parts import Attention
from rlctl.engine.models.architectures.registry import ARCHITECTURES
from rlctl.engine.models.batches import MicroBatch, PackedSlice, Padded
from rlctl.engine.models.chunks import in_chunks
from rlctl.engine.models.layers.builder import PartBuilder
from rlctl.engine.models.layers.context import ForwardContext, MixerBackend, TrainingBackend, rope_tables
from rlctl.engine.models.layers.decoder_layer import DecoderLayer
from rlctl.engine.models.lora import Adapter, LoraProjection, base_name
from rlctl.engine.models.meta_model import with_meta_parameters
from rlctl.engine.models.prefix_tree import PrefixTree, PrefixTreeBackend
from rlctl.engine.models.quantised_layers import QuantisedProjection, replace_layers
from rlctl.engine.models.teacher_outputs import LmHead, LogitScaling, TeacherOutputs
from rlctl.errors import RlctlError
from rlctl.run.plan import ModelInfo

_DIVERGENCE_COPIES = 4  # a divergence in torch holds several float32 copies of its logits
_FUSED_DIVERGENCE_COPIES = 2  # the student's logits and the teacher's
_MAX_CHUNK_DIVISOR = 4  # context parallelism shrinks the chunks too, until lm_head's gradient would slow them
_SAVED_CHUNKS = 4  # logits that are saved anyway take no more memory in larger chunks, which are faster


class DecoderOutput(NamedTuple):
    hidden: Tensor
    routings: list[Routing]
    """The choices of each MoE layer for every row. They are kept only while gradients are recorded."""
    layer_inputs: list[Tensor]
    """The hidden states before the layers that were asked for."""


class TokenScores(NamedTuple):
    """The result of a forward pass. Each tensor has an entry for each of the batch's sampled tokens."""

    logprobs: Tensor
    entropy: Tensor
    distillation: dict[str, Tensor]
    """With a teacher, `divergence` and `teacher_logprob`."""
    routings: list[Routing]


class LanguageModel(nn.Module):
    """A causal LM, on the native kernels if its architecture has them, or else on the transformers fallback.

    Its parameters are on the meta device until a `Placement` allocates them.
    """

    def __init__(
        self,
        info: ModelInfo,
        device: Device,
        dtype: str,
        *,
        exact: bool,
        lora: Lora | None = None,
        quantised: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.hf = with_meta_parameters(info)
        self.adapter = Adapter(self.hf, lora, is_native=info.is_native) if lora and lora.rank else None
        self.quantised = replace_layers(self.hf, quantised, getattr(torch, dtype)) if quantised else {}
        """The quantised layers, by the names of their weights, which are not among the parameters."""
        self.hf.generation_config = GenerationConfig()  # the model's top-k or penalties would be off-policy
        self.shape = info.shape
        self.is_native = info.is_native
        self.triton = info.is_native and runs_triton(device.accelerator, dtype, info.shape.head_dim)
        self.kernels = triton_kernels() if self.triton else torch_kernels(exact=exact)
        self.separable_head = True
        """Whether lm_head can run apart from the decoder. If not, the hidden states here are logits."""
        self.real_tokens: int | None = None
        """If set, the logits are cut to this many tokens, so that no later token is sampled."""
        self.projections: list[Projection] = []
        self.chunk_rows = max(16, device.logits_per_chunk // info.shape.vocabulary // 16 * 16)
        self._logit_scaling = LogitScaling.from_config(self.hf.config.get_text_config())
        self._keeps_logits = self.triton
        if self.is_native:
            self._install_native_layers()
        self.eval()  # also in training, where dropout would make the trainer disagree with the sampler

    def _install_native_layers(self) -> None:
        architecture = ARCHITECTURES[self.hf.config.model_type]
        config, decoder = self.hf.config.get_text_config(), self.hf.get_decoder()
        norms = NormSettings(config.rms_norm_eps, architecture.norm_offset)
        projection_class = LoraProjection if self.adapter else Projection
        builder = PartBuilder(
            self.kernels, norms, QuantisedProjection if self.quantised else projection_class
        )
        self.layer_specs = architecture.layer_specs(config)
        mixers = (spec.mixer for spec in self.layer_specs)
        self._ropes = {mixer.rope for mixer in mixers if isinstance(mixer, Attention) and mixer.rope}
        decoder.layers = nn.ModuleList(
            DecoderLayer(decoder.layers[index], index, spec, builder)
            for index, spec in enumerate(self.layer_specs)
        )
        self._final_norm = builder.norm(decoder, "norm")
        self._lm_head = Projection(self.hf.get_output_embeddings())
        self.projections = [*builder.projections, self._lm_head]

    def base_parameters(self) -> dict[str, nn.Parameter]:
        """Return the base model's parameters, under the names that they have without an adapter."""
        added = {id(parameter) for parameter in self._added_parameters()}
        return {
            base_name(name): weight for name, weight in self.hf.named_parameters() if id(weight) not in added
        }

    def base_buffers(self) -> dict[str, Tensor]:
        return {base_name(name): buffer for name, buffer in self.hf.named_buffers()}

    def _added_parameters(self) -> list[nn.Parameter]:
        return list(self.adapter.parameters().values()) if self.adapter else []

    def initial_values(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each parameter that the base model lacks, with its initial values."""
        if self.adapter:
            yield from self.adapter.initial_values(seed)

    def fuse_projections(self) -> None:
        """Fuse the storage of each projection. Call this once an unsharded model is on its device."""
        for projection in self.projections:
            projection.fuse_storage()

    def drop_logits(self) -> None:
        """Recompute the logits in the backward pass, instead of saving them."""
        self._keeps_logits = False

    def decoder_layers(self) -> list[nn.Module]:
        if self.is_native:
            return list(self.hf.get_decoder().layers)
        return library_internals.decoder_layers(self.hf)

    def enable_gradient_checkpointing(self) -> None:
        """Turn on gradient checkpointing. transformers' switch needs training mode, which enables dropout."""
        self.drop_logits()
        for layer in self.decoder_layers():
            if isinstance(layer, DecoderLayer):
                layer.gradient_checkpointing = True
            else:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(
        self, batch: MicroBatch, sampling: Sampling, teacher: TeacherOutputs | None = None
    ) -> TokenScores:
        keeps_logits = self._keeps_logits and (not teacher or (teacher.is_fused and not sampling.truncates))
        rows = self.chunk_rows * (_SAVED_CHUNKS if keeps_logits and torch.is_grad_enabled() else 1)
        if isinstance(batch.inputs, PackedSlice):
            rows = max(16, rows // min(batch.inputs.ranks, _MAX_CHUNK_DIVISOR))
        if teacher:
            rows = max(16, rows // (_FUSED_DIVERGENCE_COPIES if teacher.is_fused else _DIVERGENCE_COPIES))
        teacher_chunks = teacher.chunks(rows) if teacher else []
        sizes = [len(states) for _, states in teacher_chunks]
        sizes = sizes or [len(chunk) for chunk in batch.targets.split(rows)]
        targets = batch.targets.split(sizes)

        def score(chunk: int, hidden: Tensor) -> tuple[Tensor, ...]:
            logits = self.logits(hidden)
            if not teacher:
                return vocabulary.score(logits, targets[chunk], sampling, overwrite=keeps_logits)
            head, states = teacher_chunks[chunk]
            teacher_logits = head.logits(states, teacher.real_tokens)
            return teacher.score(logits, targets[chunk], sampling, teacher_logits, overwrite=keeps_logits)

        # Unless the logits are to be saved, the backward pass recomputes them a chunk at a time. It starts
        # with the last chunk, so that chunk's logits can stay.
        dropped = 0 if keeps_logits else len(sizes) - 1
        hidden_states, routings, _ = self._run_decoder(batch)
        recomputed, *saved = hidden_states.split([sum(sizes[:dropped]), *sizes[dropped:]])
        lm_head = self.hf.get_output_embeddings().parameters() if self.separable_head else ()
        results = [in_chunks(score, recomputed, sizes[:dropped], lm_head)] if dropped else []
        results += [score(chunk, hidden) for chunk, hidden in enumerate(saved, dropped)]
        logprobs, entropy, *compared = (torch.cat(column) for column in zip(*results, strict=True))
        distillation = dict(zip(("divergence", "teacher_logprob"), compared, strict=False))
        return TokenScores(logprobs, entropy, distillation, routings)

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """Return the input of lm_head for each of the batch's sampled tokens."""
        return self._run_decoder(batch).hidden

    def _run_decoder(self, batch: MicroBatch) -> DecoderOutput:
        inputs = batch.inputs
        if isinstance(inputs, Packing) and inputs.tokens.is_cpu:
            return self._run_decoder_on_tree(inputs, batch.predicting_rows)
        if isinstance(inputs, Packing):
            backend = TrainingBackend(self.kernels, inputs)
            hidden, routings, _ = self.forward_native(inputs.tokens, inputs.positions, backend)
        elif isinstance(inputs, PackedSlice):
            packing, rows = inputs.packing, inputs.rows
            shared = inputs.wrap_backend(TrainingBackend(self.kernels, packing))
            hidden, routings, _ = self.forward_native(packing.tokens[rows], packing.positions[rows], shared)
        else:
            hidden, routings = self._forward_fallback(inputs), []
        return DecoderOutput(hidden.index_select(0, batch.predicting_rows), routings, [])

    def detached_lm_head(self) -> LmHead:
        """Return lm_head apart from the model, which must not be sharded."""
        if not self.separable_head:
            return LmHead(None, None, self._logit_scaling)
        lm_head = self.hf.get_output_embeddings()
        bias = None if lm_head.bias is None else lm_head.bias.detach()
        return LmHead(lm_head.weight.detach(), bias, self._logit_scaling)

    def forward_native(
        self, tokens: Tensor, positions: Tensor, backend: MixerBackend, read_layers: tuple[int, ...] = ()
    ) -> DecoderOutput:
        """Run the decoder on a flat row of tokens. The backend decides what each token sees."""
        decoder = self.hf.get_decoder()
        x = decoder.embed_tokens(tokens)
        residual = torch.zeros_like(x)
        cos_sin = {rope: rope_tables(decoder.rotary_emb, rope, positions) for rope in self._ropes}
        context = ForwardContext(cos_sin, backend)
        routings, inputs = [], {}
        for layer in decoder.layers:
            if layer.index in read_layers:
                inputs[layer.index] = x + residual
            x, residual, routing = layer(x, residual, context)
            if routing and torch.is_grad_enabled():
                routings.append(routing)
        hidden = self._final_norm.fused_add(x, residual)[0]
        return DecoderOutput(hidden, routings, [inputs[index] for index in read_layers])

    def _run_decoder_on_tree(self, packing: Packing, predicting_rows: Tensor) -> DecoderOutput:
        tree = PrefixTree.from_packing(packing)
        backend = PrefixTreeBackend(TrainingBackend(self.kernels, packing), tree)
        out = self.forward_native(tree.to_nodes(packing.tokens), tree.to_nodes(packing.positions), backend)
        routings = [Routing(*map(tree.to_rows, routing)) for routing in out.routings]
        return out._replace(hidden=out.hidden.index_select(0, tree.nodes[predicting_rows]), routings=routings)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.is_native:
            logits = self._lm_head(hidden)
        elif self.separable_head:
            logits = self._logit_scaling.apply(self.hf.get_output_embeddings()(hidden))
        else:
            logits = hidden
        return logits[:, : self.real_tokens] if self.real_tokens else logits

    def _forward_fallback(self, padded: Padded) -> Tensor:
        """Run transformers' forward pass, and capture the input of lm_head, which gets one position only."""
        run = partial(self.hf, input_ids=padded.tokens, attention_mask=padded.mask, use_cache=False)
        if not self.separable_head:
            logits: Tensor = run().logits
            return logits.flatten(0, 1)
        captured: list[Tensor] = []

        def capture(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            captured.append(arguments[0])
            return arguments[0][:, :1]

        with self.hf.get_output_embeddings().register_forward_pre_hook(capture):
            run()
        return captured[0].flatten(0, 1)

    @torch.no_grad()
    def probe_head(self, length: int) -> bool:
        """Set `separable_head`, by testing whether `logits` reproduces the model's logits on `length` tokens.

        `length` is an argument because on a GPU, torch 2.11's FSDP fails on a wrapped method that has none.
        """
        if not self.is_native:
            tokens = torch.arange(1, length + 1, device=self.hf.device)[None]
            expected = self.hf(input_ids=tokens, use_cache=False).logits[0].float()
            try:
                actual = self.logits(self._forward_fallback(Padded(tokens, torch.ones_like(tokens)))).float()
                same_shape = expected.shape == actual.shape
                self.separable_head = same_shape and torch.allclose(expected, actual, 1e-2, 1e-4)
            except (AttributeError, IndexError):  # the model has no lm_head, or does not call it
                self.separable_head = False
        return self.separable_head


class Critic(LanguageModel):
    """PPO's value model: the decoder, with a scalar head in place of lm_head."""

    def add_value_head(self) -> None:
        if not self.separable_head:
            raise RlctlError("model.path", "a critic needs the input of the model's lm_head", "Use grpo.")
        self.hf.value_head = nn.Linear(self.hf.get_output_embeddings().weight.shape[1], 1, device="meta")

    def _added_parameters(self) -> list[nn.Parameter]:
        return [*super()._added_parameters(), *self.hf.value_head.parameters()]

    def initial_values(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        yield from super().initial_values(seed)
        for parameter in self.hf.value_head.parameters():
            yield parameter, torch.zeros(parameter.shape)

    def forward(
        self, batch: MicroBatch, sampling: Sampling, teacher: TeacherOutputs | None = None
    ) -> TokenScores:
        """Return the value before each sampled token, in place of its log-probability."""
        head = self.hf.value_head
        values = (self.hidden_states(batch).float() * head.weight.float()).sum(1) + head.bias.float()
        return TokenScores(values, torch.zeros_like(values), {}, [])
