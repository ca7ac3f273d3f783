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

from vllm_engine import ENVIRONMENT

OPTIONS = {"device": "cpu", "attention_backend": "torch_native", "dtype": "float32", "host": "127.0.0.1"}
OPTIONS |= {"max_total_tokens": 2048, "context_length": 2048, "disable_overlap_schedule": True, "page_size": 64}
OPTIONS |= {"enable_hierarchical_cache": True, "hicache_ratio": 4, "hicache_io_backend": "direct"}
OPTIONS |= {"hicache_mem_layout": "layer_first", "hicache_storage_prefetch_policy": "wait_complete"}
ON_A_CPU = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "SGLANG_CPU_OMP_THREADS_BIND": "0|0"}
BACKEND = {"backend_name": "kvloom", "module_path": "kvloom.engines.sglang", "class_name": "KVLoomStorage"}


def run(model, settings, *steps, **options):
    """A step is a request, or code to run beside `engine`. Returns each request's answer."""
    backend = {
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": json.dumps(BACKEND | settings),
    }
    environment = os.environ | ENVIRONMENT | ON_A_CPU
    with tempfile.NamedTemporaryFile("r") as answers:
        order = json.dumps([OPTIONS | backend | options | {"model_path": str(model)}, steps, answers.name])
        subprocess.run([sys.executable, __file__], input=order, text=True, env=environment, check=True, timeout=500)
        return json.load(answers)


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
    def nothing(*args, **kwargs):
        pass

    def copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices]

    sys.meta_path.insert(0, _NoKernels())
    torch.ops.sgl_kernel = _NoKernels.Module("sgl_kernel")
    events = dict.fromkeys(["__init__", "record", "wait", "synchronize"], nothing)
    torch.cpu.Event = type("Event", (), events | {"query": lambda _: True, "elapsed_time": lambda *_: 0.0})
    torch.cpu.Stream.synchronize = nothing
    from sglang.srt.mem_cache.pool_host import common, mha, mla
    from sglang.srt.models.deepseek_common import attention_backend_handler as latent

    latent.AttentionBackendRegistry.register("torch_native", latent._dispatch_mla_subtype)  # the one form that it runs
    common.ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, *_, **__: torch.empty(shape, dtype=dtype)
    for module, pool in ((mha, mha.MHATokenToKVPoolHost), (mla, mla.MLATokenToKVPoolHost)):
        module.transfer_kv_direct, pool.pin_memory = copy_rows, property(lambda _: False, nothing)


def without_pinned_memory():
    """For SGLang's LoRA code, which asks for it on any device."""

    def unpinned(make):
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def _answer(engine, request):
    from PIL import Image

    if "image" in request:
        pixels = np.random.default_rng(request.pop("image")).integers(0, 256, (112, 112, 3), np.uint8)
        request["image_data"] = Image.fromarray(pixels)
    sampling = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    reply = engine.generate(**request, sampling_params=sampling, return_logprob=True)
    time.sleep(0.5)  # SGLang writes to its storage in the background, and has no call to wait for that
    about = reply["meta_info"]
    logprobs, tokens, _ = zip(*about["output_token_logprobs"], strict=True)
    return {
        "tokens": tokens,
        "logprobs": logprobs,
        "loaded": (about.get("cached_tokens_details") or {}).get("storage", 0),
        "notice": about.get("kvloom", [""])[0],
    }


if __name__ in ("__main__", "__mp_main__"):  # the second is each process that SGLang spawns
    without_a_gpu()
    exec(os.environ.get("SGLANG_TEST_PATCH", ""))
if __name__ == "__main__":
    import sglang

    options, steps, path = json.load(sys.stdin)
    engine, answers = sglang.Engine(**options), []
    try:
        for step in steps:
            exec(step) if isinstance(step, str) else answers.append(_answer(engine, step))
    finally:
        engine.shutdown()
    with open(path, "w") as file:
        json.dump(answers, file)
