"""A cache's use of the copier process: which pages go there, and a job as orders."""

import contextlib
import itertools
import logging
import threading
import weakref
from collections.abc import Generator
from dataclasses import dataclass

from kvloom.client.copy import streams
from kvloom.client.copy_process import process
from kvloom.client.copy_process.messages import Attach, Detach, Move, Order
from kvloom.client.copy_process.sharing import can_share_in_place, share
from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault, Client
from kvloom.client.transfer import Job, Progress
from kvloom.config import Settings

log = logging.getLogger("kvloom")
_names = itertools.count()


@dataclass(frozen=True, slots=True)
class _Shared:
    copier: process.Process
    name: int | None  # None if the pages cannot be shared


class Remote:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self._settings, self._name = client, settings, next(_names)
        self._shared: weakref.WeakKeyDictionary[Pages, _Shared] = weakref.WeakKeyDictionary()
        self._dropped: list[int] = []  # pages that the engine no longer has, and the copier still maps
        self._copier: process.Process | None = None
        self._lock = threading.Lock()
        self._has_pool = False  # only an engine with a lasting pool prepares it, and others would share anew each time

    def takes(self, pages: Pages, preparing: bool = False) -> bool:
        """Whether the copier is to copy these pages. If it must and cannot, that is a fault."""
        mode = self._settings.transfer
        self._has_pool |= preparing
        if mode == "engine" or (
            mode == "auto" and pages not in self._shared and not (self._has_pool and can_share_in_place(pages))
        ):
            return False
        if not preparing or self._client.closed:  # with no daemon yet, preparing still spares a request the start
            self._client.connection()
        copier, is_first = process.current()
        try:
            if not copier.is_ready(preparing or (is_first and mode == "server")):
                raise CacheFault("copier", "the copier process is not running")
            with self._lock:
                if pages not in self._shared or self._shared[pages].copier is not copier:
                    self._shared[pages] = _Shared(copier, self._attach(copier, pages))
            if self._shared[pages].name is None:
                raise CacheFault("unshared", "the pages cannot be shared")
        except CacheFault as fault:
            if mode == "server":
                raise
            self._client.faults[fault.reason] += 1
            return False
        return True

    def run(self, job: Job, progress: Progress) -> Generator[None, None, None]:
        """As `moves.run`. The copier's streams know nothing of the engine's, so the calling thread waits for those."""
        shared, device = self._shared[job.pages], job.pages.device
        assert shared.name is not None
        streams.settle(device)
        with contextlib.closing(shared.copier.call(Move.of(shared.name, job), self._settings.timeout)) as reports:
            for report in reports:
                if theirs := report.progress:
                    progress.end, progress.hit, progress.tiers = theirs.end, theirs.hit, theirs.tiers
                self._client.faults.update(report.faults)
                if report.failure:
                    if "CUDA error" in report.failure[1]:  # after some, every later call of that process fails
                        shared.copier.kill()
                    raise CacheFault(*report.failure)
                if not report.done:
                    yield
                    if job.storing:
                        streams.settle(device)

    def close(self) -> None:
        if (copier := self._copier) and copier.alive:
            names = [shared.name for shared in list(self._shared.values()) if shared.name is not None]
            with contextlib.suppress(CacheFault):
                self._order(copier, Detach(names + self._dropped, self._name))
        self._copier = None

    def _attach(self, copier: process.Process, pages: Pages) -> int | None:
        self._copier, name, settings = copier, next(_names), self._settings
        if dropped := [self._dropped.pop() for _ in range(len(self._dropped))]:
            self._order(copier, Detach(dropped))
        try:
            how = self._client.address, settings.timeout, settings.threads or 1, settings.staging
            # Starting CUDA holds the copier's interpreter, so that it shows no life.
            patience = process.START_SECONDS if pages.keys[0].is_cuda else 0
            failure = self._order(copier, Attach(name, self._name, *how, share(pages)), patience)
        except RuntimeError as error:  # torch's, as for memory that CUDA IPC does not cover or a full /dev/shm
            failure = str(error)
        if failure:
            log.warning("cannot share the pages with the copier process, so use transfer 'engine': %s", failure)
            return None
        weakref.finalize(pages, self._dropped.append, name)
        return name

    def _order(self, copier: process.Process, order: Order, patience: float = 0) -> str | None:
        """What went wrong in the copier, if anything did."""
        (report,) = copier.call(order, max(self._settings.timeout, patience))
        return report.failure[1] if report.failure else None
