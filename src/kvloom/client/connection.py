"""A cache's tie to its daemon: it starts the right kind, and lets go without losing queued writes."""

import contextlib
import logging
import threading
from typing import Any

from kvloom.client.rpc import CacheFault, Client
from kvloom.client.telemetry import Reports
from kvloom.config import Settings
from kvloom.core import protocol
from kvloom.core.parsing import text
from kvloom.daemon.launch import Embedded, Private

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

    def flush(self) -> protocol.Flushed:
        """Waits for as long as writes keep getting done."""
        self.reports.tally()
        connection = self.client.connection()
        ticket, progress = 0, -1
        while True:
            request = protocol.Flush(next(connection.ids), ticket, protocol.LOWER_TIER_SHARE * connection.timeout)
            reply = connection.call(request, protocol.Flushed)
            if reply.done or reply.progress == progress:
                return reply
            ticket, progress = reply.ticket, reply.progress

    def stats(self) -> dict[str, Any]:
        self.reports.tally()
        connection = self.client.connection()
        request = protocol.Status(
            next(connection.ids), min(SCAN_WAIT_SECONDS, protocol.LOWER_TIER_SHARE * connection.timeout)
        )
        return connection.call(request, protocol.Stats).stats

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
