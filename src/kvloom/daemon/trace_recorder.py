"""Records requests in a directory, as JSON Lines for `kvloom simulate`. docs/guides/sizing.md has the fields.

Invariants:
- A file has no key, and no name of a tenant, a model or a request. Whoever has a key can test a guess of its text and
  salt. So a chunk's id is a hash of its key under a secret, which is never written and ends with the daemon.
- The event loop never waits for a file. A request that cannot be written is counted, and left out.
"""

import concurrent.futures
import contextlib
import hashlib
import logging
import os
import secrets
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from kvloom.core.protocol import RequestReport
from kvloom.core.threads import ThreadPool

log = logging.getLogger("kvloom")

VERSION = 1
VERSION_FIELD = "kvloom_trace"
MAX_DIRECTORY_BYTES = 256 << 20  # of all trace files there; the oldest are deleted
MAX_FILE_BYTES = 16 << 20
MAX_QUEUED_KEYS = 1 << 15
QUEUED_KEYS_PER_REQUEST = 32  # a queued request takes as much memory as so many keys
ID_BYTES = 4  # are enough, as an id is only compared with those that follow the same prefix
CLOSE_SECONDS = 2.0
FILE_PREFIX = "kvloom-trace-"


class TraceRecorder:
    """Appends a line for each request to a file of its own, on a thread. Daemons may share the directory."""

    def __init__(self, directory: str) -> None:
        """Raise ValueError if the directory cannot be made."""
        try:
            os.makedirs(directory, mode=0o700, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot use {directory} for 'trace': {error.strerror}") from None
        self._directory = Path(directory)
        self._secret = secrets.token_bytes(32)
        self._thread = ThreadPool("trace", 1).start()
        # The loop changes only these.
        self._num_requests = 0
        self._num_refused = 0
        self._num_submitted_keys = 0
        # The thread changes only these.
        self._num_finished_keys = 0
        self._num_failed = 0
        self._last_error: str | None = None
        self._file: Path | None = None
        self._file_bytes = 0

    def record(
        self, request: RequestReport, *, entry_bytes: float, engine_pool_bytes: int, copied_pool_bytes: int = 0
    ) -> None:
        """Queue a request's line.

        `entry_bytes` is the mean size of a whole chunk's entry, or 0 if that is not known yet. `copied_pool_bytes` is
        the part of the engines' pools that RAM keeps copies of.
        """
        self._num_requests += 1
        keys = list(request.keys[:: request.entries_per_chunk])
        charge = len(keys) + QUEUED_KEYS_PER_REQUEST
        if self._num_submitted_keys + charge - self._num_finished_keys > MAX_QUEUED_KEYS:
            self._num_refused += 1
            return
        self._num_submitted_keys += charge
        bytes_per_token = round(entry_bytes * request.entries_per_chunk / request.chunk_size) if keys else 0
        fields = {
            VERSION_FIELD: VERSION,
            "timestamp": time.time_ns() // 1_000_000,
            "input_length": request.tokens,
            "hit_length": min(request.num_computed_tokens + sum(request.exact.values()), request.tokens),
            "block_size": request.chunk_size,
            "bytes_per_token": bytes_per_token or None,
            "engine_pool_bytes": engine_pool_bytes,
            "copied_pool_bytes": copied_pool_bytes,
        }
        self._thread.submit(self._write_line, fields, keys, charge)

    def stats(self) -> dict[str, Any]:
        """Return the `trace` part of the daemon's statistics."""
        num_left_out = self._num_refused + self._num_failed
        return {"requests": self._num_requests - num_left_out, "left_out": num_left_out, "error": self._last_error}

    def close(self) -> None:
        """Give the queued lines a moment to be written, and stop the thread."""
        concurrent.futures.wait([self._thread.submit(lambda: None)], CLOSE_SECONDS)
        self._thread.shutdown()

    def _write_line(self, fields: dict[str, Any], keys: list[bytes], charge: int) -> None:
        try:
            digests = (hashlib.blake2s(key, key=self._secret, digest_size=ID_BYTES).digest() for key in keys)
            self._append(msgspec.json.encode(fields | {"hash_ids": list(map(int.from_bytes, digests))}) + b"\n")
            self._last_error = None
        except OSError as error:
            if not self._last_error:
                log.warning("cannot record the trace in %s: %s", self._directory, error)
            self._last_error = str(error)
            self._num_failed += 1
        finally:
            self._num_finished_keys += charge

    def _append(self, line: bytes) -> None:
        """Write a whole line, or none of it. The file is opened each time, as it may have been taken away."""
        if self._file is None or self._file_bytes + len(line) > MAX_FILE_BYTES:
            self._make_room()
            name = f"{FILE_PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(4)}.jsonl"
            self._file = self._directory / name
            self._file_bytes = 0
        descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(descriptor, "ab", buffering=0) as file:
            start = file.tell()
            if file.write(line) != len(line):
                file.truncate(start)
                raise OSError("no space is left for a whole line")
        self._file_bytes += len(line)

    def _make_room(self) -> None:
        """Delete the oldest trace files, of any daemon, until one more fits."""
        files = []
        for path in self._directory.glob(f"{FILE_PREFIX}*.jsonl"):
            with contextlib.suppress(FileNotFoundError):  # another daemon has just deleted it
                status = path.lstat()
                files.append((status.st_mtime_ns, path, status.st_size))
        total_bytes = MAX_FILE_BYTES
        for _, path, size in sorted(files, reverse=True):
            total_bytes += size
            if total_bytes > MAX_DIRECTORY_BYTES:
                path.unlink(missing_ok=True)
