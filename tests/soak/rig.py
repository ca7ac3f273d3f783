"""What the soak runs on: Valkey, two daemons that are peers, each with a disk, and their clients.

The first daemon and the first two clients are never killed, as a restart would hide what they had leaked.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import kvloom

import services
from soak.board import Board
from support import CHUNK, wait_until

MEMORY_MIB, DISK_MIB, VALKEY_MIB = 8, 24, 64
STACKS_ON_SIGNAL = "import faulthandler, signal; faulthandler.register(signal.SIGUSR1)"


def _answers(address):
    with contextlib.suppress(OSError):
        return kvloom.Admin(address).status()


class Part:
    """A process that can be started again. `bug` is code that runs in it first."""

    def __init__(self, rig, name, module, arguments, lasting, ready=lambda: True):
        self.name, self.lasting, self.lock, self._rig, self._ready = name, lasting, threading.Lock(), rig, ready
        self._command = [sys.executable, "-c", f"{STACKS_ON_SIGNAL}\n{rig.bug}\nfrom {module} import main\nmain()"]
        self._arguments = arguments
        self.start()
        rig.stack.callback(self.kill)

    def start(self):
        with open(self._rig.folder / f"{self.name}.log", "a") as log:
            environment = os.environ | {"KV_SOAK": str(self._rig.folder), "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [*self._command, *map(str, self._arguments())]
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=environment)
        wait_until(lambda: self._ready() or self.process.poll() is not None, 60)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


class Rig:
    def __init__(self, stack, bug="", may_mount=False):
        self.stack, self.bug, self.clients = stack, bug, []
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak")))
        self.board = Board(self.folder)
        bound = "--maxmemory", f"{VALKEY_MIB}mb", "--maxmemory-policy", "volatile-lru"
        self.valkey = services.Valkey(stack, self.folder, *bound)
        self.valkey.lock = threading.Lock()
        self.daemons = [self._daemon(number, may_mount) for number in range(2)]

    def add_clients(self, count, seed):
        threading.Thread(target=self.board.keep_time, daemon=True).start()
        for number in range(count):
            lives = iter(range(sys.maxsize))

            def arguments(number=number, lives=lives):
                return self.folder, number, self.daemons[number % 2].address, f"{seed}:{number}:{next(lives)}"

            self.clients.append(Part(self, f"client{number}", "soak.client", arguments, lasting=number < 2))

    def processes(self):
        """All that its parts have started too, such as the copier."""
        found = psutil.process_iter(["environ"])
        return [one for one in found if (one.info["environ"] or {}).get("KV_SOAK") == str(self.folder)]

    def keep_logs(self):
        """In a folder that outlasts the rig, with the stacks of the processes that are running."""
        for part in self.daemons + self.clients:
            with contextlib.suppress(psutil.NoSuchProcess):
                part.process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        kept = tempfile.mkdtemp(prefix="soak-logs")
        for log in self.folder.glob("*.log"):
            shutil.copy(log, kept)
        return kept

    def _daemon(self, number, may_mount):
        address, disk = str(self.folder / f"{number}.sock"), self.folder / f"disk{number}"
        disk.mkdir()
        if may_mount:  # a file system that is small enough to fill
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={2 * DISK_MIB}m", "soak", disk], check=True)
            self.stack.callback(subprocess.run, ["umount", "--lazy", disk])
        flags = ["server", "--listen", address, "--http", "off", "--chunk-size", CHUNK, "--memory", f"{MEMORY_MIB}MiB"]
        flags += [
            "--disk",
            disk,
            "--disk-size",
            f"{DISK_MIB}MiB",
            "--remote",
            self.valkey.url,
            "--fleet",
            self.valkey.url,
        ]
        daemon = Part(self, f"daemon{number}", "kvloom.cli.main", lambda: flags, not number, lambda: _answers(address))
        daemon.address, daemon.disk, daemon.admin = address, disk, kvloom.Admin(address)
        return daemon
