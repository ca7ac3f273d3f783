"""The copy process. It is one more client of the daemon, and runs the `LocalTransfers` that an engine otherwise would.

Invariant: the leases of a copy belong to the process that makes it, so neither side's death frees a slot under a copy.
"""

import contextlib
import logging
import socket
import threading
from collections import Counter
from collections.abc import Iterator

from kvloom.client.copy.copier import Copier
from kvloom.client.copy_process.messages import Attach, CopyCommand, CopyReply, Detach, LoadCommand, StoreCommand
from kvloom.client.copy_process.sharing import open_shared_pages
from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault, DaemonLink
from kvloom.client.transfer import LocalTransfers
from kvloom.core import protocol, users
from kvloom.core.protocol import Channel

log = logging.getLogger("kvloom")


class _AttachedClient:
    """The copy process's counterpart of one of the engine's clients."""

    def __init__(self, command: Attach) -> None:
        self.link = DaemonLink(command.address, command.timeout)
        self.copier = Copier(command.threads, command.staging)
        self.transfers = LocalTransfers(self.link, self.copier)
        self._reported_faults = Counter[str]()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def copying(self, reply: CopyReply) -> Iterator[None]:
        """Wrap a load or a store. Afterwards the daemon has seen its releases, and `reply` has the new faults."""
        try:
            yield
        finally:
            # Releases get no answer. The engine's next call is on another connection, and must not overtake them.
            with contextlib.suppress(CacheFault):
                connection = self.link.connection()
                connection.call(protocol.Status(connection.next_id(), wait=0), protocol.Stats)
            with self._lock:
                faults = Counter(dict(self.link.faults))
                reply.faults = dict(faults - self._reported_faults)
                self._reported_faults = faults


class CopyProcessServer:
    """Answers an engine's commands, each on a thread of its own."""

    def __init__(self) -> None:
        self._clients: dict[int, _AttachedClient] = {}
        self._pages: dict[int, tuple[_AttachedClient, Pages]] = {}
        self._lock = threading.Lock()

    def serve(self, listener: socket.socket) -> None:
        """Accept connections for ever."""
        while True:
            connected, _ = listener.accept()
            threading.Thread(target=self._answer, args=(connected,), daemon=True).start()

    def _answer(self, connected: socket.socket) -> None:
        channel = Channel(connected, CopyCommand)
        reply = CopyReply()
        with connected, contextlib.suppress(OSError):
            if not users.is_trusted(users.unix_peer(connected).uid):
                return
            command = channel.receive()
            try:
                match command:
                    case Attach():
                        self._attach(command)
                    case Detach():
                        self._detach(command)
                        reply.progress = sum(client.transfers.progress for client in list(self._clients.values()))
                    case LoadCommand():
                        self._load(command, channel, reply)
                    case StoreCommand():
                        self._store(command, channel, reply)
            except ConnectionError:  # the engine has dropped a layer-by-layer copy
                pass
            except CacheFault as fault:
                reply.failure = (fault.reason, str(fault))
            except Exception as error:  # the engine boundary
                log.exception("a fault in kvloom became a miss")
                reply.failure = ("error", repr(error))
            channel.send(reply)

    def _load(self, command: LoadCommand, channel: Channel, reply: CopyReply) -> None:
        client, pages = self._pages[command.request.pages_id]
        request = command.request.decode(pages)
        with client.copying(reply):
            if not command.by_layer:
                reply.loaded = client.transfers.load(request)
                return
            with contextlib.closing(client.transfers.load_layers(request)) as results:
                for layer, result in zip(pages.layers, results, strict=False):
                    reply.loaded = result
                    if layer != pages.layers[-1]:
                        channel.ask(CopyReply(done=False, loaded=result))

    def _store(self, command: StoreCommand, channel: Channel, reply: CopyReply) -> None:
        client, pages = self._pages[command.request.pages_id]
        request = command.request.decode(pages)
        with client.copying(reply):
            if not command.by_layer:
                reply.stored_tokens = client.transfers.store(request, command.options)
                return
            with contextlib.closing(client.transfers.store_layers(request, command.options)) as results:
                for layer, stored_tokens in zip(pages.layers, results, strict=False):
                    reply.stored_tokens = stored_tokens
                    if layer != pages.layers[-1]:
                        channel.ask(CopyReply(done=False))

    def _attach(self, command: Attach) -> None:
        pages = open_shared_pages(command.pages)
        with self._lock:
            if command.client_id not in self._clients:
                self._clients[command.client_id] = _AttachedClient(command)
            client = self._clients[command.client_id]
        self._pages[command.pages_id] = (client, pages)
        client.copier.prepare(pages.device)
        client.link.follow_arenas(client.copier.page_lock_arena)

    def _detach(self, command: Detach) -> None:
        for pages_id in command.pages_ids:
            self._pages.pop(pages_id, None)
        if command.client_id is not None and (client := self._clients.pop(command.client_id, None)):
            client.link.close()
            client.copier.close()
