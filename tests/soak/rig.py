"""The processes of a soak: Valkey, two daemons that are peers and have two disk directories each, and their clients.

The first daemon and the first two clients are *permanent*. No fault kills them, because a restart would hide a leak.
"""

import contextlib
import itertools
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
from forks import start_fork
from soak.board import Board
from support import CHUNK, wait_until

MEMORY_MIB = 8
DISK_MIB = 24
VALKEY_MIB = 64
START_TIMEOUT_SECONDS = 60
RIG_VARIABLE = "KV_SOAK"  # marks the rig's processes, and all that they start
DUMP_STACKS_ON_SIGNAL = "import faulthandler, signal; faulthandler.register(signal.SIGUSR1)"


class RigProcess:
    """A Python process that runs a module's `main`, after any planted bug, and that can be started again."""

    def __init__(self, rig, name, module, *, is_permanent):
        self.name = name
        self.is_permanent = is_permanent
        self.lock = threading.Lock()  # taken by a fault for as long as it acts on this process
        self._folder = rig.folder
        self._environment = os.environ | {RIG_VARIABLE: str(rig.folder), "PYTHONPATH": os.pathsep.join(sys.path)}
        self._code = f"{DUMP_STACKS_ON_SIGNAL}\n{rig.bug_code}\nfrom {module} import main\nmain()"
        self.start()
        rig.stack.callback(self.kill)

    def start(self):
        """Start the process, and wait until it is ready or has exited."""
        arguments = [str(argument) for argument in self._next_arguments()]
        self.process = self._launch(arguments, self._environment, self._folder / f"{self.name}.log")
        wait_until(lambda: self._is_ready() or self.process.poll() is not None, START_TIMEOUT_SECONDS)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()

    def assert_running(self):
        status = self.process.poll()
        assert status is None, f"{self.name} ended by itself, with {status}"

    def private_mib(self):
        """Return the resident memory that the process shares with no other, which leaves out any arena."""
        memory = self.process.memory_info()
        return (memory.rss - memory.shared) / 2**20

    def _next_arguments(self):
        raise NotImplementedError

    def _launch(self, arguments, environment, log_path):
        raise NotImplementedError

    def _is_ready(self):
        return True


class DaemonProcess(RigProcess):
    """A `kvloom server` with every tier, each so small that it evicts all the time."""

    def __init__(self, rig, number, may_mount):
        self.address = str(rig.folder / f"{number}.sock")
        self.admin = kvloom.Admin(self.address)
        self._valkey_url = rig.valkey.url
        self._python = rig.daemon_python
        self.volumes = [rig.folder / f"volume{number}{letter}" for letter in "ab"]
        for volume in self.volumes:
            volume.mkdir()
            if may_mount:  # a file system that is small enough to fill
                subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={2 * DISK_MIB}m", "soak", volume], check=True)
                rig.stack.callback(subprocess.run, ["umount", "--lazy", volume])
        # The daemon reaches its second volume through a link, which a fault can point elsewhere in one step.
        self.link = rig.folder / f"link{number}"
        self.link.symlink_to(self.volumes[1])
        super().__init__(rig, f"daemon{number}", "kvloom.cli.main", is_permanent=number == 0)

    def _next_arguments(self):
        arguments = ["server", "--listen", self.address, "--http", "off", "--chunk-size", CHUNK]
        arguments += ["--memory", f"{MEMORY_MIB}MiB", "--disk-size", f"{DISK_MIB}MiB"]
        arguments += ["--disk", self.volumes[0], "--disk", self.link]
        arguments += ["--remote", self._valkey_url, "--fleet", self._valkey_url]
        return arguments

    def _launch(self, arguments, environment, log_path):
        if self._python != sys.executable:  # it has packages of its own
            environment = environment | {"PYTHONPATH": str(Path(kvloom.__file__).parents[1])}
        with open(log_path, "a") as log:
            return psutil.Popen([self._python, "-c", self._code, *arguments], stdout=log, stderr=log, env=environment)

    def _is_ready(self):
        try:
            kvloom.Admin(self.address).status()
        except OSError:
            return False
        return True


class ClientProcess(RigProcess):
    """A `SoakClient`. It gets a new seed at each start."""

    def __init__(self, rig, number, seed):
        self.row = rig.board.rows[number]
        self._number = number
        self._address = rig.daemons[number % len(rig.daemons)].address
        self._seeds = (f"{seed}:{number}:{start}" for start in itertools.count())
        super().__init__(rig, f"client{number}", "soak.client", is_permanent=number < 2)

    def _next_arguments(self):
        return [self._folder, self._number, self._address, next(self._seeds)]

    def _launch(self, arguments, environment, log_path):
        return _Fork(start_fork("soak.client_preload", environment, _run_code, self._code, arguments, log_path))


class _Fork(psutil.Process):
    """A `multiprocessing.Process` with the methods of a `psutil.Popen`."""

    def __init__(self, forked):
        super().__init__(forked.pid)
        self._forked = forked

    def poll(self):
        return self._forked.exitcode

    def wait(self):
        self._forked.join()


def _run_code(code, arguments, log_path):
    """Do what `python -c` would, with the output going to a log."""
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["-c", *arguments]
    exec(code, {})


class Rig:
    """Starts Valkey and the daemons. They, and any clients, run until the stack closes."""

    def __init__(self, stack, *, bug_code="", may_mount=False, daemon_python=sys.executable):
        self.daemon_python = daemon_python
        self.stack = stack
        self.bug_code = bug_code
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak")))
        self.board = Board(self.folder)
        size_flags = ["--maxmemory", f"{VALKEY_MIB}mb", "--maxmemory-policy", "volatile-lru"]
        self.valkey = services.Valkey(stack, self.folder, *size_flags)
        self.valkey_lock = threading.Lock()  # taken by a fault for as long as it acts on Valkey
        self.daemons = [DaemonProcess(self, number, may_mount) for number in range(2)]
        self.clients = []

    def start_clients(self, num_clients, seed):
        threading.Thread(target=self.board.run_clocks, daemon=True).start()
        self.clients = [ClientProcess(self, number, seed) for number in range(num_clients)]

    def find_processes(self):
        """Return the daemons that run, and all that they or the clients have started, such as a copy process."""
        processes = []
        for process in psutil.process_iter(["environ"]):
            environment = process.info["environ"] or {}
            if environment.get(RIG_VARIABLE) == str(self.folder):
                processes.append(process)
        return processes

    def save_logs(self):
        """Copy the logs, with the stacks of the running processes, to a folder that outlasts the rig. Return it."""
        for member in self.daemons + self.clients:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.process.send_signal(signal.SIGUSR1)
        time.sleep(0.5)  # for the stacks to be written
        folder = tempfile.mkdtemp(prefix="soak-logs")
        for log in self.folder.glob("*.log"):
            shutil.copy(log, folder)
        return folder
