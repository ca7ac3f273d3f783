"""The engine's side of server-driven transfer: which pages the copy process takes, and loads and stores as commands."""

import contextlib
import itertools
import logging
import threading
import weakref
from collections.abc import Generator
from dataclasses import dataclass

from kvloom.client.copy import streams
from kvloom.client.copy_process import process
from kvloom.client.copy_process.messages import (
    Attach,
    CopyCommand,
    CopyReply,
    Detach,
    EncodedRequest,
    LoadCommand,
    StoreCommand,
)
from kvloom.client.copy_process.process import CopyProcess
from kvloom.client.copy_process.sharing import can_share_in_place, share_pages
from kvloom.client.pages import Pages
from kvloom.client.rpc import CacheFault, DaemonLink
from kvloom.client.transfer import CopyRequest, LoadResult, StoreOptions
from kvloom.config import Settings

log = logging.getLogger("kvloom")
_ids = itertools.count()


@dataclass(frozen=True, slots=True)
class _Attachment:
    copy_process: CopyProcess
    pages_id: int | None  # None if the pages cannot be shared


class CopyProcessTransfers:
    """`Transfers` that the copy process runs, for the pages that it `accepts`."""

    def __init__(self, link: DaemonLink, settings: Settings) -> None:
        self._link = link
        self._settings = settings
        self._client_id = next(_ids)
        self._attachments: weakref.WeakKeyDictionary[Pages, _Attachment] = weakref.WeakKeyDictionary()
        self._dropped_pages_ids: list[int] = []  # the engine no longer has them, and the copy process still maps them
        self._copy_process: CopyProcess | None = None
        self._lock = threading.Lock()

    def accepts(self, pages: Pages, *, is_preparing: bool = False) -> bool:
        """Return whether the copy process will copy these pages, and share them with it if so.

        With `transfer: server` it must, so this raises a `CacheFault` where it would return False.
        """
        is_required = self._settings.transfer == "server"
        if not (is_required or pages in self._attachments or can_share_in_place(pages)):
            return False
        if not is_preparing or self._link.is_closed:  # with no daemon yet, preparing still spares a request the start
            self._link.connection()
        copy_process, is_first = process.get_copy_process()
        try:
            if not copy_process.is_ready(wait=is_preparing or (is_first and is_required)):
                raise CacheFault("copier", "the copier process is not running")
            with self._lock:
                attachment = self._attachments.get(pages)
                if attachment is None or attachment.copy_process is not copy_process:
                    attachment = _Attachment(copy_process, self._attach(copy_process, pages))
                    self._attachments[pages] = attachment
            if attachment.pages_id is None:
                raise CacheFault("unshared", "the pages cannot be shared")
        except CacheFault as fault:
            if is_required:
                raise
            self._link.count_fault(fault)
            return False
        return True

    def load(self, request: CopyRequest) -> LoadResult:
        """As `LocalTransfers.load`."""
        (reply,) = self._run(request)
        assert reply.loaded is not None
        return reply.loaded

    def load_layers(self, request: CopyRequest) -> Generator[LoadResult, None, None]:
        """As `LocalTransfers.load_layers`."""
        with contextlib.closing(self._run(request, by_layer=True)) as replies:
            for reply in replies:
                assert reply.loaded is not None
                yield reply.loaded

    def store(self, request: CopyRequest, options: StoreOptions) -> int:
        """As `LocalTransfers.store`."""
        (reply,) = self._run(request, options)
        return reply.stored_tokens

    def store_layers(self, request: CopyRequest, options: StoreOptions) -> Generator[int, None, None]:
        """As `LocalTransfers.store_layers`."""
        with contextlib.closing(self._run(request, options, by_layer=True)) as replies:
            for reply in replies:
                yield reply.stored_tokens
                if not reply.done:
                    streams.wait_for_current_stream(
                        request.pages.device
                    )  # the engine has queued the next layer's forward pass

    def close(self) -> None:
        """Have the copy process forget this client and its pages."""
        copy_process = self._copy_process
        if copy_process and copy_process.is_alive:
            attachments = list(self._attachments.values())
            pages_ids = [attachment.pages_id for attachment in attachments if attachment.pages_id is not None]
            with contextlib.suppress(CacheFault):
                self._call(copy_process, Detach(pages_ids + self._dropped_pages_ids, self._client_id))
        self._copy_process = None

    def _run(
        self, request: CopyRequest, options: StoreOptions | None = None, *, by_layer: bool = False
    ) -> Generator[CopyReply, None, None]:
        """Send a load, or with `options` a store. Yield each reply, and raise its failure."""
        attachment = self._attachments[request.pages]
        assert attachment.pages_id is not None
        copy_process = attachment.copy_process
        encoded = EncodedRequest.of(attachment.pages_id, request)
        command = LoadCommand(encoded, by_layer) if options is None else StoreCommand(encoded, options, by_layer)
        streams.wait_for_current_stream(request.pages.device)  # the copy process's streams know nothing of the engine's
        with contextlib.closing(copy_process.call(command, self._settings.timeout)) as replies:
            for reply in replies:
                self._link.faults.update(reply.faults)
                if _has_cuda_error(reply):  # after some of these, every later call of that process fails
                    copy_process.kill()
                if reply.failure:
                    raise CacheFault(*reply.failure)
                yield reply

    def _attach(self, copy_process: CopyProcess, pages: Pages) -> int | None:
        """Share the pages with the copy process. Return their id there, or None if they cannot be shared."""
        self._copy_process = copy_process
        dropped = [self._dropped_pages_ids.pop() for _ in range(len(self._dropped_pages_ids))]
        if dropped:
            self._call(copy_process, Detach(dropped))
        pages_id = next(_ids)
        try:
            command = Attach(
                pages_id=pages_id,
                client_id=self._client_id,
                address=self._link.address,
                timeout=self._settings.timeout,
                threads=self._settings.threads or 1,
                staging=self._settings.staging,
                pages=share_pages(pages),
            )
            # While CUDA starts, it keeps the GIL of the copy process, which then cannot show that it is alive.
            min_timeout = process.START_SECONDS if pages.keys[0].is_cuda else 0
            failure = self._call(copy_process, command, min_timeout)
        except RuntimeError as error:  # torch's, as for memory that CUDA IPC does not cover or a full /dev/shm
            failure = str(error)
        if failure:
            log.warning("cannot share the pages with the copier process, so use transfer 'engine': %s", failure)
            return None
        weakref.finalize(pages, self._dropped_pages_ids.append, pages_id)
        return pages_id

    def _call(self, copy_process: CopyProcess, command: CopyCommand, min_timeout: float = 0) -> str | None:
        """Run a command that copies nothing. Return what went wrong in the copy process, if anything did."""
        (reply,) = copy_process.call(command, max(self._settings.timeout, min_timeout))
        return reply.failure[1] if reply.failure else None


def _has_cuda_error(reply: CopyReply) -> bool:
    if reply.failure:
        return "CUDA error" in reply.failure[1]
    return reply.loaded is not None and "CUDA error" in reply.loaded.error
