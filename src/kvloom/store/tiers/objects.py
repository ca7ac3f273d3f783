"""Records in S3, Google Cloud Storage or Azure, under the paths that a disk tier gives them."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import obstore
from obstore.exceptions import BaseError, GenericError, PermissionDeniedError
from obstore.store import from_url

from kvloom.record import HEADER_BYTES
from kvloom.store.guard import alive
from kvloom.store.tiers.backend import FOLDER, Backend, Chunks, Head, Listed, Stream, key_of, path_of
from kvloom.urls import Url

AT_ONCE = 256  # requests of one lookup; these stores have no call for several keys
TRANSFER_SECONDS = 300
UPLOAD_SECONDS = 60  # the wait for an answer includes the upload
MAX_PUT_BYTES = 5 * 10**9  # S3 takes more only in parts


class ObjectBackend(Backend):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if not url.place:
            raise ValueError(f"name a bucket, as in {url.scheme}://BUCKET/PREFIX")
        config: Any = {name: value for name, value in url.options.items() if name not in ("size", "ttl", "timeout")}
        if url.username:
            config |= {"access_key_id": url.username, "secret_access_key": url.password}
        given = {name.lower().removeprefix("aws_"): value for name, value in (*os.environ.items(), *config.items())}
        sources = ("access_key_id", "web_identity_token_file", "container_credentials_relative_uri")
        has_source = any(name in given for name in (*sources, "container_credentials_full_uri"))
        if url.scheme == "s3" and not has_source and given.get("ec2_metadata_disabled", "").lower() == "true":
            config.setdefault("skip_signature", True)  # the library would ask the instance's metadata all the same
        wait = timedelta(seconds=url.timeout)
        client: Any = {"connect_timeout": wait, "read_timeout": wait, "timeout": timedelta(seconds=TRANSFER_SECONDS)}
        client["allow_http"] = any("endpoint" in name and value.startswith("http://") for name, value in given.items())
        retry: Any = {"max_retries": 1, "retry_timeout": timedelta(seconds=1)}
        try:
            self._store = from_url(str(url), config=config, client_options=client, retry_config=retry)
            client["read_timeout"] = timedelta(seconds=max(url.timeout, UPLOAD_SECONDS))
            self._uploads = from_url(str(url), config=config, client_options=client, retry_config=retry)
        except BaseError as error:
            raise ValueError(f"cannot use {url}: {url.scrub(str(error)).splitlines()[0]}") from None

    def heads(self, keys: Sequence[bytes]) -> list[Head | None]:
        async def all_heads() -> list[Head | BaseException | None]:
            turns = asyncio.Semaphore(AT_ONCE)
            return await asyncio.gather(*(self._head(key, turns) for key in keys), return_exceptions=True)

        heads = []
        for head in asyncio.run(all_heads()):
            if isinstance(head, BaseException):
                raise head
            heads.append(head)
        return heads

    @contextlib.contextmanager
    def open(self, key: bytes) -> Iterator[Stream]:
        yield Chunks(obstore.get(self._store, path_of(key)).stream(min_chunk_size=256 << 10))

    def put(self, key: bytes, pieces: Sequence[memoryview]) -> None:
        whole = b"".join(pieces)
        obstore.put(self._uploads, path_of(key), whole, use_multipart=len(whole) > MAX_PUT_BYTES)

    def delete(self, keys: Sequence[bytes]) -> None:
        for key in keys:  # one by one, as Azure and Google fail a batch for a key that is gone
            with contextlib.suppress(FileNotFoundError):
                obstore.delete(self._store, path_of(key))

    def listing(self) -> Iterator[Listed]:
        for page in obstore.list(self._store, FOLDER, chunk_size=1000):
            for one in page:
                if (key := key_of(one["path"].rpartition("/")[2])) and one["path"] == path_of(key):
                    yield Listed(one["last_modified"].timestamp(), key, one["size"])

    async def _head(self, key: bytes, turns: asyncio.Semaphore) -> Head | None:
        async with turns:
            try:
                reply = await obstore.get_async(self._store, path_of(key), options={"range": (0, HEADER_BYTES)})
                size = reply.meta["size"]
                head = Head(bytes(await reply.bytes_async()), size)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error) or "ContainerNotFound" in str(error):
                    raise OSError("there is no such bucket") from None
                head = None
            except PermissionDeniedError as error:
                if "<Code>AccessDenied<" in str(error):  # also what a missing key gets, for a user who may not list
                    raise OSError("access denied; allow both s3:GetObject and s3:ListBucket") from None
                raise
            except GenericError as error:
                if "416" not in str(error) or (await obstore.head_async(self._store, path_of(key)))["size"]:
                    raise
                head = Head(b"", 0)  # no range fits an empty object
        alive()
        return head
