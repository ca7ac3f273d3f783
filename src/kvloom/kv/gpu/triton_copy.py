"""Queues a copy as batches that each fill a staging buffer: one DMA call and one Triton kernel a batch.

The kernel finds the pages through tables of addresses, and a DMA call takes all of a batch's runs in the arena. So the
number of calls follows from the bytes alone, whatever the layers, blocks and fragments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.compiled import compiled_with_gil
from kvloom.kv.gpu.driver import CallList, Driver, KernelSpec, Runs
from kvloom.kv.gpu.lanes import Lane
from kvloom.kv.gpu.page_lock import LockedRange
from kvloom.kv.pages import Pages
from kvloom.kv.transfer import KindPlan

ALIGNMENT = 16  # bytes that a thread of the aligned kernel moves at once
TABLE_ALIGNMENT = 256  # of the KV behind the tables in a staging buffer
MOVE_ALIGNED = KernelSpec("move_parts", {"ALIGNED": True, "TOKENS": 64})
MOVE_BYTES = KernelSpec("move_parts", {"ALIGNED": False, "TOKENS": 32})


@dataclass(frozen=True, slots=True)
class _Tables:
    """What the kernel reads, as one array. The offsets are in bytes, from its start."""

    words: NDArray[np.int64]
    views_offset: int
    blocks_offset: int  # of block 0, though only the blocks that the copy touches are there
    aligned: bool


class TritonCopy:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._move_aligned = driver.load(MOVE_ALIGNED)
        self._move_bytes = driver.load(MOVE_BYTES)

    def queue(
        self,
        lanes: Sequence[Lane],
        pages: Pages,
        blocks: NDArray[np.int64],
        plan: KindPlan,
        locked: LockedRange,
        keep: list[object],
        *,
        storing: bool,
    ) -> None:
        """Queue the copy on the lanes in turn. What it adds to `keep` must live until the copy has ended."""
        lengths = plan.spans[:, 1]
        part_bytes = lengths * pages.token_bytes
        tables = _make_tables(pages, blocks, plan, part_bytes)
        table_bytes = tables.words.nbytes + -tables.words.nbytes % TABLE_ALIGNMENT
        largest_part = int(part_bytes.max())
        for lane in lanes:
            lane.grow(table_bytes + largest_part)
        capacity = min(len(lane.buffer) for lane in lanes) - table_bytes
        buffers = [lane.buffer.data_ptr() for lane in lanes]

        parts = np.ascontiguousarray(plan.parts)
        runs = np.empty((3, parts.size * (2 + largest_part // locked.piece_bytes)), np.int64)
        batches = np.empty((parts.size, 6), np.int64)
        targets = np.array(buffers, np.int64) + table_bytes
        count = _cut_batches(parts, part_bytes, capacity, targets, locked.start, locked.piece_bytes, runs, batches)

        spec, kernel = (MOVE_ALIGNED, self._move_aligned) if tables.aligned else (MOVE_BYTES, self._move_bytes)
        token_tiles = -(-int(lengths.max()) // spec.constants["TOKENS"])
        item_bytes = pages.keys[0].element_size()
        key_bytes = pages.keys[0].shape[3] * item_bytes
        shape = len(plan.layers), pages.heads, pages.block_size, key_bytes, pages.token_bytes - key_bytes, item_bytes
        calls = CallList(self._driver)
        keep.append(calls)
        for number, batch in enumerate(batches[:count].tolist()):
            first_part, end_part, first_run, end_run, offset, host_end = batch
            stream = lanes[number % len(lanes)].stream.cuda_stream
            buffer = buffers[number % len(lanes)]
            if number < len(lanes):
                calls.upload(stream, buffer, tables.words)
            batch_runs = Runs(*runs[:, first_run:end_run])
            page_locked = host_end <= locked.end
            addresses = (
                buffer + table_bytes - offset,
                buffer,
                buffer + tables.views_offset,
                buffer + tables.blocks_offset,
            )
            if not storing:
                calls.copy(stream, batch_runs, to_host=False, page_locked=page_locked)
            calls.launch(
                stream, kernel, (end_part - first_part, token_tiles), (*addresses, first_part, *shape, storing)
            )
            if storing:
                calls.copy(stream, batch_runs, to_host=True, page_locked=page_locked)
        calls.run()

    def check(self, device: torch.device) -> None:
        """Copy a little KV in both directions with both kernels, and raise unless every byte is right."""
        lane = Lane(device, 1 << 16, priority=0)
        blocks = np.array([1, 0], np.int64)
        for row_bytes in (ALIGNMENT, 3):
            # [K or V, block, token, head, byte]
            true = torch.from_numpy(np.random.default_rng(0).integers(1, 256, (2, 2, 4, 2, row_bytes), np.uint8))
            wanted = true[:, [1, 0]].permute(3, 0, 1, 2, 4).flatten(1)  # [head, bytes of its part]
            host = wanted.new_zeros(2, 2, wanted.shape[1], pin_memory=device.type == "cuda")[:, 0]  # in two runs
            parts = np.array([[[part.data_ptr() for part in host]]], np.int64)
            plan = KindPlan([0], parts, np.array([[0, 8, 0, 8]], np.int64))
            locked = LockedRange(host.data_ptr(), host.data_ptr() + 4 * wanted.shape[1], 1 << 20)
            source = true.to(device)
            target = torch.zeros_like(true).to(device)
            keep: list[object] = []
            try:
                self.queue([lane], Pages(source[:1], source[1:]), blocks, plan, locked, keep, storing=True)
                self.queue([lane], Pages(target[:1], target[1:]), blocks, plan, locked, keep, storing=False)
            finally:
                lane.stream.synchronize()
            if not (torch.equal(host, wanted) and torch.equal(target.cpu(), true)):
                raise RuntimeError("the kernel's self-test gave wrong bytes")


def _make_tables(pages: Pages, blocks: NDArray[np.int64], plan: KindPlan, part_bytes: NDArray[np.int64]) -> _Tables:
    """Lay out the tables that `triton_kernels.move_parts` describes."""
    entry_bytes = part_bytes * len(plan.layers) * pages.heads
    spans = np.column_stack([plan.spans, entry_bytes.cumsum() - entry_bytes])
    views = pages.addresses(plan.layers)[:, [0, -1]]  # without values, the kernel moves no byte of the second
    item_bytes = pages.keys[0].element_size()
    contiguous = bool((views[:, :, 4] == item_bytes).all())
    offsets = np.bitwise_or.reduce(views[:, :, :4], axis=None) | np.bitwise_or.reduce(views[0, :, 5] * item_bytes)
    first_block = int(plan.spans[:, 2].min()) // pages.block_size
    end_block = -(-int(plan.spans[:, 3].max()) // pages.block_size)
    view_words = views[:, :, :5].ravel()
    return _Tables(
        words=np.concatenate([spans.ravel(), view_words, blocks[first_block:end_block]]),
        views_offset=spans.nbytes,
        blocks_offset=spans.nbytes + view_words.nbytes - 8 * first_block,
        aligned=contiguous and offsets % ALIGNMENT == 0,
    )


@compiled_with_gil
def _cut_batches(
    parts: Any, part_bytes: Any, capacity: int, buffers: Any, arena: int, piece_bytes: int, runs: Any, batches: Any
) -> int:
    """Cut the parts, in the kernel's order, into batches of at most `capacity` bytes. Returns their number.

    The batches take `buffers` in turn. Parts that are adjacent in the arena make one run, which ends where a
    page-locked piece does, as one DMA cannot span two. A part whose address is 0 is in no run.

    runs: filled as [3, run], the address in the arena, the address in the buffer, and the size
    batches: filled as [batch, 6], the first and end part, the first and end run, the offset of the first part among
        all parts, and the highest end of its runs in the arena
    """
    entries, layers, heads = parts.shape
    batch = -1
    run = 0
    offset = 0
    for part in range(entries * heads * layers):
        entry, in_entry = divmod(part, heads * layers)
        size = part_bytes[entry]
        if batch < 0 or offset + size - batches[batch, 4] > capacity:
            batch += 1
            batches[batch, 0] = part
            batches[batch, 2] = run
            batches[batch, 4] = offset
            batches[batch, 5] = 0
        host = parts[entry, in_entry % layers, in_entry // layers]
        staged = buffers[batch % len(buffers)] + offset - batches[batch, 4]
        left = size if host else 0
        while left:
            in_piece = (host - arena) % piece_bytes
            length = min(left, piece_bytes - in_piece)
            may_join = run > batches[batch, 2] and in_piece > 0
            if may_join and host - runs[0, run - 1] == staged - runs[1, run - 1] == runs[2, run - 1]:
                runs[2, run - 1] += length
            else:
                runs[0, run] = host
                runs[1, run] = staged
                runs[2, run] = length
                run += 1
            host += length
            staged += length
            left -= length
        offset += size
        batches[batch, 1] = part + 1
        batches[batch, 3] = run
        batches[batch, 5] = max(batches[batch, 5], host)
    return batch + 1
