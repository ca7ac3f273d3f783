"""`CacheClient`: what a process has once, whatever models it serves.

That is its link to the daemon, its copy threads and its telemetry. A `Cache` is a view of it for one model.
"""

import contextlib
import logging
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Self

import torch

from kvloom.client.copy.copier import Copier
from kvloom.client.copy_process.transfers import CopyProcessTransfers
from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault, DaemonLink
from kvloom.client.telemetry import Telemetry
from kvloom.client.transfer import LocalTransfers
from kvloom.config import Settings, load_settings, warn_of_approximate_answers
from kvloom.core import protocol
from kvloom.core.keys import LOSSY_CODECS, tenant_digest
from kvloom.core.parsing import check_str
from kvloom.core.record import MAX_NAME_CHARACTERS
from kvloom.core.threads import ThreadPool
from kvloom.daemon.launch import EmbeddedDaemon, PrivateDaemon

log = logging.getLogger("kvloom")

ASYNC_LOOKUP_THREADS = 16  # so many lookups can wait for lower tiers at once
SCAN_WAIT_SECONDS = 0.25  # that `stats` waits for the disk's use to be known, just after a start


class CacheClient:
    """A client of one daemon. It closes when it and all of its views have been dropped.

    With the setting `address`, it joins a running daemon. With `engine_id`, it joins or starts that engine's private
    daemon. With neither, it runs a daemon on a thread.
    """

    def __init__(self, settings: Settings, engine_id: str | None = None) -> None:
        self.settings = settings
        self.link, embedded_daemon = _link_to_daemon(settings, engine_id)
        self.telemetry = Telemetry(self.link)
        self.copy_process = CopyProcessTransfers(self.link, settings)
        self._leave = weakref.finalize(self, _leave, self.link, self.telemetry, self.copy_process, embedded_daemon)
        self.copier = Copier(settings.threads or 1, settings.staging)
        self.local_transfers = LocalTransfers(self.link, self.copier)
        self.lookup_threads = ThreadPool("lookup", ASYNC_LOOKUP_THREADS)
        # Only an engine with a lasting KV pool prepares its pages. Any other would share new pages for each request.
        self.may_use_copy_process = settings.transfer == "server"

    @classmethod
    def open(cls, *, config: object = None, engine_id: str | None = None, **overrides: object) -> Self:
        """Open a client with the settings of the keywords, the environment, the file `config` and the daemon."""
        client = cls(load_settings(overrides, config), engine_id)
        if client.link.blend_by_default and not client.settings.layerwise:  # blending would turn layerwise off
            client.settings = load_settings(overrides, config, defaults={"blend": True})
        if client.settings.blend or client.lossy:
            warn_of_approximate_answers(client.settings, overrides, config, client.address)
        if client.settings.blend:
            from kvloom.store.matching.index import TextIndex

            TextIndex()  # compiles its kernels now, so that the daemon only has to load them
        return client

    @property
    def address(self) -> str:
        """The daemon's socket, for other clients to join."""
        return self.link.address

    @property
    def chunk_size(self) -> int:
        """The tokens in a chunk: the setting, or else the daemon's."""
        return self.settings.chunk_size or self.link.chunk_size

    @property
    def faults(self) -> Mapping[str, int]:
        """This client's faults by reason."""
        return self.link.faults

    @property
    def memory_capacity(self) -> int:
        """The bytes of the daemon's RAM, or 0 while it is away. This sends no message."""
        with contextlib.suppress(CacheFault):
            if arena := self.link.connection().arena:
                return arena.size
        return 0

    @property
    def lossy(self) -> bool:
        """Whether the codec quantises KV."""
        return self.settings.codec in LOSSY_CODECS

    def count_fault(self, error: Exception) -> str:
        """Count an error that a connector turns into a miss, and return the reason that it counts under."""
        return self.link.count_fault(error)

    def prepare(self, pages: Pages) -> None:
        """Do now what would slow down the first copies: share the pages with the copy process, or prepare a GPU."""
        self.may_use_copy_process = self.settings.transfer != "engine"
        with self.link.counting_faults():
            if not (self.may_use_copy_process and self.copy_process.accepts(pages, is_preparing=True)):
                self.prepare_device(pages.device)

    def prepare_device(self, device: torch.device | str) -> None:
        """On a GPU, take the staging buffers, compile the kernels, and page-lock each arena in the background."""
        device = torch.device(device)
        with self.link.counting_faults():
            indexed_device = torch.empty(0, device=device).device  # "cuda:0" for "cuda", as the pages will say
            self.copier.prepare(indexed_device)
            self.link.follow_arenas(self.copier.page_lock_arena)

    def contains(self, keys: list[bytes]) -> list[bool] | None:
        """Return which entries are in the daemon's RAM or on its disk, or None after a fault.

        It does not update the eviction order.
        """
        with self.link.counting_faults():
            connection = self.link.connection()
            found = connection.call(protocol.Contains(connection.next_id(), keys), protocol.Found)
            return [tier is not None for tier in found.tiers]
        return None

    def retain(self, name: str, keys: list[bytes], entry_bytes: int, seconds: float) -> None:
        """Ask that these entries stay in RAM for at least so long. 0 ends all that was retained under `name`."""
        name = name[:MAX_NAME_CHARACTERS]
        self.link.notify(protocol.Retain(0, name, keys, entry_bytes, min(seconds, protocol.MAX_SECONDS)))

    def invalidate(self, name: str, salt: str | None) -> None:
        """End what was retained under `name`, and clear those of its entries that were stored with `salt`."""
        name = name[:MAX_NAME_CHARACTERS]
        tenant = tenant_digest(salt)
        self.link.notify(protocol.Retain(0, name, keys=[], entry_bytes=0, seconds=0, tenant=tenant, invalidate=True))

    def flush(self) -> bool:
        """Wait for the writes to lower tiers. Return False if they stall, or one was dropped since the last flush."""
        with self.link.counting_faults():
            self.telemetry.send_metrics()
            return self.link.flush().complete
        return False

    def stats(self) -> dict[str, Any]:
        """Return the daemon's statistics, with this client's `faults`. docs/reference/cache.md lists them."""
        stats = {"healthy": False, "memory_bytes": 0, "disk_bytes": 0, "leases": 0, "page_locked_bytes": 0}
        self.telemetry.send_metrics()
        with contextlib.suppress(CacheFault):
            connection = self.link.connection()
            request = protocol.Status(connection.next_id(), wait=min(SCAN_WAIT_SECONDS, connection.tier_timeout))
            stats |= connection.call(request, protocol.Stats).stats
            arena = connection.arena
            if arena and (page_lock := self.copier.page_lock_arena(arena)):
                stats["page_locked_bytes"] = page_lock.locked_bytes
        return {**stats, "faults": dict(self.faults)}

    def close(self) -> None:
        """Flush, and leave the daemon. Later calls miss."""
        self._leave()
        self.lookup_threads.shutdown()
        self.copier.close()


def _link_to_daemon(settings: Settings, engine_id: str | None) -> tuple[DaemonLink, EmbeddedDaemon | None]:
    """Return a link to the right kind of daemon, and that daemon if it runs in this process."""
    if settings.address:
        return DaemonLink(settings.address, settings.timeout), None
    if engine_id is None:
        embedded = EmbeddedDaemon(settings)
        return DaemonLink(embedded.address, settings.timeout), embedded
    private = PrivateDaemon(settings, check_str("engine_id", engine_id))
    try:
        private.ensure_running()
    except OSError as error:
        log.warning("cannot start a daemon yet: %s", error)
    return DaemonLink(private.address, settings.timeout, restart_daemon=private.ensure_running), None


def _leave(
    link: DaemonLink, telemetry: Telemetry, copy_process: CopyProcessTransfers, embedded_daemon: EmbeddedDaemon | None
) -> None:
    """Disconnect from the daemon without losing the writes that it has queued."""
    if threading.current_thread().name.startswith("kvloom-"):
        # The garbage collector may call this on a thread that a flush would wait for.
        arguments = (link, telemetry, copy_process, embedded_daemon)
        threading.Thread(target=_leave, args=arguments, name="closing kvloom").start()
        return
    copy_process.close()
    is_flushed = False
    if link.is_in_this_process:
        telemetry.send_metrics()
        with contextlib.suppress(CacheFault):
            is_flushed = link.flush().done
    link.close()
    if embedded_daemon:
        embedded_daemon.stop(patient=is_flushed)
