"""The daemon's life: build the store, accept clients, expire what they forgot, and drain writes at the end."""

import asyncio
import contextlib
import errno
import logging
import math
import os
import socket
import stat
import time
import weakref
from collections.abc import Callable
from typing import Any

import psutil

import kvloom
from kvloom.config import SETTING_SPECS, Settings, redacted_settings
from kvloom.core import host, protocol, threads, users
from kvloom.core.host import ResourceUnavailable
from kvloom.core.keys import LOSSLESS_CODEC
from kvloom.core.parsing import format_size
from kvloom.daemon.admin.service import AdminService
from kvloom.daemon.admin.state import StateFile
from kvloom.daemon.interpreter import InterpreterTuner
from kvloom.daemon.requests import ModelRegistry, RequestLog
from kvloom.daemon.session import Session
from kvloom.store.drain import drain
from kvloom.store.store import Store
from kvloom.store.tiers.disk import DiskTier
from kvloom.store.tiers.schemes import explain_missing_package, open_tiers
from kvloom.store.tiers.tier import Tier

log = logging.getLogger("kvloom")

DRAIN_SECONDS = 20.0  # under the 30 s that Kubernetes allows between SIGTERM and SIGKILL
TICK_SECONDS = 0.1
FIRST_CLIENT_SECONDS = 30.0  # how long a private daemon waits to be used
LINGER_SECONDS = 1.0  # how long it waits after its last client, for one to come back
ACCEPT_RETRY_SECONDS = 1.0  # after running out of file descriptors
LISTEN_BACKLOG = 1024

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()  # of every daemon in this process


class Daemon:
    """Serves one store on a Unix socket, from `run` until `stopping` is set."""

    def __init__(self, settings: Settings, *, private: bool = False, default_ttl: float | None = None) -> None:
        """A `private` daemon also stops after its last client. `default_ttl` is for clients that have no `ttl`."""
        self.stopping = asyncio.Event()
        self.max_silent_seconds = math.inf  # for which the drain goes on while no write ends
        self._drain_seconds = DRAIN_SECONDS
        self._settings = settings
        self._is_private = private
        self._default_ttl = default_ttl
        self._failure: BaseException | None = None
        self._tuner = InterpreterTuner()
        self._models = ModelRegistry()
        self._sessions: set[Session] = set()
        self._connecting: set[asyncio.Task[Any]] = set()  # accepted clients whose sessions have not started yet
        self._started_at = time.monotonic()
        self._needed_until = time.monotonic() + FIRST_CLIENT_SECONDS

    async def run(self, on_ready: Callable[[], object]) -> None:
        """Serve until stopped.

        Raises ValueError, before `on_ready`, if the settings cannot be met, and OSError if the daemon cannot go on.
        """
        settings = self._settings
        assert settings.listen and settings.memory, "the launcher and load_settings fill these in"
        _check_memory(settings.memory)
        threads.on_critical_failure(self._fail)
        self._tuner.start()
        loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as stack:
            listener = stack.enter_context(_listen(settings.listen))
            _open_sockets.add(listener)
            socket_file = stack.enter_context(contextlib.ExitStack())
            socket_file.callback(_unlink_if_unchanged, settings.listen, os.stat(settings.listen).st_ino)

            self._store = self._open_store(settings.memory, stack)
            self._request_log = RequestLog(self._store, settings.eviction, settings.trace)
            stack.callback(self._request_log.close)
            state_file = StateFile.from_settings(settings.state, self._store.disk)
            self._admin = AdminService(self._store, self._request_log, self._models, state_file, self._own_stats)
            stack.callback(self._admin.close)
            await self._start_http(stack)

            self._tuner.tick()
            loop.add_reader(listener, self._accept, listener)
            directories = ", ".join(settings.disk_directories)
            disk = f", and {format_size(settings.disk_size)} in {directories}" if directories else ""
            log.info("serving on %s with %s of RAM%s", settings.listen, format_size(settings.memory), disk)
            on_ready()
            await self._tick_until_stopped()

            loop.remove_reader(listener)
            socket_file.close()  # first, so that a successor can start during the drain
            listener.close()
            await self._drain()
        if self._failure:
            raise OSError(f"the daemon stopped after {self._failure!r}")

    def _open_store(self, memory: int, stack: contextlib.AsyncExitStack) -> Store:
        """Open the tiers and the store, and join any fleet. `stack` closes them."""
        settings = self._settings
        disk = DiskTier(settings.disk_directories, settings.disk_size, settings.eviction) if settings.disk else None
        remote_tiers: list[Tier] = []
        member = None
        with contextlib.ExitStack() as on_failure:
            if settings.fleet:
                with explain_missing_package("'fleet'"):
                    from kvloom.daemon.fleet.member import FleetMember

                member = FleetMember(settings, self._models)
                on_failure.callback(member.close)
                remote_tiers.append(member.tier)
            for tier in open_tiers(settings.remote):
                on_failure.callback(tier.close)
                remote_tiers.append(tier)
            codec = LOSSLESS_CODEC if settings.codec == LOSSLESS_CODEC else ""  # only a client can choose a lossy one
            store = Store(memory, disk, remote_tiers, codec, settings.eviction)
            stack.callback(store.close)
            on_failure.pop_all()
        store.default_ttl = self._default_ttl
        if member:
            stack.callback(member.close)
            member.join(store)
        return store

    async def _start_http(self, stack: contextlib.AsyncExitStack) -> None:
        endpoint = self._settings.http
        if not endpoint or endpoint == "off":
            return
        from kvloom.daemon.http import serve_routes  # aiohttp is slow to import
        from kvloom.daemon.routes import make_routes

        await stack.enter_async_context(serve_routes(endpoint, self._settings.http_key, make_routes(self._admin)))

    async def _tick_until_stopped(self) -> None:
        while not self.stopping.is_set():
            now = time.monotonic()
            self._tuner.tick()
            self._store.tick()
            for session in self._sessions:
                session.expire_pins(pinned_before=now - self._settings.pin_timeout)
            if self._sessions:
                self._needed_until = now + LINGER_SECONDS
            if self._is_private and now > self._needed_until:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), TICK_SECONDS)

    async def _drain(self) -> None:
        """Disconnect the clients, and give the writes to lower tiers time to finish."""
        await asyncio.gather(*self._connecting, return_exceptions=True)
        self._store.freeze()
        for session in list(self._sessions):
            session.hang_up()
        if not await drain(self._store, self._drain_seconds, self.max_silent_seconds):
            log.warning("stopped with writes undone")
        await asyncio.sleep(0)  # the aborted transports close their sockets

    def _accept(self, listener: socket.socket) -> None:
        """Accept one client, send it `Hello` with the arena's descriptor, and start its session."""
        try:
            client, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                log.warning("cannot accept a client: %s", error)
                self._pause_accepting(listener)
            return
        try:
            if not self._admit(users.unix_peer(client)):
                client.close()
                return
            settings = self._settings
            hello = protocol.Hello(protocol.VERSION, chunk_size=settings.chunk_size or 0, blend=settings.blend_clients)
            socket.send_fds(client, [protocol.frame(hello)], [self._store.arena_fd])
        except OSError:  # the client only wanted to know that someone listens
            client.close()
            return
        _open_sockets.add(client)
        self._needed_until = time.monotonic() + LINGER_SECONDS
        session = Session(self._store, self._request_log, self._models, self._admin, self._sessions)
        task = asyncio.create_task(asyncio.get_running_loop().connect_accepted_socket(lambda: session, client))
        self._connecting.add(task)
        task.add_done_callback(self._connecting.discard)

    def _pause_accepting(self, listener: socket.socket) -> None:
        """Ignore the listener for a while, as a client that cannot be accepted would make the loop spin."""
        loop = asyncio.get_running_loop()

        def resume() -> None:
            if listener.fileno() >= 0:  # it is still open
                loop.add_reader(listener, self._accept, listener)

        loop.remove_reader(listener)
        loop.call_later(ACCEPT_RETRY_SECONDS, resume)

    def _admit(self, caller: users.PeerProcess) -> bool:
        """Return whether to serve `caller`. The socket's mode is not enough: a chmod or a capability gets past it."""
        if users.is_trusted(caller.uid):
            return True
        if not self._store.counters["refused_clients"]:
            log.warning("refused %s: only the daemon's user and root may use its socket", caller)
        self._store.counters["refused_clients"] += 1
        return False

    def _fail(self, error: BaseException) -> None:
        """Stop without a drain, after a failure that the daemon cannot work past."""
        self._failure = self._failure or error
        self._drain_seconds = 0
        self.stopping.set()

    def _own_stats(self) -> dict[str, Any]:
        """Return the statistics that only the daemon knows."""
        settings = {
            name: value for name, value in redacted_settings(self._settings).items() if SETTING_SPECS[name]["daemon"]
        }
        return {
            "version": kvloom.__version__,
            "pid": os.getpid(),
            "uptime": time.monotonic() - self._started_at,
            "clients": len(self._sessions),
            "settings": settings | {"chunk_size": self._settings.chunk_size},
        }


def is_listening(path: str) -> bool:
    """Return whether a daemon listens on this Unix socket, even if it is too busy to answer."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) not in (errno.ENOENT, errno.ECONNREFUSED, errno.ENOTDIR)


def _check_memory(memory: int) -> None:
    """Raise if an arena of `memory` bytes does not fit."""
    available = host.available_memory()
    if memory <= available:
        return
    message = (
        f"'memory' is {format_size(memory)} ({memory} bytes), but this machine or "
        f"container has only {format_size(available)} ({available} bytes) left"
    )
    if memory <= psutil.virtual_memory().total:
        raise ResourceUnavailable(
            message
        )  # it may fit later: after a crash, engines keep the last arena mapped for a moment
    raise ValueError(message)


def _listen(path: str) -> socket.socket:
    """Return a listening socket at `path`, or raise ValueError."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        if os.path.lexists(path):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise FileExistsError("it exists and is not a socket")
            if is_listening(path):
                raise FileExistsError("another daemon is serving there")
            os.unlink(path)  # a killed daemon left it
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        listener.bind(path)
        os.chmod(path, 0o600)  # every client can read the whole arena
        listener.listen(LISTEN_BACKLOG)
    except OSError as error:
        listener.close()
        raise ValueError(f"cannot listen on {path}: {error.strerror or error}") from None
    listener.setblocking(False)
    return listener


def _unlink_if_unchanged(path: str, inode: int) -> None:
    """Remove the daemon's socket file, unless another daemon has put its own there."""
    with contextlib.suppress(OSError):
        if os.stat(path).st_ino == inode:
            os.unlink(path)


def _close_inherited_sockets() -> None:
    # In a forked child, they would keep clients waiting for an embedded daemon that has gone.
    for inherited in list(_open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)
