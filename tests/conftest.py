import atexit
import contextlib
import functools
import gc
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("support", "tiny", "vllm_engine", "vllm_filled")

import kvloom  # noqa: E402
from kvloom.client.copy import streams  # noqa: E402

import services  # noqa: E402
from stand_in import StandIn  # noqa: E402
from support import CHUNK, MODEL, Daemon, Engine, forbid_local_copies  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These start first, so that no worker is left alone with one of them at the end.
SLOW_FILES = (
    "tests/soak/",
    "tests/test_install.py",
    "tests/cli/test_commands.py",
    "tests/store/tiers/",
    "tests/test_manual.py",
    "tests/engines/vllm/test_media.py",
    "tests/engines/vllm/test_serve.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_FILES))
    gc.freeze()  # or each full collection goes through all of torch and transformers
    atexit.register(gc.unfreeze)  # or Triton lists its objects as leaks


@pytest.fixture(autouse=True)
def no_users_settings(monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith(("KVLOOM_", "LMCACHE_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True, scope="session")
def no_users_digests(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # downloads stay where they are
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that are marked `gpu` keep their pages")


@pytest.fixture
def runtime(request, monkeypatch):
    """`torch.cuda` with `--device cuda`. Otherwise a stand-in for it, which sends CPU pages down the GPU's path."""
    monkeypatch.setattr(Engine, "device", request.config.option.device)
    if Engine.device == "cpu":
        StandIn(triton=not request.node.get_closest_marker("many_copies")).install(monkeypatch)
    return streams.RUNTIMES[torch.device(Engine.device).type]


@pytest.fixture(params=["on_cpu", "staged", "server"])
def route(request, monkeypatch, no_users_settings):
    """Each way that KV can take. The same contract holds for all."""
    if request.param == "staged" or (request.param == "server" and request.config.option.device != "cpu"):
        request.getfixturevalue("runtime")
    if request.param == "server":
        monkeypatch.setenv("KVLOOM_TRANSFER", "server")
        forbid_local_copies(monkeypatch.setattr)
    return request.param


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def open_cache(cleanup):
    def open_cache(model=MODEL, **options):
        defaults = {} if "address" in options else {"memory": "8MiB", "chunk_size": CHUNK}
        return cleanup.enter_context(kvloom.Cache(model, **defaults | options))

    return open_cache


@pytest.fixture
def cache(open_cache):
    return open_cache()


@pytest.fixture
def socket_path(cleanup):
    """Short, unlike pytest's own temporary paths."""
    return os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "kvloom.sock")


@pytest.fixture
def start_daemon(cleanup, socket_path):
    def start_daemon(*flags, address=socket_path, first=""):
        daemon = Daemon(address, *flags, first=first)
        cleanup.callback(daemon.stop)
        return daemon

    return start_daemon


@pytest.fixture
def start_python(cleanup):
    """Runs code in a new interpreter, with all of `support` at hand. Its stdin and stdout are pipes."""

    def start_python(code):
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", f"import os\nfrom support import *\n{textwrap.dedent(code)}"],
            cwd=Path(__file__).parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start_python


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """A server of each kind, started when it is first asked for, and shared."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def service(kind):
            folder = tmp_path_factory.mktemp(kind)
            if kind == "tls":
                return services.Valkey(stack, folder, tls=services.write_certificates(folder / "tls"))
            kinds = {"redis": services.Valkey, "cluster": services.Cluster, "sentinel": services.Sentinel}
            return (kinds | {"s3": services.S3})[kind](stack, folder)

        yield service


@pytest.fixture
def own_redis(cleanup, tmp_path):
    return services.Valkey(cleanup, tmp_path)


@pytest.fixture
def fleet(service):
    """The URL of an empty directory."""
    return service("redis").fresh_url()
