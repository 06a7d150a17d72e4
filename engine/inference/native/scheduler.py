"""Which replies are written next, and which pages of the cache are theirs. It touches no tensor.

A reply takes pages as it grows. When none is left, the newest reply gives up its own and waits, and its keys
and values are computed again when there is room. The oldest always goes on, so every reply ends.

Between two turns an episode is parked, with its pages. Those are taken first for a reply that grows,
but a new one gets them only if nothing else could run.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice

from rlctl.engine.common.trajectory import Floats, Key, Request
from rlctl.engine.kernels.attention import PAGE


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
    cached: int = 0
    """The tokens of its prompt that its last turn left in its pages."""
    prefilled: int = 0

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
        self._parked: dict[Key, Draft] = {}
        self._returning: dict[int, Draft] = {}
        """Next turns, which have their episodes' pages and wait to run."""

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running) + len(self._returning)

    def __contains__(self, draft: Draft) -> bool:
        return draft in (self._running.get(draft.id), self._waiting.get(draft.id))

    def add(self, requests: Mapping[int, Request]) -> None:
        for id, request in requests.items():
            draft = Draft(id, request, request.key.uniforms(request.max_tokens))
            last = self._parked.get(request.key.episode)
            stored = last.request.prompt + last.tokens[:-1] if last else []
            if last and request.prompt[:-1][: len(stored)] == stored:
                draft.pages, draft.cached, last.pages = last.pages, len(stored), []
            self.forget([request.key.episode])
            (self._returning if draft.cached else self._waiting)[id] = draft

    def remove(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._waiting.pop(id, None)
            if draft := self._running.pop(id, None) or self._returning.pop(id, None):
                self._shrink(draft)

    def park(self, draft: Draft) -> None:
        """In place of removing a draft that has ended. Its last token's key was never stored."""
        if self._running.pop(draft.id, None):
            self._shrink(draft, pages_for(len(draft.request.prompt) + len(draft.tokens) - 1))
            self.forget([draft.request.key.episode])
            self._parked[draft.request.key.episode] = draft

    def forget(self, episodes: Iterable[Key]) -> None:
        for episode in episodes:
            if draft := self._parked.pop(episode, None):
                self._shrink(draft)

    def _shrink(self, draft: Draft, pages: int = 0) -> None:
        draft.pages, given_up = draft.pages[:pages], draft.pages[pages:]
        self._users.subtract(given_up)
        self._free += [page for page in given_up if not self._users[page]]

    def _grow(self, draft: Draft) -> None:
        draft.pages.append(self._free.pop())
        self._users[draft.pages[-1]] = 1

    def _reclaim(self) -> bool:
        """Take the pages of an episode that is not running. Returns whether there was any."""
        if self._parked:
            self.forget([next(iter(self._parked))])
        elif self._returning:
            self._shrink(draft := self._returning.popitem()[1])
            self._waiting = {draft.id: draft} | self._waiting
        else:
            return False
        return True

    def resume(self) -> list[Draft]:
        """Next turns, of whose prompts only the end is to be computed. They go before new replies."""
        drafts, tokens = list[Draft](), 0
        while self._returning and len(self._running) < self._batch_size:
            draft = next(iter(self._returning.values()))
            if (needed := pages_for(draft.length) - len(draft.pages)) > len(self._free):
                if self._running:
                    break
                self._reclaim()
                continue
            if drafts and tokens + draft.length - draft.cached > self._prefill_tokens:
                break
            for _ in range(needed):
                self._grow(draft)
            self._running[draft.id] = self._returning.pop(draft.id)
            drafts, tokens = [*drafts, draft], tokens + draft.length - draft.cached
        return drafts

    def admit(self) -> list[list[Draft]]:
        """Groups to prefill. Neighbours with one prompt go together, unless that is too much."""
        if self._returning:
            return []
        groups: list[list[Draft]] = []
        tokens = 0
        for prompt, neighbours in groupby(self._waiting.values(), key=lambda draft: draft.request.prompt):
            members, shared = list(islice(neighbours, self._batch_size)), len(prompt) // PAGE
            while len(members) > 1 and sum(draft.launched for draft in members) > self._prefill_tokens:
                members.pop()
            while members and not self._has_room(members, shared):
                members = [] if self._running else members if self._reclaim() else members[:-1]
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
                    self._grow(draft)
                elif not self._reclaim():
                    newest = next(reversed(self._running.values()))
                    self.remove([newest.id])
                    self._waiting = {newest.id: newest} | self._waiting
        return [draft for draft in drafts if draft.id in self._running], count
