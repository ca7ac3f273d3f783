"""The adaptive policy against LRU, on synthetic workloads through the real index."""

import itertools
import random

import pytest

from kvloom.cli.simulate.optimum import optimum_hit_rate
from kvloom.cli.simulate.replay import Memory, header, prefix_hit_rate, serve
from kvloom.cli.simulate.trace import Chains, Request, Trace
from kvloom.store import adaptive

from support import CHUNK, ENTRY, hit, prompt

HALF_A_POINT = 0.005
LOOP = 60  # prompts


def document(name, chunks=4):
    return [(name, n) for n in range(chunks)]


def recency(dice):
    """The younger a prompt, the likelier it is asked again."""
    seen = []
    for new in itertools.count():
        back = int(dice.expovariate(1 / 30))
        seen.append(seen.pop(-1 - back) if dice.random() < 0.6 and back < len(seen) else new)
        yield document(seen[-1])


def shifting(dice):
    return (document((n // 300, dice.randrange(40))) for n in itertools.count())


def loop(dice):
    return (document(n % LOOP) for n in itertools.count())


def scans(dice):
    return (document(dice.randrange(30) if n % 200 < 100 else -n) for n in itertools.count())


def zipf(dice):
    weights = list(itertools.accumulate(1 / rank**0.9 for rank in range(1, 2001)))
    while True:
        (name,) = dice.choices(range(2000), cum_weights=weights)
        yield document(name, 1 + name % 7)


def chats(dice, turns=4):
    """Each has the same number of turns, so the most used keys are those that never come back."""
    names, active = itertools.count(), []
    while True:
        active += [(next(names), 1) for _ in range(40 - len(active))]
        name, turn = active.pop(dice.randrange(len(active)))
        active += [(name, turn + 1)] * (turn < turns)
        yield ["system", *document(name, 2 * turn)]


def twice(dice):
    return (document(n // 2 - n % 2 * dice.randrange(40)) for n in itertools.count())


def turncoat(dice):
    """Whenever it has taught that a new prompt is never asked again, it asks all the recent ones again."""
    for round_ in itertools.count():
        once = [document((round_, n)) for n in range(150)]
        for asked in once:
            yield from (asked, document(dice.randrange(8)))
        yield from reversed(once[-45:])


def changing(dice):
    yield from itertools.islice(zipf(dice), 750)
    yield from (["later", *ids] for ids in twice(dice))


WORKLOADS = [recency, shifting, loop, scans, zipf, chats, twice, turncoat, changing]


def trace_of(workload, requests=1500, seed=0):
    chains = map(Chains(), itertools.islice(workload(random.Random(seed)), requests))
    return Trace("synthetic", [Request(len(keys), keys, [1] * len(keys)) for keys in chains], 1)


def gain(trace, capacity):
    return prefix_hit_rate(trace, capacity, "adaptive") - prefix_hit_rate(trace, capacity, "lru")


def worst_lag(trace, capacity):
    """Behind LRU, as a share of the keys requested so far, at any point of the trace."""
    ours, lru, lead, keys, worst = Memory(capacity, "adaptive"), Memory(capacity, "lru"), 0, 0, 0
    for request in trace.requests:
        lead, keys = lead + serve(ours, request) - serve(lru, request), keys + request.tokens
        worst = max(worst, -lead / keys)
    return worst


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("capacity", [3, 50, 200, 10**9])
def test_it_never_trails_lru_by_half_a_point_however_short_the_trace(workload, capacity):
    assert worst_lag(trace_of(workload), capacity) <= HALF_A_POINT


def test_with_unlimited_credit_it_would(monkeypatch):
    monkeypatch.setattr(adaptive, "ALLOWANCE", 1000)
    assert worst_lag(trace_of(turncoat), 200) > HALF_A_POINT


@pytest.mark.parametrize(("workload", "capacity", "least"), [(loop, 200, 0.4), (zipf, 200, 0.04), (scans, 130, 0.03)])
def test_it_beats_lru_where_recency_misleads_and_stays_below_the_optimum(workload, capacity, least):
    trace = trace_of(workload, 3000)
    assert gain(trace, capacity) > least
    assert prefix_hit_rate(trace, capacity, "adaptive") <= optimum_hit_rate(trace, capacity)


@pytest.mark.parametrize("workload", [loop, zipf, chats])
def test_it_is_lru_for_a_client_that_reports_no_requests(workload):
    ours, lru = Memory(100, "adaptive"), Memory(100, "lru")
    for request in trace_of(workload).requests:
        for memory in (ours, lru):
            memory.store(request.keys, map(header, request.keys, request.sizes))
        assert ours.index.entries.keys() == lru.index.entries.keys()


def serve_as_an_engine_does(memory, request, dice):
    """A lookup, loads and partial saves, with each entry drafted before it is published."""
    index, keys = memory.index, request.keys
    found = memory.leading(keys)

    def touch(chain):
        for _ in range(dice.randrange(3)):
            index.touch(chain)
            index.touch([b"a tail that is not stored"])

    touch(keys)
    index.record_request(keys, found)
    index.pin(keys)
    for at in range(found, len(keys)):
        touch(keys[:at])
        if claim := index.claim(entry := header(keys[at], 1), (1 << entry.parts) - 1):
            index.settle(*claim, commit=True)
    index.unpin(keys)
    touch(keys)
    index.touch(keys)


@pytest.mark.parametrize("workload", [zipf, chats, turncoat])
def test_the_number_of_touches_changes_nothing(workload):
    once, often, lru, dice = Memory(100, "adaptive"), Memory(100, "adaptive"), Memory(100, "lru"), random.Random(1)
    for request in trace_of(workload).requests:
        serve(once, request)
        serve(lru, request)
        serve_as_an_engine_does(often, request, dice)
        assert once.index.entries.keys() == often.index.entries.keys()
    assert once.index.entries.keys() != lru.index.entries.keys()


@pytest.mark.parametrize("stored", [slice(None), slice(None, None, 2)], ids=["whole", "with gaps"])
@pytest.mark.parametrize("shown", [slice(None), slice(-1)], ids=["prompt", "prompt and answer"])
def test_no_tail_is_left_without_its_head(stored, shown):
    memory, parents = Memory(60, "adaptive"), {}
    for request in trace_of(chats).requests:
        keys = request.keys[stored]
        parents |= {key: parent for parent, key in itertools.pairwise(keys)}
        memory.index.record_request(request.keys[shown], 0)
        memory.store(keys, (header(key, 1) for key in keys))
        assert all(parents.get(key, key) in memory.index.entries for key in memory.index.entries)


@pytest.mark.parametrize("blend", [False, True])
def test_a_daemon_learns_from_its_clients_requests_unless_they_blend(open_cache, engine, blend):
    cache, hits = open_cache(memory=80 * ENTRY, blend=blend), 0
    for number in range(1000):  # LRU never hits on a loop that does not fit
        hits += hit(cache, asked := prompt(4 * CHUNK, seed=number % 25))
        cache.store(asked, engine.pages, engine.blocks)
    assert hits == 0 if blend else hits > 1000 * CHUNK
