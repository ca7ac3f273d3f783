"""Direct I/O: records of the same bytes at any alignment, and no second copy of the KV in the page cache."""

import contextlib
import errno
import fcntl
import itertools
import mmap
import os
import random

import numpy as np
import pytest

from kvloom.cli.bench.hardware_limits import bytes_in_page_cache
from kvloom.core import record
from kvloom.core.record import Header
from kvloom.store.allocator import PAGE_BYTES, Allocator
from kvloom.store.tiers.disk import DiskTier, direct_io

from support import records

MIB = 1 << 20
KEY = b"k" * 32


@pytest.fixture
def tier(tmp_path, cleanup):
    return cleanup.enter_context(contextlib.closing(DiskTier(str(tmp_path), 1 << 30)))


@pytest.fixture
def needs_direct_io(tmp_path):
    probe = tmp_path / "probe"
    with contextlib.suppress(OSError), open(os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", 0) as file:
        file.write(mmap.mmap(-1, PAGE_BYTES))
        if not bytes_in_page_cache([probe]):
            return
    pytest.skip("the temporary directory has no direct I/O")


def views_at(offset, sizes):
    """Return views that lie one after the other, from `offset` bytes past the start of a page. Also return all."""
    memory = memoryview(mmap.mmap(-1, offset + sum(sizes) + PAGE_BYTES))
    ends = np.cumsum([offset, *sizes]).tolist()
    return [memory[start:end] for start, end in itertools.pairwise(ends)], memory


def round_trip(tier, offset, sizes, token_bytes=b""):
    """Write random bytes and read them back. Return the file that format v1 prescribes for them."""
    scope = b"scope" if token_bytes else b""
    header = Header(KEY, bytes(32), 0, 1, "model", "", 1, 1, sum(sizes), scope=scope, token_bytes=token_bytes)
    payload, source = views_at(offset, sizes)
    for view in payload:
        view[:] = random.Random(len(view)).randbytes(len(view))
    assert tier.write(header, payload, ())
    into, target = views_at(offset, sizes)
    assert tier.read(tier.describe(KEY), into) == header
    assert bytes(target) == bytes(source)  # so nothing beside the views was written either
    return b"".join(record.build_record(header, payload))


def refuse_the_flag(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)


def refuse_the_transfers(monkeypatch):
    def refusing(real):
        def call(fd, buffers):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(fd, [buffers[0][:70_000]])  # and a call may move less than it was asked to

        return call

    monkeypatch.setattr(os, "readv", refusing(os.readv))
    monkeypatch.setattr(os, "writev", refusing(os.writev))


@pytest.mark.parametrize("file_system", [lambda _: None, refuse_the_flag, refuse_the_transfers])
def test_a_record_has_the_same_bytes_at_any_alignment_and_on_any_file_system(file_system, tier, tmp_path, monkeypatch):
    file_system(monkeypatch)
    for offset, sizes, token_bytes in [
        (0, [3 * MIB], b""),
        (0, [8], b""),
        (0, [PAGE_BYTES + 1], b"ids." * 3000),
        (64, [MIB, MIB + 100], b"ids."),
        (0, [MIB + 64, 2 * MIB - 64, PAGE_BYTES, 7], b""),
        (0, [2 * PAGE_BYTES], b"ids." * 1024),
    ]:
        expected = round_trip(tier, offset, sizes, token_bytes)
        (path,) = records(tmp_path)
        assert path.read_bytes() == expected


@pytest.mark.parametrize(("offset", "is_copied"), [(0, False), (64, True)])
def test_aligned_kv_is_never_copied(offset, is_copied, tier, monkeypatch):
    copied_sizes = []
    copy = direct_io._copy
    monkeypatch.setattr(direct_io, "_copy", lambda *views: (copied_sizes.append(len(views[0])), copy(*views)))
    round_trip(tier, offset, [2 * MIB, MIB])
    assert (sum(copied_sizes) > 2 * PAGE_BYTES) == is_copied


@pytest.mark.usefixtures("needs_direct_io")
@pytest.mark.parametrize(("offset", "size"), [(0, 4 * MIB), (64, 4 * MIB + 100)])
def test_writes_and_reads_leave_the_page_cache_empty(offset, size, tier, tmp_path):
    round_trip(tier, offset, [size], b"ids.")
    assert bytes_in_page_cache(records(tmp_path)) < size / 100
    records(tmp_path)[0].read_bytes()
    assert bytes_in_page_cache(records(tmp_path)) > size / 2


def test_large_entries_start_at_a_page_beside_entries_of_any_size():
    arena = Allocator(64 * MIB)
    for small_bytes in (40, 1000, 5000):
        arena.allocate(3, small_bytes)
        offset, _ = arena.allocate(8, 128 << 10)
        assert offset % PAGE_BYTES == 0
        arena.free((offset, 8), 128 << 10)
    assert arena.allocate(1, arena.capacity - arena.used)  # the padding came back too
