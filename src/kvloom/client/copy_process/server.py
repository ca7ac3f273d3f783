"""The copier process. It is a client of the daemon, and runs the code that an engine otherwise would.

Invariant: the leases of a copy belong to the process that makes it, so neither side's death frees a slot under a copy.
"""

import contextlib
import logging
import socket
import threading
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field

from kvloom.client import transfer
from kvloom.client.copy.copier import Copier
from kvloom.client.copy_process.messages import Attach, Detach, Move, Order, Report
from kvloom.client.copy_process.sharing import open_shared
from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault, Client
from kvloom.client.transfer import Progress
from kvloom.core import protocol, users
from kvloom.core.protocol import Channel

log = logging.getLogger("kvloom")


@dataclass(slots=True)
class _Cache:
    client: Client
    copier: Copier
    told: Counter[str] = field(default_factory=Counter)  # of the client's faults


class Server:
    def __init__(self) -> None:
        self._caches: dict[int, _Cache] = {}
        self._pages: dict[int, tuple[_Cache, Pages]] = {}
        self._lock = threading.Lock()

    def serve(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._answer, args=(listener.accept()[0],), daemon=True).start()

    def _answer(self, connected: socket.socket) -> None:
        channel, report = Channel(connected, Order), Report()
        with connected, contextlib.suppress(OSError):
            if not users.is_trusted(users.unix_peer(connected).uid):
                return
            order = channel.receive()
            try:
                with contextlib.closing(self._obey(order, report)) as steps:
                    for _ in steps:
                        channel.send(Report(False, report.progress))
                        channel.receive()
            except ConnectionError:  # the engine has dropped the job
                pass
            except CacheFault as fault:
                report.failure = fault.reason, str(fault)
            except Exception as error:  # the engine boundary
                log.exception("a fault in kvloom became a miss")
                report.failure = "error", repr(error)
            channel.send(report)

    def _obey(self, order: Order, report: Report) -> Generator[None, None, None]:
        match order:
            case Attach():
                self._attach(order)
            case Detach():
                for name in order.names:
                    self._pages.pop(name, None)
                if order.cache is not None and (cache := self._caches.pop(order.cache, None)):
                    cache.client.close()
                    cache.copier.close()
            case Move():
                cache, pages = self._pages[order.name]
                job = order.job(pages)
                report.progress = Progress() if job.storing else Progress(job.span.start, job.span.start)
                try:
                    yield from transfer.run(cache.client, cache.copier, job, report.progress)
                finally:
                    _settle(cache.client)
                    with self._lock:
                        faults = Counter(dict(cache.client.faults))
                        report.faults, cache.told = dict(faults - cache.told), faults

    def _attach(self, order: Attach) -> None:
        pages = open_shared(order.pages)
        with self._lock:
            if order.cache not in self._caches:
                client = Client(order.address, order.timeout)
                self._caches[order.cache] = _Cache(client, Copier(order.threads, order.staging))
        self._pages[order.name] = (cache := self._caches[order.cache]), pages
        cache.copier.prepare(pages.device)
        cache.client.follow_arenas(cache.copier.lock_arena)


def _settle(client: Client) -> None:
    """Releases get no answer. The engine's next call is on another connection, and must not overtake them."""
    with contextlib.suppress(CacheFault):
        connection = client.connection()
        connection.call(protocol.Status(next(connection.ids), 0), protocol.Stats)
