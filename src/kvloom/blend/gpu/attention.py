"""Attention of scattered tokens to an engine's pages, and the rotation of those pages, by the blend's Triton kernels.

Its memory is that of the pass's own tokens, and a few numbers for each key.
"""

import contextlib
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvloom.client.copy import streams

log = logging.getLogger("kvloom")

VECTOR_BYTES = 16
MIN_DOT_SIZE = 16  # of each side of a matrix product in Triton
WANTED_PROGRAMS = 256  # a pass with fewer splits its keys among more programs, so that it fills the GPU
MIN_KEYS_PER_SPLIT = 512
ROTATION_TILE_TOKENS = 16
SELF_TEST_TOLERANCE = 0.03  # the relative error that rounding to 16 bits can explain

_LOG2_E = math.log2(math.e)


class Tiling(NamedTuple):
    """How the attention kernel divides its work."""

    rows: int
    keys: int
    num_warps: int
    num_stages: int


# From the fastest to the one that needs the least shared memory, each with the widest head that it suits, in bytes.
TILINGS = (
    (256, Tiling(rows=128, keys=64, num_warps=8, num_stages=5)),
    (256, Tiling(rows=128, keys=64, num_warps=8, num_stages=3)),
    (512, Tiling(rows=64, keys=32, num_warps=4, num_stages=2)),
    (math.inf, Tiling(rows=16, keys=16, num_warps=4, num_stages=1)),
)


class TokenRows:
    """Some tokens of views that are [block, token, head, dim], as the offsets that the kernels take."""

    def __init__(self, blocks: torch.Tensor, offsets_in_block: torch.Tensor) -> None:
        self._blocks = blocks
        self._offsets_in_block = offsets_in_block
        self._offsets_by_strides: dict[tuple[int, int], torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._blocks)

    def offsets_in(self, view: torch.Tensor) -> torch.Tensor:
        """Return each token's offset in the view, in vectors. Views with equal strides share the result."""
        strides = (_stride(view, 0), _stride(view, 1))
        if strides not in self._offsets_by_strides:
            self._offsets_by_strides[strides] = self._blocks * strides[0] + self._offsets_in_block * strides[1]
        return self._offsets_by_strides[strides]


class KeyList:
    """Keys at ascending positions, of which each token of a pass sees those up to its own position."""

    def __init__(self, rows: TokenRows, positions: torch.Tensor, query_positions: torch.Tensor) -> None:
        self.rows = rows
        self.positions = positions
        self._query_positions = query_positions
        self.ends = torch.searchsorted(positions, query_positions, right=True, out_int32=True)
        self._starts_by_window: dict[int | None, torch.Tensor] = {None: torch.zeros_like(self.ends)}

    def starts(self, window: int | None) -> torch.Tensor:
        """Return the index of the first key that each token sees. `window` is a sliding layer's."""
        if window and window not in self._starts_by_window:
            last_hidden = self._query_positions - window
            self._starts_by_window[window] = torch.searchsorted(self.positions, last_hidden, right=True, out_int32=True)
        return self._starts_by_window[window]


class LayerKeys(NamedTuple):
    """A list of keys with one layer's K and V, which are [block, token, head, dim]."""

    key_list: KeyList
    keys: torch.Tensor
    values: torch.Tensor


class Attended(NamedTuple):
    """A layer's attention, with all that its weights can be computed from again."""

    output: torch.Tensor  # [token, head, dim]
    log_sums: torch.Tensor  # [token, head]
    queries: torch.Tensor
    scale: float
    window: int | None


class BlendKernels:
    """The kernels for the KV of one model. Threads may share it."""

    def __init__(self, device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int, tiling: Tiling) -> None:
        """Without Triton, it raises ImportError."""
        from kvloom.blend.gpu import triton_kernels

        self._kernels = triton_kernels
        self._device = device
        self._dtype = dtype
        self._key_dim = key_dim
        self._value_dim = value_dim
        self._tiling = tiling
        self._padded_dim = max(1 << (max(key_dim, value_dim) - 1).bit_length(), MIN_DOT_SIZE)
        self._vector = VECTOR_BYTES // dtype.itemsize

    def can_read(self, keys: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> bool:
        """Return whether these views have the model's type and head sizes, and are aligned."""
        return all(
            view.dtype == self._dtype and view.shape[-1] == dim and _is_aligned(view)
            for views, dim in ((keys, self._key_dim), (values, self._value_dim))
            for view in views
        )

    def attend(self, queries: torch.Tensor, sources: Sequence[LayerKeys], scale: float, window: int | None) -> Attended:
        """Return the attention of `queries`, which are [token, head, dim], to the keys of all sources together."""
        queries = self.as_aligned(queries)
        num_tokens, num_heads, key_dim = queries.shape
        num_kv_heads = sources[0].keys.shape[2]
        if key_dim != self._key_dim or num_heads % num_kv_heads or num_tokens != len(sources[0].key_list.ends):
            raise ValueError(f"queries of shape {tuple(queries.shape)} do not fit the keys")
        group_size = num_heads // num_kv_heads
        num_tiles = -(-num_tokens * group_size // self._tiling.rows)
        max_splits = -(-WANTED_PROGRAMS // (num_tiles * num_kv_heads))
        splits = [min(-(-len(source.key_list.rows) // MIN_KEYS_PER_SPLIT), max_splits) for source in sources]
        outputs = queries.new_empty(sum(splits), num_tokens, num_heads, self._value_dim)
        log_sums = queries.new_empty(sum(splits), num_tokens, num_heads, dtype=torch.float32)

        first_split = 0
        with self._on_device():
            for (key_list, keys, values), num_splits in zip(sources, splits, strict=True):
                num_key_tiles = -(-len(key_list.rows) // self._tiling.keys)
                self._kernels.attend[num_tiles, num_kv_heads, num_splits](
                    queries,
                    keys,
                    values,
                    key_list.rows.offsets_in(keys),
                    key_list.rows.offsets_in(values),
                    key_list.starts(window),
                    key_list.ends,
                    outputs,
                    log_sums,
                    scale=scale * _LOG2_E,
                    num_tokens=num_tokens,
                    group_size=group_size,
                    query_token_stride=_stride(queries, 0),
                    query_head_stride=_stride(queries, 1),
                    key_head_stride=_stride(keys, 2),
                    value_head_stride=_stride(values, 2),
                    first_split=first_split,
                    keys_per_split=-(-num_key_tiles // num_splits) * self._tiling.keys,
                    KEY_DIM=self._key_dim,
                    VALUE_DIM=self._value_dim,
                    PADDED_DIM=self._padded_dim,
                    VECTOR=self._vector,
                    ROWS=self._tiling.rows,
                    KEYS=self._tiling.keys,
                    num_warps=self._tiling.num_warps,
                    num_stages=self._tiling.num_stages,
                    enable_fp_fusion=True,
                )
                first_split += num_splits
            if first_split > 1:
                self._kernels.merge_splits[num_tokens * num_heads,](
                    outputs,
                    log_sums,
                    first_split,
                    VALUE_DIM=self._value_dim,
                    PADDED_DIM=self._padded_dim,
                    num_warps=1,
                    enable_fp_fusion=True,
                )
        return Attended(outputs[0], log_sums[0], queries, scale, window)

    def add_squared_weights(self, sums: torch.Tensor, attended: Attended, source: LayerKeys, first_token: int) -> None:
        """Add to `sums`, which is [KV head, key], the squares of the attention of the tokens from `first_token` on."""
        key_list, keys, _ = source
        queries = attended.queries
        num_kv_heads, num_keys = sums.shape
        tile_size = self._tiling.keys
        with self._on_device():
            self._kernels.add_squared_weights[-(-num_keys // tile_size), num_kv_heads](
                queries,
                keys,
                key_list.rows.offsets_in(keys),
                key_list.starts(attended.window),
                key_list.ends,
                attended.log_sums,
                sums,
                scale=attended.scale * _LOG2_E,
                first_token=first_token,
                num_tokens=len(queries),
                num_keys=num_keys,
                group_size=queries.shape[1] // num_kv_heads,
                query_token_stride=_stride(queries, 0),
                query_head_stride=_stride(queries, 1),
                key_head_stride=_stride(keys, 2),
                KEY_DIM=self._key_dim,
                PADDED_DIM=self._padded_dim,
                VECTOR=self._vector,
                ROWS=tile_size,
                KEYS=tile_size,
                num_stages=1,
                enable_fp_fusion=True,
            )

    def rotate(
        self, side: torch.Tensor, rows: TokenRows, shifts: torch.Tensor, partners: torch.Tensor, turns: torch.Tensor
    ) -> None:
        """Rotate some tokens of a layer's K or V, each by its shift. The kernel `rotate` describes the tables."""
        with self._on_device():
            self._kernels.rotate[-(-len(rows) // ROTATION_TILE_TOKENS),](
                side,
                rows.offsets_in(side),
                shifts,
                partners,
                turns,
                num_tokens=len(rows),
                num_heads=side.shape[2],
                head_stride=_stride(side, 2),
                DIM=side.shape[3],
                PADDED_DIM=self._padded_dim,
                VECTOR=self._vector,
                TOKENS=ROTATION_TILE_TOKENS,
                num_stages=1,
                enable_fp_fusion=True,
            )

    def as_aligned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor in the model's type and aligned, which takes a copy only if it is not."""
        tensor = tensor.to(self._dtype)
        return tensor if _is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)

    def run_self_test(self) -> None:
        """Compile every kernel, and raise RuntimeError unless each gives what torch does."""
        num_keys = 40
        num_heads = 2
        generator = torch.Generator().manual_seed(0)

        def random_vectors(num_tokens: int, dim: int) -> torch.Tensor:
            return torch.randn(num_tokens, num_heads, dim, generator=generator).to(self._device, self._dtype)

        positions = torch.arange(num_keys, device=self._device)
        query_positions = positions[3::6].contiguous()
        queries = random_vectors(len(query_positions), self._key_dim)
        keys = random_vectors(num_keys, self._key_dim)
        values = random_vectors(num_keys, self._value_dim)
        scale = self._key_dim**-0.5
        scores = torch.einsum("thd,khd->htk", queries.float(), keys.float()) * scale
        weights = scores.masked_fill(positions > query_positions[:, None], -math.inf).softmax(-1)

        # The same keys twice over give the same output, at half of each weight.
        rows = TokenRows(torch.zeros_like(positions), positions)
        source = LayerKeys(KeyList(rows, positions, query_positions), keys[None], values[None])
        attended = self.attend(queries, [source, source], scale, window=None)
        _check_close("attend", attended.output, torch.einsum("htk,khd->thd", weights, values.float()))
        sums = torch.zeros(num_heads, num_keys, device=self._device)
        self.add_squared_weights(sums, attended, source, first_token=0)
        _check_close("add_squared_weights", sums, (weights / 2).square().sum(1))

        # Five quarters of a turn put each dimension's partner in its place.
        for side in (keys, values):
            partners = torch.arange(side.shape[-1], device=self._device).flip(0)
            turns = torch.full_like(partners, 0.25, dtype=torch.float64)
            expected = side[..., partners]
            self.rotate(side[None], rows, torch.full_like(positions, 5), partners, turns)
            _check_close("rotate", side, expected)

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the pages' GPU is the current one, as that is where Triton launches."""
        return streams.RUNTIMES[self._device.type].device(self._device)


def open_kernels(device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> BlendKernels | None:
    """Return compiled and tested kernels, or None on a CPU or if they cannot be used."""
    if not streams.has_streams(device):
        return None
    problem = f"its heads are no multiple of {VECTOR_BYTES} bytes"
    if not math.gcd(key_dim, value_dim) * dtype.itemsize % VECTOR_BYTES:
        head_bytes = max(key_dim, value_dim) * dtype.itemsize
        # Products in 32 bits do not run on tensor cores, and their large tiles take long to compile.
        suited = [tiling for max_bytes, tiling in TILINGS if head_bytes <= max_bytes]
        for tiling in suited if dtype.itemsize < 4 else suited[-1:]:
            try:
                kernels = BlendKernels(device, dtype, key_dim, value_dim, tiling)
                kernels.run_self_test()
                return kernels
            except Exception as error:  # noqa: BLE001 (whatever Triton or the GPU lacks, torch can still blend)
                problem = repr(error)
    log.warning("cannot use the blend's Triton kernels (%s), so blends use attention masks and are slower", problem)
    return None


def _stride(tensor: torch.Tensor, axis: int) -> int:
    """Return a stride in vectors."""
    return tensor.stride(axis) * tensor.itemsize // VECTOR_BYTES


def _is_aligned(tensor: torch.Tensor) -> bool:
    """Return whether each row of the last axis is contiguous, and starts at a multiple of VECTOR_BYTES."""
    *strides, last_stride = tensor.stride()
    common_bytes = math.gcd(*strides) * tensor.itemsize
    return last_stride == 1 and not math.gcd(tensor.data_ptr(), common_bytes) % VECTOR_BYTES


def _check_close(kernel: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    if not error <= SELF_TEST_TOLERANCE:  # so that a NaN fails too
        raise RuntimeError(f"the kernel {kernel} failed its self-test")
