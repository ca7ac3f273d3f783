"""The few calls of CUDA's driver, or ROCm's, that a copy makes.

A call through torch or Triton's launcher gives up the GIL, and beside a busy thread it takes 5 ms to get it back. So
the calls of a copy are written down first, as a `CallList`, and one compiled loop makes them all without the GIL.
"""

import array
import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from kvloom.core.jit import compiled

MAX_ARGUMENTS = 11  # those of cuLaunchKernel
MAX_BATCH_RUNS = 1024  # driver 580 has crashed on a batch of 50,000 (vLLM issue 49276)
_RELAXED_CAPTURE = 2
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY = 91
# A CUmemcpyAttributes that reads its source in stream order, and asks for the copy engines rather than a kernel.
_BATCH_ATTRIBUTES = array.array("i", [1, 0, 0, 0, 0, 1])


class FunctionNames(NamedTuple):
    load_module: str
    get_function: str
    set_capture_mode: str
    launch: str
    copy_to_device: str
    copy_to_host: str
    copy_batch: str | None


CUDA = FunctionNames(
    load_module="cuModuleLoadData",
    get_function="cuModuleGetFunction",
    set_capture_mode="cuThreadExchangeStreamCaptureMode",
    launch="cuLaunchKernel",
    copy_to_device="cuMemcpyHtoDAsync_v2",
    copy_to_host="cuMemcpyDtoHAsync_v2",
    copy_batch="cuMemcpyBatchAsync",  # from CUDA 12.8 on
)
ROCM = FunctionNames(
    load_module="hipModuleLoadData",
    get_function="hipModuleGetFunction",
    set_capture_mode="hipThreadExchangeStreamCaptureMode",
    launch="hipModuleLaunchKernel",
    copy_to_device="hipMemcpyHtoDAsync",
    copy_to_host="hipMemcpyDtoHAsync",
    copy_batch=None,
)


class Target(NamedTuple):
    """A GPU, as Triton names it."""

    backend: str
    architecture: int | str
    warp_size: int


class KernelSpec(NamedTuple):
    """A function of `triton_kernels.py`, with values for its constants."""

    name: str
    constants: Mapping[str, int]


class Binary(NamedTuple):
    image: bytes
    symbol: str
    threads: int
    shared_bytes: int


class Kernel(NamedTuple):
    """A kernel that is loaded on a device."""

    handle: int
    threads: int
    shared_bytes: int


class Runs:
    """Room for ranges of bytes to copy. The rows of `table` are their host addresses, device addresses and sizes."""

    def __init__(self, count: int) -> None:
        self.table = np.empty((3, count), np.int64)
        first = self.table.ctypes.data
        self.row_addresses = first, first + 8 * count, first + 16 * count


class Driver:
    """One device's driver. A thread must have used that device through torch before it loads or calls anything."""

    def __init__(self, library: Any, names: FunctionNames, target: Target) -> None:
        self._library = library
        self._names = names
        self._target = target
        self.launch = self._address(names.launch)
        self.copy_to_device = self._address(names.copy_to_device)
        self.copy_to_host = self._address(names.copy_to_host)
        self.copy_batch = self._address(names.copy_batch) if hasattr(library, names.copy_batch or "") else None

    def load(self, spec: KernelSpec) -> Kernel:
        """Compile a kernel and load it. Raises ImportError without Triton."""
        from kvloom.client.copy.gpu.triton_kernels import compile_kernel

        binary = compile_kernel(spec, self._target)
        module = ctypes.c_void_p()
        function = ctypes.c_void_p()
        self._call(self._names.load_module, ctypes.byref(module), binary.image)
        self._call(self._names.get_function, ctypes.byref(function), module, binary.symbol.encode())
        return Kernel(function.value or 0, binary.threads, binary.shared_bytes)

    def ignore_graph_captures(self) -> None:
        """Let this thread page-lock memory without spoiling a CUDA graph that another thread is capturing."""
        self._call(self._names.set_capture_mode, ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))

    def _address(self, name: str | None) -> int:
        return ctypes.cast(getattr(self._library, name or ""), ctypes.c_void_p).value or 0

    def _call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"CUDA error {error} in {name}")


class CallList:
    """Calls that queue work on streams. Keep the list until that work has ended, as it owns memory that is read."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._rows = array.array("q")  # for each call, the function and MAX_ARGUMENTS
        self._kept: list[object] = []

    def __len__(self) -> int:
        return len(self._rows) // (1 + MAX_ARGUMENTS)

    def upload(self, stream: int, target: int, words: NDArray[np.int64]) -> None:
        self._kept.append(words)
        self._add(self._driver.copy_to_device, target, words.ctypes.data, words.nbytes, stream)

    def copy(self, stream: int, runs: Runs, chosen: range, *, to_host: bool, page_locked: bool) -> None:
        """Add one call for all the chosen runs where the driver can do that, and otherwise one for each."""
        if self._driver.copy_batch and page_locked and len(chosen) > 1:
            self._kept.append(runs)
            for first in chosen[::MAX_BATCH_RUNS]:
                host, device, sizes = (row + 8 * first for row in runs.row_addresses)
                ends = (host, device) if to_host else (device, host)
                count = min(MAX_BATCH_RUNS, chosen.stop - first)
                first_run = self._words([0, 0])  # to which the attributes apply
                failed_run = first_run + 8
                attributes = _BATCH_ATTRIBUTES.buffer_info()[0]
                self._add(self._driver.copy_batch, *ends, sizes, count, attributes, first_run, 1, failed_run, stream)
            return
        for host, device, size in runs.table[:, chosen.start : chosen.stop].T.tolist():
            if to_host:
                self._add(self._driver.copy_to_host, host, device, size, stream)
            else:
                self._add(self._driver.copy_to_device, device, host, size, stream)

    def launch(self, stream: int, kernel: Kernel, grid: tuple[int, int], arguments: Sequence[int]) -> None:
        # Triton appends up to two arguments of its own, for scratch memory that these kernels do not use.
        values = [*arguments, 0, 0]
        first = self._words(values)
        pointers = self._words(range(first, first + 8 * len(values), 8))
        block = kernel.threads, 1, 1
        self._add(self._driver.launch, kernel.handle, *grid, 1, *block, kernel.shared_bytes, stream, pointers)

    def run(self) -> None:
        """Make the calls in order. It stops at the first that fails, and raises."""
        if error := _make_calls(self._rows.buffer_info()[0], len(self)):
            raise RuntimeError(f"CUDA error {error} while queueing work")

    def _add(self, function: int, *arguments: int) -> None:
        self._rows.fromlist([function, *arguments] + [0] * (MAX_ARGUMENTS - len(arguments)))

    def _words(self, values: Iterable[int]) -> int:
        """Keep the values as 64-bit integers, and return their address."""
        words = array.array("q", values)
        self._kept.append(words)
        return words.buffer_info()[0]


def _emit_call(_context: Any, builder: Any, _types: Any, arguments: Any) -> Any:
    """Call the function whose address starts a row, with the rest of the row.

    On 64-bit Linux every integer argument takes one register or stack slot, and a function ignores surplus ones.
    """
    word = ir.IntType(64)
    row = builder.inttoptr(arguments[0], word.as_pointer())
    function, *values = (builder.load(builder.gep(row, [word(n)])) for n in range(1 + MAX_ARGUMENTS))
    signature = ir.FunctionType(ir.IntType(32), [word] * MAX_ARGUMENTS)
    return builder.call(builder.inttoptr(function, signature.as_pointer()), values)


_call_row = intrinsic(lambda _, row: (types.int32(types.int64), _emit_call))


@compiled
def _make_calls(rows: int, count: int) -> int:
    for number in range(count):
        error: int = _call_row(rows + number * 8 * (1 + MAX_ARGUMENTS))
        if error:
            return error
    return 0


@functools.cache
def _open_gpu_driver(device: torch.device) -> Driver:
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        # torch's own library depends on the HIP runtime that torch uses, so its symbols include that one's.
        target = Target("hip", gpu.gcnArchName.split(":")[0], gpu.warp_size)
        return Driver(ctypes.CDLL("libtorch_hip.so"), ROCM, target)
    library = ctypes.CDLL("libcuda.so.1")
    # Without this attribute, as under WSL, a batch that touches the arena is an illegal access, which ends the engine.
    can_batch = ctypes.c_int(0)
    library.cuDeviceGetAttribute(ctypes.byref(can_batch), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY, device.index)
    names = CUDA if can_batch.value else CUDA._replace(copy_batch=None)
    return Driver(library, names, Target("cuda", 10 * gpu.major + gpu.minor, 32))


# By device type, as `streams.RUNTIMES`. Tests put a stand-in here for the CPU.
DRIVERS: dict[str, Callable[[torch.device], Driver]] = {"cuda": _open_gpu_driver}


def open_driver(device: torch.device) -> Driver:
    return DRIVERS[device.type](device)
