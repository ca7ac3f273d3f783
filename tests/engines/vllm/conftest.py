import contextlib
import functools
import os

import pytest

from vllm_engine import ENVIRONMENT, Vllm

os.environ.update(ENVIRONMENT)


def _start(stack, *args, **options):
    return stack.enter_context(contextlib.closing(Vllm(*args, **options)))


@pytest.fixture
def start_vllm(cleanup):
    return functools.partial(_start, cleanup)


@pytest.fixture(scope="module")
def start_for_module(module_cleanup):
    return functools.partial(_start, module_cleanup)
