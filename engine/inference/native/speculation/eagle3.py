"""Drafts with an EAGLE3 draft model, whose keys and values are one more layer of the KV cache."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlctl.engine.devices import upload
from rlctl.engine.inference.native.speculation.drafter import Drafter, Prefill, VerifiedStep
from rlctl.engine.kernels.vocabulary import sample
from rlctl.engine.models.eagle3 import Eagle3
from rlctl.engine.models.language_model import LanguageModel


class Eagle3Drafter(Drafter):
    def __init__(self, folder: Path, policy: LanguageModel, drafts: int) -> None:
        self._model, self.most_drafts = Eagle3(folder, policy), drafts
        self.read_layers, self.cached_layers = self._model.config.read_layers, (self._model.attention,)

    def _hidden(self, layer_inputs: list[Tensor]) -> Tensor:
        return self._model.project(torch.cat(layer_inputs, 1))

    def after_prefill(self, prefill: Prefill) -> None:
        """Fill the draft model's cache.

        A group shares the row of its prompt's last token, which is paired with the first sequence's next
        token. For the other sequences, that one key is wrong, which can only cost them drafts.
        """
        packing = prefill.packing
        following = np.zeros(len(packing.tokens), np.int64)
        for index, item in reversed(list(enumerate(prefill.sequences))):
            following[item.rows] = np.r_[item.rows[1:], len(following) + index]
        next_tokens = torch.cat([packing.tokens, prefill.sampled])[upload(following, packing.tokens.device)]
        self._model(self._hidden(prefill.layer_inputs), next_tokens, packing.positions, prefill.backend)

    def after_step(self, step: VerifiedStep) -> None:
        """Replace the draft model's keys with those from the policy's hidden states, and draft from there.

        A draft is drawn with the uniform that the policy will use, so two equal distributions always agree.
        """
        rows, width = step.inputs.tokens.shape
        positions = step.inputs.positions
        backend = step.layouts.backend(positions)
        hidden = self._model(self._hidden(step.layer_inputs), step.sampled, positions.flatten(), backend)
        if width == 1:
            return
        last_kept = (step.kept - 1).clamp(min=0) + torch.arange(0, rows * width, width, device=hidden.device)
        hidden, ahead = hidden[last_kept], step.rows.inputs(rows, width - 1)
        sampling = step.rows.sampling(rows, 1, truncates=step.truncates)
        drafts: list[Tensor] = []
        for index in range(width - 1):
            if drafts:
                positions = ahead.positions[:, index - 1, None].contiguous()
                hidden = self._model(hidden, drafts[-1], positions.flatten(), step.layouts.backend(positions))
            uniforms = ahead.uniforms[:, index].contiguous()
            drawn = sample(self._model.logits(hidden), sampling, uniforms).tokens
            drafts.append(drawn + self._model.d2t[drawn])
        step.rows.set_drafts(torch.stack(drafts, 1))
