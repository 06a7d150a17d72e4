"""Which replies are written next, and which pages of the cache are theirs. It touches no tensor.

A reply takes pages as it grows. When none is left, the newest reply gives up its own and waits, and its keys
and values are computed again when there is room. The oldest always goes on, so every reply ends.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice

from rlctl.engine.kernels.attention import PAGE
from rlctl.engine.trajectory import Floats, Request


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Draft:
    """A reply that is being written."""

    id: int
    request: Request
    uniforms: Floats
    pages: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    launched: int = 0
    """Its tokens so far, with those that the device has been told to write."""

    @property
    def length(self) -> int:
        return len(self.request.prompt) + self.launched


class Scheduler:
    def __init__(self, pages: int, batch_size: int, prefill_tokens: int) -> None:
        """Pages are numbered from 1, and must suffice for any one reply."""
        self._batch_size, self._prefill_tokens = batch_size, prefill_tokens
        self._free = list(range(pages, 0, -1))
        self._users: Counter[int] = Counter()
        self._waiting: dict[int, Draft] = {}
        self._running: dict[int, Draft] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def __contains__(self, draft: Draft) -> bool:
        return draft in (self._running.get(draft.id), self._waiting.get(draft.id))

    def add(self, requests: Mapping[int, Request]) -> None:
        for id, request in requests.items():
            self._waiting[id] = Draft(id, request, request.key.uniforms(request.max_tokens))

    def remove(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._waiting.pop(id, None)
            if draft := self._running.pop(id, None):
                self._users.subtract(draft.pages)
                self._free += [page for page in draft.pages if not self._users[page]]
                draft.pages = []

    def admit(self) -> list[list[Draft]]:
        """Groups to prefill. Neighbours with one prompt go together, unless that is too much."""
        groups: list[list[Draft]] = []
        tokens = 0
        for prompt, neighbours in groupby(self._waiting.values(), key=lambda draft: draft.request.prompt):
            members, shared = list(islice(neighbours, self._batch_size)), len(prompt) // PAGE
            while len(members) > 1 and sum(draft.launched for draft in members) > self._prefill_tokens:
                members.pop()
            while members and not self._has_room(members, shared):
                members = [] if self._running else members[:-1]
            tokens += len(prompt) + sum(draft.launched for draft in members)
            if not members or (groups and tokens > self._prefill_tokens):
                break
            prefix = [self._free.pop() for _ in range(shared)]
            for draft in members:
                draft.pages = prefix + [self._free.pop() for _ in range(pages_for(draft.length) - shared)]
                self._users.update(draft.pages)
                self._running[draft.id] = draft
            groups.append(members)
        for group in groups:
            for draft in group:
                del self._waiting[draft.id]
        return groups

    def _has_room(self, members: list[Draft], shared: int) -> bool:
        """A page is left over for each reply, so that admitting one does not evict another at once."""
        replies = len(self._running) + len(members)
        needed = shared + sum(pages_for(draft.length) - shared for draft in members)
        return replies <= self._batch_size and needed + replies * (replies > 1) <= len(self._free)

    def advance(self, most: int) -> tuple[list[Draft], int]:
        """The replies to decode, and for how many tokens. They have the pages for those."""
        drafts = [draft for draft in self._running.values() if draft.launched < draft.request.max_tokens]
        count = min([most, *(draft.request.max_tokens - draft.launched for draft in drafts)])
        for draft in drafts:
            # A token's key is stored when it is read, so the last one's never is.
            while draft.id in self._running and len(draft.pages) < pages_for(draft.length + count - 1):
                if self._free:
                    draft.pages.append(self._free.pop())
                    self._users[draft.pages[-1]] = 1
                else:
                    newest = next(reversed(self._running.values()))
                    self.remove([newest.id])
                    self._waiting = {newest.id: newest} | self._waiting
        return [draft for draft in drafts if draft.id in self._running], count
