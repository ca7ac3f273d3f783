"""The few calls of CUDA's driver, or ROCm's, that a copy makes.

A call through torch or through Triton's launcher gives up the GIL, and beside a busy thread it takes 5 ms to get it
back. So the calls of a copy are first recorded in a `CallList`, and one compiled loop makes them all without the GIL.
"""

import array
import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from kvloom.core.jit import compiled

WORD_BYTES = 8  # every argument and every item of a table is a 64-bit word
MAX_ARGUMENTS = 11  # those of cuLaunchKernel
WORDS_PER_CALL = 1 + MAX_ARGUMENTS  # the function's address, and its arguments
MAX_BATCH_RUNS = 1024  # driver 580 has crashed on a batch of 50,000 (vLLM issue 49276)
CUDA_WARP_SIZE = 32

# Values from cuda.h.
_STREAM_CAPTURE_MODE_RELAXED = 2
_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY = 91
# A CUmemcpyAttributes that reads its source in stream order, and asks for the copy engines rather than a kernel.
_BATCH_ATTRIBUTES = array.array("i", [1, 0, 0, 0, 0, 1])


class DriverFunctionNames(NamedTuple):
    """What one vendor's library calls the functions that kvloom uses."""

    load_module: str
    get_function: str
    set_capture_mode: str
    launch: str
    copy_to_device: str
    copy_to_host: str
    copy_batch: str | None


CUDA = DriverFunctionNames(
    load_module="cuModuleLoadData",
    get_function="cuModuleGetFunction",
    set_capture_mode="cuThreadExchangeStreamCaptureMode",
    launch="cuLaunchKernel",
    copy_to_device="cuMemcpyHtoDAsync_v2",
    copy_to_host="cuMemcpyDtoHAsync_v2",
    copy_batch="cuMemcpyBatchAsync",  # from CUDA 12.8 on
)
ROCM = DriverFunctionNames(
    load_module="hipModuleLoadData",
    get_function="hipModuleGetFunction",
    set_capture_mode="hipThreadExchangeStreamCaptureMode",
    launch="hipModuleLaunchKernel",
    copy_to_device="hipMemcpyHtoDAsync",
    copy_to_host="hipMemcpyDtoHAsync",
    copy_batch=None,
)


class CompileTarget(NamedTuple):
    """A type of GPU, as Triton names it."""

    backend: str
    architecture: int | str
    warp_size: int


class KernelSpec(NamedTuple):
    """A kernel of triton_kernels.py by its name, with values for its compile-time constants."""

    name: str
    constants: Mapping[str, int]


class LoadedKernel(NamedTuple):
    """A kernel on a device, with what its launch needs."""

    handle: int
    threads_per_block: int
    shared_memory_bytes: int


class DmaRuns:
    """A table for ranges of bytes to copy. Its three rows are their host addresses, device addresses and sizes."""

    def __init__(self, max_runs: int) -> None:
        self.table = np.empty((3, max_runs), np.int64)
        self._address = self.table.ctypes.data
        self._row_bytes = WORD_BYTES * max_runs

    def array_addresses(self, first_run: int) -> tuple[int, int, int]:
        """Return the address of each row from `first_run` on, as a batched copy takes them."""
        first_row = self._address + WORD_BYTES * first_run
        return first_row, first_row + self._row_bytes, first_row + 2 * self._row_bytes


class Driver:
    """One device's driver. A thread must have used that device through torch before it loads or calls anything."""

    def __init__(self, library: ctypes.CDLL, names: DriverFunctionNames, target: CompileTarget) -> None:
        self._library = library
        self._names = names
        self._target = target
        # The addresses of the functions that a `CallList` calls.
        self.launch = self._function_address(names.launch)
        self.copy_to_device = self._function_address(names.copy_to_device)
        self.copy_to_host = self._function_address(names.copy_to_host)
        self.copy_batch: int | None = None
        if names.copy_batch and hasattr(library, names.copy_batch):
            self.copy_batch = self._function_address(names.copy_batch)

    def load(self, spec: KernelSpec) -> LoadedKernel:
        """Compile a kernel and load it onto the device. Without Triton, it raises ImportError."""
        from kvloom.client.copy.gpu.triton_kernels import compile_kernel  # late, as Triton need not be installed

        binary = compile_kernel(spec.name, spec.constants, *self._target)
        module = ctypes.c_void_p()
        function = ctypes.c_void_p()
        self._call(self._names.load_module, ctypes.byref(module), binary.image)
        self._call(self._names.get_function, ctypes.byref(function), module, binary.symbol.encode())
        return LoadedKernel(function.value or 0, binary.threads_per_block, binary.shared_memory_bytes)

    def ignore_graph_captures(self) -> None:
        """Let this thread page-lock memory without invalidating a CUDA graph that another thread is capturing."""
        self._call(self._names.set_capture_mode, ctypes.byref(ctypes.c_int(_STREAM_CAPTURE_MODE_RELAXED)))

    def _function_address(self, name: str) -> int:
        return ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value or 0

    def _call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"CUDA error {error} in {name}")


class CallList:
    """Records calls that queue work on streams, until `run` makes them. A `stream` is the driver's handle of one.

    Keep the list until that work has ended, because it owns memory that the work reads.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._calls = array.array("q")  # WORDS_PER_CALL for each
        self._keep_alive: list[object] = []

    def __len__(self) -> int:
        return len(self._calls) // WORDS_PER_CALL

    def upload(self, stream: int, device_address: int, words: NDArray[np.int64]) -> None:
        """Add the copy of a table to the device."""
        self._keep_alive.append(words)
        self._add_call(self._driver.copy_to_device, device_address, words.ctypes.data, words.nbytes, stream)

    def copy(self, stream: int, runs: DmaRuns, indices: range, *, to_host: bool, is_page_locked: bool) -> None:
        """Add the DMA of the runs at `indices`: batched if the driver can do that, and otherwise a call for each."""
        if self._driver.copy_batch and is_page_locked and len(indices) > 1:
            self._add_batched_copies(self._driver.copy_batch, stream, runs, indices, to_host=to_host)
            return
        for host_address, device_address, size in runs.table[:, indices.start : indices.stop].T.tolist():
            if to_host:
                self._add_call(self._driver.copy_to_host, host_address, device_address, size, stream)
            else:
                self._add_call(self._driver.copy_to_device, device_address, host_address, size, stream)

    def launch(self, stream: int, kernel: LoadedKernel, grid: tuple[int, int], arguments: Sequence[int]) -> None:
        """Add the launch of a kernel."""
        # Triton appends up to two arguments of its own, for scratch memory that these kernels do not use.
        values = [*arguments, 0, 0]
        first_value = self._keep_words(values)
        pointers = self._keep_words(range(first_value, first_value + WORD_BYTES * len(values), WORD_BYTES))
        grid_dim = (*grid, 1)
        block_dim = (kernel.threads_per_block, 1, 1)
        self._add_call(
            self._driver.launch, kernel.handle, *grid_dim, *block_dim, kernel.shared_memory_bytes, stream, pointers
        )

    def run(self) -> None:
        """Make the calls in order. At the first that fails, it stops and raises RuntimeError."""
        address, _ = self._calls.buffer_info()
        if error := _make_calls(address, len(self)):
            raise RuntimeError(f"CUDA error {error} while queueing work")

    def _add_batched_copies(self, function: int, stream: int, runs: DmaRuns, indices: range, *, to_host: bool) -> None:
        """Add a call of cuMemcpyBatchAsync for every MAX_BATCH_RUNS."""
        self._keep_alive.append(runs)
        attributes, _ = _BATCH_ATTRIBUTES.buffer_info()
        num_attributes = 1
        for first_run in indices[::MAX_BATCH_RUNS]:
            on_host, on_device, sizes = runs.array_addresses(first_run)
            targets, sources = (on_host, on_device) if to_host else (on_device, on_host)
            num_runs = min(MAX_BATCH_RUNS, indices.stop - first_run)
            # The first word says that the attributes apply from run 0 on. The driver writes a failed run to the second.
            attribute_starts = self._keep_words([0, 0])
            failed_run = attribute_starts + WORD_BYTES
            self._add_call(
                function,
                targets,
                sources,
                sizes,
                num_runs,
                attributes,
                attribute_starts,
                num_attributes,
                failed_run,
                stream,
            )

    def _add_call(self, function: int, *arguments: int) -> None:
        padding = [0] * (MAX_ARGUMENTS - len(arguments))
        self._calls.fromlist([function, *arguments, *padding])

    def _keep_words(self, values: Iterable[int]) -> int:
        """Keep the values as an array of words for as long as this list lives, and return the array's address."""
        words = array.array("q", values)
        self._keep_alive.append(words)
        address, _ = words.buffer_info()
        return address


def _emit_call(_context: object, builder: ir.IRBuilder, _signature: object, arguments: list[ir.Value]) -> ir.Value:
    """Emit one recorded call: that of the function whose address is its first word, with the other words.

    On 64-bit Linux every integer argument takes one register or stack slot, and a function ignores surplus ones.
    """
    word = ir.IntType(64)
    call = builder.inttoptr(arguments[0], word.as_pointer())
    function, *values = [builder.load(builder.gep(call, [word(index)])) for index in range(WORDS_PER_CALL)]
    function_type = ir.FunctionType(ir.IntType(32), [word] * MAX_ARGUMENTS)
    return builder.call(builder.inttoptr(function, function_type.as_pointer()), values)


_make_call = intrinsic(lambda _, call_address: (types.int32(types.int64), _emit_call))


@compiled
def _make_calls(address: int, num_calls: int) -> int:
    """Make the calls that are recorded at `address`. Return the error of the first that fails, or 0."""
    for index in range(num_calls):
        error: int = _make_call(address + index * WORD_BYTES * WORDS_PER_CALL)
        if error:
            return error
    return 0


@functools.cache
def _open_gpu_driver(device: torch.device) -> Driver:
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        target = CompileTarget("hip", gpu.gcnArchName.split(":")[0], gpu.warp_size)
        # torch's own library depends on the HIP runtime that torch uses, so its symbols include that runtime's.
        return Driver(ctypes.CDLL("libtorch_hip.so"), ROCM, target)

    library = ctypes.CDLL("libcuda.so.1")
    # Without this attribute, as under WSL, a batch that touches the arena is an illegal access, which ends the engine.
    can_batch = ctypes.c_int(0)
    library.cuDeviceGetAttribute(ctypes.byref(can_batch), _CAN_USE_HOST_POINTER_FOR_REGISTERED_MEMORY, device.index)
    names = CUDA if can_batch.value else CUDA._replace(copy_batch=None)
    return Driver(library, names, CompileTarget("cuda", 10 * gpu.major + gpu.minor, CUDA_WARP_SIZE))


# By device type, like `streams.RUNTIMES`. Tests add a stand-in for "cpu".
DRIVERS: dict[str, Callable[[torch.device], Driver]] = {"cuda": _open_gpu_driver}


def open_driver(device: torch.device) -> Driver:
    """Return the device's driver. A process opens it once."""
    return DRIVERS[device.type](device)
