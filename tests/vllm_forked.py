"""A real vLLM engine in a fork of a process that has already imported vLLM, for tests that start many."""

import multiprocessing
import os
import traceback

from vllm_engine import Checks, Driver

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.transformers"]
)


class ForkedVllm(Checks):
    """Like `Vllm`. Its process first adds `environment` to its own, and calls the function `first`."""

    def __init__(self, model, transfer, first=None, environment=None, **options):
        self._pipe, theirs = _forks.Pipe()
        environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (environment or {})
        self._process = _forks.Process(target=_serve, args=(theirs, environment, first))
        self._process.start()
        theirs.close()
        try:
            self.start(str(model), transfer, **options)
        except BaseException:
            self.close()
            raise

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self._pipe.send((method, args, kwargs))
            try:
                failed, result = self._pipe.recv()
            except (EOFError, OSError):
                self._process.join()
                raise RuntimeError(f"the engine died with the status {self._process.exitcode}") from None
            if failed:
                raise RuntimeError(result)
            return result

        return call

    def close(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe, environment, first):
    os.environ.clear()
    os.environ.update(environment)
    if first:
        first()
    driver = Driver()
    while True:
        method, args, kwargs = pipe.recv()
        try:
            pipe.send((False, getattr(driver, method)(*args, **kwargs)))
        except Exception:  # noqa: BLE001 (the test gets it)
            pipe.send((True, traceback.format_exc()))
