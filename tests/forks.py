"""Starts processes as forks of a server that has imported an engine, because the import is most of a start's time."""

import atexit
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

_environment_lock = threading.Lock()


def start_fork(preloaded_module, environment, function, *arguments):
    """Run `function` in a new process with this environment, and return the `multiprocessing.Process`.

    The first call starts the server, which imports `preloaded_module`. The process leads a process group of its own,
    which is killed if the caller ends first.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([preloaded_module])
    with _environment_lock, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parent), *sys.path]))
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


def _kill_group_after_parent():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _run(preloaded_module, environment, stdout, stderr, function, arguments):
    os.setsid()
    threading.Thread(target=_kill_group_after_parent, daemon=True).start()
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    assert preloaded_module in sys.modules, f"the server could not import {preloaded_module}"
    os.environ.clear()
    os.environ.update(environment)
    try:
        function(*arguments)
    finally:
        atexit._run_exitfuncs()  # a fork would skip them, and with them the engine's shutdown
