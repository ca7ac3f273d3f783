"""Runs the benchmark: a start on the records and the steps on one node, and then a restart and the steps in a fleet."""

import contextlib
import math
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rich.table import Table

from kvloom.cli.bench.fleet import private_redis
from kvloom.cli.bench.harness import CALL_TIMEOUT_SECONDS, expect
from kvloom.cli.bench.stalls.records import ENTRY_BYTES, PROMPT_CHUNKS, count_prompts, link_records, write_records
from kvloom.cli.bench.stalls.steps import TORCH_MODEL, Step, Steps
from kvloom.cli.bench.stalls.watched_daemon import WatchedDaemon, watched_daemon
from kvloom.cli.output import ReportProgress, Results
from kvloom.client.cache import Cache

DISK_BYTES = 1 << 40  # so that the disk evicts nothing
_COLUMNS = {"clock_ms": "Longest stall, ms", "cpu_ms": "Of CPU time, ms", "seconds": "Seconds", "heap_mib": "Heap, MiB"}


def measure(num_entries: int, num_records: int, directory: Path | None, progress: ReportProgress) -> Results:
    """Return a row for each step. The records in `directory` are written once, and the daemon never changes them."""
    num_resident = math.ceil(num_entries / PROMPT_CHUNKS)
    num_stored = count_prompts(num_records)
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    with private_redis() as redis, tempfile.TemporaryDirectory(dir=directory) as disk:
        write_records(directory or Path(disk), num_stored, progress)
        if directory:
            link_records(directory, Path(disk), num_stored, progress)
        run = _Run(disk, num_resident, num_stored, progress)
        with run.start_daemon("start") as steps:
            run.run_steps(steps.on_one_node())
        with run.start_daemon("restart_in_a_fleet", fleet=f"redis://127.0.0.1:{redis.hosts[0][1]}") as steps:
            run.run_steps(steps.in_a_fleet())
    return run.results


def make_table(results: Results) -> Table:
    """Return the table of `kvloom bench stalls`."""
    table = Table("Work", *_COLUMNS.values())
    for name, row in results.items():
        table.add_row(name.replace("_", " "), *(f"{row[column]:.1f}" for column in _COLUMNS))
    return table


class _Run:
    """Starts daemons on one disk directory, and gathers the rows of their steps."""

    _daemon: WatchedDaemon

    def __init__(self, disk: str, num_resident: int, num_stored: int, progress: ReportProgress) -> None:
        self.results: Results = {}
        self._disk = disk
        self._num_resident = num_resident
        self._num_stored = num_stored
        self._progress = progress

    @contextlib.contextmanager
    def start_daemon(self, name: str, **settings: object) -> Iterator[Steps]:
        """Start a daemon, and yield its steps once it knows every record. These rows' seconds are since its launch."""
        self._progress(name)
        with contextlib.ExitStack() as stack:
            address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/bench.sock"
            memory = self._num_resident * PROMPT_CHUNKS * ENTRY_BYTES
            settings |= {"memory": memory, "disk": self._disk, "disk_size": DISK_BYTES, "http": _free_endpoint()}
            launched_at = time.monotonic()
            self._daemon = stack.enter_context(watched_daemon(address, state=f"{address}.json", **settings))
            expect("health", self._daemon.admin.status()["trouble"], {})
            self._add_row(f"{name}:_serves", launched_at)

            cache = stack.enter_context(Cache(TORCH_MODEL, address=address, timeout=CALL_TIMEOUT_SECONDS))
            steps = Steps(self._daemon, cache, num_resident=self._num_resident, num_stored=self._num_stored)
            steps.load_from_disk()
            self._add_row(f"{name}:_has_loaded", launched_at)
            steps.store_on_disk()
            self._add_row(f"{name}:_has_written", launched_at)
            steps.wait_for_scan()
            self._add_row(f"{name}:_has_scanned", launched_at)
            yield steps

    def run_steps(self, steps: list[Step]) -> None:
        """Run each step, and add its row."""
        for step in steps:
            self._progress(step.__name__.replace("_", " "))
            started_at = time.monotonic()
            step()
            self._add_row(step.__name__, started_at)

    def _add_row(self, name: str, started_at: float) -> None:
        """Add the row of all that has happened since the last one."""
        seconds = time.monotonic() - started_at
        stalls = self._daemon.take_stalls()
        self.results[name] = stalls._asdict() | {"seconds": seconds, "heap_mib": self._daemon.heap_mib()}


def _free_endpoint() -> str:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return f"127.0.0.1:{placeholder.getsockname()[1]}"
