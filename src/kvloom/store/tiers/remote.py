"""A tier on a `Backend`: it seals what is written, verifies what is read, and keeps the store within its bound.

Invariant: every error of the backend leaves here as an OSError, with no credential in it.
"""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from kvloom import record
from kvloom.record import HEADER_BYTES, BadRecord, Header
from kvloom.store.expiries import Expiries
from kvloom.store.guard import alive
from kvloom.store.past import Past
from kvloom.store.tiers.backend import Backend, Head, Stream
from kvloom.store.tiers.base import Label, pieces
from kvloom.values import parse_lifetime, parse_size
from kvloom.wire import REMOTE

log = logging.getLogger("kvloom")

SWEEP_SECONDS = 1.0, 60.0  # the least pause after a sweep: if this node has written since, and if not
SWEEP_PAUSE = 20  # and at least this many times the sweep's duration
MAX_REMEMBERED = 1 << 16  # last uses, for a store that knows only when a record was written; and expiries
BATCH = 256  # records of a listing that are described at once


class RemoteTier:
    def __init__(self, name: str, kind: str, backend: Backend) -> None:
        self.name, self.kind, self._backend = name, kind, backend
        self.capacity, self._lifetime = (
            backend.url.option("size", parse_size),
            backend.url.option("ttl", parse_lifetime),
        )
        self.used: int | None = None
        self.trouble: str | None = None
        self.past = Past()
        self._expiries, self._expiring = Expiries(), threading.Lock()  # of what this node wrote
        self._used_at: OrderedDict[bytes, float] = OrderedDict()
        self._written, self._closed = False, threading.Event()
        if self.capacity or self._lifetime:
            threading.Thread(target=self._keep_bound, name=f"kvloom-{name}-bound", daemon=True).start()

    def capacity_for(self, tenant: str) -> float:
        return self.capacity or math.inf

    def used_by_tenant(self) -> Mapping[str, int]:
        return {}

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        pass

    def check(self) -> None:
        with self.calling():
            self._backend.check()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        with self.calling():
            heads = self._backend.heads(keys)
        return [head is not None and not _is_expired(key, head) for key, head in zip(keys, heads, strict=True)]

    def holds(self, key: bytes) -> bool:
        return False

    def watch(self, tell: Callable[[bytes, bool], object]) -> None:
        pass

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        with self.calling():
            found = [head and _outline(key, head) for key, head in zip(keys, self._backend.heads(keys), strict=True)]
        self._remove([key for key, one in zip(keys, found, strict=True) if isinstance(one, BadRecord)], "damaged")
        self._remove([one.key for one in found if isinstance(one, Header) and one.expired], "expired")
        return [None if isinstance(one, Header) and one.expired else one for one in found]

    def labels(self, keys: Iterable[bytes] | None) -> Iterator[tuple[bytes, Label]]:
        with self.calling():
            rest = iter(self._backend.keys() if keys is None else keys)
            while batch := list(itertools.islice(rest, BATCH)):
                for key, head in zip(batch, self._backend.heads(batch), strict=True):
                    if head and isinstance(header := _outline(key, head), Header):
                        yield key, Label.of(header, head.size)
                    elif head:
                        yield key, Label("", "", 0, head.size, 0)

    def delete(self, keys: Sequence[bytes], why: str | None) -> None:
        for start in range(0, len(keys), BATCH):
            with self.calling():
                self._backend.delete(keys[start : start + BATCH])
        for key in keys if why else ():
            self.past.went(key, why or "")

    def expire(self) -> None:
        with self._expiring:
            due = self._expiries.take_due(BATCH)
        if due:
            with contextlib.suppress(OSError):  # `check` speaks for the tier's health
                self.describe_all(due)  # another node may have written one again

    def read(self, header: Header, into: Sequence[memoryview]) -> Header | None:
        raw = memoryview(bytearray(HEADER_BYTES))
        try:
            with self.calling(), contextlib.suppress(FileNotFoundError), self._backend.open(header.key) as stream:
                return _read_record(stream, bytes(_fill(stream, raw)), header, into)
        except BadRecord:
            if self.kind == REMOTE:
                with self.calling():
                    (head,) = self._backend.heads([header.key])
                if not head or head.start != raw[: len(head.start)]:
                    return None  # another node replaced it during the read
            self._remove([header.key], "damaged")
            raise
        return None

    def write(self, header: Header, payload: Sequence[memoryview], keep: Container[bytes]) -> bool:
        if header.record_bytes > (self.capacity or math.inf):
            return False
        with self.calling():
            self._backend.put(header.key, record.sealed(header, payload))
        self._written = True
        with self._expiring:
            self._expiries.set(header.key, header.expires if len(self._expiries) < MAX_REMEMBERED else 0)
        return True

    def touch(self, keys: Sequence[bytes]) -> None:
        now = time.time()
        for age in reversed(range(len(keys)) if self.capacity or self._lifetime else ()):
            self._used_at.pop(keys[age], None)
            self._used_at[keys[age]] = now - age / 1e6
        while len(self._used_at) > MAX_REMEMBERED:
            self._used_at.popitem(last=False)
        with contextlib.suppress(OSError), self.calling():  # `check` speaks for the tier's health
            self._backend.touch(keys)

    def tidy(self, now: bool, keep: Container[bytes]) -> None:
        pass  # a listing can take minutes, so it has a thread of its own

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError), self.calling():
            self._backend.close()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        try:
            yield
        except BadRecord:
            raise
        except Exception as error:  # noqa: BLE001 (each library has errors of its own)
            cause = self._backend.url.scrub(str(error) or type(error).__name__).partition("\n")[0]
            raise OSError(f"{self._backend.url}: {cause[:400]}") from None

    def _remove(self, keys: list[bytes], why: str) -> None:
        with contextlib.suppress(OSError):  # this node may only be allowed to read
            self.delete(keys, why)

    def _keep_bound(self) -> None:
        while True:
            started, self._written = time.monotonic(), False
            try:
                with self.calling():
                    if not self._sweep():
                        return
                self.trouble = None
            except OSError as error:
                if not self.trouble:
                    log.warning("%s cannot be kept within its bound: %s", self.name, error)
                self.trouble = str(error)
            pause = SWEEP_PAUSE * (time.monotonic() - started)
            while not self._closed.wait(SWEEP_SECONDS[0]):
                if time.monotonic() - started > max(pause, 0 if self._written or self.trouble else SWEEP_SECONDS[1]):
                    break
            else:
                return

    def _sweep(self) -> bool:
        """The oldest go first. False if the store needs none of this."""
        if (listing := self._backend.listing()) is None:
            return False
        records = sorted(one._replace(used_at=max(one.used_at, self._used_at.get(one.key, 0))) for one in listing)
        victims = []
        used, expired = sum(one.size for one in records), time.time() - (self._lifetime or math.inf)
        for one in records:
            if used <= (self.capacity or math.inf) and one.used_at > expired:
                break
            victims.append(one.key)
            used -= one.size
        if victims:
            self._backend.delete(victims)
        self.used = used
        return True


def _outline(key: bytes, head: Head) -> Header | BadRecord:
    try:
        header, text_bytes = record.outline(head.start, key)
        record.check_size(head.size, header.record_bytes + text_bytes)
    except BadRecord as error:
        return error
    return header


def _is_expired(key: bytes, head: Head) -> bool:
    return b'"expires"' in head.start and isinstance(header := _outline(key, head), Header) and header.expired


def _read_record(stream: Stream, raw: bytes, header: Header, into: Sequence[memoryview]) -> Header | None:
    found, text_bytes = record.outline(raw, header.key)
    if found != header:
        return None  # it was replaced since `describe`
    checksum = record.checksum()
    for piece in pieces(into, 512 << 10):
        checksum.update(_fill(stream, piece))
    text = bytes(_fill(stream, memoryview(bytearray(text_bytes))))
    record.verify(raw, checksum)
    return record.parse(raw, header.key, header.record_bytes + text_bytes, lambda _: text)


def _fill(stream: Stream, buffer: memoryview) -> memoryview:
    rest = buffer
    while rest:
        if not (count := stream.readinto(rest)):
            raise BadRecord("it ends early")
        rest = rest[count:]
        alive()
    return buffer
