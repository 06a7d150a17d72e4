"""Which pages a sequence holds under full attention, a sliding window and a recurrent state."""

import random
from dataclasses import replace

import pytest

from rlctl.config.schema.sampling import Sampling
from rlctl.engine.common.trajectory import Key, Request
from rlctl.engine.inference.native.page_allocator import PageAllocator, PoolKind, size_pools
from rlctl.engine.inference.native.scheduler import Scheduler
from rlctl.engine.inference.native.sequence import Launch

FULL, WINDOW, STATE = PoolKind(), PoolKind(window=100), PoolKind(is_state=True)


def group_of(prompt_len, samples, max_tokens, first_id=0):
    keys = (Key(1, "train", 1, prompt=first_id, sample=sample) for sample in range(samples))
    requests = (Request(key, [first_id] * prompt_len, max_tokens, Sampling()) for key in keys)
    return dict(enumerate(requests, first_id))


def advance(seqs, steps):
    for seq in seqs:
        seq.launched = min(seq.launched + steps, seq.request.max_tokens)
        seq.tokens = [0] * seq.launched


def test_a_sliding_window_decodes_a_thousand_tokens_in_three_pages():
    scheduler = Scheduler(PageAllocator({WINDOW: 3}), batch_size=1, prefill_tokens=1000)
    scheduler.add(group_of(500, 1, max_tokens=1000))
    ((seq,),) = scheduler.schedule_prefill()
    advance([seq], 1)
    for _ in range(999):
        assert scheduler.schedule_decode(Launch(1)) == ([seq], Launch(1))
        advance([seq], 1)
    assert [entry for entry, page in enumerate(seq.pages[0]) if page] == [21, 22, 23]  # keys 1399 to 1498


def test_a_group_shares_its_prompts_full_pages_within_the_window_and_no_state():
    scheduler = Scheduler(PageAllocator({FULL: 99, WINDOW: 99, STATE: 2}), batch_size=2, prefill_tokens=1000)
    scheduler.add(group_of(200, 2, max_tokens=5))
    ((first, second),) = scheduler.schedule_prefill()
    assert first.pages == [[1, 2, 3, 4], [0, 1, 2, 3], [1]]
    assert second.pages == [[1, 2, 3, 5], [0, 1, 2, 4], [2]]


@pytest.mark.parametrize("seed", range(10))
def test_under_pressure_every_sequence_ends_writes_only_its_own_pages_and_gives_them_back(seed):
    rng, sizes = random.Random(seed), {FULL: 12, WINDOW: 9, STATE: 3}
    pages = PageAllocator(sizes)
    scheduler = Scheduler(pages, batch_size=5, prefill_tokens=300)
    for first_id in range(0, 20, 4):
        scheduler.add(group_of(rng.randint(1, 200), rng.randint(1, 4), rng.randint(1, 300), first_id))
    while scheduler:
        seqs, steps = [seq for group in scheduler.schedule_prefill() for seq in group], 1
        if not seqs:
            seqs, (steps, _) = scheduler.schedule_decode(Launch(8))
        advance(seqs, steps)
        for pool, kind in enumerate(sizes):
            written = [seq.pages[pool][-1] for seq in seqs if kind.is_state or len(seq.tokens) > 1]
            assert len(set(written)) == len(written) and all(written)
        for seq in seqs:
            assert all(seq.pages[1][max(0, seq.length - 100) // 64 :])
        scheduler.remove([seq.id for seq in seqs if seq.launched == seq.request.max_tokens])
    assert [sorted(pool.free) for pool in pages._pools] == [list(range(1, n + 1)) for n in sizes.values()]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (10**9, [170, 50, 10]),  # 10 sequences, each with 17 pages, 5 pages and a state
        (0, [16, 16, 1]),
        (4 * (9 * 1 + 5 * 10 + 100), [36, 20, 4]),  # 4 typical sequences
        (10 * (5 * 10 + 100) + 120, [120, 50, 10]),
    ],
)
def test_the_pools_share_a_budget_by_what_a_sequence_needs(budget, expected):
    sizes = size_pools(
        {FULL: 1, WINDOW: 10, STATE: 100}, budget, sequences=10, longest=1024, typical_length=512
    )
    assert list(sizes.values()) == expected


def test_a_turn_that_its_episode_passed_over_gives_its_pages_to_a_new_sequence_while_others_run():
    scheduler = Scheduler(PageAllocator({STATE: 2}), batch_size=5, prefill_tokens=1000)
    scheduler.add(group_of(10, 1, max_tokens=5) | group_of(10, 1, max_tokens=5, first_id=1))
    (finished,), (running,) = scheduler.schedule_prefill()
    advance([finished], 5)
    scheduler.cache_prefix(finished)
    scheduler.add({2: replace(finished.request, prompt=[7] * 20)})
    ((rewritten,),) = scheduler.schedule_prefill()
    assert list(scheduler.running) == [running, rewritten]
