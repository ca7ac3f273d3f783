"""The three ways to run a daemon: as this process, on a thread of it, or as an engine's private daemon."""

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

START_SECONDS = 30.0
READY = "ready"


def serve(settings: Settings, ready: Callable[[], object] = lambda: None, private: bool = False) -> None:
    """Be the daemon, until SIGTERM or SIGINT."""
    host.keep_memory_out_of_core_dumps()
    if not (private or settings.state or settings.disk):
        folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        name = sha256(os.fsencode(settings.listen or "")).hexdigest()[:16]
        settings = dataclasses.replace(settings, state=os.path.join(os.path.abspath(folder), "kvloom", f"{name}.json"))

    async def main() -> None:
        # A private daemon's settings are those of one client, whose `ttl` must not apply to the others.
        daemon = Daemon(settings, private=private, default_ttl=None if private else settings.ttl)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, daemon.stopping.set)
        await daemon.run(ready)

    asyncio.run(main())


class Embedded:
    """A daemon on a thread of this process."""

    def __init__(self, settings: Settings) -> None:
        self.address = settings.listen or str(host.runtime_directory() / f"{uuid.uuid4().hex[:16]}.sock")
        self._pid = os.getpid()
        self._daemon = Daemon(dataclasses.replace(settings, listen=self.address))
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(target=self._run, args=(started,), name="kvloom-daemon", daemon=True)
        self._thread.start()
        self._loop = started.result()

    def stop(self, drain: bool) -> None:
        """Without `drain`, the disk is known to hang, and is not waited for again."""
        if self._pid == os.getpid() and self._thread.is_alive():  # a forked child has no say
            self._daemon.drain_seconds = DRAIN_SECONDS if drain else 0
            self._loop.call_soon_threadsafe(self._daemon.stopping.set)
            self._thread.join(DRAIN_SECONDS + 1)

    def _run(self, started: Future[asyncio.AbstractEventLoop]) -> None:
        try:
            asyncio.run(self._daemon.run(lambda: started.set_result(asyncio.get_running_loop())))
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)


class Private:
    """The daemon of one engine. All of the engine's processes name the same `engine_id`, and one starts it."""

    def __init__(self, settings: Settings, engine_id: str) -> None:
        name = sha256(engine_id.encode(errors="surrogatepass")).hexdigest()[:24]
        self.address = settings.listen or str(host.runtime_directory() / f"{name}.sock")
        self._settings = dataclasses.replace(settings, listen=self.address)

    def ensure(self) -> None:
        """ValueError if the daemon refuses its settings; OSError if it cannot be started."""
        if not is_listening(self.address):
            with _launch_lock():
                if not is_listening(self.address):
                    self._spawn()

    def _spawn(self) -> None:
        daemon = start_module("kvloom.daemon")
        assert daemon.stdin and daemon.stdout
        with daemon.stdout:
            with daemon.stdin:
                daemon.stdin.write(msgspec.json.encode(self._settings))
            answer = next_line(daemon.stdout, START_SECONDS)
        if not answer:
            daemon.kill()
            raise OSError("the private daemon did not start")
        if answer != READY:
            raise ValueError(answer)


def start_module(name: str, *arguments: str) -> subprocess.Popen[bytes]:
    # By exec, as a fork would carry the engine's threads and memory. In a session of its own, so that the
    # terminal's Ctrl-C reaches only the engine, which then has its writes flushed.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", name, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    )
    threading.Thread(target=process.wait, name="kvloom-reaper", daemon=True).start()
    return process


def next_line(pipe: IO[bytes], seconds: float) -> str:
    """Empty if none comes in time."""
    answered = select.poll()
    answered.register(pipe, select.POLLIN)
    return pipe.readline().decode().strip() if answered.poll(seconds * 1000) else ""


@contextlib.contextmanager
def _launch_lock() -> Iterator[None]:
    """Let one process at a time start a private daemon. Not with filelock, which adds fork hooks to the engine."""
    fd = os.open(host.runtime_directory(), os.O_RDONLY)
    try:
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child forked in the meantime shares the lock
        os.close(fd)
