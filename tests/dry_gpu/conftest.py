from importlib.util import find_spec
from pathlib import Path

import pytest

from dry_gpu import fake_device


def _has_cuda_wheel():
    spec = find_spec("vllm")
    return spec is not None and any(Path(spec.origin).parent.glob("_C_stable_libtorch*"))


if _has_cuda_wheel():
    fake_device.install("h100")
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def start(cleanup, tmp_path):
    from dry_gpu.engine import DryEngine, end_process_state

    def start(model, settings=None, **flags):
        cleanup.callback(end_process_state)
        engine = DryEngine(tmp_path, model, settings, **flags)
        cleanup.callback(engine.close)
        return engine

    return start
