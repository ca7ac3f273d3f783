from importlib.util import find_spec
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from dry_gpu import fake_device
from dry_gpu.processes import ChildError, in_a_fork
from dry_gpu.repeat import CHUNK_SIZE, MAX_MODEL_LEN

TIMEOUT = 300  # seconds for one test
# Most tests use little of their daemon's arena, so faulting all of it in would be a third of their time.
NO_PREFAULT = "from kvloom.core import shared_memory; shared_memory._fault_in = lambda *_: False"


def _has_cuda_wheel():
    spec = find_spec("vllm")
    return spec is not None and any(Path(spec.origin).parent.glob("_C_stable_libtorch*"))


if not _has_cuda_wheel():
    collect_ignore_glob = ["test_*.py"]


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=fake_device.GPUS, default="h100", help="the GPU that tests/dry_gpu fakes")


def pytest_collection(session):
    """Fake the GPU before any test imports vLLM. The controller of pytest-xdist never gets here."""
    if _has_cuda_wheel():
        fake_device.install(session.config.option.gpu)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    """Run each test of this folder, with its fixtures, in a fork."""
    if item.path.parent != Path(__file__).parent:
        return None
    config = item.config
    config._tmp_path_factory.getbasetemp()  # or each fork would make its own

    def run():
        reports = runtestprotocol(item, log=False)
        return [config.hook.pytest_report_to_serializable(config=config, report=report) for report in reports]

    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    try:
        results = in_a_fork(run, timeout=TIMEOUT)
        reports = [config.hook.pytest_report_from_serializable(config=config, data=data) for data in results]
    except ChildError as error:
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", str(error), "call")]
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.fixture
def start(cleanup, tmp_path):
    from dry_gpu.engine import DryEngine, end_process_state

    def start(model, settings=None, **flags):
        cleanup.callback(end_process_state)
        engine = DryEngine(tmp_path, model, settings, **flags)
        cleanup.callback(engine.close)
        return engine

    return start


@pytest.fixture
def daemon(start_daemon):
    """A daemon with room for all that a test saves."""
    exec(NO_PREFAULT)  # in this test's own fork
    return start_daemon("--memory", "1GiB", "--chunk-size", CHUNK_SIZE, first=NO_PREFAULT)


@pytest.fixture
def serve(request, start):
    """Starts an engine for a case. All engines of a test that have the connector share one daemon."""

    def serve(case, connector=True, settings=None, **flags):
        if connector:
            settings = {"address": request.getfixturevalue("daemon").address} | (settings or {})
        return start(case.config, settings, **{"max_model_len": MAX_MODEL_LEN} | case.flags | flags)

    return serve
