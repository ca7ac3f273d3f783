"""What is done once for all of the tests' forked vLLM engines; see `forks`. Importing it changes vLLM for good.

It changes how vLLM starts, compiles and waits, and nothing that the scheduler, the workers or the connector decide.
"""

import gc
import importlib
import time

import torch

import forks

SLOW_IMPORTS = [
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.transformers",
    "vllm.v1.worker.cpu_worker",
    "kvloom.client.cache",
    "kvloom.engines.vllm.connector",
]


def _import_all():
    import numba

    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    numba.njit(lambda: 0)()  # numba takes a second to set itself up


def _fork_instead_of_spawning():
    from vllm import envs
    from vllm.model_executor.models import registry

    # Forking is the default of `vllm.LLM` on a GPU, but the CPU platform overwrites the variable.
    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    registry._run_in_subprocess = lambda inspect_model: inspect_model()


def _wait_without_spinning():
    from vllm.distributed.device_communicators import shm_broadcast

    shm_broadcast.sched_yield = lambda: time.sleep(0.001)


gc.disable()
_import_all()
_fork_instead_of_spawning()
_wait_without_spinning()
torch.compiler.set_stance("force_eager")  # even an eager engine compiles its sampler, which takes seconds
forks.freeze_imports()
