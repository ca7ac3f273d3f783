"""Corrupts the replies of a real server on their way to kvloom's client of it, in a process with capped memory.

`python -m fuzz.replies KIND VALKEY_URL` prints how many cases ended each way.
"""

import contextlib
import faulthandler
import itertools
import json
import logging
import os
import random
import select
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import msgspec

import kvloom
from kvloom.core import protocol
from kvloom.core.record import BadRecord, Header
from kvloom.core.urls import Url
from kvloom.daemon.fleet import peer_protocol
from kvloom.daemon.fleet.directory import FleetDirectory, entry_set_name
from kvloom.daemon.fleet.peers import PeerBackend
from kvloom.daemon.fleet.trust import PeerTrust
from kvloom.store.tiers.remote import RemoteTier
from kvloom.store.tiers.schemes import open_tiers

import services
from fuzz.mutate import CASE_SECONDS, CASES, cap_memory, mutate_frame, mutate_resp
from relay import Relay
from support import MODEL, UNTOUCHED, Engine, prompt, wait_until

CHUNK = 128  # long enough for text to be matched
FOUR_CHUNKS = prompt(4 * CHUNK)
KEYS = kvloom.chunk_keys(FOUR_CHUNKS, MODEL, CHUNK)
TIMEOUT_SECONDS = 0.1  # for which a client waits for the rest of a reply that was cut


class Case(NamedTuple):
    call: Callable[[], object]  # returns whether it got its answer
    num_replies: int  # that the call takes


class Corrupter:
    """A filter of replies. Once armed, it mutates one of the next few, and it passes all others."""

    def __init__(self, mutate):
        self._mutate = mutate
        self._replies_to_pass = -1  # negative while it is not armed

    def arm(self, seed, num_replies):
        self._rng = random.Random(seed)
        self._replies_to_pass = self._rng.randrange(num_replies)

    def disarm(self):
        self._replies_to_pass = -1

    def __call__(self, data):
        is_target = self._replies_to_pass == 0
        self._replies_to_pass -= 1
        return self._mutate(data, self._rng) if is_target else data


def run_cases(corrupter, cases, before_each=lambda: None):
    """Run the cases in turn, each with one bad reply, and count the outcomes. All must work before and afterwards."""

    def succeeds(case):
        before_each()
        try:
            return case.call()
        except (OSError, BadRecord):
            return False

    def check_all_with_good_replies():
        for number, case in enumerate(cases):
            try:
                wait_until(lambda case=case: succeeds(case), 10)
            except AssertionError:
                assert case.call(), f"case {number} fails with good replies"  # or it raises the cause

    check_all_with_good_replies()
    cap_memory(os.getpid())
    outcomes = Counter()
    for seed in range(CASES // 10):
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        case = cases[seed % len(cases)]
        corrupter.arm(seed, case.num_replies)
        outcomes["taken" if succeeds(case) else "refused"] += 1
        corrupter.disarm()
    faulthandler.cancel_dump_traceback_later()
    check_all_with_good_replies()
    return outcomes


def open_filled_cache(stack, **settings):
    cache = stack.enter_context(kvloom.Cache(MODEL, memory="8MiB", chunk_size=CHUNK, **settings))
    Engine().store(cache, FOUR_CHUNKS)
    assert cache.flush()
    return cache


def make_record_reader(tier):
    """Return a call that reads one record. Whenever it gets one, every byte must be that of its first read."""
    first_payload = None

    def read():
        nonlocal first_payload
        (header,) = tier.describe_all(KEYS[:1])
        if not isinstance(header, Header) or header.kv_bytes > 1 << 20:  # a daemon finds no room for that
            return False
        payload = bytearray(header.kv_bytes)
        if not tier.read(header, [memoryview(payload)]):
            return False
        if first_payload is None:
            first_payload = payload
        assert payload == first_payload
        return True

    return read


def fuzz_peer(stack, fleet):
    corrupter = Corrupter(mutate_frame)
    port = services.free_port()
    relay = Relay(stack, port, corrupter)
    open_filled_cache(stack, fleet=fleet, fleet_listen=f"127.0.0.1:{port}", fleet_advertise=f"127.0.0.1:{relay.port}")
    directory = FleetDirectory(Url.parse(fleet))
    (node,) = directory.all_nodes()
    own_node = msgspec.structs.replace(node, id=bytes(8))
    peers = PeerBackend(directory, own_node, PeerTrust())
    tier = RemoteTier(protocol.PEER, protocol.PEER, peers)
    peer_protocol.SILENCE_SECONDS = TIMEOUT_SECONDS

    def start_afresh():
        peers._unusable.clear()
        peers._idle_channels.close_all()  # so that each case has a handshake

    cases = [
        Case(make_record_reader(tier), 6),
        Case(make_record_reader(tier), 4),
        Case(lambda: all(tier.contains(KEYS)), 3),
        Case(lambda: peers.ask(node, protocol.Match(1, [], b"", [], 0), protocol.Matched), 3),
    ]
    return run_cases(corrupter, cases, start_afresh)


def fuzz_valkey(stack, direct_url):
    corrupter = Corrupter(mutate_resp)
    open_filled_cache(stack, fleet=direct_url, remote=direct_url)
    direct = FleetDirectory(Url.parse(direct_url))
    (node,) = direct.all_nodes()
    # This user may not delete, or the first corrupted header would remove the record.
    rules = ["on", ">tests", "~*", "+@all", "-unlink", "-del", "-srem"]
    direct.server.batch(lambda pipeline: pipeline.execute_command("ACL", "SETUSER", "reader", *rules))
    _, port = direct.server.hosts[0]
    relay = Relay(stack, port, corrupter)
    relayed_url = f"redis://reader:tests@127.0.0.1:{relay.port}?timeout={TIMEOUT_SECONDS}"
    (tier,) = open_tiers(relayed_url)
    directory = FleetDirectory(Url.parse(relayed_url))
    cases = [
        Case(make_record_reader(tier), 4),
        Case(lambda: all(tier.contains(KEYS)), 1),
        Case(lambda: len(list(tier.list_entries(None))) == len(KEYS), 2),
        Case(lambda: all(directory.find_holders([entry_set_name(key) for key in KEYS], sample_size=8).node_ids), 2),
        Case(lambda: bool(directory.all_nodes()), 2),
        Case(lambda: all(directory.heartbeat(node, [])), 1),
    ]
    return run_cases(corrupter, cases)


def relay_daemon(listener, address, corrupter):
    """Pass frames and the arena's descriptor. Hang up wherever a client would wait for its timeout."""

    def serve_client(client):
        with client, socket.socket(socket.AF_UNIX) as daemon, contextlib.suppress(OSError):
            daemon.connect(address)
            while True:
                readable, _, _ = select.select([client, daemon], [], [])
                if client in readable:
                    request = client.recv(1 << 20)
                    if not request:
                        return
                    daemon.sendall(request)
                    continue
                reply, fds, _, _ = socket.recv_fds(daemon, 1 << 20, 1)
                sent = corrupter(reply)
                socket.send_fds(client, [sent], fds)
                for fd in fds:
                    os.close(fd)
                is_reply_lost = sent != reply and not fds and reply_id(sent) != reply_id(reply)
                if not reply or is_reply_lost:
                    return

    while True:
        client, _ = listener.accept()
        threading.Thread(target=serve_client, args=(client,), daemon=True).start()


def reply_id(data):
    """Return the id of the first reply in `data`, or None if that is unreadable."""
    try:
        return protocol.decode_reply(next(protocol.take_frames(bytearray(data)))).id
    except (ValueError, StopIteration, msgspec.MsgspecError, RecursionError):
        return None


def fuzz_daemon(stack, _):
    """A daemon is trusted with the KV's bytes. But no reply may raise in an engine, or move KV outside its prompt."""
    corrupter = Corrupter(mutate_frame)
    real_address = open_filled_cache(stack, blend=True).address
    kvloom.Admin(real_address).pin(FOUR_CHUNKS)
    address = f"{real_address}.relay"
    listener = socket.create_server(address, family=socket.AF_UNIX)
    stack.callback(os.unlink, address)
    threading.Thread(target=relay_daemon, args=(listener, real_address, corrupter), daemon=True).start()
    cache = stack.enter_context(kvloom.Cache(MODEL, address=address, blend=True, chunk_size=CHUNK))
    engine = Engine()
    shifted_prompt = kvloom.Prompt([1, *FOUR_CHUNKS.tokens])
    seeds = itertools.count(1)

    def load():
        engine.wipe()
        count = int(cache.retrieve(FOUR_CHUNKS, engine.pages, engine.blocks).sum())
        assert (engine.read()[:, :, len(FOUR_CHUNKS) :] == UNTOUCHED).all()
        return count == len(FOUR_CHUNKS)

    def lookup():
        with cache.lookup(FOUR_CHUNKS) as found:
            assert 0 <= found.tokens <= len(FOUR_CHUNKS) and sum(found.tiers.values()) <= len(FOUR_CHUNKS)
            return found.tokens == len(FOUR_CHUNKS)

    def match():
        spans = cache.match(shifted_prompt)
        assert all(0 <= span.start < span.end <= len(shifted_prompt) for span in spans)
        return bool(spans)

    def store():
        return engine.store(cache, prompt(CHUNK, next(seeds))) == CHUNK

    def command():
        with contextlib.suppress(ValueError):
            return "pins" in kvloom.Admin(address).pins()

    def connect():
        with kvloom.Cache(MODEL, address=address) as new_cache, new_cache.lookup(FOUR_CHUNKS) as found:
            return found.tokens == len(FOUR_CHUNKS)

    def as_an_engine(call):
        """Return a call for which an OSError is a failure of the test, as an engine must never see one."""

        def checked_call():
            try:
                return call()
            except OSError as error:
                raise AssertionError("a fault reached the engine") from error

        return checked_call

    def is_connected():
        connection = cache.client.link._connection
        return connection and not connection.fault

    cases = [
        Case(as_an_engine(load), 2),
        Case(as_an_engine(lookup), 1),
        Case(as_an_engine(match), 3),
        Case(as_an_engine(store), 2),
        Case(as_an_engine(connect), 1),
        Case(as_an_engine(cache.flush), 1),
        Case(as_an_engine(cache.stats), 1),
        Case(command, 2),
    ]
    outcomes = run_cases(corrupter, cases, before_each=lambda: wait_until(is_connected))
    assert "error" not in cache.faults, "a reply was taken for a bug"
    return outcomes


FUZZERS = {"daemon": fuzz_daemon, "peer": fuzz_peer, "valkey": fuzz_valkey}

if __name__ == "__main__":
    faulthandler.enable()
    logging.getLogger("kvloom").setLevel(logging.ERROR)
    kind, valkey_url = sys.argv[1:]
    with contextlib.ExitStack() as stack:
        print(json.dumps(FUZZERS[kind](stack, valkey_url)))
