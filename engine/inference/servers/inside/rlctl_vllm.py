"""The worker extension that vLLM mixes into each of its workers, and two fixes for vLLM on a CPU."""

import os
from typing import Any

import torch
from rlctl_weights import load  # type: ignore[import-not-found]
from torch import Tensor
from vllm.config import set_current_vllm_config  # type: ignore[import-not-found]
from vllm.model_executor.model_loader import reload  # type: ignore[import-not-found]


class Extension:
    model_runner: Any
    vllm_config: Any

    def rlctl_weights(self, verb: str, path: str = "") -> None:
        """Begin a weight update (`open`), load a bucket (`take`), or end the update (`close`). Layers may
        hold weights in a kernel's own layout, which the layerwise reload undoes and redoes."""
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            if verb == "open":
                reload.initialize_layerwise_reload(model)
            elif verb == "take":
                load(model, path)
            else:
                reload.finalize_layerwise_reload(model, self.vllm_config.model_config)
                # vllm-ascend keeps values that it derived from the weights.
                getattr(self, "_refresh_after_weight_update", lambda: None)()


def _expand_to_draft_tokens(
    values: Tensor, ends: Tensor, _: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """Repeat each request's value once for each of the request's draft tokens."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    return torch.where(values == replace_from, replace_to, values).repeat_interleave(counts)


def _rebuild_moe_kernel(method: Any, *arguments: Any, **named: Any) -> None:
    method.moe_kernel = None
    _original_setup_kernel(method, *arguments, **named)


if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
    from vllm.model_executor.layers import fused_moe  # type: ignore[import-not-found]
    from vllm.v1.sample import rejection_sampler  # type: ignore[import-not-found]

    # On a CPU, vLLM 0.33's function writes only integers, so draft tokens would be verified at a temperature
    # that is uninitialized memory (vllm-project/vllm#55005).
    rejection_sampler.expand_batch_to_tokens = _expand_to_draft_tokens
    # vLLM also packs experts for its CPU kernel only the first time, and would misread any new weights.
    _original_setup_kernel = fused_moe.UnquantizedFusedMoEMethod._setup_kernel
    fused_moe.UnquantizedFusedMoEMethod._setup_kernel = _rebuild_moe_kernel
