"""Makes vLLM's CUDA wheel believe in a GPU. The model lies on the meta device, and the KV cache in host memory."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import importlib.machinery
import mmap
import os
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numba
import torch


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int
    multi_processor_count: int


GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 79 << 30, 132),
    "b200": Gpu("NVIDIA B200", (10, 0), 178 << 30, 148),
}
DEVICE_COUNT = 8
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton, although it has no driver
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # or vLLM asks NVIDIA's server whether kernels can be had
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # a worker inherits the fakes
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
COMPILED_MODULES = [
    *("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._flashmla_C", "vllm._flashmla_extension_C"),
    *("vllm._flashkda_C", "vllm._deepselect_C", "vllm.third_party.deep_gemm", "vllm.vllm_flash_attn.cute"),
    *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
    *("flashinfer", "cutlass", "cuda", "quack", "tilelang", "tokenspeed_mla"),
]
SLOW_IMPORTS = [
    "kvloom.client.cache",
    "kvloom.engines.vllm.connector",
    "vllm.compilation.backends",
    "vllm.engine.arg_utils",
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.transformers",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.v1.attention.backends.flashinfer",
    "vllm.v1.attention.backends.flex_attention",
    "vllm.v1.attention.backends.triton_attn",
    "vllm.v1.attention.backends.turboquant_attn",
    "vllm.v1.engine.core",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.worker.gpu.model_states.mamba_hybrid",
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator",
    "vllm.v1.worker.gpu_worker",
]


class CompiledModules:
    """An import hook. Each of COMPILED_MODULES, and all below it, is a module in which every name exists."""

    def find_spec(self, name, path=None, target=None):
        if any(name == top or name.startswith(f"{top}.") for top in COMPILED_MODULES):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        anything = mock.MagicMock(name=module.__name__)
        module.__getattr__ = lambda name: getattr(anything, name)


class CudaIsMeta(torch.overrides.TorchFunctionMode):
    """A tensor that is asked for on the GPU is made on the meta device, and none is pinned."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        kwargs = {name: _off_the_gpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "meta"
        return function(*map(_off_the_gpu, args), **kwargs)


def _off_the_gpu(value):
    return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _untouched_memory(size):
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class HostMemoryDriver(mock.MagicMock):
    """CUDA's virtual memory calls. A reservation is untouched host memory, so there is nothing to map."""

    def granularity(self, *_):
        return 2 << 20

    def reserve(self, size):
        self.memory = _untouched_memory(size)
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def uint8_tensor(self, address, size, device):
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


class Inert:
    """A stream or an event of vLLM's."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return mock.MagicMock()


def install(gpu):
    """Fake one of GPUS, by name, and import vLLM. Call it before anything else imports vLLM. It cannot be undone."""
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    gc.disable()
    for module in ("torch._inductor.compile_fx", "xgrammar"):  # these must not see the fakes
        importlib.import_module(module)
    numba.njit(lambda: 0)()  # numba takes a second to set itself up, which each rank would repeat
    _fake_compiled_code()
    _fake_device_queries(GPUS[gpu])
    _skip_files_and_processes()
    _fake_kv_cache_memory()
    _fake_links_between_gpus()
    for module in SLOW_IMPORTS:  # once, and not in each fork
        importlib.import_module(module)
    torch.compile(torch.abs)  # the first call builds dynamo's tables
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or Triton lists its objects as leaks


def _fake_compiled_code():
    sys.meta_path.insert(0, CompiledModules())
    torch.library.register_fake = lambda *_, **__: lambda function: function  # it fails for an op that is not there
    torch.ops._C = mock.MagicMock(name="ops._C")
    torch.ops._moe_C = mock.MagicMock(name="ops._moe_C")
    torch.ops._flashkda_C.get_workspace_size = lambda *_: 1
    torch.ops._C.get_cuda_view_from_cpu_tensor = lambda tensor: tensor.to("meta")
    importlib.import_module("flashinfer.utils").get_trtllm_gen_multi_ctas_kv_counter_bytes = lambda *_: 1


def _fake_device_queries(gpu):
    nvml = mock.MagicMock(NVMLError=OSError)
    nvml.nvmlDeviceGetCount.return_value = DEVICE_COUNT
    nvml.nvmlDeviceGetName.return_value = gpu.name
    nvml.nvmlDeviceGetCudaComputeCapability.return_value = gpu.capability
    nvml.nvmlDeviceGetMemoryInfo.return_value.total = gpu.memory
    sys.modules["vllm.third_party.pynvml"] = importlib.import_module("vllm.third_party").pynvml = nvml
    major, minor = gpu.capability
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        total_memory=gpu.memory,
        multi_processor_count=gpu.multi_processor_count,
        is_integrated=False,
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": gpu.capability,
        "get_device_name": gpu.name,
        "get_memory_info": (gpu.memory, gpu.memory),
        "device_count": DEVICE_COUNT,
        "current_stream": Inert(),
        "graph_pool_handle": (0, 1),
        "device_index": contextlib.nullcontext(),
        **dict.fromkeys(["current_device", "current_device_index", "max_memory_allocated"], 0),
        **dict.fromkeys(["synchronize", "empty_cache", "empty_host_cache", "reset_peak_memory_stats", "set_stream"]),
    }
    for owner in (torch.cuda, torch.accelerator):
        for query in answers.keys() & dir(owner):
            setattr(owner, query, lambda *_, answer=answers[query], **__: answer)
    torch.Stream = torch.Event = torch.cuda.Stream = torch.cuda.Event = Inert
    torch.version.cuda = "13.0"


def _fake_kv_cache_memory():
    from vllm.platforms import current_platform
    from vllm.utils import extensible_tensor
    from vllm.v1.worker import utils

    current_platform.is_cumem_allocator_available = lambda: True
    memory_driver = HostMemoryDriver()
    extensible_tensor.get_vmm_driver = lambda: memory_driver
    resize = extensible_tensor.ExtensibleTensor.resize_segments_  # zeroing would touch gigabytes that are zero already
    extensible_tensor.ExtensibleTensor.resize_segments_ = lambda self, sizes, zero_new=False: resize(self, sizes)
    # This allocates a cache that is not extensible.
    utils._allocate_kv_cache_buffer = lambda size, _: torch.frombuffer(_untouched_memory(size), dtype=torch.int8)


def _fake_links_between_gpus():
    """Ranks meet over gloo, and exchange no activations."""
    from torch.distributed import _symmetric_memory
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
    from vllm.platforms import cuda, current_platform

    shm_broadcast.sched_yield = lambda: time.sleep(0.001)  # eight ranks that spin would starve each other
    cuda._cuda_device_count_stateless = lambda *_: DEVICE_COUNT
    current_platform.set_device = lambda _: None
    communicator = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    current_platform.get_device_communicator_cls = lambda: communicator
    DeviceCommunicatorBase.ca_comm = None  # no custom all-reduce
    _symmetric_memory.empty = torch.empty
    _symmetric_memory.rendezvous = _rendezvous


def _rendezvous(tensor, _group):
    handle = mock.MagicMock(multicast_ptr=0)
    handle.get_buffer.return_value = tensor
    return handle


def _skip_files_and_processes():
    from vllm.model_executor.model_loader import base_loader, default_loader
    from vllm.model_executor.models import registry
    from vllm.platforms import cuda, current_platform
    from vllm.v1.core.sched import scheduler

    assert current_platform.is_cuda(), "this needs vLLM's CUDA wheel"

    def choose_files(self, model, model_config):  # which are what the connector knows the model by
        self._prepare_weights(model_config.model, None, model_config.revision, True, None)

    default_loader.DefaultModelLoader.load_weights = choose_files
    base_loader.process_weights_after_loading = lambda *_: None
    registry._run_in_subprocess = lambda inspect: inspect()
    scheduler.MultiModalBudget = _encoder_budget

    def backend_or_fail(backend):  # vLLM would pass over one that lacks a module, and choose another
        try:
            return backend.get_class()
        except (ImportError, OSError) as error:
            raise RuntimeError(f"{backend.name} needs more in COMPILED_MODULES: {error}") from error

    cuda._get_attn_backend_class = backend_or_fail


def _encoder_budget(vllm_config, _registry):
    """Stand in for vLLM's `MultiModalBudget`, which needs a tokenizer and an image processor."""
    tokens = vllm_config.scheduler_config.max_num_batched_tokens
    return SimpleNamespace(encoder_compute_budget=tokens, encoder_cache_size=tokens, mm_max_toks_per_item={})
