"""Records in S3, Google Cloud Storage or Azure, under the paths that a disk tier gives them."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

import obstore
from obstore.exceptions import GenericError, PermissionDeniedError
from obstore.store import ObjectStore, S3Store

from kvloom.core.record import HEADER_BYTES
from kvloom.core.urls import Url
from kvloom.store.breaker import heartbeat
from kvloom.store.tiers.backend import Backend, Chunks, Head, Listed, Stream
from kvloom.store.tiers.folder import MARKERS_FOLDER, NOTES_FOLDER, VERSION_FOLDER, parse_record_name, record_path
from kvloom.store.tiers.markers import Marker, Markers
from kvloom.store.tiers.object_clients import open_clients

T = TypeVar("T")
AT_ONCE = 256  # requests of one lookup; these stores have no call for several keys
MAX_PUT_BYTES = 5 * 10**9  # S3 takes more only in parts


class ObjectBackend(Backend):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._store, self._uploads = open_clients(url)

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        return _for_each(self._head, [record_path(key) for key in keys])

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        yield Chunks(obstore.get(self._store, record_path(key)).stream(min_chunk_size=256 << 10))

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        whole = b"".join(pieces)
        obstore.put(self._uploads, record_path(key), whole, use_multipart=len(whole) > MAX_PUT_BYTES)

    def delete(self, keys: Sequence[bytes]) -> None:
        _delete(self._store, [record_path(key) for key in keys])

    def listing(self) -> Iterator[Listed]:
        for page in obstore.list(self._store, VERSION_FOLDER, chunk_size=1000):
            for one in page:
                if (key := parse_record_name(one["path"].rpartition("/")[2])) and one["path"] == record_path(key):
                    yield Listed(one["last_modified"].timestamp(), key, one["size"])

    def expiry_markers(self) -> Markers:
        return _BucketMarkers(self._store)

    def read_note(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return bytes(obstore.get(self._store, f"{NOTES_FOLDER}/{name}").bytes())
        return None

    def write_note(self, name: str, data: bytes) -> None:
        obstore.put(self._uploads, f"{NOTES_FOLDER}/{name}", data, use_multipart=False)

    def delete_note(self, name: str) -> None:
        _delete(self._store, [f"{NOTES_FOLDER}/{name}"])

    async def _head(self, path: str) -> Head | None:
        try:
            reply = await obstore.get_async(self._store, path, options={"range": (0, HEADER_BYTES)})
            size = reply.meta["size"]
            return Head(bytes(await reply.bytes_async()), size)
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error) or "ContainerNotFound" in str(error):
                raise OSError("there is no such bucket") from None
            return None
        except PermissionDeniedError as error:
            if "<Code>AccessDenied<" in str(error):  # also what a missing key gets, for a user who may not list
                raise OSError("access denied; allow both s3:GetObject and s3:ListBucket") from None
            raise
        except GenericError as error:
            if "error sending request" in str(error):
                raise OSError(self._why_unreachable(error)) from None
            if "416" not in str(error) or (await obstore.head_async(self._store, path))["size"]:
                raise
            return Head(b"", 0)  # no range fits an empty object

    def _why_unreachable(self, error: GenericError) -> str:
        """Return the innermost cause, which obstore gives only in a dump below its message."""
        summary, _, dump = str(error).partition("\n")
        causes = re.findall(r'(?:message|error): "([^"]+)"|InvalidCertificate\(\s*(\w+)|(TimedOut)', dump)
        cause = "".join(causes[-1]) if causes else "no answer"
        proxy = " through its proxy_url" if any("proxy_url" in name for name in self.url.options) else ""
        return f"cannot reach it{proxy}: {cause} ({summary})"


class _BucketMarkers(Markers):
    """Empty objects whose names sort by time, so that the first page of a listing has the earliest."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store

    def add(self, marker: Marker) -> None:
        obstore.put(self._store, f"{MARKERS_FOLDER}/{marker.name}", b"")

    def remove(self, markers: Sequence[Marker]) -> None:
        _delete(self._store, [f"{MARKERS_FOLDER}/{marker.name}" for marker in markers])

    def __iter__(self) -> Iterator[Marker]:
        paths = (one["path"] for page in obstore.list(self._store, MARKERS_FOLDER, chunk_size=100) for one in page)
        markers = filter(None, (Marker.parse(path.removeprefix(f"{MARKERS_FOLDER}/")) for path in paths))
        # S3 Express lists in no order.
        is_express = isinstance(self._store, S3Store) and self._store.config.get("bucket", "").endswith("--x-s3")
        return iter(sorted(markers)) if is_express else markers


def _delete(store: ObjectStore, paths: Sequence[str]) -> None:
    async def delete_one(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await obstore.delete_async(store, path)

    if paths and isinstance(store, S3Store):
        obstore.delete(store, paths)  # 1,000 in a request
    else:  # Azure and Google fail a batch for a key that is gone
        _for_each(delete_one, paths)


def _for_each(request: Callable[[str], Awaitable[T]], paths: Sequence[str]) -> list[T]:
    """Make a request for each path, many at once. All have ended when the first error is raised."""

    async def in_turn(path: str, turns: asyncio.Semaphore) -> T:
        async with turns:
            result = await request(path)
        heartbeat()
        return result

    async def run_all() -> list[T | BaseException]:
        turns = asyncio.Semaphore(AT_ONCE)
        return await asyncio.gather(*(in_turn(path, turns) for path in paths), return_exceptions=True)

    results = []
    for result in asyncio.run(run_all()):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
