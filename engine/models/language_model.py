"""A transformers model as the trainer and the sampler use it: hidden states, then logits in chunks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoModelForCausalLM, GenerationConfig

from rlctl.engine.devices import Device, runs_triton
from rlctl.engine.kernels import attention, rowwise, vocabulary
from rlctl.engine.kernels.packing import Packing
from rlctl.engine.trainer.batches import MicroBatch, Padded
from rlctl.errors import RlctlError
from rlctl.plan import ModelPlan

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""Attention for one layer: its index, query, key and value as [tokens, heads, dim], and the scale."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attend: Attend,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (heads[0].transpose(0, 1).contiguous() for heads in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register("rlctl", _attention)


def load_pretrained(folder: str, **options: Any) -> Any:
    """In float32 on the CPU. transformers would fill missing weights with noise; that is refused."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise RlctlError(
            folder, f"{len(missing)} weights are missing, such as {missing[0]}", "Use a whole model."
        )
    return model


class LanguageModel(nn.Module):
    def __init__(self, plan: ModelPlan, device: Device, dtype: str) -> None:
        """Loads in float32 on the CPU; `dtype` is what it will compute in."""
        super().__init__()
        self.hf = load_pretrained(plan.folder, **({"attn_implementation": "rlctl"} if plan.tuned else {}))
        self.hf.generation_config = GenerationConfig()  # its top-k or penalties would be off-policy
        self.tuned = plan.tuned
        self.triton = plan.tuned and runs_triton(device.accelerator, dtype, plan.shape.head_dim)
        self.separable_head = True
        self._chunk_rows = max(16, device.logits_per_chunk // plan.shape.vocabulary // 16 * 16)
        if self.tuned:
            rowwise.install(self.hf)
        self.eval()  # for good: dropout would make the trainer disagree with the sampler

    def layers(self) -> list[nn.Module]:
        kinds = self.hf._no_split_modules or ()
        return [module for module in self.hf.modules() if type(module).__name__ in kinds]

    def recompute_activations(self) -> None:
        """transformers' own switch works only in training mode, which would turn dropout on."""
        for layer in self.layers():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability and entropy at each of the batch's sampled tokens."""
        if isinstance(batch.inputs, Packing):
            hidden = self.hidden(batch.inputs.tokens, batch.inputs.positions, self.within(batch.inputs))
        else:
            hidden = self._padded_hidden(batch.inputs)

        def score(rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
            return vocabulary.score(self.logits(rows), tokens, temperature)

        rows = hidden.index_select(0, batch.predictors).split(self._chunk_rows)
        chunks = list(zip(rows, batch.targets.split(self._chunk_rows), strict=True))
        # Each chunk's logits are dropped, and computed again in the backward pass. That starts with
        # the last chunk, so its logits can stay.
        scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        logprobs, entropy = zip(*scores, score(*chunks[-1]), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The tuned path: one row of tokens, with `attend` deciding what each of them sees."""
        out = self.hf.model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend
        )
        hidden: Tensor = out.last_hidden_state[0]
        return hidden

    def within(self, packing: Packing) -> Attend:
        packed = attention.packed
        if self.triton:
            from rlctl.engine.kernels import triton_attention

            packed = triton_attention.packed

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            rows = packing.key_rows
            return packed(query, key.index_select(0, rows), value.index_select(0, rows), packing, scale)

        return attend

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.separable_head:
            return hidden
        logits: Tensor = self.hf.get_output_embeddings()(hidden)
        config = self.hf.config.get_text_config()
        if factor := getattr(config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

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
    def probe_head(self) -> bool:
        """Find out whether `logits` gives what the model itself does. If not, its own logits are used."""
        if not self.tuned:
            tokens = torch.arange(1, 9, device=self.hf.device)[None]
            own = self.hf(input_ids=tokens, use_cache=False).logits[0].float()
            try:
                apart = self.logits(self._padded_hidden(Padded(tokens, torch.ones_like(tokens)))).float()
                self.separable_head = own.shape == apart.shape and torch.allclose(own, apart, 1e-2, 1e-4)
            except (AttributeError, IndexError):  # it has no output layer, or does not call it
                self.separable_head = False
        return self.separable_head
