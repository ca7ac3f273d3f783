"""A program that is built from kvloom's parts, as they were released."""

import contextlib
import time

import numpy as np
import pytest

from kvloom import wire
from kvloom.chain import Chain
from kvloom.client import CacheFault, Connection
from kvloom.kv import moves
from kvloom.kv.copier import Copier
from kvloom.kv.transfer import Transfer, parts_of
from kvloom.record import BadRecord, Header
from kvloom.store.tiers.disk import SUFFIX, DiskTier

from support import CHUNK, MODEL, prompt

KEY = bytes(range(32))
HEADER = Header(KEY, bytes(32), 0, 1, "model", "", 1, 1, 64)


def soon():
    return time.monotonic() + 30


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


def test_the_disk_tier_describes_and_reads_one_key(tmp_path):
    with contextlib.closing(DiskTier(str(tmp_path), 1 << 20)) as disk:
        assert disk.write(HEADER, [memoryview(bytes(64))], ()) and disk.describe(KEY) == HEADER
        assert disk.read(HEADER, [memoryview(bytearray(64))]) is True
        next(tmp_path.rglob(f"*{SUFFIX}")).write_bytes(b"torn")
        with pytest.raises(BadRecord):
            disk.describe(KEY)
        assert disk.describe(KEY) is None and disk.read(HEADER, [memoryview(bytearray(64))]) is False
