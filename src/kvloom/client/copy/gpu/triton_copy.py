"""Queues a GPU's copy as batches that each fill a staging buffer, with one DMA call and one Triton kernel a batch.

The kernel finds the pages through tables of addresses, and one DMA call takes all of a batch's runs in the arena. So
the number of calls follows from the bytes alone, whatever the layers, blocks and fragments.

A staging buffer contains the kernel's three tables, and then the KV of one batch:

    spans | views | block tables | padding | parts
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvloom.client.copy.gpu.driver import WORD_BYTES, CallList, DmaRuns, Driver, KernelSpec
from kvloom.client.copy.gpu.page_lock import LockedRange
from kvloom.client.copy.plan import KindPlan
from kvloom.client.copy.streams import Lane
from kvloom.client.pages import Pages
from kvloom.core.jit import compiled_with_gil

VECTOR_BYTES = 16  # that a thread of the aligned kernel moves at once
KV_ALIGNMENT_BYTES = 256  # of the first part in a staging buffer
SPAN_WORDS = 5  # of an entry, in the kernel's table of spans
VIEW_WORDS = 7  # of a layer's K or V, in its table of views
SELF_TEST_BUFFER_BYTES = 1 << 16

MOVE_ALIGNED = KernelSpec("move_parts", {"ALIGNED": True, "TOKENS": 64})
MOVE_BYTES = KernelSpec("move_parts", {"ALIGNED": False, "TOKENS": 32})

# The rows of `DmaRuns.table`: a run's address in the arena, its address in the staging buffer, and its size.
RUN_HOST, RUN_DEVICE, RUN_BYTES = range(3)
# The columns of a batch, which `_cut_into_batches` describes.
BATCH_COLUMNS = 6
FIRST_PART, END_PART, FIRST_RUN, END_RUN, START_OFFSET, HOST_END = range(BATCH_COLUMNS)


class TritonCopy:
    """Queues copies through the kernel `move_parts`."""

    def __init__(self, driver: Driver) -> None:
        """Compile and load both forms of the kernel."""
        self._driver = driver
        self._move_aligned = driver.load(MOVE_ALIGNED)
        self._move_bytes = driver.load(MOVE_BYTES)

    def queue(
        self,
        lanes: Sequence[Lane],
        pages: Pages,
        blocks: NDArray[np.int64],
        kind: KindPlan,
        locked: LockedRange,
        keep_alive: list[object],
        *,
        storing: bool,
    ) -> None:
        """Queue the copy as batches that take the lanes in turn.

        What it adds to `keep_alive` must live until the copy has ended.
        """
        itemsize = pages.keys[0].element_size()
        key_bytes = pages.keys[0].shape[3] * itemsize
        value_bytes = pages.token_bytes - key_bytes
        num_layers = len(kind.layers)

        # Write the kernel's tables.
        span_words = SPAN_WORDS * len(kind.spans)
        view_words = 2 * VIEW_WORDS * num_layers
        tables = np.empty(span_words + view_words + blocks.size, np.int64)
        views = pages.view_table(kind.layers)
        entry_token_bytes = num_layers * pages.num_heads * pages.token_bytes
        table_words, max_entry_tokens, is_aligned = _fill_tables(
            kind.spans, views, blocks, pages.block_size, itemsize, entry_token_bytes, tables
        )
        views_offset = WORD_BYTES * span_words
        blocks_offset = views_offset + WORD_BYTES * view_words
        kv_offset = -(-WORD_BYTES * table_words // KV_ALIGNMENT_BYTES) * KV_ALIGNMENT_BYTES

        # Cut the parts into batches that fit behind the tables.
        max_part_bytes = max_entry_tokens * pages.token_bytes
        for lane in lanes:
            lane.ensure_size(kv_offset + max_part_bytes)
        capacity = min(lane.size for lane in lanes) - kv_offset
        kv_addresses = np.array([lane.address + kv_offset for lane in lanes], np.int64)
        max_runs_per_part = 2 + max_part_bytes // locked.piece_bytes
        runs = DmaRuns(kind.parts.size * max_runs_per_part)
        batches = np.empty((kind.parts.size, BATCH_COLUMNS), np.int64)
        num_batches = _cut_into_batches(
            kind.parts, kind.spans, pages.token_bytes, capacity, kv_addresses, locked, runs.table, batches
        )

        # Record each batch's calls, and then make them all.
        spec = MOVE_ALIGNED if is_aligned else MOVE_BYTES
        kernel = self._move_aligned if is_aligned else self._move_bytes
        programs_per_part = -(-max_entry_tokens // spec.constants["TOKENS"])
        geometry = (num_layers, pages.num_heads, pages.block_size, key_bytes, value_bytes, itemsize)
        calls = CallList(self._driver)
        keep_alive.append(calls)
        for index, batch in enumerate(batches[:num_batches].tolist()):
            first_part, end_part, first_run, end_run, start_offset, host_end = batch
            lane = lanes[index % len(lanes)]
            stream = lane.stream.cuda_stream
            if index < len(lanes):  # the lane's first batch
                calls.upload(stream, lane.address, tables[:table_words])

            # The kernel counts offsets from part 0, so it is told where that part would lie.
            staging_address = lane.address + kv_offset - start_offset
            table_addresses = (lane.address, lane.address + views_offset, lane.address + blocks_offset)
            arguments = (staging_address, *table_addresses, first_part, *geometry, storing)
            grid = (end_part - first_part, programs_per_part)
            run_indices = range(first_run, end_run)
            is_page_locked = host_end <= locked.end
            if storing:
                calls.launch(stream, kernel, grid, arguments)
                calls.copy(stream, runs, run_indices, to_host=True, is_page_locked=is_page_locked)
            else:
                calls.copy(stream, runs, run_indices, to_host=False, is_page_locked=is_page_locked)
                calls.launch(stream, kernel, grid, arguments)
        calls.run()

    def run_self_test(self, device: torch.device) -> None:
        """Store and load a little KV with both forms of the kernel. Raise RuntimeError unless every byte is right."""
        lane = Lane(device, SELF_TEST_BUFFER_BYTES, priority=0)
        self._test_round_trip(device, lane, row_bytes=VECTOR_BYTES)
        self._test_round_trip(device, lane, row_bytes=3)  # not aligned

    def _test_round_trip(self, device: torch.device, lane: Lane, row_bytes: int) -> None:
        """Store one layer of two heads from two blocks, and load it into other pages."""
        block_table = [1, 0]
        block_size = 4
        num_heads = 2
        num_tokens = len(block_table) * block_size
        shape = (2, len(block_table), block_size, num_heads, row_bytes)  # [side, block, token, head, byte]
        kv = torch.from_numpy(np.random.default_rng(0).integers(1, 256, shape, np.uint8))
        expected_parts = kv[:, block_table].permute(3, 0, 1, 2, 4).flatten(1)  # [head, byte of its part]
        part_bytes = expected_parts.shape[1]

        # A gap follows each part, so that each is a run of its own.
        arena = expected_parts.new_zeros(num_heads, 2, part_bytes, pin_memory=device.type == "cuda")
        parts = arena[:, 0]
        locked = LockedRange(arena.data_ptr(), arena.data_ptr() + arena.numel(), piece_bytes=1 << 20)
        kind = KindPlan(
            layers=[0],
            parts=np.array([[[part.data_ptr() for part in parts]]], np.int64),
            spans=np.array([[0, num_tokens, 0, num_tokens]], np.int64),
        )
        blocks = np.array([block_table], np.int64)

        source = kv.to(device)
        target = torch.zeros_like(kv).to(device)
        keep_alive: list[object] = []
        try:
            self.queue([lane], Pages(source[:1], source[1:]), blocks, kind, locked, keep_alive, storing=True)
            self.queue([lane], Pages(target[:1], target[1:]), blocks, kind, locked, keep_alive, storing=False)
        finally:
            lane.stream.synchronize()
        if not (torch.equal(parts, expected_parts) and torch.equal(target.cpu(), kv)):
            raise RuntimeError("the kernel's self-test gave wrong bytes")


@compiled_with_gil
def _fill_tables(
    spans: NDArray[np.int64],
    views: NDArray[np.int64],
    blocks: NDArray[np.int64],
    block_size: int,
    itemsize: int,
    entry_token_bytes: int,
    tables: NDArray[np.int64],
) -> tuple[int, int, bool]:
    """Write the three tables that `triton_kernels.move_parts` describes into `tables`, one after the other.

    `entry_token_bytes` is one token's KV for all heads and layers. Return the words written, the tokens of the longest
    entry, and whether the aligned kernel can move these pages.
    """
    word = 0
    entry_offset = 0
    max_entry_tokens = 0
    first_block = blocks.shape[1]
    end_block = 0
    for span in spans:
        _, entry_tokens, start, stop = span
        for column in range(4):
            tables[word + column] = span[column]
        tables[word + 4] = entry_offset
        word += SPAN_WORDS
        entry_offset += entry_tokens * entry_token_bytes
        max_entry_tokens = max(max_entry_tokens, entry_tokens)
        first_block = min(first_block, start // block_size)
        end_block = max(end_block, (stop + block_size - 1) // block_size)

    is_aligned = True
    for layer in range(len(views)):
        # Pages without values repeat the keys' view. The kernel moves no byte of the repeat.
        for view in (views[layer, 0], views[layer, -1]):
            address, block_stride, token_stride, head_stride, element_stride, dim, group = view
            offset_bits = address | block_stride | token_stride | head_stride | dim * itemsize
            is_aligned &= element_stride == itemsize and offset_bits % VECTOR_BYTES == 0
            for column in range(6):
                tables[word + column] = view[column]
            # Only the blocks that the copy touches are sent, so this is where the group's block 0 would be.
            tables[word + 6] = group * (end_block - first_block) - first_block
            word += VIEW_WORDS

    for block_table in blocks:
        for block in block_table[first_block:end_block]:
            tables[word] = block
            word += 1
    return word, max_entry_tokens, is_aligned


@compiled_with_gil
def _cut_into_batches(
    parts: NDArray[np.int64],
    spans: NDArray[np.int64],
    token_bytes: int,
    capacity: int,
    buffers: NDArray[np.int64],
    locked: LockedRange,
    runs: NDArray[np.int64],
    batches: NDArray[np.int64],
) -> int:
    """Cut the parts, in the kernel's order, into batches of at most `capacity` bytes. Return the number of batches.

    The batches take the device addresses in `buffers` in turn. Parts that are adjacent in the arena make one run,
    which ends where a page-locked piece does, as one DMA cannot span two. A part whose address is 0 is in no run.

    It fills `runs`, which is a `DmaRuns.table`, and a row of `batches` for each batch:

        FIRST_PART, END_PART   the range of its parts
        FIRST_RUN, END_RUN     the range of its runs
        START_OFFSET           the bytes of all parts before it
        HOST_END               the highest address at which one of its runs ends in the arena
    """
    batch = -1
    num_runs = 0
    offset = 0
    for part, (entry, head, layer) in enumerate(np.ndindex(parts.shape[0], parts.shape[2], parts.shape[1])):
        part_bytes = spans[entry, 1] * token_bytes
        if batch < 0 or offset + part_bytes - batches[batch, START_OFFSET] > capacity:
            batch += 1
            buffer = buffers[batch % len(buffers)]
            batches[batch, FIRST_PART] = part
            batches[batch, FIRST_RUN] = num_runs
            batches[batch, START_OFFSET] = offset
            batches[batch, HOST_END] = 0

        on_host = parts[entry, layer, head]
        on_device = buffer + offset - batches[batch, START_OFFSET]
        bytes_left = part_bytes if on_host else 0
        while bytes_left:
            offset_in_piece = (on_host - locked.start) & (locked.piece_bytes - 1)
            size = min(bytes_left, locked.piece_bytes - offset_in_piece)
            may_extend_last_run = num_runs > batches[batch, FIRST_RUN] and offset_in_piece > 0
            last = num_runs - 1
            if (
                may_extend_last_run
                and on_host - runs[RUN_HOST, last] == on_device - runs[RUN_DEVICE, last] == runs[RUN_BYTES, last]
            ):
                runs[RUN_BYTES, last] += size
            else:
                runs[RUN_HOST, num_runs] = on_host
                runs[RUN_DEVICE, num_runs] = on_device
                runs[RUN_BYTES, num_runs] = size
                num_runs += 1
            on_host += size
            on_device += size
            bytes_left -= size

        offset += part_bytes
        batches[batch, END_PART] = part + 1
        batches[batch, END_RUN] = num_runs
        batches[batch, HOST_END] = max(batches[batch, HOST_END], on_host)
    return batch + 1
