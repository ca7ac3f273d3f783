"""The daemon's life: build the store, listen, expire what clients forgot, and drain writes at the end."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import stat
import time
import weakref
from collections.abc import Callable
from typing import Any

import psutil

import kvloom
from kvloom.config import FIELDS, Settings, shown
from kvloom.core import host, protocol, threads, users
from kvloom.core.host import Unavailable
from kvloom.core.keys import LOSSLESS
from kvloom.core.parsing import format_size
from kvloom.daemon.admin.operator import Operator
from kvloom.daemon.admin.state import StateFile
from kvloom.daemon.session import Session
from kvloom.store.store import Store
from kvloom.store.tiers.base import Tier
from kvloom.store.tiers.disk import DiskTier
from kvloom.store.tiers.schemes import needing, open_tiers

log = logging.getLogger("kvloom")

DRAIN_SECONDS = 20.0  # under the 30 s that Kubernetes allows between SIGTERM and SIGKILL
TICK_SECONDS = 0.1
FIRST_CLIENT_SECONDS = 30.0  # how long a private daemon waits to be used
LINGER_SECONDS = 1.0  # and then, for a client to come back


class Server:
    """`run` serves until `stopping` is set. A `private` server also stops after its last client."""

    def __init__(self, settings: Settings, private: bool = False, *, default_ttl: float | None = None) -> None:
        """`default_ttl` is for the stores of clients that have no `ttl`."""
        self._default_ttl = default_ttl
        self.stopping = asyncio.Event()
        self.drain_seconds = DRAIN_SECONDS
        self._settings = settings
        self._private = private
        self._failure: BaseException | None = None
        self._sessions: set[Session] = set()
        self._greetings: set[asyncio.Task[Any]] = set()
        self._started = time.monotonic()
        self._needed_until = time.monotonic() + FIRST_CLIENT_SECONDS

    async def run(self, ready: Callable[[], object]) -> None:
        """Raises ValueError, before `ready`, if the settings cannot be met, and OSError if it cannot go on."""
        settings = self._settings
        assert settings.listen and settings.memory, "the launcher and load_settings fill these in"
        if settings.memory > (room := host.available_memory()):
            # After a crash, engines keep the last arena mapped for a moment.
            raise (Unavailable if settings.memory <= psutil.virtual_memory().total else ValueError)(
                f"'memory' is {format_size(settings.memory)} ({settings.memory} bytes), but this machine or "
                f"container has only {format_size(room)} ({room} bytes) left"
            )
        threads.on_critical_failure(self._fail)
        async with contextlib.AsyncExitStack() as stack:
            listener = stack.enter_context(_listen(settings.listen))
            _sockets.add(listener)
            unlisten = stack.enter_context(contextlib.ExitStack())
            unlisten.callback(_unlink_own, settings.listen, os.stat(settings.listen).st_ino)
            self._store = _open_store(settings, settings.memory, stack)
            self._store.default_ttl = self._default_ttl
            state = StateFile.of(settings.state, settings.disk)
            self._operator = stack.enter_context(contextlib.closing(Operator(self._store, state, self._about)))
            if settings.http and settings.http != "off":
                from kvloom.daemon.http import serve_routes  # aiohttp is slow to import
                from kvloom.daemon.routes import routes_of

                await stack.enter_async_context(
                    serve_routes(settings.http, settings.http_key, routes_of(self._operator))
                )
            loop = asyncio.get_running_loop()
            loop.add_reader(listener, self._accept, listener)
            disk = f", and {format_size(settings.disk_size)} in {settings.disk}" if settings.disk else ""
            log.info("serving on %s with %s of RAM%s", settings.listen, format_size(settings.memory), disk)
            ready()
            await self._keep_house()
            loop.remove_reader(listener)
            unlisten.close()  # first, so that a successor can start during the drain
            listener.close()
            await self._drain()
        if self._failure:
            raise OSError(f"the daemon stopped after {self._failure!r}")

    def stats(self) -> dict[str, Any]:
        return self._operator.stats()

    def _fail(self, error: BaseException) -> None:
        self._failure, self.drain_seconds = self._failure or error, 0
        self.stopping.set()

    def _about(self) -> dict[str, Any]:
        about = {"version": kvloom.__version__, "pid": os.getpid(), "uptime": time.monotonic() - self._started}
        settings = {name: value for name, value in shown(self._settings).items() if FIELDS[name]["daemon"]}
        return about | {
            "clients": len(self._sessions),
            "settings": settings | {"chunk_size": self._settings.chunk_size},
        }

    async def _keep_house(self) -> None:
        while not self.stopping.is_set():
            now = time.monotonic()
            self._store.keep_house()
            self._operator.keep_house()
            for session in self._sessions:
                session.expire_pins(now - self._settings.pin_timeout)
                self._needed_until = now + LINGER_SECONDS
            if self._private and now > self._needed_until:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), TICK_SECONDS)

    async def _drain(self) -> None:
        # Clients may still be copying. Their slots stay theirs, as nothing is allocated from here on.
        await asyncio.gather(*self._greetings, return_exceptions=True)
        self._store.freeze()
        for session in list(self._sessions):
            session.transport.abort()
        if not await self._store.flushed(self._store.start_flush(), time.monotonic() + self.drain_seconds):
            log.warning("stopped with writes undone")
        await asyncio.sleep(0)  # the aborted transports close their sockets

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            client, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # the waiting client would make the loop spin
                log.warning("cannot accept a client: %s", error)
                loop.remove_reader(listener)
                loop.call_later(1, lambda: listener.fileno() < 0 or loop.add_reader(listener, self._accept, listener))
            return
        try:
            if not self._admits(users.unix_peer(client)):
                client.close()
                return
            settings = self._settings
            hello = protocol.Hello(protocol.VERSION, chunk_size=settings.chunk_size or 0, blend=settings.blend_clients)
            socket.send_fds(client, [protocol.frame(hello)], [self._store.fd])
        except OSError:  # it only wanted to know that someone listens
            client.close()
            return
        _sockets.add(client)
        self._needed_until = time.monotonic() + LINGER_SECONDS
        session = Session(self._store, self._operator.stats, self._sessions, self._operator)
        self._greetings.add(task := loop.create_task(loop.connect_accepted_socket(lambda: session, client)))
        task.add_done_callback(self._greetings.discard)

    def _admits(self, caller: users.Process) -> bool:
        """Whether to serve `caller`. The socket's mode is not enough, as a chmod or a capability gets past it."""
        if users.is_trusted(caller.uid):
            return True
        if not self._store.counters["refused_clients"]:
            log.warning("refused %s: only the daemon's user and root may use its socket", caller)
        self._store.counters["refused_clients"] += 1
        return False


def _open_store(settings: Settings, memory: int, stack: contextlib.AsyncExitStack) -> Store:
    tiers: list[Tier] = [DiskTier(settings.disk, settings.disk_size)] if settings.disk else []
    member = None
    with contextlib.ExitStack() as on_failure:
        if settings.fleet:
            with needing("'fleet'"):
                from kvloom.daemon.fleet.member import Member

            tiers.append((member := on_failure.enter_context(contextlib.closing(Member(settings)))).tier)
        tiers += (on_failure.enter_context(contextlib.closing(tier)) for tier in open_tiers(settings.remote))
        codec = LOSSLESS if settings.codec == LOSSLESS else ""  # only a client can choose a lossy one
        store = stack.enter_context(contextlib.closing(Store(memory, tiers, codec, settings.eviction)))
        on_failure.pop_all()
    if member:
        stack.enter_context(contextlib.closing(member)).join(store)
    return store


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    # In a forked child they would keep clients waiting for an embedded server that has gone.
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


def is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) not in (errno.ENOENT, errno.ECONNREFUSED, errno.ENOTDIR)


def _listen(path: str) -> socket.socket:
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
        listener.listen(1024)
    except OSError as error:
        listener.close()
        raise ValueError(f"cannot listen on {path}: {error.strerror or error}") from None
    listener.setblocking(False)
    return listener


def _unlink_own(path: str, inode: int) -> None:
    with contextlib.suppress(OSError):
        if os.stat(path).st_ino == inode:
            os.unlink(path)
