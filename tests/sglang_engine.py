"""Real SGLang on a CPU. `run` starts an engine in a new process, takes it through some steps, and stops it.

SGLang's kernels are built for CUDA, and its host tier expects a GPU. `without_a_gpu` supplies the little that is
missing. It touches neither the scheduler, the page hashes nor the storage interface.
"""

import importlib.abc
import importlib.machinery
import json
import os
import subprocess
import sys
import tempfile
import time
import types

import numpy as np
import torch

from forks import join_or_kill, start_fork
from vllm_engine import ENVIRONMENT

ENGINE_OPTIONS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "dtype": "float32",
    "host": "127.0.0.1",
    "max_total_tokens": 2048,
    "context_length": 2048,
    "disable_overlap_schedule": True,
    "page_size": 64,
    "enable_hierarchical_cache": True,
    "hicache_ratio": 4,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "layer_first",
    "hicache_storage_prefetch_policy": "wait_complete",
}
CPU_ENVIRONMENT = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "SGLANG_CPU_OMP_THREADS_BIND": "0|0"}
TIMEOUT_SECONDS = 500
BACKEND = {"backend_name": "kvloom", "module_path": "kvloom.engines.sglang", "class_name": "KVLoomStorage"}


def run(model, settings, *steps, spawn=False, **options):
    """Take a new engine through the steps, and return the answer to each request.

    A step is a request as a dict, or code as a string, which runs with `engine` and `os` defined. `settings` are
    kvloom's, and `options` SGLang's. Code in the variable SGLANG_TEST_PATCH runs first in each of SGLang's processes.

    With `spawn`, each of those is a new interpreter, as for a user. Otherwise they are forks, which start much sooner.
    """
    backend = {
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": json.dumps(BACKEND | settings),
    }
    engine_options = ENGINE_OPTIONS | backend | options | {"model_path": str(model)}
    environment = os.environ | ENVIRONMENT | CPU_ENVIRONMENT
    _let_files_age(model)
    with tempfile.NamedTemporaryFile("r") as answers:
        job = json.dumps([engine_options, steps, answers.name])
        if spawn:
            command = [sys.executable, __file__]
            subprocess.run(command, input=job, text=True, env=environment, check=True, timeout=TIMEOUT_SECONDS)
        else:
            process = start_fork("sglang_preload", environment, _run_forked_job, job)
            assert join_or_kill(process, TIMEOUT_SECONDS) == 0
        return json.load(answers)


def _let_files_age(folder):
    """Wait until no file could seem newer than a new process, whose start time Linux gives up to a second early."""
    last_written = max(entry.stat().st_mtime for entry in os.scandir(folder))
    time.sleep(max(0, last_written + 1.1 - time.time()))


class _NoKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Anything can be imported from `sgl_kernel`, and nothing called."""

    class Module(types.ModuleType):
        def __getattr__(self, name):
            if name.startswith("__") or name == "convert_weight_packed":  # by which SGLang knows it has AMX kernels
                raise AttributeError(name)
            return type(self)(f"{self.__name__}.{name}")

        def __call__(self, *args, **kwargs):
            raise NotImplementedError(self.__name__)

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("sgl_kernel") else None

    def create_module(self, spec):
        return self.Module(spec.name)

    def exec_module(self, module):
        pass


def without_a_gpu():
    """Stand in for SGLang's CUDA kernels, events and page-locked memory. Call it before SGLang is imported."""

    def do_nothing(*args, **kwargs):
        pass

    def copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices]

    class Event:
        __init__ = record = wait = synchronize = do_nothing

        def query(self):
            return True

        def elapsed_time(self, other):
            return 0.0

    sys.meta_path.insert(0, _NoKernels())
    torch.ops.sgl_kernel = _NoKernels.Module("sgl_kernel")
    torch.cpu.Event = Event
    torch.cpu.Stream.synchronize = do_nothing
    from sglang.srt.mem_cache.pool_host import common, mha, mla
    from sglang.srt.models.deepseek_common import attention_backend_handler as handler

    # This is the one form of MLA that the CPU's backend runs.
    handler.AttentionBackendRegistry.register("torch_native", handler._dispatch_mla_subtype)
    common.ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, *_, **__: torch.empty(shape, dtype=dtype)
    for module, pool_class in ((mha, mha.MHATokenToKVPoolHost), (mla, mla.MLATokenToKVPoolHost)):
        module.transfer_kv_direct = copy_rows
        pool_class.pin_memory = property(lambda _: False, do_nothing)


def without_pinned_memory():
    """Ignore torch's `pin_memory`, for SGLang's LoRA code, which asks for it on any device."""

    def unpinned(make_tensor):
        return lambda *args, pin_memory=False, **kwargs: make_tensor(*args, **kwargs)

    torch.tensor = unpinned(torch.tensor)
    torch.zeros = unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def _generate(engine, request):
    """Return the answer to a request. Its "image" is the seed of a random one."""
    from PIL import Image

    if "image" in request:
        pixels = np.random.default_rng(request.pop("image")).integers(0, 256, (112, 112, 3), np.uint8)
        request["image_data"] = Image.fromarray(pixels)
    sampling = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    reply = engine.generate(**request, sampling_params=sampling, return_logprob=True)
    time.sleep(0.5)  # SGLang writes to its storage in the background, and has no call to wait for that
    meta_info = reply["meta_info"]
    logprobs, tokens, _ = zip(*meta_info["output_token_logprobs"], strict=True)
    return {
        "tokens": tokens,
        "logprobs": logprobs,
        "loaded": (meta_info.get("cached_tokens_details") or {}).get("storage", 0),
        "miss_reason": meta_info.get("kvloom", [""])[0],
    }


def _apply_test_patch():
    exec(os.environ.get("SGLANG_TEST_PATCH", ""), globals())


def _run_forked_job(job):
    _apply_test_patch()
    _run_job(job)


def _run_job(job):
    """Start an engine, take it through the job's steps, and write its answers to the job's file."""
    import sglang

    options, steps, answers_path = json.loads(job)
    engine = sglang.Engine(**options)
    variables = {"engine": engine, "os": os}  # the steps' code shares them
    answers = []
    try:
        for step in steps:
            if isinstance(step, str):
                exec(step, variables)
            else:
                answers.append(_generate(engine, step))
    finally:
        engine.shutdown()
    with open(answers_path, "w") as file:
        json.dump(answers, file)


if __name__ in ("__main__", "__mp_main__"):  # the second is each process that SGLang spawns
    without_a_gpu()
    _apply_test_patch()
if __name__ == "__main__":
    _run_job(sys.stdin.read())
