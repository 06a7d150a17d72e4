"""A transformers model as the trainer and the sampler use it: hidden states, then logits in chunks."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig

from rlctl.config.schema.lora import Lora
from rlctl.engine.devices import Device, runs_triton
from rlctl.engine.kernels import vocabulary
from rlctl.engine.kernels.matmul import Projection
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.kernels.suites import torch_kernels, triton_kernels
from rlctl.engine.models.batches import MicroBatch, Padded
from rlctl.engine.models.chunks import in_chunks
from rlctl.engine.models.layer import Attend, Layer, Pass
from rlctl.engine.models.lora import AdaptedProjection, Adapter, plain_name
from rlctl.engine.models.meta_model import hollow
from rlctl.engine.models.teacher_outputs import LmHead, TeacherOutputs, rescaled, rescaling
from rlctl.errors import RlctlError
from rlctl.run.plan import ModelInfo

_COMPARING_COST = 4  # a divergence holds several float32 copies of its logits


class LanguageModel(nn.Module):
    def __init__(
        self, plan: ModelInfo, device: Device, dtype: str, *, exact: bool, lora: Lora | None = None
    ) -> None:
        """Its parameters have no memory until a `Placement` gives them some. It will compute in `dtype`."""
        super().__init__()
        self.hf = hollow(plan)
        self.adapter = Adapter(self.hf, lora) if lora and lora.rank else None
        self.hf.generation_config = GenerationConfig()  # its top-k or penalties would be off-policy
        self.is_native = plan.is_native
        self.triton = plan.is_native and runs_triton(device.accelerator, dtype, plan.shape.head_dim)
        self.kernels = (triton_kernels if self.triton else torch_kernels)(exact=exact)
        self.separable_head, self._config = True, rescaling(self.hf.config.get_text_config())
        self.real_tokens: int | None = None
        """If set, it samples no token from this one on."""
        self.projections: list[Projection] = []
        self._keeps_logits, self._key_heads = self.triton, plan.shape.kv_heads
        self.chunk_rows = max(16, device.logits_per_chunk // plan.shape.vocabulary // 16 * 16)
        if self.is_native:
            kind = AdaptedProjection if self.adapter else Projection
            layers = [Layer(original, self.kernels, kind) for original in self.hf.model.layers]
            self.hf.model.layers = nn.ModuleList(layers)
            self._head = Projection(self.hf.get_output_embeddings())
            self.projections = [*(one for layer in layers for one in layer.projections), self._head]
        self.eval()  # for good: dropout would make the trainer disagree with the sampler

    def plain_parameters(self) -> dict[str, nn.Parameter]:
        """The starting model's, under the names that they have with no adapter."""
        added = {id(parameter) for parameter in self._added()}
        return {plain_name(name): one for name, one in self.hf.named_parameters() if id(one) not in added}

    def plain_buffers(self) -> dict[str, Tensor]:
        return {plain_name(name): one for name, one in self.hf.named_buffers()}

    def _added(self) -> list[nn.Parameter]:
        return [*self.adapter.parameters().values()] if self.adapter else []

    def initial(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The parameters that the starting model does not have, each with its first values."""
        yield from self.adapter.initial(seed) if self.adapter else ()

    def lay_out(self) -> None:
        """Once a whole model's weights are where they will stay."""
        for projection in self.projections:
            projection.lay_side_by_side()

    def drop_logits(self) -> None:
        """Make them again in the backward pass."""
        self._keeps_logits = False

    def layers(self) -> list[nn.Module]:
        kinds = (Layer.__name__,) if self.is_native else self.hf._no_split_modules or ()
        return [module for module in self.hf.modules() if type(module).__name__.removeprefix("FSDP") in kinds]

    def recompute_activations(self) -> None:
        """transformers' own switch works only in training mode, which would turn dropout on."""
        self.drop_logits()
        for layer in self.layers():
            if isinstance(layer, Layer):
                layer.recomputes = True
            else:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(
        self, batch: MicroBatch, temperature: float, lesson: TeacherOutputs | None = None
    ) -> tuple[Tensor, ...]:
        """The log-probability and entropy at each of the batch's sampled tokens. With a lesson, also the
        divergence from the teacher, and the teacher's log-probability."""
        taught = lesson.chunks(max(16, self.chunk_rows // _COMPARING_COST)) if lesson else []
        sizes = [len(states) for _, states in taught] or [*map(len, batch.targets.split(self.chunk_rows))]
        targets = batch.targets.split(sizes)

        def score(chunk: int, rows: Tensor) -> tuple[Tensor, ...]:
            own = vocabulary.score(logits := self.logits(rows), tokens := targets[chunk], temperature)
            return own + lesson.compare(logits, temperature, tokens, *taught[chunk]) if lesson else own

        # Unless there is room for them, each chunk's logits are dropped, and computed again in the backward
        # pass. That starts with the last chunk, so its logits can stay.
        dropped = 0 if self._keeps_logits and not lesson else len(sizes) - 1
        early, *kept = self.states(batch).split([sum(sizes[:dropped]), *sizes[dropped:]])
        head = self.hf.get_output_embeddings().parameters() if self.separable_head else ()
        parts = [in_chunks(score, early, sizes[:dropped], head)] if dropped else []
        parts += [score(*chunk) for chunk in enumerate(kept, dropped)]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def states(self, batch: MicroBatch) -> Tensor:
        """What the output layer gets for each of the batch's sampled tokens."""
        if isinstance(inputs := batch.inputs, Packing):
            hidden = self.hidden(inputs.tokens, inputs.positions, self.within(inputs, self.kernels.train))
        else:
            hidden = self._padded_hidden(inputs)
        return hidden.index_select(0, batch.predictors)

    def head(self) -> LmHead:
        """Of a model that is not sharded."""
        if not self.separable_head:
            return LmHead(None, None, None)
        layer = self.hf.get_output_embeddings()
        return LmHead(
            layer.weight.detach(), None if layer.bias is None else layer.bias.detach(), self._config
        )

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The tuned path: one row of tokens, with `attend` deciding what each of them sees."""
        body = self.hf.model
        x = body.embed_tokens(tokens)
        cos, sin = body.rotary_emb(x.new_empty(0, dtype=torch.float32), positions[None])
        residual, shared = torch.zeros_like(x), Pass(cos[0].contiguous(), sin[0].contiguous(), attend)
        for layer in body.layers:
            x, residual = layer(x, residual, shared)
        return self.kernels.fused_add_rms_norm(x, residual, body.norm.weight, body.norm.variance_epsilon)[0]

    def within(self, packing: Packing, kernel: Callable[[Tensor, int, Packing], Tensor]) -> Attend:
        return lambda layer, qkv: kernel(qkv, self._key_heads, packing)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.is_native:
            logits = self._head(hidden)
        else:
            logits = (
                rescaled(self.hf.get_output_embeddings()(hidden), self._config)
                if self.separable_head
                else hidden
            )
        return logits[:, : self.real_tokens] if self.real_tokens else logits

    def _padded_hidden(self, padded: Padded) -> Tensor:
        """What the model feeds its output layer, which is given a single position to work on instead."""
        run = partial(self.hf, input_ids=padded.tokens, attention_mask=padded.mask, use_cache=False)
        if not self.separable_head:
            logits: Tensor = run().logits
            return logits.flatten(0, 1)
        seen: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, :1]

        with self.hf.get_output_embeddings().register_forward_pre_hook(intercept):
            run()
        return seen[0].flatten(0, 1)

    @torch.no_grad()
    def probe_head(self, length: int) -> bool:
        """Find out whether `logits` gives what the model itself does. If not, its own logits are used.
        On a GPU, torch 2.11's FSDP fails on a method that it wraps if that is given no argument."""
        if not self.is_native:
            tokens = torch.arange(1, length + 1, device=self.hf.device)[None]
            own = self.hf(input_ids=tokens, use_cache=False).logits[0].float()
            try:
                apart = self.logits(self._padded_hidden(Padded(tokens, torch.ones_like(tokens)))).float()
                self.separable_head = own.shape == apart.shape and torch.allclose(own, apart, 1e-2, 1e-4)
            except (AttributeError, IndexError):  # it has no output layer, or does not call it
                self.separable_head = False
        return self.separable_head


class Critic(LanguageModel):
    def add_value_head(self) -> None:
        if not self.separable_head:
            raise RlctlError("model.path", "a critic needs the input of its output layer", "Use grpo.")
        self.hf.value_head = nn.Linear(self.hf.get_output_embeddings().weight.shape[1], 1, device="meta")

    def _added(self) -> list[nn.Parameter]:
        return [*super()._added(), *self.hf.value_head.parameters()]

    def initial(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        yield from super().initial(seed)
        yield from ((one, torch.zeros(one.shape)) for one in self.hf.value_head.parameters())

    def forward(
        self, batch: MicroBatch, temperature: float, lesson: TeacherOutputs | None = None
    ) -> tuple[Tensor, ...]:
        """The value before each sampled token, in place of its log-probability."""
        head = self.hf.value_head
        values = (self.states(batch).float() * head.weight.float()).sum(1) + head.bias.float()
        return values, torch.zeros_like(values)
