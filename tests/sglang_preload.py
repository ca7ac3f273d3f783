"""What is done once for all of the tests' forked SGLang engines; see `forks`. Importing it changes SGLang for good."""

import gc
import importlib
import multiprocessing
import os

import torch

import forks
from sglang_engine import CPU_ENVIRONMENT, ENVIRONMENT, without_a_gpu

SLOW_IMPORTS = [
    "sglang.srt.entrypoints.engine",
    "sglang.srt.models.registry",
    "transformers.models.llama.configuration_llama",
    "torch.utils.cpp_extension",
    "kvloom.client.cache",
]


def _fork_instead_of_spawning():
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda method, force: set_start_method("fork", force)


gc.disable()
os.environ.update(ENVIRONMENT | CPU_ENVIRONMENT)
without_a_gpu()
for module in SLOW_IMPORTS:
    importlib.import_module(module)
_fork_instead_of_spawning()
torch.compiler.set_stance("force_eager")  # SGLang compiles a few small functions, which takes seconds
forks.freeze_imports()
