import contextlib
import tempfile
from importlib.util import find_spec

import pytest

from support import Daemon
from tiny import tiny

collect_ignore = [engine for engine in ("vllm", "sglang") if not find_spec(engine)]  # see `make test-ENGINE`
# The test build of vLLM has kernels for heads of 64 and 128 only.
SHAPE = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "max_position_embeddings": 4096}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model."""

    def saved(kind="llama", seed=0, **config):
        tiny(kind, seed, **SHAPE | {"initializer_range": 0.08} | config).save_pretrained(
            folder := tmp_path_factory.mktemp(kind)
        )
        return folder

    return saved


@pytest.fixture(scope="session")
def llama(saved):
    return saved()


@pytest.fixture(scope="module")
def module_cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def daemon(module_cleanup):
    """Shared by a module's tests, with a disk tier in `folder`."""
    folder = module_cleanup.enter_context(tempfile.TemporaryDirectory())
    daemon = Daemon(f"{folder}/s", "--memory", "128MiB", "--chunk-size", 256, "--disk", folder)
    module_cleanup.callback(daemon.stop)
    daemon.folder = folder
    return daemon
