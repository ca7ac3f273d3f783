"""The backend for S3, Google Cloud Storage and Azure: one object a record, at the path that a disk tier gives it."""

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

MAX_PARALLEL_REQUESTS = 256  # of one lookup, as these stores have no call for several keys
MAX_PUT_BYTES = 5 * 10**9  # S3 takes more only as a multipart upload
DOWNLOAD_PIECE_BYTES = 256 << 10
RECORDS_PER_PAGE = 1000  # of a listing
MARKERS_PER_PAGE = 100

# The causes in obstore's dump of a Rust error, the outermost first.
_ERROR_CAUSE = re.compile(r'(?:message|error): "([^"]+)"|InvalidCertificate\(\s*(\w+)|(TimedOut)')


class ObjectBackend(Backend):
    """Records in a bucket."""

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        clients = open_clients(url)
        self._client = clients.default
        self._upload_client = clients.uploads

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        """Return each record's head, by one ranged GET a key."""
        return _request_in_parallel(self._fetch_head, [record_path(key) for key in keys])

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        """Yield the download of a record."""
        reply = obstore.get(self._client, record_path(key))
        yield Chunks(reply.stream(min_chunk_size=DOWNLOAD_PIECE_BYTES))

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        """Upload a record, in one request if the store allows that."""
        data = b"".join(pieces)
        obstore.put(self._upload_client, record_path(key), data, use_multipart=len(data) > MAX_PUT_BYTES)

    def delete(self, keys: Sequence[bytes]) -> None:
        """Remove records."""
        _delete_objects(self._client, [record_path(key) for key in keys])

    def listing(self) -> Iterator[Listed]:
        """Yield the objects that have a record's path. A bucket knows only when each was written."""
        for page in obstore.list(self._client, VERSION_FOLDER, chunk_size=RECORDS_PER_PAGE):
            for metadata in page:
                path = metadata["path"]
                key = parse_record_name(path.rpartition("/")[2])
                if key and path == record_path(key):
                    yield Listed(used_at=metadata["last_modified"].timestamp(), key=key, size=metadata["size"])

    def expiry_markers(self) -> Markers:
        """Return the markers in the bucket, which all nodes share."""
        return _BucketMarkers(self._client)

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none."""
        try:
            return bytes(obstore.get(self._client, f"{NOTES_FOLDER}/{name}").bytes())
        except FileNotFoundError:
            return None

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note."""
        obstore.put(self._upload_client, f"{NOTES_FOLDER}/{name}", data, use_multipart=False)

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        _delete_objects(self._client, [f"{NOTES_FOLDER}/{name}"])

    async def _fetch_head(self, path: str) -> Head | None:
        """Return an object's head, or None if there is none. Reword the errors that a user can mend."""
        try:
            reply = await obstore.get_async(self._client, path, options={"range": (0, HEADER_BYTES)})
            size = reply.meta["size"]  # reading the body consumes the reply
            return Head(bytes(await reply.bytes_async()), size)
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error) or "ContainerNotFound" in str(error):
                raise OSError("there is no such bucket") from None
            return None
        except PermissionDeniedError as error:
            if "<Code>AccessDenied<" in str(error):  # a user who may not list gets this for a missing key, too
                raise OSError("access denied; allow both s3:GetObject and s3:ListBucket") from None
            raise
        except GenericError as error:
            if "error sending request" in str(error):
                raise OSError(self._explain_unreachable(error)) from None
            if "416" in str(error):  # Range Not Satisfiable, as no range fits an empty object
                metadata = await obstore.head_async(self._client, path)
                if metadata["size"] == 0:
                    return Head(b"", 0)
            raise

    def _explain_unreachable(self, error: GenericError) -> str:
        """Return a message with the innermost cause, which obstore gives only in a dump below its first line."""
        summary, _, dump = str(error).partition("\n")
        causes = _ERROR_CAUSE.findall(dump)
        cause = "".join(causes[-1]) if causes else "no answer"
        has_proxy = any("proxy_url" in name for name in self.url.options)
        route = " through its proxy_url" if has_proxy else ""
        return f"cannot reach it{route}: {cause} ({summary})"


class _BucketMarkers(Markers):
    """Markers as empty objects whose names sort by time, so that the first page of a listing has the earliest."""

    def __init__(self, client: ObjectStore) -> None:
        self._client = client

    def add(self, marker: Marker) -> None:
        obstore.put(self._client, f"{MARKERS_FOLDER}/{marker.name}", b"")

    def remove(self, markers: Sequence[Marker]) -> None:
        _delete_objects(self._client, [f"{MARKERS_FOLDER}/{marker.name}" for marker in markers])

    def __iter__(self) -> Iterator[Marker]:
        is_s3_express = isinstance(self._client, S3Store) and self._client.config.get("bucket", "").endswith("--x-s3")
        if is_s3_express:  # it lists in no order
            return iter(sorted(self._list()))
        return self._list()

    def _list(self) -> Iterator[Marker]:
        for page in obstore.list(self._client, MARKERS_FOLDER, chunk_size=MARKERS_PER_PAGE):
            for metadata in page:
                marker = Marker.parse(metadata["path"].removeprefix(f"{MARKERS_FOLDER}/"))
                if marker:
                    yield marker


def _delete_objects(client: ObjectStore, paths: Sequence[str]) -> None:
    """Remove objects, some of which may be gone already."""
    if not paths:
        return
    if isinstance(client, S3Store):
        obstore.delete(client, paths)  # 1,000 in a request
        return

    # Azure and Google fail a whole batch for one object that is gone.
    async def delete_object(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await obstore.delete_async(client, path)

    _request_in_parallel(delete_object, paths)


def _request_in_parallel(request: Callable[[str], Awaitable[T]], paths: Sequence[str]) -> list[T]:
    """Make a request for each path, and return the results in order. The first error is raised once all have ended."""

    async def run_request(path: str, limit: asyncio.Semaphore) -> T:
        async with limit:
            result = await request(path)
        heartbeat()
        return result

    async def run_all() -> list[T | BaseException]:
        limit = asyncio.Semaphore(MAX_PARALLEL_REQUESTS)
        return await asyncio.gather(*(run_request(path, limit) for path in paths), return_exceptions=True)

    results = []
    for result in asyncio.run(run_all()):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
