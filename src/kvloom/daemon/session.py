"""One client's connection: it dispatches the client's requests, and owns its leases.

Invariant: the lease of a copy ends only when the client releases it, or when the client's end of the socket closes.
So the daemon never hangs up on a client that it has dropped: it stops answering, and waits for the client to go.
"""

import asyncio
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Coroutine
from typing import cast

import msgspec

from kvloom.core import protocol, threads, users
from kvloom.core.parsing import shorten_error
from kvloom.daemon.admin.service import AdminService
from kvloom.daemon.answers import Piece, frame_answer
from kvloom.daemon.requests import ModelRegistry, RequestLog
from kvloom.store.index import Lease
from kvloom.store.loader import ReadOptions, RoomWait
from kvloom.store.pacer import SHORT_KEYS
from kvloom.store.store import Store

log = logging.getLogger("kvloom")

RECEIVE_BYTES = 1 << 16
SHORT_SECONDS = 0.001  # for which a client's short requests are handled, however busy the loop is


class Session(asyncio.BufferedProtocol):
    """The daemon's end of one client's socket."""

    def __init__(
        self,
        store: Store,
        request_log: RequestLog,
        models: ModelRegistry,
        admin: AdminService,
        sessions: set["Session"],
    ) -> None:
        """The session is a member of `sessions` for as long as it is connected."""
        self._store = store
        self._request_log = request_log
        self._models = models
        self._admin = admin
        self._sessions = sessions
        self._receive_buffer = memoryview(bytearray(RECEIVE_BYTES))
        self._unparsed = bytearray()
        self._unsent: deque[Piece] = deque()  # the rest of a long answer, and the replies that wait behind it
        self._leases: dict[int, Lease] = {}  # by the id of the request that opened each
        self._pinned_at: dict[int, float] = {}  # for the leases of lookups, which only pin
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False  # the client has gone, or has been dropped
        self._is_behind = False  # requests that have arrived wait for a later turn of the loop
        self._is_writing_paused = False
        self._dropped_writes_at_last_flush = store.dropped_writes

    # Callbacks of asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Note who the client is, for the log of its commands."""
        self.transport = cast(asyncio.Transport, transport)
        self._caller = f"{users.unix_peer(transport.get_extra_info('socket'))} over the socket"
        self._sessions.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        """Release every lease of the client."""
        # A killed client sends no release: its closed socket is the only signal.
        self._is_closed = True
        self._sessions.discard(self)
        self._store.pools.leave(self)
        self._release_for_one_turn(list(self._leases))
        if self._leases:
            self._start_task(self._release_all())

    def pause_writing(self) -> None:
        """Take no more requests from a client that reads no replies."""
        self._is_writing_paused = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        """Go on with a long answer, and then take requests again."""
        self._is_writing_paused = False
        self._write_unsent()
        if not self._is_behind and not self._is_writing_paused:
            self.transport.resume_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        """Return the one receive buffer. Otherwise asyncio would map 256 KiB for every read."""
        return self._receive_buffer

    def buffer_updated(self, nbytes: int) -> None:
        """Handle each whole request that has arrived, or leave them to later turns of the loop if this one is over."""
        if self._is_closed:
            return
        self._unparsed += self._receive_buffer[:nbytes]
        started = time.monotonic()
        try:
            for body in protocol.take_frames(self._unparsed):
                request = protocol.decode_request(body)
                is_short = self._count_keys(request) <= SHORT_KEYS and time.monotonic() < started + SHORT_SECONDS
                if not is_short and self._store.pacer.is_turn_over:
                    self._is_behind = True
                    self.transport.pause_reading()
                    self._start_task(self._catch_up(request))
                    return
                self._dispatch(request)
        except Exception as error:  # noqa: BLE001 (asyncio would close the socket, and so free the leases)
            self._drop_client(error)

    async def _catch_up(self, first: protocol.Request) -> None:
        """Handle the requests that have arrived, in turns with other long work, and then take new ones."""
        later = map(protocol.decode_request, protocol.take_frames(self._unparsed))
        try:
            for request in itertools.chain([first], later):
                await self._store.pacer.pause()
                if self._is_closed:
                    return
                self._dispatch(request)
        finally:
            self._is_behind = False
            if not self._is_writing_paused:
                self.transport.resume_reading()

    def _count_keys(self, request: protocol.Request) -> int:
        """Return how many keys a request has, which its cost follows."""
        if not isinstance(request, protocol.Release):
            return len(getattr(request, "keys", ()))
        lease = self._leases.get(request.id)
        return len(lease.pinned_chain) + len(lease.entries) if lease else 0

    # Requests

    def _dispatch(self, request: protocol.Request) -> None:
        """Handle one request. Leases open and close here, in order; only what may have to wait becomes a task."""
        match request:
            case protocol.Release():
                self._release(request.id, commit=request.commit)
            case protocol.Lookup():
                self._look_up(request)
            case protocol.Contains():
                tiers = [self._store.find_local_tier(key) for key in request.keys]
                self._reply(protocol.Found(request.id, tiers))
            case protocol.Reserve():
                lease = self._open_lease(request.id, request.keys)
                self._start_task(self._reserve(request, lease))
            case protocol.Use(are_matches=True):
                self._store.record_matches(request.keys)
            case protocol.Use():
                self._store.record_request(request.keys, min(request.hits, len(request.keys)))
            case protocol.Claim():
                self._store.extend_expiry(request.keys, request.expires)
            case protocol.Read():
                lease = self._open_lease(request.id, chain=[])
                self._start_task(self._read(request, lease))
            case protocol.Match():
                self._start_task(self._match(request))
            case protocol.Flush():
                ticket = request.ticket or self._store.start_flush()
                self._start_task(self._flush(request, ticket))
            case protocol.Status():
                self._start_task(self._send_status(request))
            case protocol.RequestReport():
                self._request_log.record_request(request)
                self._store.pools.record_request(self, request)
            case protocol.PoolUpdate():
                self._reply(self._store.pools.update(self, request))
            case protocol.ClientMetrics():
                self._request_log.record_metrics(request)
                for spec, name in request.models:
                    self._models.add_named(spec, name)
            case protocol.Retain():
                self._admin.retain(request)
            case protocol.Command():
                self._start_task(self._run_command(request))

    def _look_up(self, request: protocol.Lookup) -> None:
        """Answer at once if RAM has every key, and otherwise after asking the lower tiers. Pin the keys."""
        if request.tiers is None and all(tiers := self._store.find_in_memory(request.keys)):
            self._reply(protocol.Found(request.id, tiers))
        else:
            self._start_task(self._look_up_on_all_tiers(request))
        # Pinning after the reply is safe, as nothing else has run since, and the client need not wait for it.
        self._open_lease(request.id, request.keys)
        self._pinned_at[request.id] = time.monotonic()

    async def _look_up_on_all_tiers(self, request: protocol.Lookup) -> None:
        self._reply(await self._store.look_up(request))

    async def _read(self, request: protocol.Read, lease: Lease) -> None:
        num_sent = 0

        def send_piece(slots: list[protocol.Slot]) -> None:
            nonlocal num_sent
            num_sent += len(slots)
            self._reply(protocol.Slots(request.id, slots, more=True))

        deadline = time.monotonic() + request.wait if request.is_urgent else math.inf
        room_wait = RoomWait(request.waited_for_room)
        options = ReadOptions(
            wait=request.wait,
            is_prefetch=request.is_prefetch,
            batch_multiple=request.batch_multiple,
            deadline=deadline,
            waited=request.waited,
            report=send_piece,
            room_wait=room_wait,
        )
        slots, is_next_lost, is_next_late = await self._store.read_with(options, lease, request.keys)
        self._reply(
            protocol.Slots(
                request.id, slots[num_sent:], lost=is_next_lost, late=is_next_late, waited_for_room=room_wait.seconds
            )
        )
        if not request.is_prefetch:
            self._store.counters["loaded_bytes"] += sum(slot.parts * slot.part_bytes for slot in slots)

    async def _reserve(self, request: protocol.Reserve, lease: Lease) -> None:
        self._reply(protocol.Slots(request.id, await self._store.reserve(lease, request)))
        if request.expires is not None:
            self._store.extend_expiry(request.keys, request.expires, request.tiers)
        if request.model_spec:
            self._models.add(request.model_spec)

    async def _match(self, request: protocol.Match) -> None:
        self._reply(protocol.Matched(request.id, await self._store.match(request)))

    async def _flush(self, request: protocol.Flush, ticket: int) -> None:
        is_done = await self._store.wait_for_flush(ticket, time.monotonic() + request.wait)
        dropped_writes = self._store.dropped_writes
        is_complete = is_done and dropped_writes == self._dropped_writes_at_last_flush
        progress = self._store.flush_progress
        self._reply(protocol.Flushed(request.id, ticket, done=is_done, complete=is_complete, progress=progress))
        if is_done:
            self._dropped_writes_at_last_flush = dropped_writes

    async def _send_status(self, request: protocol.Status) -> None:
        await self._store.wait_for_first_scan(time.monotonic() + request.wait)  # the disk's use is unknown until then
        self._reply(protocol.Stats(request.id, self._admin.stats()))

    async def _run_command(self, request: protocol.Command) -> None:
        try:
            result = await self._admin.run_command(request.name, request.body, caller=self._caller)
            if not self._is_closed:
                self._unsent += frame_answer(request.id, result)
                self._write_unsent()
        except (ValueError, OSError) as error:
            message = str(error) or repr(error)
            self._reply(protocol.Answer(request.id, b"", error=message, bad_input=isinstance(error, ValueError)))

    # Leases

    def hang_up(self) -> None:
        """Disconnect the client, before a stop. Its leases stay open for good, as it may still be copying."""
        self._leases.clear()
        self._pinned_at.clear()
        self.transport.abort()

    def expire_pins(self, pinned_before: float) -> None:
        """Release the lookups that the client has forgotten. The lease of a copy never expires."""
        expired = [lease_id for lease_id, pinned_at in self._pinned_at.items() if pinned_at < pinned_before]
        self._store.counters["expired_pins"] += self._release_for_one_turn(expired)  # the next tick goes on

    def _release_for_one_turn(self, lease_ids: list[int]) -> int:
        """Release leases until this turn of the loop is over, and return how many."""
        for count, lease_id in enumerate(lease_ids):
            if self._store.pacer.is_turn_over:
                return count
            self._release(lease_id)
        return len(lease_ids)

    async def _release_all(self) -> None:
        for lease_id in list(self._leases):
            await self._store.pacer.pause()
            self._release(lease_id)

    def _open_lease(self, lease_id: int, chain: list[bytes]) -> Lease:
        if lease_id in self._leases:
            raise protocol.BadFrame(f"lease {lease_id} is already open")
        lease = self._store.open_lease(chain)
        self._leases[lease_id] = lease
        return lease

    def _release(self, lease_id: int, *, commit: bool = False) -> None:
        self._pinned_at.pop(lease_id, None)
        if lease := self._leases.pop(lease_id, None):
            self._store.release(lease, commit=commit)

    # Replies and failures

    def _reply(self, reply: protocol.Reply) -> None:
        if self._is_closed:
            return
        if self._unsent:
            self._unsent.append(protocol.frame(reply))
        else:
            self.transport.write(protocol.frame(reply))

    def _write_unsent(self) -> None:
        while self._unsent and not (self._is_writing_paused or self._is_closed or self.transport.is_closing()):
            self.transport.write(self._unsent.popleft())

    def _start_task(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._drop_client(error)

    def _drop_client(self, error: BaseException) -> None:
        """Stop serving the client, and signal that with an EOF. Its leases stay until it closes its end."""
        if isinstance(error, MemoryError):
            threads.stop_daemon(error)
        is_bad_input = isinstance(error, protocol.BadFrame | msgspec.MsgspecError)
        log.warning("dropped a client: %r", shorten_error(error), exc_info=None if is_bad_input else error)
        self._store.counters["dropped_clients"] += 1
        self._unparsed.clear()
        if not self._is_closed:
            self._is_closed = True
            self.transport.write_eof()
