"""The three ways to run a daemon.

- As this process: `kvloom server`, which several engines can share.
- Embedded, on a thread of this process: for a `Cache` with neither `address` nor `engine_id`.
- Private, as a child process that all the processes of one engine share. It stops after its last client.
"""

import asyncio
import contextlib
import dataclasses
import fcntl
import os
import select
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from hashlib import sha256
from typing import IO

import msgspec

from kvloom.config import Settings
from kvloom.core import host
from kvloom.daemon.server import DRAIN_SECONDS, Daemon, is_listening

READY = "ready"  # the line that a child process prints once it serves
START_SECONDS = 30.0  # the longest wait for a private daemon to start
LOCK_POLL_SECONDS = 0.02
IMPATIENT_SECONDS = 1.0  # in which some write must end, or an impatient stop gives up


def serve(settings: Settings, *, on_ready: Callable[[], object] = lambda: None, private: bool = False) -> None:
    """Run a daemon as this process, until SIGTERM or SIGINT."""
    host.keep_memory_out_of_core_dumps()
    if not (private or settings.state or settings.disk):  # with a disk tier, the state file is there by default
        settings = dataclasses.replace(settings, state=_default_state_path(settings.listen or ""))
    # A private daemon's settings are those of one client, whose `ttl` must not apply to the others.
    default_ttl = None if private else settings.ttl

    async def run() -> None:
        daemon = Daemon(settings, private=private, default_ttl=default_ttl)
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            # Not `add_signal_handler`, which loses a signal that comes while a burst fills the loop's wake-up pipe.
            signal.signal(signal_number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(daemon.stopping.set))
        await daemon.run(on_ready)

    asyncio.run(run())


def _default_state_path(socket_path: str) -> str:
    """Return the file in the user's state folder that keeps the pins and quotas of the daemon on `socket_path`."""
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    name = sha256(os.fsencode(socket_path)).hexdigest()[:16]
    return os.path.join(os.path.abspath(state_home), "kvloom", f"{name}.json")


class EmbeddedDaemon:
    """A daemon on a thread of this process. It serves on `address` as soon as it has been built."""

    def __init__(self, settings: Settings) -> None:
        self.address = settings.listen or str(host.runtime_directory() / f"{uuid.uuid4().hex[:16]}.sock")
        self._owner_pid = os.getpid()
        self._daemon = Daemon(dataclasses.replace(settings, listen=self.address))
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(target=self._run, args=(started,), name="kvloom-daemon", daemon=True)
        self._thread.start()
        self._loop = started.result()

    def stop(self, *, patient: bool) -> None:
        """Stop the daemon after its writes. Unless `patient`, it soon gives up on a tier that hangs."""
        if self._owner_pid != os.getpid():  # a forked child must not stop its parent's daemon
            return
        if not self._thread.is_alive():
            return
        if not patient:
            self._daemon.max_silent_seconds = IMPATIENT_SECONDS
        self._loop.call_soon_threadsafe(self._daemon.stopping.set)
        self._thread.join(DRAIN_SECONDS + 1)

    def _run(self, started: Future[asyncio.AbstractEventLoop]) -> None:
        """Run the daemon. `started` gets its event loop once it serves, or the error that kept it from starting."""
        try:
            asyncio.run(self._daemon.run(on_ready=lambda: started.set_result(asyncio.get_running_loop())))
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)


class PrivateDaemon:
    """The daemon of one engine. Each of the engine's processes derives its address from the same `engine_id`."""

    def __init__(self, settings: Settings, engine_id: str) -> None:
        name = sha256(engine_id.encode(errors="surrogatepass")).hexdigest()[:24]
        self.address = settings.listen or str(host.runtime_directory() / f"{name}.sock")
        self._settings = dataclasses.replace(settings, listen=self.address)

    def ensure_running(self) -> None:
        """Start the daemon unless it is running.

        Raises ValueError if the daemon refuses its settings, and OSError if it cannot be started.
        """
        if is_listening(self.address):
            return
        with _launch_lock():
            if not is_listening(self.address):  # another process may have started it meanwhile
                self._spawn()

    def _spawn(self) -> None:
        """Start `__main__` of this package, send it the settings, and wait for its answer."""
        process = start_module("kvloom.daemon")
        assert process.stdin and process.stdout
        with process.stdout:
            with process.stdin:
                process.stdin.write(msgspec.json.encode(self._settings))
            answer = read_line(process.stdout, START_SECONDS)
        if not answer:
            process.kill()
            raise OSError("the private daemon did not start")
        if answer != READY:
            raise ValueError(answer)


def start_module(name: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Run `python -m name` with this process's import path, and with pipes for its stdin and stdout."""
    import_path = os.pathsep.join(folder for folder in sys.path if folder)
    # A new interpreter, as a fork would carry the engine's threads and memory. In a session of its own, so that the
    # terminal's Ctrl-C reaches only the engine, which then has its writes flushed.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", name, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": import_path},
        start_new_session=True,
    )
    threading.Thread(target=process.wait, name="kvloom-reaper", daemon=True).start()  # or it would stay a zombie
    return process


def read_line(pipe: IO[bytes], seconds: float) -> str:
    """Return the pipe's next line, stripped, or an empty string if none comes within `seconds`."""
    readable = select.poll()
    readable.register(pipe, select.POLLIN)
    if not readable.poll(seconds * 1000):
        return ""
    return pipe.readline().decode().strip()


@contextlib.contextmanager
def _launch_lock() -> Iterator[None]:
    """Let one process at a time start a private daemon. Not with filelock, which adds fork hooks to the engine."""
    fd = os.open(host.runtime_directory(), os.O_RDONLY)
    try:
        _wait_for_lock(fd, deadline=time.monotonic() + START_SECONDS)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough, as a child forked in the meantime shares the lock
        os.close(fd)


def _wait_for_lock(fd: int, deadline: float) -> None:
    """Lock `fd` exclusively, or raise BlockingIOError at the deadline."""
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(LOCK_POLL_SECONDS)
