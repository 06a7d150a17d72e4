"""What vLLM mixes into each of its workers."""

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
        """Layers may hold weights in a kernel's own layout, which the layerwise reload undoes and redoes."""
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


def _for_each_guess(
    values: Tensor, ends: Tensor, _: int, replace_from: int = 0, replace_to: int = 0
) -> Tensor:
    """A request's value, once for each token that was guessed for it."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    return torch.where(values == replace_from, replace_to, values).repeat_interleave(counts)


def _set_up_anew(method: Any, *arguments: Any, **named: Any) -> None:
    method.moe_kernel = None
    _set_up(method, *arguments, **named)


if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
    from vllm.model_executor.layers import fused_moe  # type: ignore[import-not-found]
    from vllm.v1.sample import rejection_sampler  # type: ignore[import-not-found]

    # vLLM 0.33's own writes only integers on a CPU, so guesses would be checked at a temperature that is
    # uninitialised memory (vllm-project/vllm#55005).
    rejection_sampler.expand_batch_to_tokens = _for_each_guess
    # It also packs experts for its CPU kernel only the first time, and would misread any new weights.
    _set_up = fused_moe.UnquantizedFusedMoEMethod._setup_kernel
    fused_moe.UnquantizedFusedMoEMethod._setup_kernel = _set_up_anew
