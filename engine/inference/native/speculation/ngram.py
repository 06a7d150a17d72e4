"""Drafts the token that last followed the same n-gram, in the prompt or in any completion of the group.

The n-grams are in one hash table on the device, so a lookup takes the same time at any length, and needs no
help from the host. A later n-gram overwrites an earlier one in its slot, so nothing is ever freed.
"""

from collections import deque
from collections.abc import Callable, Collection

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlctl.engine.common.trajectory import keyed_bits
from rlctl.engine.devices import Device, upload
from rlctl.engine.inference.native.decode_rows import CONTEXT, NO_TOKEN, DecodeRows
from rlctl.engine.inference.native.sequence import Sequence
from rlctl.engine.inference.native.speculation.drafter import Drafter, Prefill, VerifiedStep
from rlctl.engine.inference.native.speculation.step_cost import DRAFT_COUNTS, StepCost

_ORDERS = (1, 2, 4, CONTEXT)
_MAX_SLOT_BITS = 23  # 64 MiB
_TOKEN_LIMIT = 2**24
_RECENT_TOKENS = 256  # the hit rate is measured over about so many of the latest tokens, or over one launch


class NgramTable:
    """An entry is an n-gram's hash plus the next token, so subtracting another hash gives no valid token."""

    def __init__(self, device: Device, vocabulary: int, tokens: int) -> None:
        """The table is sized for the n-grams of about so many tokens."""
        self._device, self._vocabulary = device, vocabulary
        self._bits = min(_MAX_SLOT_BITS, (2 * len(_ORDERS) * tokens).bit_length())
        self._entries = torch.zeros(2**self._bits, dtype=torch.int64, device=device.torch)
        is_read = np.arange(CONTEXT)[::-1] < np.array(_ORDERS)[:, None]
        multipliers = keyed_bits(is_read.size, "n-grams").view(np.int64).reshape(is_read.shape)
        self._multipliers = upload(multipliers * is_read, device.torch)
        self._ranks = torch.arange(len(_ORDERS), device=device.torch) * _TOKEN_LIMIT

    def hashes(self, contexts: Tensor, groups: Tensor) -> Tensor:
        """Hash the n-grams that end each context. A group's hash keeps its n-grams apart from the others'."""
        return ((contexts[..., None, :] + 2) * self._multipliers).sum(-1) + groups[..., None]

    def _slots(self, hashes: Tensor) -> Tensor:
        return hashes >> (64 - self._bits)  # a negative index counts from the end

    def predict(self, hashes: Tensor) -> Tensor:
        """Return the token that followed the longest known n-gram, or `NO_TOKEN`."""
        tokens = self._entries[self._slots(hashes)] - hashes
        is_known = (tokens >= 0) & (tokens < self._vocabulary)
        return torch.where(is_known, tokens + self._ranks, NO_TOKEN).amax(-1).fmod(_TOKEN_LIMIT)

    def insert(self, hashes: Tensor, next_tokens: Tensor) -> None:
        with self._device.unordered_scatter():
            self._entries[self._slots(hashes)] = hashes + next_tokens[..., None]


class NgramDrafter(Drafter):
    def __init__(self, device: Device, table: NgramTable, drafts: int | StepCost) -> None:
        """`drafts` is their fixed number, or else the cost model that chooses the number for each launch."""
        self._device, self._table = device, table
        self._cost = drafts if isinstance(drafts, StepCost) else None
        self.most_drafts = drafts if isinstance(drafts, int) else max(DRAFT_COUNTS)
        self._unread: deque[Callable[[], list[Tensor]]] = deque()
        self._hits, self._tokens = 0.0, float(_RECENT_TOKENS)

    def drafts_for(self, seqs: Collection[Sequence]) -> int:
        if self._cost is None:
            return self.most_drafts
        while len(self._unread) > 1:  # the host has waited for all launches but the last
            hits, tokens = self._unread.popleft()()[0].tolist()
            decay = _RECENT_TOKENS / (_RECENT_TOKENS + tokens)
            self._hits, self._tokens = (self._hits + hits) * decay, (self._tokens + tokens) * decay
        return self._cost.best_drafts([seq.length for seq in seqs], self._hits / self._tokens)

    def after_prefill(self, prefill: Prefill) -> None:
        tokens, groups = prefill.packing.tokens, np.zeros(len(prefill.packing.tokens), np.int64)
        for item in prefill.sequences:
            groups[item.rows] = item.seq.group_hash
        contexts = F.pad(tokens, (CONTEXT, -1), value=NO_TOKEN).unfold(0, CONTEXT, 1)
        self._table.insert(self._table.hashes(contexts, upload(groups, self._device.torch)), tokens)

    def after_step(self, step: VerifiedStep) -> None:
        rows, width = step.inputs.tokens.shape
        if width == 1:
            return
        tokens, groups = step.rows.context(rows), step.rows.group_hashes[:rows]
        for _ in range(width - 1):
            draft = self._table.predict(self._table.hashes(tokens[:, -CONTEXT:], groups))
            tokens = torch.cat([tokens, draft[:, None]], 1)
        step.rows.set_drafts(tokens[:, CONTEXT:])

    def after_launch(self, rows: DecodeRows, count: int, most_tokens: int) -> None:
        """Learn the new tokens, and first count those that would have been drafted. That needs no drafts."""
        tokens = rows.tokens[:count, : CONTEXT + most_tokens]
        contexts, next_tokens = tokens[:, :-1].unfold(1, CONTEXT, 1), tokens[:, CONTEXT:]
        is_new = torch.arange(most_tokens, device=tokens.device) < rows.cursors[:count, None]
        hashes = self._table.hashes(contexts, rows.group_hashes[:count, None])
        if self._cost:
            is_hit = is_new & (self._table.predict(hashes) == next_tokens)
            self._unread.append(self._device.download([torch.stack([is_hit, is_new]).sum((1, 2))]))
        self._table.insert(hashes * is_new[..., None], next_tokens)
