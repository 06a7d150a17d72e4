"""Decides which pages of the cache a sequence holds. It touches no tensor.

Layers that keep the same tokens share a pool of pages and a page table. There are three kinds of pool: full
attention keeps every token, a sliding window frees the pages behind it, and Gated DeltaNet keeps a single
page for each sequence, which holds its state. Pages are numbered from 1 in each pool.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rlctl.engine.inference.native.sequence import Sequence
from rlctl.engine.kernels.attention import PAGE_SIZE, first_page, pages_for


class PoolKind(NamedTuple):
    window: int | None = None
    is_state: bool = False

    def entries(self, length: int) -> int:
        """Return the length of the page table of a sequence that has `length` tokens in the cache."""
        return 1 if self.is_state else pages_for(length)

    def held(self, length: int) -> range:
        """Return the entries of that page table that the next token reads."""
        return range(first_page(length, self.window), self.entries(length))

    def shared(self, prompt_len: int) -> int:
        """Return how many entries the sequences of a group can share, which are the prompt's full pages."""
        return 0 if self.is_state else prompt_len // PAGE_SIZE

    def most_held(self, length: int) -> int:
        """Return the most pages that a sequence holds while it is decoded up to `length` tokens."""
        if self.is_state:
            return 1
        # A window can straddle one more page than it fills, and decoding runs ahead into another.
        return min(pages_for(length), pages_for(self.window) + 2 if self.window else length) + 1


def size_pools(
    page_bytes: Mapping[PoolKind, int], budget: int, sequences: int, longest: int, typical_length: int
) -> dict[PoolKind, int]:
    """Divide `budget` bytes among the pools, for at most `sequences` sequences of at most `longest` tokens.

    If not all of those fit, the pools are sized to fill up together with sequences of `typical_length`.
    Each pool can always hold the longest sequence whole, as a long turn of an episode may need that.
    """
    typical = {kind: kind.most_held(typical_length) for kind in page_bytes}
    useful = {kind: sequences * kind.most_held(longest) for kind in page_bytes}
    sizes: dict[PoolKind, int] = {}
    # The pools that can use the least go first, and leave the rest of their share to the others.
    for kind in sorted(page_bytes, key=lambda kind: useful[kind] / typical[kind]):
        typical_bytes = sum(typical[other] * page_bytes[other] for other in page_bytes if other not in sizes)
        sizes[kind] = max(kind.entries(longest), min(useful[kind], budget * typical[kind] // typical_bytes))
        budget -= sizes[kind] * page_bytes[kind]
    return {kind: sizes[kind] for kind in page_bytes}


class _Pool:
    def __init__(self, kind: PoolKind, size: int) -> None:
        self.kind = kind
        self.free = list(range(size, 0, -1))
        self.ref_counts: Counter[int] = Counter()

    def take(self) -> int:
        page = self.free.pop()
        self.ref_counts[page] = 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self.ref_counts[page] -= 1
            if not self.ref_counts[page]:
                self.free.append(page)


class PageAllocator:
    def __init__(self, sizes: Mapping[PoolKind, int]) -> None:
        self._pools = [_Pool(kind, size) for kind, size in sizes.items()]

    def fits(self, group: list[Sequence], spare: int) -> bool:
        """Return whether a group can be prefilled, and leave `spare` pages in each pool that grows."""
        for pool in self._pools:
            shared = pool.kind.shared(len(group[0].request.prompt))
            held = [pool.kind.held(seq.length) for seq in group]
            needed = max(0, shared - min(entries.start for entries in held))
            needed += sum(entries.stop - max(entries.start, shared) for entries in held)
            if needed + (0 if pool.kind.is_state else spare) > len(pool.free):
                return False
        return True

    def allocate(self, group: list[Sequence]) -> None:
        """Give page tables to the sequences of a group, which must fit."""
        for pool in self._pools:
            shared = pool.kind.shared(len(group[0].request.prompt))
            prompt_pages: dict[int, int] = {}
            for seq in group:
                held = pool.kind.held(seq.length)
                table = [0] * held.start
                for entry in held:
                    if entry in prompt_pages:
                        pool.ref_counts[prompt_pages[entry]] += 1
                    table.append(prompt_pages.get(entry) or pool.take())
                    if entry < shared:
                        prompt_pages[entry] = table[-1]
                seq.pages.append(table)

    def grow(self, seq: Sequence, length: int) -> bool:
        """Give a sequence the pages for `length` tokens if every pool has them, and return whether it did."""
        tables = list(zip(self._pools, seq.pages, strict=True))
        if any(pool.kind.entries(length) - len(table) > len(pool.free) for pool, table in tables):
            return False
        for pool, table in tables:
            while len(table) < pool.kind.entries(length):
                table.append(pool.take())
        return True

    def slide(self, seq: Sequence, position: int) -> None:
        """Free the pages behind the sliding window of the token at `position`."""
        for pool, table in zip(self._pools, seq.pages, strict=True):
            entry = first_page(position, pool.kind.window) - 1
            while entry >= 0 and table[entry]:
                pool.release([table[entry]])
                table[entry] = 0
                entry -= 1

    def truncate(self, seq: Sequence, length: int) -> None:
        """Keep only the pages that the token after the first `length` reads."""
        self.slide(seq, length)
        for pool, table in zip(self._pools, seq.pages, strict=True):
            pool.release(table[pool.kind.entries(length) :])
            del table[pool.kind.entries(length) :]

    def free(self, seq: Sequence) -> None:
        for pool, table in zip(self._pools, seq.pages, strict=False):  # a waiting sequence has no tables
            pool.release(table)
        seq.pages = []
