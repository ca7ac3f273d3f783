"""One client's connection, and its leases.

Invariant: a copy lease ends only by the client's word, or when the client's end of the socket closes. So the
daemon never hangs up on a client that it has given up on: it stops answering, and waits for the client to go.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, cast

import msgspec

from kvloom.core import protocol, threads, users
from kvloom.core.parsing import brief
from kvloom.daemon.admin.operator import Operator
from kvloom.store.store import Lease, Store

log = logging.getLogger("kvloom")


class Session(asyncio.BufferedProtocol):
    def __init__(
        self,
        store: Store,
        stats: Callable[[], dict[str, Any]],
        sessions: set["Session"],
        operator: Operator | None = None,
    ) -> None:
        """Without an `operator`, it refuses commands and keeps no reports."""
        self._store, self._stats = store, stats
        self._operator = operator
        self._sessions = sessions
        self._inbox = memoryview(bytearray(1 << 16))
        self._buffer = bytearray()
        self._leases: dict[int, Lease] = {}
        self._pinned_at: dict[int, float] = {}  # the leases that only pin, oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._deaf = False
        self._dropped = store.dropped_writes

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._caller = f"{users.unix_peer(transport.get_extra_info('socket'))} over the socket"
        self._sessions.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        # A killed client sends no release: its closed socket is the only signal.
        self._deaf = True
        self._sessions.discard(self)
        for lease in list(self._leases):
            self._release(lease)

    def pause_writing(self) -> None:
        self.transport.pause_reading()  # a client that reads no replies gets no more of them queued

    def resume_writing(self) -> None:
        self.transport.resume_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox  # or asyncio would map 256 KiB for every read

    def buffer_updated(self, nbytes: int) -> None:
        if self._deaf:
            return
        self._buffer += self._inbox[:nbytes]
        try:
            for body in protocol.take_frames(self._buffer):
                self._handle(protocol.decode_request(body))
        except Exception as error:  # noqa: BLE001 (asyncio would close the socket, and so free the leases)
            self._give_up(error)

    def expire_pins(self, before: float) -> None:
        for lease in [lease for lease, since in self._pinned_at.items() if since < before]:
            self._release(lease)
            self._store.counters["expired_pins"] += 1

    def _handle(self, request: protocol.Request) -> None:
        """Leases open and close here, in the order of the requests. Only what may wait becomes a task."""
        match request:
            case protocol.Release():
                self._release(request.id, request.commit)
            case protocol.Lookup():
                if request.tiers is None and all(found := self._store.in_memory(request.keys)):
                    self._reply(protocol.Found(request.id, found))
                else:
                    self._later(self._locate(request))
                self._open(request.id, request.keys)  # nothing else has run, and the client need not wait for this
                self._pinned_at[request.id] = time.monotonic()
            case protocol.Contains():
                self._reply(protocol.Found(request.id, list(map(self._store.holds, request.keys))))
            case protocol.Reserve():
                slots = self._store.reserve(self._open(request.id, request.keys), request.writes, request.tiers)
                self._reply(protocol.Slots(request.id, slots))
                if request.expires is not None:
                    self._store.claim(request.keys, request.expires, request.tiers)
                if request.card:
                    self._store.note_model(request.card)
            case protocol.Use():
                self._store.index.requested(request.keys, min(request.hits, len(request.keys)))
            case protocol.Claim():
                self._store.claim(request.keys, request.expires)
            case protocol.Read():
                self._later(self._read(request, self._open(request.id, [])))
            case protocol.Match():
                self._later(self._match(request))
            case protocol.Flush():
                self._later(self._flush(request, request.ticket or self._store.start_flush()))
            case protocol.Status():
                self._later(self._status(request))
            case protocol.RequestReport() | protocol.ClientMetrics() | protocol.Retain() if self._operator:
                self._operator.hear(request)
            case protocol.Command():
                self._later(self._obey(request))

    async def _locate(self, request: protocol.Lookup) -> None:
        self._reply(await self._store.look_up(request))

    async def _read(self, request: protocol.Read, lease: Lease) -> None:
        slots, lost = await self._store.read(lease, request.keys, time.monotonic() + request.wait)
        self._reply(protocol.Slots(request.id, slots, lost))
        self._store.counters["loaded_bytes"] += 0 if request.ahead else sum(s.parts * s.part_bytes for s in slots)

    async def _match(self, request: protocol.Match) -> None:
        self._reply(protocol.Matched(request.id, await self._store.match(request)))

    async def _flush(self, request: protocol.Flush, ticket: int) -> None:
        done = await self._store.flushed(ticket, time.monotonic() + request.wait)
        dropped = self._store.dropped_writes
        self._reply(protocol.Flushed(request.id, ticket, done, done and dropped == self._dropped, self._store.progress))
        if done:
            self._dropped = dropped

    async def _status(self, request: protocol.Status) -> None:
        await self._store.flushed(0, time.monotonic() + request.wait)  # the disk's use is unknown until scanned
        self._reply(protocol.Stats(request.id, self._stats()))

    async def _obey(self, request: protocol.Command) -> None:
        try:
            if not self._operator:
                raise ValueError("this daemon takes no commands")
            result = await self._operator.run(request.name, request.body, caller=self._caller)
            self._reply(protocol.Answer(request.id, msgspec.json.encode(result)))
        except (ValueError, OSError) as error:
            self._reply(protocol.Answer(request.id, b"", str(error) or repr(error), isinstance(error, ValueError)))

    def _open(self, name: int, chain: list[bytes]) -> Lease:
        if name in self._leases:
            raise protocol.BadFrame(f"lease {name} is already open")
        lease = self._leases[name] = self._store.lease(chain)
        return lease

    def _release(self, name: int, commit: bool = False) -> None:
        self._pinned_at.pop(name, None)
        if lease := self._leases.pop(name, None):
            self._store.release(lease, commit)

    def _reply(self, reply: protocol.Reply) -> None:
        if not self._deaf:
            self.transport.write(protocol.frame(reply))

    def _later(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._give_up(error)

    def _give_up(self, error: BaseException) -> None:
        if isinstance(error, MemoryError):
            threads.stop_daemon(error)
        bad_input = isinstance(error, protocol.BadFrame | msgspec.MsgspecError)
        log.warning("dropped a client: %r", brief(error), exc_info=None if bad_input else error)
        self._store.counters["dropped_clients"] += 1
        self._buffer.clear()
        if not self._deaf:
            self._deaf = True
            self.transport.write_eof()
