"""Spoils what real servers answer, on its way to kvloom's clients of them. Its own memory is capped.

python -m fuzz.replies KIND VALKEY_URL prints how many cases ended each way.
"""

import contextlib
import faulthandler
import json
import logging
import os
import random
import select
import socket
import sys
import threading
from collections import Counter

import msgspec

import kvloom
from kvloom.core import protocol
from kvloom.core.record import BadRecord, Header
from kvloom.core.urls import Url
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory, entry_set
from kvloom.daemon.fleet.peers import PeerBackend
from kvloom.store.tiers.remote import RemoteTier
from kvloom.store.tiers.schemes import open_tiers

import services
from fuzz.mutate import CASES, SECONDS, cap_memory, spoilt_frame, spoilt_resp
from relay import Relay
from support import MODEL, UNTOUCHED, Engine, prompt, wait_until

CHUNK = 128  # long enough for text to be matched
FOUR = prompt(4 * CHUNK)
KEYS = kvloom.chunk_keys(FOUR, MODEL, CHUNK)
PATIENCE = 0.1  # seconds for which a client waits for the rest of a reply that was cut


class Spoiler:
    """Spoils one of the next few replies, and passes all others."""

    def __init__(self, spoil):
        self._spoil, self._left = spoil, -1

    def arm(self, seed, among):
        self._dice = random.Random(seed)
        self._left = self._dice.randrange(among)

    def disarm(self):
        self._left = -1

    def __call__(self, data):
        self._left -= 1
        return self._spoil(data, self._dice) if self._left == -1 else data


def run_cases(spoiler, cases, before=lambda: None):
    """Each of `cases` is a call that says whether it got its answer, and how many replies it takes."""

    def taken(case):
        before()
        try:
            return case()
        except (OSError, BadRecord):
            return False

    def all_work():
        spoiler.disarm()
        for number, (case, _) in enumerate(cases):
            with contextlib.suppress(AssertionError):
                wait_until(lambda case=case: taken(case), 10)
                continue
            assert case(), f"case {number} fails unspoilt"  # or raises with the cause

    all_work()
    cap_memory(os.getpid())
    outcomes = Counter()
    for seed in range(CASES // 10):
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        case, replies = cases[seed % len(cases)]
        spoiler.arm(seed, replies)
        outcomes["taken" if taken(case) else "refused"] += 1
        spoiler.disarm()
    faulthandler.cancel_dump_traceback_later()
    all_work()
    return outcomes


def filled(stack, **settings):
    cache = stack.enter_context(kvloom.Cache(MODEL, memory="8MiB", chunk_size=CHUNK, **settings))
    Engine().store(cache, FOUR)
    assert cache.flush()
    return cache


def reader_of(tier):
    """A case that reads a record. If it gets one, every byte is that of the first, unspoilt read."""
    first = []

    def read():
        (header,) = tier.describe_all(KEYS[:1])
        if not isinstance(header, Header) or header.size > 1 << 20:  # a daemon finds no room for that
            return False
        if not tier.read(header, [memoryview(payload := bytearray(header.size))]):
            return False
        first.append(payload)
        assert payload == first[0]
        return True

    return read


def peer(stack, fleet):
    port, spoiler = services.free_port(), Spoiler(spoilt_frame)
    advertised = f"127.0.0.1:{Relay(stack, port, spoiler).port}"
    filled(stack, fleet=fleet, fleet_listen=f"127.0.0.1:{port}", fleet_advertise=advertised)
    (node,) = (directory := FleetDirectory(Url.parse(fleet))).all_nodes()
    peers = PeerBackend(directory, msgspec.structs.replace(node, id=bytes(8)), peer_protocol.PeerTrust())
    tier, peer_protocol.SILENCE_SECONDS = RemoteTier(protocol.PEER, protocol.PEER, peers), PATIENCE

    def start_afresh():
        peers._unusable.clear()
        peers._hang_up(float("inf"))  # so that each case has a greeting

    def match():
        return peers.ask(node, protocol.Match(1, [], b"", [], 0), protocol.Matched)

    cases = [(reader_of(tier), 6), (reader_of(tier), 4), (lambda: all(tier.contains(KEYS)), 3), (match, 3)]
    return run_cases(spoiler, cases, start_afresh)


def valkey(stack, direct):
    spoiler = Spoiler(spoilt_resp)
    filled(stack, fleet=direct, remote=direct)
    (node,) = (directory := FleetDirectory(Url.parse(direct))).all_nodes()
    # This user may not delete, or the first spoilt header would end the record.
    rules = "on", ">tests", "~*", "+@all", "-unlink", "-del", "-srem"
    directory.server.batch(lambda batch: batch.execute_command("ACL", "SETUSER", "reader", *rules))
    relay = Relay(stack, directory.server.hosts[0][1], spoiler)
    url = f"redis://reader:tests@127.0.0.1:{relay.port}?timeout={PATIENCE}"
    (tier,), directory = open_tiers(url), FleetDirectory(Url.parse(url))
    cases = [
        (reader_of(tier), 4),
        (lambda: all(tier.contains(KEYS)), 1),
        (lambda: len(list(tier.list_entries(None))) == len(KEYS), 2),
        (lambda: all(directory.find_holders([entry_set(key) for key in KEYS], 8)[0]), 2),
        (lambda: bool(directory.all_nodes()), 2),
        (lambda: all(directory.heartbeat(node, [])), 1),
    ]
    return run_cases(spoiler, cases)


def relay_daemon(listener, address, spoiler):
    """Passes frames and the arena's descriptor. It hangs up where a client would wait for its timeout."""

    def pass_on(client):
        with client, socket.socket(socket.AF_UNIX) as daemon, contextlib.suppress(OSError):
            daemon.connect(address)
            while select.select([client, daemon], [], [])[0]:
                if select.select([client], [], [], 0)[0]:
                    if not (data := client.recv(1 << 20)):
                        return
                    daemon.sendall(data)
                    continue
                data, fds, _, _ = socket.recv_fds(daemon, 1 << 20, 1)
                socket.send_fds(client, [sent := spoiler(data)], fds)
                for fd in fds:
                    os.close(fd)
                if not data or (sent != data and not fds and id_of(sent) != id_of(data)):
                    return

    while True:
        threading.Thread(target=pass_on, args=(listener.accept()[0],), daemon=True).start()


def id_of(data):
    with contextlib.suppress(ValueError, StopIteration, msgspec.MsgspecError, RecursionError):
        return protocol.decode_reply(next(protocol.take_frames(bytearray(data)))).id


def daemon(stack, _):
    """A daemon is trusted with the KV's bytes. But no reply may raise in an engine, or move KV outside its prompt."""
    real, spoiler, engine = filled(stack, blend=True), Spoiler(spoilt_frame), Engine()
    kvloom.Admin(real.address).pin(FOUR)
    listener = socket.create_server(address := f"{real.address}.relay", family=socket.AF_UNIX)
    stack.callback(os.unlink, address)
    threading.Thread(target=relay_daemon, args=(listener, real.address, spoiler), daemon=True).start()
    cache = stack.enter_context(kvloom.Cache(MODEL, address=address, blend=True, chunk_size=CHUNK))
    moved, seeds = kvloom.Prompt([1, *FOUR.tokens]), iter(range(1, 1 << 30))

    def load():
        engine.wipe()
        count = int(cache.retrieve(FOUR, engine.pages, engine.blocks).sum())
        assert (engine.read()[:, :, len(FOUR) :] == UNTOUCHED).all()
        return count == len(FOUR)

    def lookup():
        with cache.lookup(FOUR) as found:
            assert 0 <= found.tokens <= len(FOUR) and sum(found.tiers.values()) <= len(FOUR)
            return found.tokens == len(FOUR)

    def match():
        spans = cache.match(moved)
        assert all(0 <= span.start < span.end <= len(moved) for span in spans)
        return bool(spans)

    def store():
        return engine.store(cache, prompt(CHUNK, next(seeds))) == CHUNK

    def command():
        with contextlib.suppress(ValueError):
            return "pins" in kvloom.Admin(address).pins()

    def greeting():
        with kvloom.Cache(MODEL, address=address) as new, new.lookup(FOUR) as found:
            return found.tokens == len(FOUR)

    def in_an_engine(case):
        def call():
            try:
                return case()
            except OSError as error:
                raise AssertionError("a fault reached the engine") from error

        return call

    def reconnected():
        wait_until(lambda: (connection := cache.client.link._connection) and not connection.fault)

    cases = [(load, 2), (lookup, 1), (match, 3), (store, 2), (greeting, 1), (cache.flush, 1), (cache.stats, 1)]
    outcomes = run_cases(spoiler, [(in_an_engine(case), count) for case, count in cases] + [(command, 2)], reconnected)
    assert "error" not in cache.faults, "a reply was taken for a bug"
    return outcomes


if __name__ == "__main__":
    faulthandler.enable()
    logging.getLogger("kvloom").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        print(json.dumps({"daemon": daemon, "peer": peer, "valkey": valkey}[sys.argv[1]](stack, sys.argv[2])))
