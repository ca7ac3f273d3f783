"""The kinds of work that the benchmark gives its daemon. Each step checks that its work was really done."""

import contextlib
import dataclasses
import itertools
import json
import math
import socket
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from kvloom.cli.bench.harness import CALL_TIMEOUT_SECONDS, expect, wait_for
from kvloom.cli.bench.layouts import make_pages
from kvloom.cli.bench.stalls.records import (
    BLENDED_EVERY,
    MODEL,
    PROMPT_CHUNKS,
    SYSTEM_PROMPT,
    VOCAB_SIZE,
    make_chain,
    make_prompt,
)
from kvloom.cli.bench.stalls.watched_daemon import WatchedDaemon
from kvloom.client.cache import Cache
from kvloom.client.rpc import read_hello
from kvloom.core import protocol
from kvloom.core.keys import DEFAULT_CHUNK_SIZE, tenant_digest
from kvloom.core.prompt import Prompt

TORCH_MODEL = dataclasses.replace(MODEL, dtype=torch.float16)
MODEL_NAME = "tiny"
BLOCKS = range(PROMPT_CHUNKS)
PROMPT_TOKENS = PROMPT_CHUNKS * DEFAULT_CHUNK_SIZE
BURST_CLIENTS = 64  # that ask for a long hit in RAM at the same moment
DISK_BURST_LOADS = 16
PINNED_SHARE = 0.8  # of RAM
MAX_LISTED = 100_000
EXPIRY_SECONDS_PER_PROMPT = 0.2  # several times what a store takes, so that all entries are there when they expire
BACKGROUND_SECONDS = 1800.0  # for work that goes through every record

Step = Callable[[], object]


class Steps:
    """The steps, for one daemon. A method's name is that of its row in the results."""

    def __init__(self, daemon: WatchedDaemon, cache: Cache, *, num_resident: int, num_stored: int) -> None:
        """RAM has room for `num_resident` prompts, and the disk has the first `num_stored` of `make_prompt`."""
        self._admin = daemon.admin
        self._cache = cache
        self._pages, _ = make_pages(TORCH_MODEL, "token-major", PROMPT_CHUNKS, DEFAULT_CHUNK_SIZE)
        self._num_resident = num_resident
        self._num_stored = num_stored
        self._rng = np.random.default_rng()  # not seeded, as a restarted daemon has the earlier new prompts
        self._unused_on_disk = (make_prompt(number) for number in reversed(range(2, num_stored, 2)))
        self._resident: list[Prompt] = []  # what RAM was last filled with
        self._http = self._admin.status()["settings"]["http"]
        cache.prepare(self._pages)
        cache.introduce(MODEL_NAME)

    def on_one_node(self) -> list[Step]:
        """Return the steps that follow the daemon's start, in order."""
        return [
            self.fill_ram,
            self.burst_of_hits_in_ram,
            self.client_with_all_of_ram_pinned_disconnects,
            self.burst_of_hits_on_disk,
            self.status_and_metrics,
            self.explain,
            self.list_totals,
            self.list_entries,
            self.list_over_http,
            self.list_by_prompt,
            self.prefetch_and_move,
            self.pins,
            self.probe,
            self.lmcache_routes,
            self.quota_change,
            self.expiry_wave,
            self.clear_by_key,
            self.clear_by_tenant,
        ]

    def in_a_fleet(self) -> list[Step]:
        """Return the steps that follow the daemon's restart as a member of a fleet, in order."""
        return [
            self.fleet_announcement,
            self.blend_index_rebuild,
            self.clear_by_prompt,
            self.clear_system_prompt,
            self.clear_all,
        ]

    # Requests

    def load_from_disk(self) -> None:
        """Load a whole prompt that only the disk has."""
        self._load(next(self._unused_on_disk))

    def store_on_disk(self) -> None:
        """Store a new prompt, and wait until the disk has all of it."""
        num_writes = self._admin.status()["disk_writes"] + PROMPT_CHUNKS
        self._store(self._cache, self._new_prompt("new"), tiers=None)
        _wait_long_for(lambda: self._admin.status()["disk_writes"] >= num_writes)

    def wait_for_scan(self) -> None:
        """Wait until the disk knows all of its records."""
        _wait_long_for(lambda: not self._admin.list(tier="disk", keys=["00"])["failed"])

    def fill_ram(self) -> None:
        """Fill RAM with one tenant's prompts, as requests would."""
        self._resident = [self._new_prompt("resident") for _ in range(self._num_resident)]
        for prompt in self._resident:
            self._cache.note_request(prompt, {})
            self._store(self._cache, prompt, tiers=["memory"])

    def burst_of_hits_in_ram(self) -> None:
        """Have many clients look a long hit up at the same moment, then lease it, and then release it."""
        prompts = itertools.islice(itertools.cycle(reversed(self._resident)), BURST_CLIENTS)
        chains = [make_chain(prompt).keys for prompt in prompts]
        with contextlib.ExitStack() as stack:
            clients = [(stack.enter_context(self._connect()), keys) for keys in chains]
            for channel, keys in clients:
                channel.send(protocol.Lookup(1, keys, tiers=None, wait=CALL_TIMEOUT_SECONDS))
            for channel, _ in clients:
                channel.receive()
            for channel, keys in clients:
                channel.send(protocol.Read(2, keys, wait=CALL_TIMEOUT_SECONDS))
            num_slots = [len(channel.receive().slots) for channel, _ in clients]
            for channel, keys in clients:
                for message in (protocol.Release(2), protocol.Release(1), protocol.Use(0, keys, len(keys))):
                    channel.send(message)
        self._wait_for_no_lease()
        expect("burst", max(num_slots), PROMPT_CHUNKS)

    def client_with_all_of_ram_pinned_disconnects(self) -> None:
        """Look up every prompt in RAM, load one more from the disk, and hang up without a release."""
        with self._connect() as channel:
            for number, prompt in enumerate(self._resident):
                channel.ask(protocol.Lookup(number, make_chain(prompt).keys, tiers=None, wait=CALL_TIMEOUT_SECONDS))
            self._cache.retrieve(next(self._unused_on_disk), self._pages, BLOCKS)
        self._wait_for_no_lease()

    def burst_of_hits_on_disk(self) -> None:
        """Load many long prompts from the disk at once."""
        prompts = list(itertools.islice(self._unused_on_disk, min(DISK_BURST_LOADS, self._num_resident // 2)))
        with ThreadPoolExecutor(len(prompts)) as threads:
            list(threads.map(self._load, prompts))

    def expiry_wave(self) -> None:
        """Fill RAM with entries that expire in the same second or two, in RAM and on the disk."""
        prompts = [self._new_prompt("expiring") for _ in range(self._num_resident)]
        expires_at = time.time() + 1 + EXPIRY_SECONDS_PER_PROMPT * len(prompts)
        for prompt in prompts:
            self._store(self._cache.with_settings(ttl=max(expires_at - time.time(), 1)), prompt, tiers=None)
        _wait_long_for(lambda: time.time() > expires_at and not self._bytes_of("expiring"))
        expect("expiry", self._admin.status()["expired_entries"] >= PROMPT_CHUNKS * len(prompts) // 2, True)

    # Commands that only read

    def status_and_metrics(self) -> None:
        """Read the statistics in every way."""
        self._admin.status()
        self._admin.quotas()
        for path in ("/health", "/status", "/metrics", "/quotas"):
            self._ask_http("GET", path)

    def explain(self) -> None:
        """List the recent requests, and explain a request and a prompt on the disk."""
        self._admin.requests(limit=MAX_LISTED)
        self._ask_http("GET", f"/requests?limit={MAX_LISTED}")
        self._admin.explain(request="last")
        expect("explain", self._admin.explain(next(self._unused_on_disk))["exact_tokens"].get("disk", 0) > 0, True)

    def list_totals(self) -> None:
        """Sum up every entry."""
        num_listed = sum(group["entries"] for group in self._admin.list()["groups"])
        expect("list", num_listed >= self._num_stored * (PROMPT_CHUNKS - 1), True)

    def list_entries(self) -> None:
        """Name as many entries as a command may ask for, of a model that is given by the start of its fingerprint."""
        result = self._admin.list(model=MODEL.fingerprint[:8], limit=MAX_LISTED)
        expect("list", len(result["entries"]), min(MAX_LISTED, sum(group["entries"] for group in result["groups"])))

    def list_over_http(self) -> None:
        """Name as many entries over HTTP."""
        expect("list", bool(json.loads(self._ask_http("GET", f"/list?limit={MAX_LISTED}"))["entries"]), True)

    def list_by_prompt(self) -> None:
        """Sum up what goes on from the system prompt, which is half of the disk."""
        groups = self._admin.list(SYSTEM_PROMPT, tier="disk")["groups"]
        expect("list", sum(group["entries"] for group in groups), self._count_unsalted_records())

    # Commands that change the cache

    def prefetch_and_move(self) -> None:
        """Bring a prompt into RAM, and move it back."""
        prompt = next(self._unused_on_disk)
        expect("prefetch", self._admin.prefetch(prompt)["tokens"], PROMPT_TOKENS)
        expect("move", self._admin.move(prompt, to="disk")["tokens"], PROMPT_TOKENS)

    def pins(self) -> None:
        """Pin most of RAM and a prompt on the disk, list the pins and the entries, and unpin all."""
        self.fill_ram()
        for prompt in self._resident[-int(PINNED_SHARE * self._num_resident) :]:
            self._admin.pin(prompt)
        self._admin.pin(next(self._unused_on_disk), tier="disk")
        self._ask_http("GET", "/pins")
        self._admin.list()
        for pin in self._admin.pins()["pins"]:
            self._admin.unpin(name=pin["name"])

    def probe(self) -> None:
        """Test the tiers, as `kvloom doctor` does."""
        expect("probe", [tier["error"] for tier in self._admin.call("probe")["tiers"]], [None])

    def lmcache_routes(self) -> None:
        """Call each route of LMCache's. The last one clears RAM."""
        for path in ("/", "/healthcheck", "/version", "/config", "/quota", "/quota/new"):
            self._ask_http("GET", path)
        self._ask_http("PUT", "/quota/new", limit_gb=1)
        self._ask_http("DELETE", "/quota/new")
        prompt = next(self._unused_on_disk)
        job = json.loads(self._ask_http("POST", "/cache/prefetches", token_ids=prompt.tokens, cache_salt=prompt.salt))
        wait_for(lambda: b"completed" in self._ask_http("GET", f"/cache/prefetches/{job['request_id']}"))
        self._ask_http("POST", "/cache/clear")
        expect("clear", self._admin.status()["entries"], 0)

    def quota_change(self) -> None:
        """Take all of RAM from the tenant that has it, and halve every tenant's share of the disk for a moment."""
        self.fill_ram()
        expect("quota", self._admin.quota("resident", memory=0)["memory_bytes"], 0)
        self._admin.quota("resident", memory="none")
        half = self._bytes_of(make_prompt(3).salt) // 2
        self._admin.quota(tenant="default", disk=half)
        _wait_long_for(lambda: self._bytes_of(make_prompt(3).salt) <= half)
        self._admin.quota(tenant="default", disk="none")

    def clear_by_key(self) -> None:
        """Clear one prompt's keys."""
        self._clear(keys=[key.hex() for key in make_chain(make_prompt(3)).keys])

    def clear_by_tenant(self) -> None:
        """Clear the tenant that has all of RAM."""
        self.fill_ram()
        self._clear(salt="resident")

    def clear_by_prompt(self) -> None:
        """Clear one unsalted prompt, by its first half."""
        self.fill_ram()
        cleared = self._clear(make_prompt(0).head(PROMPT_TOKENS // 2))
        expect("clear", cleared["disk"]["entries"], PROMPT_CHUNKS)

    def clear_system_prompt(self) -> None:
        """Clear all that goes on from the system prompt, which is half of the disk."""
        self.fill_ram()
        self._clear(SYSTEM_PROMPT)
        expect("clear", self._admin.list(tenant="unsalted")["groups"], [])

    def clear_all(self) -> None:
        """Clear everything."""
        self._clear(all=True)
        expect("clear", self._admin.status()["disk_bytes"], 0)

    # Background work

    def fleet_announcement(self) -> None:
        """Wait until the fleet's directory has every record."""
        num_records = sum(group["entries"] for group in self._admin.list(tier="disk")["groups"])
        _wait_long_for(lambda: self._admin.status()["fleet_announced"] >= num_records)

    def blend_index_rebuild(self) -> None:
        """Ask for a first match, which has the text of every record indexed."""
        groups = self._admin.list(tier="disk")["groups"]
        entries_by_tenant = {group["tenant"]: group["entries"] for group in groups}
        blended = (make_prompt(number) for number in range(1, self._num_stored, BLENDED_EVERY))
        num_chunks = sum(entries_by_tenant.get(tenant_digest(prompt.salt), 0) for prompt in blended)
        stored = make_prompt(1)
        moved = Prompt([0, *stored.tokens], salt=stored.salt)  # an exact hit would need no match
        with Cache(TORCH_MODEL, address=self._admin.address, timeout=CALL_TIMEOUT_SECONDS, blend=True) as cache:
            cache.match(moved)
            _wait_long_for(lambda: self._admin.status()["matcher_chunks"] >= num_chunks)
            expect("match", bool(cache.match(moved)), True)

    def _new_prompt(self, salt: str) -> Prompt:
        return Prompt(self._rng.integers(0, VOCAB_SIZE, PROMPT_TOKENS).tolist(), salt=salt)

    def _store(self, cache: Cache, prompt: Prompt, tiers: list[str] | None) -> None:
        expect("store", cache.store(prompt, self._pages, BLOCKS, tiers=tiers), PROMPT_TOKENS)

    def _load(self, prompt: Prompt) -> None:
        expect("load", int(self._cache.retrieve(prompt, self._pages, BLOCKS).sum()), PROMPT_TOKENS)

    def _clear(self, prompt: Prompt | None = None, **fields: Any) -> dict[str, Any]:
        """Run a clear that must remove something and leave nothing. Return its totals by tier."""
        result = self._admin.clear(prompt, **fields)
        cleared: dict[str, Any] = result["cleared"]
        expect("clear", (result["failed"], any(totals["entries"] for totals in cleared.values())), ({}, True))
        return cleared

    def _bytes_of(self, salt: str | None) -> int:
        """Return a tenant's bytes in RAM and on the disk."""
        rows = [row for row in self._admin.quotas()["tenants"] if row["tenant"] == tenant_digest(salt)]
        return sum(row["memory_bytes"] + row["disk_bytes"] for row in rows)

    def _count_unsalted_records(self) -> int:
        return 1 + math.ceil(self._num_stored / 2) * (PROMPT_CHUNKS - 1)

    def _wait_for_no_lease(self) -> None:
        wait_for(lambda: not self._admin.status()["leases"])

    def _ask_http(self, method: str, path: str, **body: object) -> bytes:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://{self._http}{path}", data, method=method)
        without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxies.open(request, timeout=BACKGROUND_SECONDS) as response:
            return bytes(response.read())

    @contextlib.contextmanager
    def _connect(self) -> Iterator[protocol.Channel]:
        """Yield a bare connection to the daemon, which does nothing by itself."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._admin.address)
            with read_hello(connection):
                pass
            yield protocol.Channel(connection, protocol.Reply)


def _wait_long_for(condition: Callable[[], object]) -> None:
    wait_for(condition, seconds=BACKGROUND_SECONDS)
