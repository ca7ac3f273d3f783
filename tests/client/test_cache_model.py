"""A real daemon and two clients, driven at random beside a simple model of what they should hold."""

import shutil
import tempfile
from collections import Counter, OrderedDict

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import kvloom
from kvloom.client.rpc import CacheFault
from kvloom.config import load_settings
from kvloom.daemon.launch import Embedded
from kvloom.store.index import Index

from support import CHUNK, ENTRY, MODEL, Engine, hit, wait_until

CAPACITY = 5  # entries in RAM
clients = st.integers(0, 1)
# A request is its salt, then a choice of text for each chunk. Each of its prefixes names an entry.
requests = st.tuples(st.sampled_from(["a", None]), st.lists(st.integers(0, 1), min_size=1, max_size=4).map(tuple))


def as_prompt(request):
    return kvloom.Prompt([text for text in request[1] for _ in range(CHUNK)], salt=request[0])


def chain(request):
    return [(request[0], request[1][: n + 1]) for n in range(len(request[1]))]


class Expected:
    """A tail-first LRU, in which a pinned entry stays and counts as just used."""

    def __init__(self, capacity):
        self.capacity, self.entries, self.pins = capacity, OrderedDict(), Counter()

    def run(self, request):
        return CHUNK * next((n for n, name in enumerate(chain(request)) if name not in self.entries), len(request[1]))

    def pin(self, request):
        self.pins.update(chain(request))

    def unpin(self, request):
        self.pins.subtract(chain(request))
        self.touch(request)

    def touch(self, request):
        for name in filter(self.entries.__contains__, reversed(chain(request))):
            self.entries.move_to_end(name)

    def store(self, request):
        self.pin(request)
        for name in chain(request):
            if name not in self.entries and not (len(self.entries) < self.capacity or self.evict()):
                break
            self.entries.setdefault(name)
        self.unpin(request)

    def evict(self):
        for name in list(self.entries):
            if not self.pins[name]:
                del self.entries[name]
                return True
            self.entries.move_to_end(name)
        return False


class InRam(RuleBasedStateMachine):
    has_disk = False

    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        given = {"listen": f"{self.folder}/s", "memory": CAPACITY * ENTRY, "chunk_size": CHUNK}
        self.settings = load_settings(given | {"disk": self.folder if self.has_disk else None})
        self.daemon = Embedded(self.settings)
        self.caches = [kvloom.Cache(MODEL, address=self.daemon.address) for _ in range(2)]
        self.engine, self.expected, self.pinned = Engine(tokens=4 * CHUNK), Expected(CAPACITY), []

    def teardown(self):
        for cache in self.caches:
            cache.close()
        self.daemon.stop(drain=True)
        shutil.rmtree(self.folder)

    @rule(client=clients, request=requests)
    def store(self, client, request):
        """It evicts when RAM is full."""
        self.expected.store(request)
        assert self.engine.store(self.caches[client], as_prompt(request)) == self.expected.run(request)

    @rule(client=clients, request=requests)
    def load(self, client, request):
        assert self.engine.load(self.caches[client], as_prompt(request)) == self.expected.run(request)
        self.expected.touch(request)

    @precondition(lambda self: self.expected.entries)
    @rule(client=clients, choice=st.integers(0, 99))
    def lookup(self, client, choice):
        request = list(self.expected.entries)[choice % len(self.expected.entries)]
        found = self.caches[client].lookup(as_prompt(request))
        assert found.tokens == self.expected.run(request)
        self.expected.pin(request)
        self.pinned.append((client, request, found))

    @precondition(lambda self: self.pinned)
    @rule()
    def release(self):
        _, request, found = self.pinned.pop(0)
        found.release()
        self.expected.unpin(request)

    @rule(client=clients, salt=st.sampled_from(["x", "y"]))
    def evict(self, client, salt):
        self.store(client, (salt, (0, 0, 0)))

    @rule(client=clients)
    def disconnect(self, client):
        self.caches[client].client.link.connection().fail(CacheFault("disconnected"))
        for _, request, _ in [pin for pin in self.pinned if pin[0] == client]:
            self.expected.unpin(request)
        self.pinned = [pin for pin in self.pinned if pin[0] != client]

    @rule()
    def restart(self):
        self.daemon.stop(drain=True)
        self.daemon, self.pinned = Embedded(self.settings), []
        self.expected.pins.clear()
        if not self.has_disk:
            self.expected.entries.clear()

    @invariant()
    def leases_and_bytes_add_up(self):
        # A client's call also waits for its earlier releases, which keeps the two clients in step.
        wait_until(lambda: all(cache.stats().get("clients") == 2 for cache in self.caches))
        stats = self.caches[0].stats()
        assert stats["leases"] == len(self.pinned)
        assert stats["memory_bytes"] == stats["entries"] * ENTRY <= CAPACITY * ENTRY
        assert stats["entries"] == len(self.expected.entries) or self.has_disk


class OnDisk(InRam):
    """RAM decides how much a store takes. All that it took must be there for ever."""

    has_disk = True

    @rule(client=clients, request=requests)
    def store(self, client, request):
        cache = self.caches[client]
        stored = self.engine.store(cache, as_prompt(request))
        assert cache.flush()
        assert stored == hit(cache, as_prompt(request)) >= self.expected.run(request)
        assert stored == CHUNK * len(request[1]) or self.pinned
        self.expected.entries.update(dict.fromkeys(chain(request)[: stored // CHUNK]))


def drive(machine):
    run_state_machine_as_test(
        machine, settings=settings(max_examples=25, stateful_step_count=40, phases=[Phase.generate])
    )


@pytest.mark.parametrize("machine", [InRam, OnDisk])
def test_the_cache_behaves_as_its_model(machine):
    drive(machine)


def test_the_model_catches_a_daemon_that_ignores_pins(monkeypatch):
    for name in ("pin", "unpin"):
        monkeypatch.setattr(Index, name, lambda *_: None)
    with pytest.raises((AssertionError, ExceptionGroup)):
        drive(InRam)
