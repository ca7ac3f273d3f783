"""Starts processes as forks of a server that has imported an engine, because the import is most of a start's time."""

import atexit
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock


def start_fork(preloaded_module, environment, function, *arguments):
    """Run `function` in a new process with this environment, and return the `multiprocessing.Process`.

    The first call starts the server, which imports `preloaded_module`. The process leads a process group of its own.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([preloaded_module])
    import_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    with mock.patch.dict(os.environ, PYTHONPATH=import_path):
        multiprocessing.forkserver.ensure_running()
    # pytest captures each test's output in files of its own, which the server does not have.
    with Connection(os.dup(1)) as stdout, Connection(os.dup(2)) as stderr:
        process = context.Process(
            target=_run, args=(preloaded_module, environment, stdout, stderr, function, arguments)
        )
        process.start()
    return process


def join_or_kill(process, timeout):
    """Wait for a fork to end, or else kill it and all that it has started. Return its exit code."""
    process.join(timeout)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return process.exitcode


def import_anew():
    """Have the next fork come from a new server, as some libraries read their variables only when they are imported."""
    multiprocessing.forkserver._forkserver._stop()


def freeze_imports():
    """Hide all objects so far from the garbage collector for good. An engine collects many times, for a second each."""
    gc.freeze()
    gc.unfreeze = lambda: None
    gc.enable()


def _run(preloaded_module, environment, stdout, stderr, function, arguments):
    os.setsid()
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    assert preloaded_module in sys.modules, f"the server could not import {preloaded_module}"
    os.environ.clear()
    os.environ.update(environment)
    try:
        function(*arguments)
    finally:
        atexit._run_exitfuncs()  # a fork would skip them, and with them the engine's shutdown
