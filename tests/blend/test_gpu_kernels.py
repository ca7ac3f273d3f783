"""A blend's Triton kernels, against torch. Without a GPU, they run in Triton's interpreter."""

import logging
import math

import pytest
import torch

from kvloom.blend.gpu import attention
from kvloom.blend.gpu.attention import BlendKernels, KeyList, LayerKeys, TokenRows, open_kernels
from kvloom.blend.rope import Rotation

pytestmark = pytest.mark.gpu

BLOCK_SIZE = 16
NUM_BLOCKS = 24
KV_HEADS = 2
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# The type, the sizes of K and V, and the query heads that share a KV head.
SHAPES = [
    (torch.bfloat16, 128, 128, 4),
    (torch.float16, 24, 40, 7),
    (torch.float32, 4, 4, 1),
    (torch.float16, 256, 256, 2),
]


@pytest.fixture
def device(request, runtime):
    torch.manual_seed(0)
    return torch.empty(0, device=request.config.option.device).device


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


class Layer:
    """Shuffled pages with K and V side by side, as vLLM has them. Only `positions` have KV, and the rest is NaN."""

    def __init__(self, device, dtype, key_dim, value_dim, positions):
        shape = (NUM_BLOCKS, BLOCK_SIZE, KV_HEADS, key_dim + value_dim)
        self.pool = torch.full(shape, math.nan, dtype=dtype, device=device)
        self.keys, self.values = self.pool.split([key_dim, value_dim], -1)
        self.index = (torch.randperm(NUM_BLOCKS).to(device)[positions // BLOCK_SIZE], positions % BLOCK_SIZE)
        self.pool[self.index] = torch.randn(len(positions), *shape[2:]).to(device, dtype)
        self.rows = TokenRows(*self.index)


@pytest.mark.parametrize(("window", "keys_per_split"), [(None, 512), (None, 64), (70, 64)])
@pytest.mark.parametrize(("dtype", "key_dim", "value_dim", "group_size"), SHAPES, ids=str)
def test_scattered_tokens_attend_to_the_keys_before_them_that_have_kv(
    device, monkeypatch, dtype, key_dim, value_dim, group_size, window, keys_per_split
):
    monkeypatch.setattr(attention, "MIN_KEYS_PER_SPLIT", keys_per_split)
    key_positions = torch.cat([torch.arange(150), torch.arange(190, 301)]).to(device)
    query_positions = key_positions[torch.randperm(len(key_positions))[:37].sort().values]
    layer = Layer(device, dtype, key_dim, value_dim, key_positions)
    queries = torch.randn(KV_HEADS * group_size, 37, key_dim).to(device, dtype).transpose(0, 1)

    keys, values = (side[layer.index].double().repeat_interleave(group_size, 1) for side in (layer.keys, layer.values))
    distance = query_positions[:, None] - key_positions
    scores = torch.einsum("thd,khd->htk", queries.double(), keys) * 0.2
    weights = scores.masked_fill((distance < 0) | (distance >= (window or math.inf)), -math.inf).softmax(-1)
    expected_sums = weights[:, 5:].square().unflatten(0, (KV_HEADS, -1)).sum((1, 2))

    kernels = open_kernels(device, dtype, key_dim, value_dim)
    source = LayerKeys(KeyList(layer.rows, key_positions, query_positions), layer.keys, layer.values)
    attended = kernels.attend(queries, [source], 0.2, window)
    sums = torch.ones(KV_HEADS, len(key_positions), device=device)
    kernels.add_squared_weights(sums, attended, source, first_token=5)
    assert relative_error(attended.output, torch.einsum("htk,khd->thd", weights, values)) < TOLERANCES[dtype]
    assert relative_error(sums - 1, expected_sums) < 1e-3
    assert relative_error(attended.output, torch.einsum("htk,khd->thd", scores.softmax(-1), values)) > 0.3


@pytest.mark.parametrize(("dtype", "key_dim", "value_dim"), [shape[:3] for shape in SHAPES], ids=str)
def test_the_rotation_is_torchs_at_any_shift_and_touches_nothing_else(device, dtype, key_dim, value_dim):
    layer = Layer(device, dtype, key_dim, value_dim, torch.arange(7, 60, device=device))
    speeds = 1e4 ** -torch.linspace(0, 1, key_dim // 2, dtype=torch.float64)
    rotation = Rotation(torch.arange(key_dim).roll(key_dim // 2), torch.cat([-speeds, speeds]))
    shifts = torch.randint(-(1 << 20), 1 << 20, (len(layer.rows),))
    before = layer.pool.clone()
    expected = rotation.apply(layer.keys[layer.index].double(), rotation.cos_sin(shifts).to(device))

    kernels = open_kernels(device, dtype, key_dim, value_dim)
    kernels.rotate(layer.keys, layer.rows, shifts.to(device), *rotation.kernel_tables(device))
    assert relative_error(layer.keys[layer.index], expected) < TOLERANCES[dtype]
    layer.keys[layer.index] = before[..., :key_dim][layer.index]
    torch.testing.assert_close(layer.pool, before, rtol=0, atol=0, equal_nan=True)


def test_the_kernels_refuse_pages_that_they_would_misread(device):
    kernels = open_kernels(device, torch.float16, 16, 16)
    pool = torch.zeros(2, 4, 2, 48, dtype=torch.float16, device=device)
    good = pool[..., :16]
    assert kernels.can_read([good], [pool[..., 16:32]])
    for bad in (pool[..., 1:17], pool[..., :32:2], pool[..., :24], good.float(), pool[..., :20].clone()[..., :16]):
        assert not kernels.can_read([good], [bad])


def test_a_kernel_that_fails_its_self_test_is_not_used(device, monkeypatch, caplog):
    monkeypatch.setattr(BlendKernels, "rotate", lambda *_: None)
    with caplog.at_level(logging.WARNING, "kvloom"):
        assert open_kernels(device, torch.float32, 4, 4) is None
    assert "rotate failed its self-test" in caplog.text


def test_a_tiling_that_the_gpu_cannot_run_gives_way_to_the_next(device, monkeypatch):
    impossible = attention.Tiling(rows=24, keys=16, num_warps=4, num_stages=1)
    possible = impossible._replace(rows=32)
    monkeypatch.setattr(attention, "TILINGS", ((256, impossible), (256, possible)))
    assert open_kernels(device, torch.float16, 16, 16)._tiling == possible
