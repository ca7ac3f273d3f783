"""A cache's tie to its daemon: it starts the right kind, and lets go without losing queued writes."""

import contextlib
import logging
import threading
from typing import Any

from kvloom import wire
from kvloom.client import CacheFault, Client
from kvloom.config import Settings
from kvloom.daemon.launch import Embedded, Private
from kvloom.kv.lookup import PATIENCE
from kvloom.reports import Reports
from kvloom.values import text

log = logging.getLogger("kvloom")
SCAN_WAIT_SECONDS = 0.25  # for the disk's use to be known, just after a start


class Link:
    def __init__(self, settings: Settings, engine_id: str | None) -> None:
        self._embedded: Embedded | None = None
        if settings.address:
            self.client = Client(settings.address, settings.timeout)
        elif engine_id is None:
            self._embedded = Embedded(settings)
            self.client = Client(self._embedded.address, settings.timeout)
        else:
            private = Private(settings, text("engine_id", engine_id))
            try:
                private.ensure()
            except OSError as error:
                log.warning("cannot start a daemon yet: %s", error)
            self.client = Client(private.address, settings.timeout, revive=private.ensure)
        self.reports = Reports(self.client)

    def flush(self) -> wire.Flushed:
        """Waits for as long as writes keep getting done."""
        self.reports.tally()
        connection = self.client.connection()
        ticket, progress = 0, -1
        while True:
            request = wire.Flush(next(connection.ids), ticket, PATIENCE * connection.timeout)
            reply = connection.call(request, wire.Flushed)
            if reply.done or reply.progress == progress:
                return reply
            ticket, progress = reply.ticket, reply.progress

    def stats(self) -> dict[str, Any]:
        self.reports.tally()
        connection = self.client.connection()
        request = wire.Status(next(connection.ids), min(SCAN_WAIT_SECONDS, PATIENCE * connection.timeout))
        return connection.call(request, wire.Stats).stats

    def close(self) -> None:
        if threading.current_thread().name.startswith("kvloom-"):
            # The garbage collector may call this on a thread that a flush would wait for.
            threading.Thread(target=self.close, name="closing kvloom").start()
            return
        flushed = False
        if self.client.started_here:
            with contextlib.suppress(CacheFault):
                flushed = self.flush().done
        self.client.close()
        if self._embedded:
            self._embedded.stop(drain=flushed)
