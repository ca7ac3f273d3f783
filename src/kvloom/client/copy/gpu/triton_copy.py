"""Queues a copy as batches that each fill a staging buffer: one DMA call and one Triton kernel a batch.

The kernel finds the pages through tables of addresses, and a DMA call takes all of a batch's runs in the arena. So the
number of calls follows from the bytes alone, whatever the layers, blocks and fragments.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.copy.gpu.driver import CallList, Driver, KernelSpec, Runs
from kvloom.client.copy.gpu.page_lock import LockedRange
from kvloom.client.copy.plan import KindPlan
from kvloom.client.copy.streams import Lane
from kvloom.client.pages import Pages
from kvloom.core.jit import compiled_with_gil

ALIGNMENT = 16  # bytes that a thread of the aligned kernel moves at once
KV_ALIGNMENT = 256  # a staging buffer starts with the tables, and the KV follows
SPAN_WORDS = 5
VIEW_WORDS = 7
MOVE_ALIGNED = KernelSpec("move_parts", {"ALIGNED": True, "TOKENS": 64})
MOVE_BYTES = KernelSpec("move_parts", {"ALIGNED": False, "TOKENS": 32})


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
        item_bytes = pages.keys[0].element_size()
        key_bytes = pages.keys[0].shape[3] * item_bytes
        views = pages.addresses(plan.layers)
        tables = np.empty(SPAN_WORDS * len(plan.spans) + 2 * VIEW_WORDS * len(views) + blocks.size, np.int64)
        entry_token_bytes = len(views) * pages.heads * pages.token_bytes
        words, longest, aligned = _fill_tables(
            plan.spans, views, blocks, pages.block_size, item_bytes, entry_token_bytes, tables
        )
        views_offset = 8 * SPAN_WORDS * len(plan.spans)
        blocks_offset = views_offset + 8 * 2 * VIEW_WORDS * len(views)
        kv_offset = 8 * words + -8 * words % KV_ALIGNMENT

        largest_part = longest * pages.token_bytes
        for lane in lanes:
            lane.grow(kv_offset + largest_part)
        capacity = min(lane.size for lane in lanes) - kv_offset
        kv_addresses = np.array([lane.address + kv_offset for lane in lanes], np.int64)
        runs = Runs(plan.parts.size * (2 + largest_part // locked.piece_bytes))
        batches = np.empty((plan.parts.size, 6), np.int64)
        count = _cut_batches(
            plan.parts, plan.spans, pages.token_bytes, capacity, kv_addresses, locked, runs.table, batches
        )

        spec, kernel = (MOVE_ALIGNED, self._move_aligned) if aligned else (MOVE_BYTES, self._move_bytes)
        token_tiles = -(-longest // spec.constants["TOKENS"])
        shape = len(views), pages.heads, pages.block_size, key_bytes, pages.token_bytes - key_bytes, item_bytes
        calls = CallList(self._driver)
        keep.append(calls)
        for number, batch in enumerate(batches[:count].tolist()):
            first_part, end_part, first_run, end_run, offset, host_end = batch
            lane = lanes[number % len(lanes)]
            stream = lane.stream.cuda_stream
            if number < len(lanes):
                calls.upload(stream, lane.address, tables[:words])
            chosen = range(first_run, end_run)
            page_locked = host_end <= locked.end
            if not storing:
                calls.copy(stream, runs, chosen, to_host=False, page_locked=page_locked)
            places = [lane.address + at for at in (kv_offset - offset, 0, views_offset, blocks_offset)]
            calls.launch(stream, kernel, (end_part - first_part, token_tiles), (*places, first_part, *shape, storing))
            if storing:
                calls.copy(stream, runs, chosen, to_host=True, page_locked=page_locked)
        calls.run()

    def check(self, device: torch.device) -> None:
        """Copy a little KV in both directions with both kernels, and raise unless every byte is right."""
        lane = Lane(device, 1 << 16, priority=0)
        blocks = np.array([[1, 0]], np.int64)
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


@compiled_with_gil
def _fill_tables(
    spans: Any, views: Any, blocks: Any, block_size: int, item_bytes: int, entry_token_bytes: int, tables: Any
) -> tuple[int, int, bool]:
    """Write the three tables that `triton_kernels.move_parts` describes, one after the other.

    Returns the words written, the tokens of the longest entry, and whether the aligned kernel can move the pages.
    """
    word = 0
    offset = 0
    longest = 0
    first_block = blocks.shape[1]
    end_block = 0
    for span in spans:
        _, tokens, start, stop = span
        for column in range(4):
            tables[word + column] = span[column]
        tables[word + 4] = offset
        word += SPAN_WORDS
        offset += tokens * entry_token_bytes
        longest = max(longest, tokens)
        first_block = min(first_block, start // block_size)
        end_block = max(end_block, (stop + block_size - 1) // block_size)

    aligned = True
    for layer in range(len(views)):
        for view in (views[layer, 0], views[layer, -1]):  # without values, the kernel moves no byte of the second
            address, block_stride, token_stride, head_stride, element_stride, dim, group = view
            offsets = address | block_stride | token_stride | head_stride | dim * item_bytes
            aligned &= element_stride == item_bytes and offsets % ALIGNMENT == 0
            for column in range(6):
                tables[word + column] = view[column]
            tables[word + 6] = group * (end_block - first_block) - first_block  # only the copy's blocks are sent
            word += VIEW_WORDS

    for table in blocks:
        for block in table[first_block:end_block]:
            tables[word] = block
            word += 1
    return word, longest, aligned


@compiled_with_gil
def _cut_batches(
    parts: Any, spans: Any, token_bytes: int, capacity: int, buffers: Any, locked: LockedRange, runs: Any, batches: Any
) -> int:
    """Cut the parts, in the kernel's order, into batches of at most `capacity` bytes. Returns their number.

    The batches take `buffers` in turn. Parts that are adjacent in the arena make one run, which ends where a
    page-locked piece does, as one DMA cannot span two. A part whose address is 0 is in no run.

    runs: filled as [3, run], the address in the arena, the address in the buffer, and the size
    batches: filled as [batch, 6], the first and end part, the first and end run, the offset of the first part among
        all parts, and the highest end of its runs in the arena
    """
    batch = -1
    run = 0
    offset = 0
    for part, (entry, head, layer) in enumerate(np.ndindex(parts.shape[0], parts.shape[2], parts.shape[1])):
        size = spans[entry, 1] * token_bytes
        if batch < 0 or offset + size - batches[batch, 4] > capacity:
            batch += 1
            buffer = buffers[batch % len(buffers)]
            batches[batch, 0] = part
            batches[batch, 2] = run
            batches[batch, 4] = offset
            batches[batch, 5] = 0
        host = parts[entry, layer, head]
        staged = buffer + offset - batches[batch, 4]
        left = size if host else 0
        while left:
            in_piece = (host - locked.start) & (locked.piece_bytes - 1)
            length = min(left, locked.piece_bytes - in_piece)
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
