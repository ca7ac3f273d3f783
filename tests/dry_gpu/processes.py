"""Runs a function in a fork, because an engine leaves state in vLLM's modules and importing vLLM again is slow."""

import contextlib
import multiprocessing
import os
import signal
import sys
import traceback


class ChildError(Exception):
    """The function raised an exception, or its process died or ran out of time."""


def in_a_fork(function, *args, timeout=600, quiet=False):
    """Return the function's result. The fork, and any process that it started, has ended by then."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    _flush()
    pid = os.fork()
    if pid == 0:
        try:
            _run_child(sender, function, args, quiet)
        finally:
            os._exit(0)
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise ChildError(f"no result within {timeout} s")
        result = receiver.recv()
    except EOFError:
        raise ChildError("the process died") from None
    finally:
        receiver.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if isinstance(result, ChildError):
        raise result
    return result


def _run_child(sender, function, args, quiet):
    os.setpgid(0, 0)
    if quiet:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
    try:
        result = function(*args)
    except Exception as error:  # noqa: BLE001
        traceback.print_exc()
        result = ChildError(f"{type(error).__name__}: {error}")
    _flush()
    sender.send(result)


def _flush():
    sys.stdout.flush()
    sys.stderr.flush()
