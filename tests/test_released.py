"""A program that is built from kvloom's parts, as they were released."""

import asyncio
import contextlib
import socket
import threading
import time
from collections import Counter

import numpy as np
import pytest

from kvloom import wire
from kvloom.chain import Chain
from kvloom.client import CacheFault, Connection
from kvloom.daemon.session import Session
from kvloom.kv import moves
from kvloom.kv.copier import Copier
from kvloom.kv.transfer import Transfer, parts_of
from kvloom.record import BadRecord, Header
from kvloom.store.index import Entry, Index
from kvloom.store.reader import Reader
from kvloom.store.store import Store
from kvloom.store.tiers.base import Tier
from kvloom.store.tiers.disk import SUFFIX, DiskTier
from kvloom.store.writer import Job, Writer

from support import CHUNK, ENTRY, MODEL, prompt

KEY = bytes(range(32))
HEADER = Header(KEY, bytes(32), 0, 1, "model", "", 1, 1, 64)


def soon():
    return time.monotonic() + 30


class Shelf(Tier):
    """A tier with only the basic methods."""

    def __init__(self):
        self.name, self.capacity, self.used, self.records = "shelf", 1 << 30, 0, {}

    def holds(self, key):
        return key in self.records

    def contains(self, keys):
        return list(map(self.holds, keys))

    def describe(self, key):
        return self.records[key][0] if key in self.records else None

    def read(self, header, into):
        rest = self.records[header.key][1]
        for view in into:
            view[:], rest = rest[: len(view)], rest[len(view) :]
        return True

    def write(self, header, payload, keep):
        self.records[header.key] = header, b"".join(payload)
        return True

    def touch(self, keys): ...

    def tidy(self, now, keep): ...

    def close(self): ...


@contextlib.contextmanager
def own_daemon(address, tier):
    """It serves one client. Gives a way to run a coroutine of its store."""
    loop, sessions = asyncio.new_event_loop(), set()
    (thread := threading.Thread(target=loop.run_forever)).start()

    async def start():
        return Store(4 * ENTRY, [tier])

    async def accept(listener):
        listener.setblocking(False)
        client, _ = await loop.sock_accept(listener)
        socket.send_fds(client, [wire.frame(wire.Hello(wire.VERSION, CHUNK))], [store.fd])
        await loop.connect_accepted_socket(lambda: Session(store, lambda: {"own": True}, sessions), client)

    async def stop():
        store.expire_drafts()
        for session in list(sessions):
            session.transport.abort()
        await asyncio.sleep(0)
        store.close()
        await asyncio.sleep(0)

    def run(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result(30)

    store = run(start())
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        asyncio.run_coroutine_threadsafe(accept(listener), loop)
        try:
            yield lambda work: run(work(store))
        finally:
            run(stop())
            loop.call_soon_threadsafe(loop.stop), thread.join(), loop.close()


def test_a_programs_own_daemon_and_tier_keep_kv(socket_path, open_cache, engine):
    first, keys = prompt(4 * CHUNK), Chain.of(prompt(4 * CHUNK), MODEL, CHUNK, False).keys
    with own_daemon(socket_path, shelf := Shelf()) as run, open_cache(address=socket_path, timeout=30) as cache:
        for one in (first, prompt(4 * CHUNK, seed=1)):
            assert engine.store(cache, one) == 4 * CHUNK and cache.flush()
        assert len(shelf.records) == 8 and cache.stats()["own"]
        assert run(lambda store: store.locate(keys, ["memory"], soon())) == [None] * 4
        assert run(lambda store: store.locate(keys, None, soon())) == ["shelf"] * 4
        assert run(lambda store: store.locate(keys, ["shelf"], soon())) == ["shelf"] * 4
        assert engine.load(cache, first) == 4 * CHUNK


def test_a_program_copies_for_itself(cache, engine):
    engine.compute(one := prompt(2 * CHUNK))
    chain, blocks, copier = Chain.of(one, MODEL, CHUNK, False), np.array(engine.blocks), Copier(1)
    connection = Connection(cache.address, 30)
    with moves.save(connection, chain, engine.pages, blocks, 0, None) as transfer:
        copier.run(transfer)
    engine.wipe()
    blocks = np.array(engine.blocks)
    with connection.lease() as (lease, arena):
        slots = connection.call(wire.Read(lease, chain.keys, 30), wire.Slots).slots
        copier.run(Transfer(chain, dict(enumerate(slots)), arena, engine.pages, blocks, range(2 * CHUNK), False))
    engine.check(one, engine.read().new_ones(2 * CHUNK).bool())
    assert parts_of(engine.pages, MODEL.kinds[0]).bit_count() == slots[0].parts
    connection.fail(CacheFault("closed")), connection.watch()


def test_a_writer_and_a_reader_work_alone(tmp_path):
    async def round_trip():
        index, data = Index(1 << 20, counters := Counter()), bytearray(range(64))
        parts = DiskTier(str(tmp_path), 1 << 20), index, lambda _: [memoryview(data)], counters
        writer, reader = Writer(*parts), Reader(*parts)
        index.publish(index.allocate(HEADER))
        writer.put(Job(1, [KEY], [KEY]))
        assert await writer.reach(1, soon())
        index.remove(KEY)
        data[:] = bytes(64)
        assert await reader.load(index.allocate((await reader.describe([KEY], soon()))[KEY]))
        reader.close(), writer.close()
        return data

    assert asyncio.run(round_trip()) == bytes(range(64))
    assert Entry(HEADER, [], 0, False, True).transient


def test_the_disk_tier_describes_and_reads_one_key(tmp_path):
    with contextlib.closing(DiskTier(str(tmp_path), 1 << 20)) as disk:
        assert disk.write(HEADER, [memoryview(bytes(64))], ()) and disk.describe(KEY) == HEADER
        assert disk.read(HEADER, [memoryview(bytearray(64))]) is True
        next(tmp_path.rglob(f"*{SUFFIX}")).write_bytes(b"torn")
        with pytest.raises(BadRecord):
            disk.describe(KEY)
        assert disk.describe(KEY) is None and disk.read(HEADER, [memoryview(bytearray(64))]) is False
