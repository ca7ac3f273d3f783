"""A blend's kernels go through Triton's real launcher and compiler, for GPUs that need not be present."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kvloom.blend.gpu import attention
from kvloom.blend.gpu.attention import BlendKernels, KeyList, LayerKeys, TokenRows

CPU = torch.device("cpu")
# Each with the shared memory that a kernel can have on it, and the index of a tiling that fits there.
TARGETS = [
    (GPUTarget("cuda", 80, 32), 163 << 10, 1),
    (GPUTarget("cuda", 90, 32), 227 << 10, 0),
    (GPUTarget("cuda", 100, 32), 227 << 10, 0),
    (GPUTarget("hip", "gfx942", 64), 64 << 10, 2),
]


def compile_instead_of_running(monkeypatch, target):
    """Return a set, which gets the binary of each kernel that is launched from now on."""
    binaries = set()
    run = JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binaries.add(run(kernel, *arguments, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_device=lambda: target, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(attention, "_check_close", lambda *_: None)
    monkeypatch.setattr(BlendKernels, "_on_device", contextlib.nullcontext)
    return binaries


@pytest.mark.parametrize(("target", "shared_bytes", "index"), TARGETS, ids=[str(target.arch) for target, *_ in TARGETS])
def test_the_self_test_compiles_all_that_any_request_needs(monkeypatch, target, shared_bytes, index):
    binaries = compile_instead_of_running(monkeypatch, target)
    _, tiling = attention.TILINGS[index]
    kernels = BlendKernels(CPU, torch.bfloat16, 128, 128, tiling)
    kernels.run_self_test()
    assert len(binaries) == 4
    assert max(binary.metadata.shared for binary in binaries) <= shared_bytes

    # By default, Triton compiles a kernel again for an integer that is 1, or a multiple of 16.
    for num_keys, num_tokens, kv_heads, group_size in ((4096, 16, 8, 4), (1, 1, 1, 1), (33, 7, 16, 16)):
        positions = torch.arange(num_keys)
        rows = TokenRows(positions // 16, positions % 16)
        keys, values = torch.empty(256, 16, kv_heads, 256, dtype=torch.bfloat16).chunk(2, -1)
        source = LayerKeys(KeyList(rows, positions, positions[:num_tokens]), keys, values)
        queries = torch.empty(num_tokens, kv_heads * group_size, 128, dtype=torch.bfloat16)
        attended = kernels.attend(queries, [source], 1.0, window=16)
        kernels.add_squared_weights(torch.empty(kv_heads, num_keys), attended, source, first_token=num_tokens - 1)
        kernels.rotate(keys, rows, positions, torch.arange(128), torch.empty(128, dtype=torch.float64))
    assert len(binaries) == 4
