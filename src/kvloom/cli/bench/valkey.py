"""A Valkey or Redis server of a benchmark's own, on loopback."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator

from kvloom.cli.bench.harness import wait_for
from kvloom.core.urls import Url
from kvloom.store.tiers.schemes import needing

with needing("this benchmark"):
    from kvloom.store.tiers.valkey import Valkey


@contextlib.contextmanager
def own_server() -> Iterator[Valkey]:

    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        raise ValueError("this benchmark starts a server of its own, so it needs valkey-server or redis-server on PATH")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Valkey(Url.parse(f"redis://127.0.0.1:{port}?timeout=60"))

    def answers() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with tempfile.TemporaryDirectory() as folder, contextlib.closing(server):
        command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                wait_for(answers)
                yield server
            finally:
                process.kill()
