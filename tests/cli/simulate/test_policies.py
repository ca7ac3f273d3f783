"""The adaptive policy against LRU, on synthetic workloads through the real index.

A workload is an endless generator of prompts, and a prompt is a list with an id for each chunk.
"""

import itertools
import random
from dataclasses import replace

import pytest

import kvloom
from kvloom.cli.simulate.blend_replay import blend_hit_rate
from kvloom.cli.simulate.replay import SimulatedCache, make_header, optimum_hit_rate, prefix_hit_rate
from kvloom.cli.simulate.trace import PrefixKeyTable, Trace, TraceRequest
from kvloom.store import adaptive

from support import CHUNK, ENTRY, hit, prompt

HALF_A_POINT = 0.005
PROMPTS_IN_LOOP = 60


def document(name, num_chunks=4):
    return [(name, chunk) for chunk in range(num_chunks)]


def recency(rng):
    """The more recent a prompt is, the likelier it is to be sent again."""
    history = []
    for new_name in itertools.count():
        age = int(rng.expovariate(1 / 30))
        is_repeat = rng.random() < 0.6 and age < len(history)
        name = history.pop(-1 - age) if is_repeat else new_name
        history.append(name)
        yield document(name)


def shifting(rng):
    """A working set of 40 prompts, which is replaced every 300 requests."""
    return (document((n // 300, rng.randrange(40))) for n in itertools.count())


def loop(rng):
    """The same prompts in the same order, over and over."""
    return (document(n % PROMPTS_IN_LOOP) for n in itertools.count())


def scans(rng):
    """A hundred requests for 30 popular prompts, and then a hundred prompts that never come back."""
    return (document(rng.randrange(30) if n % 200 < 100 else -n) for n in itertools.count())


def zipf(rng):
    """Prompts of several lengths, whose popularity follows Zipf's law."""
    weights = list(itertools.accumulate(1 / rank**0.9 for rank in range(1, 2001)))
    while True:
        (name,) = rng.choices(range(2000), cum_weights=weights)
        yield document(name, 1 + name % 7)


def chats(rng, num_turns=4):
    """Forty chats at a time. All have as many turns, so the most used keys are those that never come back."""
    names = itertools.count()
    active = []
    while True:
        while len(active) < 40:
            active.append((next(names), 1))
        name, turn = active.pop(rng.randrange(len(active)))
        if turn < num_turns:
            active.append((name, turn + 1))
        yield ["system", *document(name, 2 * turn)]


def repeated_soon(rng):
    """New prompts, each followed by a repeat of one of the last 40."""
    for n in itertools.count():
        age = rng.randrange(40)
        yield document(n // 2 - age if n % 2 else n // 2)


def adversarial(rng):
    """Teach the policy that a new prompt never comes back, and then send all the recent ones again."""
    for phase in itertools.count():
        new_prompts = [document((phase, n)) for n in range(150)]
        for new_prompt in new_prompts:
            popular_prompt = document(rng.randrange(8))
            yield new_prompt
            yield popular_prompt
        yield from reversed(new_prompts[-45:])


def changing(rng):
    """One workload, and then another."""
    yield from itertools.islice(zipf(rng), 750)
    yield from (["later", *ids] for ids in repeated_soon(rng))


WORKLOADS = [recency, shifting, loop, scans, zipf, chats, repeated_soon, adversarial, changing]


def make_trace(workload, num_requests=1500):
    """Return the workload's first requests, with one token in each chunk."""
    key_table = PrefixKeyTable()
    requests = []
    for ids in itertools.islice(workload(random.Random(0)), num_requests):
        requests.append(TraceRequest(len(ids), key_table.keys_for(ids), entry_tokens=[1] * len(ids)))
    return Trace("synthetic", requests, chunk_size=1)


def cached_keys(cache):
    return cache.index.entries.keys()


def worst_lag_behind_lru(trace, capacity):
    """Return the most that the adaptive policy trails LRU at any point, as a share of the tokens requested so far."""
    adaptive_cache = SimulatedCache(capacity, "adaptive")
    lru_cache = SimulatedCache(capacity, "lru")
    lag = 0
    num_tokens = 0
    worst_lag = 0
    for request in trace.requests:
        lag += lru_cache.serve(request) - adaptive_cache.serve(request)
        num_tokens += request.num_tokens
        worst_lag = max(worst_lag, lag / num_tokens)
    return worst_lag


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("capacity", [3, 50, 200, 10**9])
def test_adaptive_never_trails_lru_by_half_a_point_however_short_the_trace(workload, capacity):
    assert worst_lag_behind_lru(make_trace(workload), capacity) <= HALF_A_POINT


def test_adaptive_would_trail_lru_with_unlimited_credit(monkeypatch):
    monkeypatch.setattr(adaptive, "ALLOWANCE", 1000)
    assert worst_lag_behind_lru(make_trace(adversarial), 50) > HALF_A_POINT


@pytest.mark.parametrize(
    ("workload", "capacity", "min_gain"), [(loop, 200, 0.4), (zipf, 200, 0.04), (scans, 130, 0.03)]
)
def test_adaptive_beats_lru_where_recency_misleads_and_stays_below_the_optimum(workload, capacity, min_gain):
    trace = make_trace(workload, 3000)
    hit_rate = prefix_hit_rate(trace, capacity, "adaptive")
    assert hit_rate - prefix_hit_rate(trace, capacity, "lru") > min_gain
    assert hit_rate <= optimum_hit_rate(trace, capacity)


@pytest.mark.parametrize("workload", [zipf, chats])
@pytest.mark.parametrize("capacity", [0, 3, 40])
def test_the_optimum_is_beladys_rule(workload, capacity):
    trace = make_trace(workload, 200)
    cached = set()
    num_hits = 0
    for index, request in enumerate(trace.requests):
        num_hits += len(cached.intersection(request.keys))
        cached.update(request.keys)
        in_order_of_need = dict.fromkeys(key for later in trace.requests[index + 1 :] for key in later.keys)
        cached = set([key for key in in_order_of_need if key in cached][:capacity])
    assert optimum_hit_rate(trace, capacity) == num_hits / trace.num_tokens


@pytest.mark.parametrize("workload", [loop, zipf, chats])
def test_adaptive_is_lru_for_a_client_that_reports_no_requests(workload):
    adaptive_cache = SimulatedCache(100, "adaptive")
    lru_cache = SimulatedCache(100, "lru")
    for request in make_trace(workload).requests:
        for cache in (adaptive_cache, lru_cache):
            cache.store(request.keys, map(make_header, request.keys, request.entry_tokens))
        assert cached_keys(adaptive_cache) == cached_keys(lru_cache)


def test_a_key_is_worth_little_once_its_pause_is_much_longer_than_the_usual_one():
    def value_after_five_requests(seconds_apart):
        model = adaptive.ReuseModel(1)
        for second in range(600):  # nine keys in ten come back after 10 s
            model.advance(100, 0, second)
            if second >= 10:
                model.stop_watching(0, model.tick - 10, 90, has_returned=True)
            model.watch(0, 100)
        last_tick = model.tick
        for number in range(1, 6):
            model.advance(100, 0, 599 + number * seconds_apart)
        return model.value(0, last_tick)

    assert value_after_five_requests(1) > 10 * value_after_five_requests(300)


@pytest.mark.parametrize("times", [[0], [5, -5], [0, 1e11]], ids=["standing", "going back", "leaping"])
def test_the_bound_holds_whatever_the_clock_does(times):
    requests = make_trace(adversarial, 600).requests
    timed = [replace(request, time=time) for request, time in zip(requests, itertools.cycle(times))]
    assert worst_lag_behind_lru(Trace("synthetic", timed), 200) <= HALF_A_POINT


def test_adaptive_keeps_the_passages_that_blends_match(monkeypatch):
    rng = random.Random(0)
    key_table = PrefixKeyTable()
    requests = []
    for number in range(1500):  # a new question and then known passages, so that no prefix ever hits
        ids = [-1 - number, *rng.sample(range(100), 3)]
        requests.append(TraceRequest(len(ids), key_table.keys_for(ids), [1] * len(ids), content_ids=ids))
    trace = Trace("synthetic", requests)
    hit_rate = blend_hit_rate(trace, 200, "adaptive")
    assert hit_rate > blend_hit_rate(trace, 200, "lru") + 0.02
    monkeypatch.setattr(adaptive.AdaptivePolicy, "record_matches", lambda *_: None)
    assert hit_rate > blend_hit_rate(trace, 200, "adaptive") + 0.02


def test_a_daemons_policy_hears_of_a_blends_matches(open_cache, engine, monkeypatch):
    heard = []
    monkeypatch.setattr(adaptive.AdaptivePolicy, "record_matches", lambda _, keys: heard.extend(keys))
    cache = open_cache(blend=True, timeout=60)
    passage = prompt(3 * CHUNK, seed=1)
    engine.store(cache, passage)
    assert cache.flush()
    assert cache.match(passage)
    assert cache.flush()
    assert not heard  # that was a hit of a prefix
    assert cache.match(kvloom.Prompt([7, *passage.tokens]))
    assert cache.flush()
    assert heard == cache.entry_keys(passage)


def serve_as_an_engine_does(cache, request, rng):
    """Serve a request with the many touches of a lookup, loads and partial saves, and with two-step writes."""
    index = cache.index
    keys = request.keys
    num_hits = cache.lookup(keys)

    def touch_at_random(chain):
        for _ in range(rng.randrange(3)):
            index.touch(chain)
            index.touch([b"a tail that is not stored"])

    touch_at_random(keys)
    index.record_request(keys, num_hits)
    index.pin(keys)
    for position in range(num_hits, len(keys)):
        touch_at_random(keys[:position])
        header = make_header(keys[position], 1)
        all_parts = (1 << header.num_parts) - 1
        if grant := index.begin_write(header, all_parts):
            index.finish_write(grant, commit=True)
    index.unpin(keys)
    touch_at_random(keys)
    index.touch(keys)


@pytest.mark.parametrize("workload", [zipf, chats, adversarial])
def test_the_number_of_touches_changes_nothing(workload):
    touched_once = SimulatedCache(100, "adaptive")
    touched_often = SimulatedCache(100, "adaptive")
    lru_cache = SimulatedCache(100, "lru")
    rng = random.Random(1)
    for request in make_trace(workload).requests:
        touched_once.serve(request)
        lru_cache.serve(request)
        serve_as_an_engine_does(touched_often, request, rng)
        assert cached_keys(touched_once) == cached_keys(touched_often)
    assert cached_keys(touched_once) != cached_keys(lru_cache)


@pytest.mark.parametrize("stored", [slice(None), slice(None, None, 2)], ids=["whole", "with gaps"])
@pytest.mark.parametrize("reported", [slice(None), slice(-1)], ids=["prompt", "prompt and answer"])
def test_no_entry_outlives_its_parent(stored, reported):
    cache = SimulatedCache(60, "adaptive")
    parents = {}
    for request in make_trace(chats).requests:
        keys = request.keys[stored]
        parents |= {key: parent for parent, key in itertools.pairwise(keys)}
        cache.index.record_request(request.keys[reported], 0)
        cache.store(keys, (make_header(key, 1) for key in keys))
        assert all(parents.get(key, key) in cached_keys(cache) for key in cached_keys(cache))


@pytest.mark.parametrize("blend", [False, True])
def test_a_daemon_learns_from_its_clients_requests(open_cache, engine, blend):
    cache = open_cache(memory=80 * ENTRY, blend=blend)
    num_hit_tokens = 0
    for number in range(1000):  # LRU never hits on a loop that does not fit
        request = prompt(4 * CHUNK, seed=number % 25)
        num_hit_tokens += hit(cache, request)
        cache.store(request, engine.pages, engine.blocks)
    assert num_hit_tokens > 1000 * CHUNK
