"""The engine's handle on its copy process, which is started on demand, and killed if it falls silent.

Invariant: when a call ends, the copy process has said that it is done with the pages, or it is dead.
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
from kvloom.daemon.launch import READY, read_line, start_module

START_SECONDS = 120.0  # the longest that a start may take
STUCK_SECONDS = 120.0  # the longest wait for a reply from a process that answers pings, but shows no progress
MIN_RESTART_SECONDS = 5.0  # between two starts


class CopyProcess:
    """One copy process. It starts in the background, and `is_ready` says when it takes commands."""

    def __init__(self) -> None:
        self.start_time = time.monotonic()
        self._socket_path = host.runtime_directory() / f"copier-{uuid.uuid4().hex[:16]}.sock"
        self._process = start_module("kvloom.client.copy_process", str(self._socket_path))
        self.pid = self._process.pid
        self._start_ended = threading.Event()
        self._has_started = False
        self._is_abandoned = False
        threading.Thread(target=self._wait_for_start, name="kvloom-copier", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        """Whether it is starting or running, and belongs to this process."""
        return not self._is_abandoned and self._process.returncode is None

    def is_ready(self, *, wait: bool) -> bool:
        """Return whether it takes commands. With `wait`, first wait for its start to succeed or fail."""
        if wait:
            self._start_ended.wait()
        return self._has_started and self.is_alive

    def call(self, command: CopyCommand, timeout: float) -> Generator[CopyReply, None, None]:
        """Send a command, and yield each of its replies. Closing the generator ends a layer-by-layer copy.

        While the process works, it must answer a ping within each `timeout`. If it does not, or is lost in any other
        way, it is killed, and this raises a `CacheFault`.
        """
        reply = CopyReply(done=False)
        try:
            with self._connect(timeout) as connection:
                channel = Channel(connection, CopyReply)
                channel.send(command)
                reply = self._receive_reply(channel, timeout)
                try:
                    while not reply.done:
                        yield reply
                        channel.send(NextLayer())
                        reply = self._receive_reply(channel, timeout)
                except GeneratorExit:
                    if self.is_alive:
                        connection.shutdown(socket.SHUT_WR)  # tells the process to drop the copy
                        reply = self._receive_reply(channel, timeout)
                    return
        except OSError as error:
            raise CacheFault("copier", f"lost the copier process: {error}") from None
        finally:
            if not reply.done:  # it might still write to the pages
                self.kill()
        yield reply

    def kill(self) -> None:
        """Kill the process, and wait until it has gone."""
        if self._is_abandoned:
            return
        self._process.kill()
        self._process.wait()
        self._socket_path.unlink(missing_ok=True)
        self.abandon()

    def abandon(self) -> None:
        """Stop using the process, and close this end of its stdin.

        A forked child must do so, as its copy of that pipe would keep the process alive after the engine.
        """
        self._is_abandoned = True
        assert self._process.stdin
        self._process.stdin.close()

    def _wait_for_start(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            self._has_started = read_line(pipe, START_SECONDS) == READY
        if not self._has_started:
            self.kill()
        self._start_ended.set()

    def _connect(self, timeout: float) -> socket.socket:
        # Half of the timeout is for a reply, and the other half for the ping that follows if none has come.
        return users.connect_unix(str(self._socket_path), timeout / 2)

    def _receive_reply(self, channel: Channel, timeout: float) -> CopyReply:
        """Wait for the next reply, for as long as the process answers pings and is not stuck."""
        deadline = time.monotonic() + max(timeout, STUCK_SECONDS)
        progress = None
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                reply: CopyReply = channel.receive()
                return reply
            earlier_progress = progress
            progress = self._ping(timeout)
            if earlier_progress not in (None, progress):
                deadline = time.monotonic() + max(timeout, STUCK_SECONDS)
        raise TimeoutError("its copy is stuck")

    def _ping(self, timeout: float) -> int:
        """Return the process's progress, or raise OSError if it does not answer a command that does nothing."""
        with self._connect(timeout) as connection:
            reply: CopyReply = Channel(connection, CopyReply).ask(Detach())
        return reply.progress


_copy_processes: list[CopyProcess] = []  # the first copy process of this process, and then its latest replacement
_copy_processes_mutex = threading.Lock()


def get_copy_process() -> tuple[CopyProcess, bool]:
    """Return this process's copy process, and whether that is its first.

    The first call starts one. A dead one is replaced, though no sooner than MIN_RESTART_SECONDS after it started.
    """
    with _copy_processes_mutex:
        if not _copy_processes:
            _copy_processes.append(CopyProcess())
            return _copy_processes[0], True
        latest = _copy_processes[-1]
        if not latest.is_alive and time.monotonic() >= latest.start_time + MIN_RESTART_SECONDS:
            latest.kill()  # removes its socket, and closes its pipe
            _copy_processes[1:] = [CopyProcess()]
        return _copy_processes[-1], len(_copy_processes) == 1


def _abandon_after_fork() -> None:
    global _copy_processes_mutex
    _copy_processes_mutex = threading.Lock()  # another thread may have had it at the fork
    while _copy_processes:
        _copy_processes.pop().abandon()


os.register_at_fork(after_in_child=_abandon_after_fork)
