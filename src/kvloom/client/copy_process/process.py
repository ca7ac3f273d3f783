"""An engine process's copier: it is started on demand, and killed if it falls silent.

Invariant: when a call ends, the copier has said that it is done with the pages, or it is dead.
"""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Generator

from kvloom.client.copy_process.messages import CopyCommand, CopyReply, Detach, NextLayer
from kvloom.client.rpc import CacheFault
from kvloom.core import host, users
from kvloom.core.protocol import Channel
from kvloom.daemon.launch import READY, next_line, start_module

START_SECONDS = 120.0
STUCK_SECONDS = 120.0  # the most between two replies, even from a copier that shows life
RESTART_SECONDS = 5.0  # the least between two starts


class CopyProcess:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self._path = host.runtime_directory() / f"copier-{uuid.uuid4().hex[:16]}.sock"
        self._process = start_module("kvloom.client.copy_process", str(self._path))
        self.pid = self._process.pid
        self._said = threading.Event()
        self._ready = self._dead = False
        threading.Thread(target=self._await_start, name="kvloom-copier", daemon=True).start()

    @property
    def alive(self) -> bool:
        return not self._dead and self._process.returncode is None

    def is_ready(self, wait: bool) -> bool:
        return self._said.wait(None if wait else 0) and self._ready and self.alive

    def call(self, command: CopyCommand, timeout: float) -> Generator[CopyReply, None, None]:
        """Each of the command's replies. While it works, the copier must show life within each `timeout`."""
        reply = CopyReply(done=False)
        try:
            with self._connect(timeout) as connected:
                (channel := Channel(connected, CopyReply)).send(command)
                try:
                    while not (reply := self._receive_reply(channel, timeout)).done:
                        yield reply
                        channel.send(NextLayer())
                except GeneratorExit:
                    if self.alive:
                        connected.shutdown(socket.SHUT_WR)
                        reply = self._receive_reply(channel, timeout)
                    return
        except OSError as error:
            raise CacheFault("copier", f"lost the copier process: {error}") from None
        finally:
            if not reply.done:
                self.kill()
        yield reply

    def kill(self) -> None:
        if not self._dead:
            self._process.kill()
            self._process.wait()
            self._path.unlink(missing_ok=True)
            self.abandon()

    def abandon(self) -> None:
        """Also in a forked child, whose copy of the pipe would keep the copier alive after its engine."""
        self._dead = True
        assert self._process.stdin
        self._process.stdin.close()

    def _await_start(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            self._ready = next_line(pipe, START_SECONDS) == READY
        if not self._ready:
            self.kill()
        self._said.set()

    def _connect(self, timeout: float) -> socket.socket:
        return users.connect_unix(str(self._path), timeout / 2)

    def _receive_reply(self, channel: Channel, timeout: float) -> CopyReply:
        deadline = time.monotonic() + max(timeout, STUCK_SECONDS)
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                reply: CopyReply = channel.receive()
                return reply
            with self._connect(timeout) as connected:
                (probe := Channel(connected, CopyReply)).send(Detach())
                probe.receive()
        raise TimeoutError("its copy is stuck")


_lock = threading.Lock()
_current: list[CopyProcess] = []


def current() -> tuple[CopyProcess, bool]:
    """This process's copier, and whether it is the first. A dead one is replaced."""
    with _lock:
        if not _current or not (_current[-1].alive or time.monotonic() < _current[-1].started + RESTART_SECONDS):
            for dead in _current[-1:]:
                dead.kill()
            _current[1:] = [CopyProcess()]
        return _current[-1], len(_current) == 1


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _current:
        _current.pop().abandon()


os.register_at_fork(after_in_child=_after_fork)
