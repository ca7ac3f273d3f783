"""Real Valkey or Redis, and a real S3 server, on loopback. `make services` installs them."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import urllib.request
import uuid
from pathlib import Path

import psutil
import pytest

from support import wait_until

PATH = os.pathsep.join([str(Path(__file__).parents[1] / ".services/bin"), os.environ["PATH"]])
PASSWORD = "p@ss/w0rd#-of-tests"
QUOTED_PASSWORD = "p%40ss%2Fw0rd%23-of-tests"  # as a URL has it
TOKEN = "the-token-of-the-tests"
START_SECONDS = 120
CLUSTER_BUS_OFFSET = 10_000  # a cluster's node also listens this far above its port
CLUSTER_SLOTS = 16_384


def skip_or_fail(reason):
    """Skip the test for want of a service, or fail it if REQUIRE_SERVICES is set."""
    if os.environ.get("REQUIRE_SERVICES"):
        pytest.fail(reason)
    pytest.skip(reason)


def find_program(*names):
    """Return the path of the first of these programs that is installed."""
    for name in names:
        if path := shutil.which(name, path=PATH):
            return path
    return skip_or_fail(f"needs {' or '.join(names)}: run `make services`, or put it on PATH")


def free_port():
    """Return a port that is free, as is its cluster bus's. Both are below the ports that Linux hands out itself."""
    while True:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + CLUSTER_BUS_OFFSET)),
        ):
            return port


def is_port_listening(port):
    """Return whether a server listens on this port of loopback."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write_certificates(folder, name="127.0.0.1"):
    """Create `folder` with a new authority's ca.crt, and a tls.crt and tls.key for the host `name`. Return it."""
    import trustme

    folder.mkdir()
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    issued = authority.issue_cert(name)
    issued.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    issued.private_key_pem.write_to_path(folder / "tls.key")
    return folder


def _with_new_prefix(url):
    return f"{url}&prefix={uuid.uuid4().hex}"


class ServerProcess:
    """A server that runs until `stack` closes. It has started once `ready()` is true."""

    def __init__(self, stack, command, ready):
        self._command = [str(word) for word in command]
        self._is_ready = ready
        self.start()
        stack.callback(self.kill)

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_until(lambda: self.process.poll() is not None or self._is_ready(), START_SECONDS)
            assert self.process.poll() is None, self._command
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        # On a busy machine, its threads can answer several requests before the signal arrives.
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


class Valkey(ServerProcess):
    """One Valkey or Redis server that requires PASSWORD. `tls` is a folder from `write_certificates`."""

    def __init__(self, stack, folder, *flags, config=(), tls=None):
        self.port = free_port()
        self._tls = tls
        folder = folder / str(self.port)
        folder.mkdir()
        (folder / "server.conf").write_text("\n".join(config))

        command = [find_program("valkey-server", "redis-server"), folder / "server.conf", *flags, "--dir", folder]
        command += ["--bind", "127.0.0.1", "--requirepass", PASSWORD, "--port", 0 if tls else self.port]
        if "--sentinel" not in flags:
            command += ["--save", "", "--masterauth", PASSWORD]
        scheme = "rediss" if tls else "redis"
        self.url = f"{scheme}://:{QUOTED_PASSWORD}@127.0.0.1:{self.port}?"
        if tls:
            command += ["--tls-port", self.port, "--tls-cert-file", tls / "tls.crt", "--tls-key-file", tls / "tls.key"]
            command += ["--tls-ca-cert-file", tls / "ca.crt", "--tls-cluster", "yes", "--tls-replication", "yes"]
            self.url += f"ssl_ca_certs={tls}/ca.crt&ssl_certfile={tls}/tls.crt&ssl_keyfile={tls}/tls.key"
        super().__init__(stack, command, ready=lambda: is_port_listening(self.port))

    def call(self, *command):
        """Run one command on a new connection, and return its reply."""
        import redis

        tls_options = {}
        if self._tls:
            tls_options = {
                "ssl": True,
                "ssl_check_hostname": False,
                "ssl_ca_certs": self._tls / "ca.crt",
                "ssl_certfile": self._tls / "tls.crt",
                "ssl_keyfile": self._tls / "tls.key",
            }
        with redis.Redis("127.0.0.1", self.port, password=PASSWORD, protocol=2, **tls_options) as client:
            return client.execute_command(*command)

    def fresh_url(self):
        """Return the URL of an empty cache on this server."""
        return _with_new_prefix(self.url)


class _ValkeyGroup:
    """Several `servers` behind one `url`."""

    def fresh_url(self):
        """Return the URL of an empty cache on these servers."""
        return _with_new_prefix(self.url)

    def pause(self):
        for server in self.servers:
            server.pause()

    def resume(self):
        for server in self.servers:
            server.resume()


class Cluster(_ValkeyGroup):
    """A cluster of three masters, each with a third of the slots."""

    def __init__(self, stack, folder, tls=None):
        flags = ["--cluster-enabled", "yes", "--cluster-node-timeout", 60_000]
        self.servers = [Valkey(stack, folder, *flags, tls=tls) for _ in range(3)]
        for number, server in enumerate(self.servers):
            first_slot = CLUSTER_SLOTS * number // 3
            last_slot = CLUSTER_SLOTS * (number + 1) // 3 - 1
            server.call("CLUSTER", "ADDSLOTSRANGE", first_slot, last_slot)
            for other in self.servers[:number]:
                server.call("CLUSTER", "MEET", "127.0.0.1", other.port)
        wait_until(lambda: all(b"cluster_state:ok" in server.call("CLUSTER", "INFO") for server in self.servers))
        self.url = self.servers[0].url


class Sentinel(_ValkeyGroup):
    """A master, its replica, and a sentinel that takes a master for dead after `down_after_ms` milliseconds."""

    def __init__(self, stack, folder, down_after_ms=60_000):
        master = Valkey(stack, folder, "--repl-diskless-sync-delay", 0)
        replica = Valkey(stack, folder, "--replicaof", "127.0.0.1", master.port)
        self.servers = [master, replica]
        wait_until(lambda: replica.call("INFO", "replication")["master_link_status"] == "up")
        config = [
            f"sentinel monitor main 127.0.0.1 {master.port} 1",
            f'sentinel auth-pass main "{PASSWORD}"',
            f"sentinel down-after-milliseconds main {down_after_ms}",
            "sentinel failover-timeout main 5000",
        ]
        self.sentinel = Valkey(stack, folder, "--sentinel", config=config)
        self.url = f"redis+sentinel://:{QUOTED_PASSWORD}@127.0.0.1:{self.sentinel.port}/main"
        self.url += f"?sentinel_password={QUOTED_PASSWORD}"


class S3(ServerProcess):
    """SeaweedFS, with the bucket `kvloom`."""

    def __init__(self, stack, folder):
        identity = {
            "name": "tests",
            "actions": ["Admin", "Read", "Write", "List"],
            "credentials": [{"accessKey": "dummy-key", "secretKey": PASSWORD}],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        roles = ("master", "volume", "filer", "s3")
        distinct_ports = set()
        while len(distinct_ports) < len(roles):
            distinct_ports.add(free_port())
        ports = dict(zip(roles, distinct_ports, strict=True))

        command = [find_program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
        command += [f"-{role}.port={port}" for role, port in ports.items()]
        command += [f"-s3.config={folder}/s3.json"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
        command += ["-volume.max=64", "-volume.minFreeSpace=0", "-master.peers=none"]
        super().__init__(stack, command, ready=lambda: is_port_listening(ports["s3"]))

        create_bucket = urllib.request.Request(f"http://127.0.0.1:{ports['filer']}/buckets/kvloom/", method="POST")
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        without_proxy.open(create_bucket).close()
        self.address = f"127.0.0.1:{ports['s3']}"
        self.options = f"endpoint=http://{self.address}&region=us-east-1"
        wait_until(self._takes_writes, START_SECONDS)

    def fresh_url(self):
        """Return the URL of an empty cache in the bucket."""
        return f"s3://dummy-key:{QUOTED_PASSWORD}@kvloom/{uuid.uuid4().hex}?{self.options}"

    def _takes_writes(self):
        from obstore.exceptions import BaseError

        try:
            backend = backend_of(self.fresh_url())
            for number in range(8):  # one of the first writes waits, for some seconds, until there are volumes
                backend.put(bytes([number]), [memoryview(bytes(30_000))])
        except (BaseError, OSError):
            return False
        return True


class Mounts:
    """A mount namespace of the test's own, in which it can mount small volumes."""

    def __init__(self, stack):
        if subprocess.run([find_program("unshare"), "--mount", "true"], capture_output=True).returncode:
            pytest.skip("needs the right to make mount namespaces")
        command = [find_program("unshare"), "--mount", "sh", "-c", "echo; exec cat"]
        self._shell = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(self._shell.kill)
        self._shell.stdout.readline()
        self.enter = [find_program("nsenter"), f"--target={self._shell.pid}", "--mount"]  # a command's prefix

    def run(self, *command):
        """Run a command in the namespace."""
        subprocess.run([*self.enter, *map(str, command)], check=True)

    def tmpfs(self, point, options="size=8m"):
        """Mount a volume. Return the path by which processes outside the namespace reach it."""
        self.run("mount", "-t", "tmpfs", "-o", options, "tmpfs", point)
        return Path(f"/proc/{self._shell.pid}/root{point}")


def backend_of(url):
    """Return a URL's `Backend` with no tier around it, so that nothing evicts or expires its records."""
    from kvloom.core.urls import Url
    from kvloom.store.tiers.schemes import open_backend

    return open_backend(Url.parse(url))
