"""A real daemon and two clients, driven at random beside a simple model of what they should contain."""

import shutil
import tempfile
from collections import Counter, OrderedDict
from typing import NamedTuple

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import kvloom
from kvloom.client.rpc import CacheFault
from kvloom.config import load_settings
from kvloom.daemon.launch import EmbeddedDaemon
from kvloom.store.index import Index

from support import CHUNK, ENTRY, MODEL, Engine, hit, wait_until

CAPACITY = 5  # entries in RAM


class ChunkedRequest(NamedTuple):
    """A prompt whose chunks each repeat one token. It also names the entry of its last chunk."""

    salt: str | None
    chunk_tokens: tuple[int, ...]

    def as_prompt(self):
        return kvloom.Prompt([token for token in self.chunk_tokens for _ in range(CHUNK)], salt=self.salt)

    def entries(self):
        """Return the name of each of its entries: the prefix that ends with that chunk."""
        lengths = range(1, len(self.chunk_tokens) + 1)
        return [ChunkedRequest(self.salt, self.chunk_tokens[:length]) for length in lengths]


class OpenLookup(NamedTuple):
    """A lookup that has not been released, so its entries are pinned."""

    client: int
    request: ChunkedRequest
    result: kvloom.Hit


clients = st.integers(0, 1)
requests = st.builds(
    ChunkedRequest,
    salt=st.sampled_from(["a", None]),
    chunk_tokens=st.lists(st.integers(0, 1), min_size=1, max_size=4).map(tuple),
)


class ExpectedCache:
    """An LRU that evicts a prompt's last chunk first. A pinned entry stays, and counts as just used."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.entries = OrderedDict()  # the least recently used is first
        self.pins = Counter()

    def hit_tokens(self, request):
        num_tokens = 0
        for entry in request.entries():
            if entry not in self.entries:
                break
            num_tokens += CHUNK
        return num_tokens

    def pin(self, request):
        self.pins.update(request.entries())

    def unpin(self, request):
        self.pins.subtract(request.entries())
        self.touch(request)

    def touch(self, request):
        for entry in reversed(request.entries()):
            if entry in self.entries:
                self.entries.move_to_end(entry)

    def store(self, request):
        self.pin(request)
        for entry in request.entries():
            if entry in self.entries:
                continue
            if len(self.entries) >= self.capacity and not self.evict():
                break
            self.entries[entry] = None
        self.unpin(request)

    def evict(self):
        """Remove the oldest entry that is not pinned, and return whether there was one."""
        for entry in list(self.entries):
            if not self.pins[entry]:
                del self.entries[entry]
                return True
            self.entries.move_to_end(entry)
        return False


class InRam(RuleBasedStateMachine):
    """With RAM alone, the model says exactly what is cached."""

    has_disk = False

    def __init__(self):
        super().__init__()
        self.directory = tempfile.mkdtemp()
        self.settings = load_settings(
            {
                "listen": f"{self.directory}/s",
                "memory": CAPACITY * ENTRY,
                "chunk_size": CHUNK,
                "disk": self.directory if self.has_disk else None,
            }
        )
        self.daemon = EmbeddedDaemon(self.settings)
        self.caches = [kvloom.Cache(MODEL, address=self.daemon.address) for _ in range(2)]
        self.engine = Engine(tokens=4 * CHUNK)
        self.expected = ExpectedCache(CAPACITY)
        self.open_lookups = []

    def teardown(self):
        for cache in self.caches:
            cache.close()
        self.daemon.stop(patient=True)
        shutil.rmtree(self.directory)

    @rule(client=clients, request=requests)
    def store(self, client, request):
        self.expected.store(request)
        assert self.engine.store(self.caches[client], request.as_prompt()) == self.expected.hit_tokens(request)

    @rule(client=clients, request=requests)
    def load(self, client, request):
        assert self.engine.load(self.caches[client], request.as_prompt()) == self.expected.hit_tokens(request)
        self.expected.touch(request)

    @precondition(lambda self: self.expected.entries)
    @rule(client=clients, choice=st.integers(0, 99))
    def lookup(self, client, choice):
        request = list(self.expected.entries)[choice % len(self.expected.entries)]
        result = self.caches[client].lookup(request.as_prompt())
        assert result.tokens == self.expected.hit_tokens(request)
        self.expected.pin(request)
        self.open_lookups.append(OpenLookup(client, request, result))

    @precondition(lambda self: self.open_lookups)
    @rule()
    def release(self):
        lookup = self.open_lookups.pop(0)
        lookup.result.release()
        self.expected.unpin(lookup.request)

    @rule(client=clients, salt=st.sampled_from(["x", "y"]))
    def evict(self, client, salt):
        """Store another tenant's prompt, which pushes entries out if RAM is full."""
        self.store(client, ChunkedRequest(salt, (0, 0, 0)))

    @rule(client=clients)
    def disconnect(self, client):
        self.caches[client].client.link.connection().fail(CacheFault("disconnected"))
        for lookup in self.open_lookups:
            if lookup.client == client:
                self.expected.unpin(lookup.request)
        self.open_lookups = [lookup for lookup in self.open_lookups if lookup.client != client]

    @rule()
    def restart(self):
        self.daemon.stop(patient=True)
        self.daemon = EmbeddedDaemon(self.settings)
        self.open_lookups = []
        self.expected.pins.clear()
        if not self.has_disk:
            self.expected.entries.clear()

    @invariant()
    def leases_and_bytes_add_up(self):
        # A client's call also waits for its earlier releases, which keeps the two clients in step.
        wait_until(lambda: all(cache.stats().get("clients") == 2 for cache in self.caches))
        stats = self.caches[0].stats()
        assert stats["leases"] == len(self.open_lookups)
        assert stats["memory_bytes"] == stats["entries"] * ENTRY <= CAPACITY * ENTRY
        assert stats["entries"] == len(self.expected.entries) or self.has_disk


class OnDisk(InRam):
    """RAM decides how much a store takes. All that it took must be there for ever."""

    has_disk = True

    @rule(client=clients, request=requests)
    def store(self, client, request):
        cache = self.caches[client]
        num_stored = self.engine.store(cache, request.as_prompt())
        assert cache.flush()
        assert num_stored == hit(cache, request.as_prompt()) >= self.expected.hit_tokens(request)
        assert num_stored == CHUNK * len(request.chunk_tokens) or self.open_lookups
        self.expected.entries.update(dict.fromkeys(request.entries()[: num_stored // CHUNK]))


def run_machine(machine):
    run_state_machine_as_test(
        machine, settings=settings(max_examples=25, stateful_step_count=40, phases=[Phase.generate])
    )


@pytest.mark.parametrize("machine", [InRam, OnDisk])
def test_the_cache_behaves_as_its_model(machine):
    run_machine(machine)


def test_the_model_catches_a_daemon_that_ignores_pins(monkeypatch):
    for method in ("pin", "unpin"):
        monkeypatch.setattr(Index, method, lambda *_: None)
    with pytest.raises((AssertionError, ExceptionGroup)):
        run_machine(InRam)
