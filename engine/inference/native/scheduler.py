"""Decides which sequences run next. It touches no tensor.

A sequence takes pages as it grows, and the sequences of a group share the full pages of their prompt. When no
page is free, the newest sequence is preempted: it gives up its pages, and is recomputed when enough are free.
The oldest sequence is never preempted, so every completion ends.

Between two turns, an episode's pages stay in a prefix cache. They are evicted before a running sequence is
preempted, but for a new sequence only if nothing else can run. An agent can have several conversations going.
A finished turn that another call of its episode has passed over is displaced: it stays only while no
sequence needs its pages.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import count, groupby, islice

from rlctl.engine.common.trajectory import Key, Request
from rlctl.engine.inference.native.page_allocator import PageAllocator
from rlctl.engine.inference.native.sequence import Launch, Sequence, SharedPrefix


class Scheduler:
    def __init__(self, pages: PageAllocator, batch_size: int, prefill_tokens: int) -> None:
        """There must be enough pages for any one sequence."""
        self._pages, self._batch_size, self._prefill_tokens = pages, batch_size, prefill_tokens
        self._waiting: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}
        self._prefix_cache: dict[Key, Sequence] = {}
        """The latest finished turn of each episode that is between two turns."""
        self._displaced: dict[Key, list[Sequence]] = {}
        self._cache_hits: dict[int, Sequence] = {}
        """Next turns that have taken their pages from the prefix cache, and wait to run."""
        self._group_numbers = count()

    @property
    def running(self) -> Collection[Sequence]:
        return self._running.values()

    @property
    def unfinished(self) -> list[Sequence]:
        """Every sequence, in the order of arrival."""
        return [seq for _, seq in sorted((self._running | self._cache_hits | self._waiting).items())]

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running) + len(self._cache_hits)

    def __contains__(self, seq: Sequence) -> bool:
        return seq in (self._running.get(seq.id), self._waiting.get(seq.id))

    def add(self, requests: Mapping[int, Request]) -> None:
        for id, request in requests.items():
            seq = Sequence(id, request, request.uniforms)
            if request.resumed:  # like a preempted sequence, it is recomputed and shares its group's prompt
                seq.tokens, seq.launched = [*request.resumed], len(request.resumed)
            elif previous := self._take_longest_prefix(request):
                seq.pages, previous.pages = previous.pages, []
                seq.cached, seq.prefix = previous.last_read_position, previous.prefix
            queue = self._cache_hits if seq.cached else self._waiting
            queue[id] = seq

    def _take_longest_prefix(self, request: Request) -> Sequence | None:
        """Remove the finished turn that has the most of a request's prompt from the prefix cache."""
        episode = request.key.episode
        self._displace(episode)
        turns = self._displaced.pop(episode, [])
        prefixes = (turn for turn in turns if turn.is_prefix_of(request.prompt))
        longest = max(prefixes, key=lambda turn: turn.last_read_position, default=None)
        if others := [turn for turn in turns if turn is not longest]:
            self._displaced[episode] = others
        return longest

    def _displace(self, episode: Key) -> None:
        if turn := self._prefix_cache.pop(episode, None):
            self._displaced.setdefault(episode, []).append(turn)

    def _evict_displaced(self) -> bool:
        """Free the pages of the oldest displaced turn. Return whether there was such a turn."""
        for episode, turns in self._displaced.items():
            self._pages.free(turns.pop(0))
            if not turns:
                del self._displaced[episode]
            return True
        return False

    def remove(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._waiting.pop(id, None)
            if seq := self._running.pop(id, None) or self._cache_hits.pop(id, None):
                self._pages.free(seq)

    def cache_prefix(self, seq: Sequence) -> None:
        """Keep a finished turn's pages for the next turn. Its last token is not in the KV cache."""
        if self._running.pop(seq.id, None):
            self._pages.truncate(seq, seq.last_read_position)
            self._displace(seq.request.key.episode)
            self._prefix_cache[seq.request.key.episode] = seq

    def evict(self, episodes: Iterable[Key]) -> None:
        for episode in episodes:
            self._displace(episode)
            for turn in self._displaced.pop(episode, []):
                self._pages.free(turn)

    def _preempt(self, seq: Sequence) -> None:
        self.remove([seq.id])
        self._waiting = {seq.id: seq} | self._waiting

    def _reclaim(self) -> bool:
        """Free the pages of one turn that is not running. Return whether there was such a turn."""
        if self._evict_displaced():
            return True
        if self._prefix_cache:
            self.evict([next(iter(self._prefix_cache))])
        elif self._cache_hits:
            self._preempt(next(reversed(self._cache_hits.values())))
        else:
            return False
        return True

    def schedule_extend(self) -> list[Sequence]:
        """Start next turns whose prompts are cached but for their ends. These go before new sequences."""
        seqs: list[Sequence] = []
        tokens = 0
        while self._cache_hits and len(self._running) < self._batch_size:
            seq = next(iter(self._cache_hits.values()))
            suffix_len = seq.length - seq.cached
            if seqs and tokens + suffix_len > self._prefill_tokens:
                break
            if not self._pages.grow(seq, seq.length):
                if self._running and not self._displaced:
                    break
                self._reclaim()
                continue
            tokens += suffix_len
            self._running[seq.id] = self._cache_hits.pop(seq.id)
            seqs.append(seq)
        return seqs

    def schedule_prefill(self) -> list[list[Sequence]]:
        """Start waiting sequences. Neighbors with the same prompt form a group, as far as they fit."""
        if self._cache_hits:
            return []
        groups: list[list[Sequence]] = []
        tokens = 0
        for prompt, neighbors in groupby(self._waiting.values(), key=lambda seq: seq.request.prompt):
            group = list(islice(neighbors, self._batch_size))
            while len(group) > 1 and sum(seq.launched for seq in group) > self._prefill_tokens:
                group.pop()
            while group and not self._fits(group):
                if self._displaced and len(self._running) + len(group) <= self._batch_size:
                    self._evict_displaced()
                elif self._running:
                    group = []
                elif not self._reclaim():
                    group.pop()
            tokens += len(prompt) + sum(seq.launched for seq in group)
            if not group or (groups and tokens > self._prefill_tokens):
                break
            self._pages.allocate(group)
            self._running |= {seq.id: seq for seq in group}
            groups.append(group)
        for group in groups:
            prefix = SharedPrefix(next(self._group_numbers), len(group[0].request.prompt))
            for seq in group:
                seq.prefix = prefix
                del self._waiting[seq.id]
        return groups

    def _fits(self, group: list[Sequence]) -> bool:
        """Each sequence needs a spare page, so that admitting one does not preempt another at once."""
        running = len(self._running) + len(group)
        return running <= self._batch_size and self._pages.fits(group, spare=running if running > 1 else 0)

    def schedule_decode(self, largest: Launch) -> tuple[list[Sequence], Launch]:
        """Return the sequences to decode, by group, and their launch. Pages are allocated for the launch.

        There is nothing to decode while every sequence may have reached its limit in an unread launch.
        """
        seqs = list(self._running.values())
        remaining = max((seq.request.max_tokens - seq.launched for seq in seqs), default=0)
        if remaining <= 0:
            return [], largest
        launch = largest._replace(steps=min(largest.steps, remaining))
        for seq in seqs:
            self._pages.slide(seq, seq.last_read_position)
        for seq in seqs:
            while seq.id in self._running and not self._pages.grow(seq, seq.cached_after(launch)):
                if not self._reclaim():
                    self._preempt(next(reversed(self._running.values())))
        return sorted(self._running.values(), key=lambda seq: seq.prefix.group), launch
