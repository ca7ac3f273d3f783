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
PASSWORD, QUOTED_PASSWORD = "p@ss/w0rd#-of-tests", "p%40ss%2Fw0rd%23-of-tests"
TOKEN = "the-token-of-the-tests"


def missing(why):
    (pytest.fail if os.environ.get("REQUIRE_SERVICES") else pytest.skip)(why)


def program(*names):
    found = next(filter(None, (shutil.which(name, path=PATH) for name in names)), None)
    return found or missing(f"needs {' or '.join(names)}: run `make services`, or put it on PATH")


def free_port():
    """So is the one 10,000 above it, which clusters take. Both are below those that Linux hands out."""
    while True:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for one in (port, port + 10_000):
                stack.enter_context(socket.create_server(("127.0.0.1", one)))
            return port


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def write_certificates(folder, name="127.0.0.1"):
    """Of a new authority, for the host `name`."""
    import trustme

    folder.mkdir()
    (authority := trustme.CA()).cert_pem.write_to_path(folder / "ca.crt")
    issued = authority.issue_cert(name)
    issued.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    issued.private_key_pem.write_to_path(folder / "tls.key")
    return folder


class Process:
    def __init__(self, stack, command, ready):
        self._command, self._ready = list(map(str, command)), ready
        self.start()
        stack.callback(self.kill)

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_until(lambda: self.process.poll() is not None or self._ready(), 120)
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


class Valkey(Process):
    """It wants PASSWORD."""

    def __init__(self, stack, folder, *flags, config=(), tls=None):
        self.port = free_port()
        self._tls = tls
        (folder := folder / str(self.port)).mkdir()
        (folder / "server.conf").write_text("\n".join(config))
        command = [program("valkey-server", "redis-server"), folder / "server.conf", *flags, "--dir", folder]
        command += ["--bind", "127.0.0.1", "--requirepass", PASSWORD, "--port", 0 if tls else self.port]
        command += [] if "--sentinel" in flags else ["--save", "", "--masterauth", PASSWORD]
        self.url = f"redis{'s' if tls else ''}://:{QUOTED_PASSWORD}@127.0.0.1:{self.port}?"
        if tls:
            command += ["--tls-port", self.port, "--tls-cert-file", tls / "tls.crt", "--tls-key-file", tls / "tls.key"]
            command += ["--tls-ca-cert-file", tls / "ca.crt", "--tls-cluster", "yes", "--tls-replication", "yes"]
            self.url += f"ssl_ca_certs={tls}/ca.crt&ssl_certfile={tls}/tls.crt&ssl_keyfile={tls}/tls.key"
        super().__init__(stack, command, lambda: listens(self.port))

    def call(self, *command):
        import redis

        tls = {}
        if self._tls:
            tls = {"ssl": True, "ssl_check_hostname": False, "ssl_ca_certs": self._tls / "ca.crt"}
            tls |= {"ssl_certfile": self._tls / "tls.crt", "ssl_keyfile": self._tls / "tls.key"}
        with redis.Redis("127.0.0.1", self.port, password=PASSWORD, protocol=2, **tls) as client:
            return client.execute_command(*command)

    def fresh_url(self):
        return f"{self.url}&prefix={uuid.uuid4().hex}"


class _Group:
    fresh_url = Valkey.fresh_url

    def pause(self):
        for server in self.servers:
            server.pause()

    def resume(self):
        for server in self.servers:
            server.resume()


class Cluster(_Group):
    def __init__(self, stack, folder, tls=None):
        flags = "--cluster-enabled", "yes", "--cluster-node-timeout", 60_000
        self.servers = [Valkey(stack, folder, *flags, tls=tls) for _ in range(3)]
        for number, server in enumerate(self.servers):
            server.call("CLUSTER", "ADDSLOTSRANGE", 16384 * number // 3, 16384 * (number + 1) // 3 - 1)
            for other in self.servers[:number]:
                server.call("CLUSTER", "MEET", "127.0.0.1", other.port)
        wait_until(lambda: all(b"cluster_state:ok" in server.call("CLUSTER", "INFO") for server in self.servers))
        self.url = self.servers[0].url


class Sentinel(_Group):
    """A master, its replica, and a sentinel that takes a master for dead after `patience` milliseconds."""

    def __init__(self, stack, folder, patience=60_000):
        master = Valkey(stack, folder, "--repl-diskless-sync-delay", 0)
        self.servers = [master, Valkey(stack, folder, "--replicaof", "127.0.0.1", master.port)]
        wait_until(lambda: self.servers[1].call("INFO", "replication")["master_link_status"] == "up")
        lines = [f"monitor main 127.0.0.1 {master.port} 1", f'auth-pass main "{PASSWORD}"']
        lines += [f"down-after-milliseconds main {patience}", "failover-timeout main 5000"]
        self.sentinel = Valkey(stack, folder, "--sentinel", config=[f"sentinel {line}" for line in lines])
        self.url = f"redis+sentinel://:{QUOTED_PASSWORD}@127.0.0.1:{self.sentinel.port}/main"
        self.url += f"?sentinel_password={QUOTED_PASSWORD}"


class S3(Process):
    """SeaweedFS, with the bucket `kvloom`."""

    def __init__(self, stack, folder):
        identity = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
        identity["credentials"] = [{"accessKey": "dummy-key", "secretKey": PASSWORD}]
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = set()
        while len(ports) < 4:
            ports.add(free_port())
        ports = dict(zip(("master", "volume", "filer", "s3"), ports, strict=True))
        command = [program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
        command += [f"-{name}.port={port}" for name, port in ports.items()] + [f"-s3.config={folder}/s3.json"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"]
        command += ["-volume.max=64", "-volume.minFreeSpace=0", "-master.peers=none"]
        super().__init__(stack, command, lambda: listens(ports["s3"]))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"http://127.0.0.1:{ports['filer']}/buckets/kvloom/", method="POST")).close()
        self.address = f"127.0.0.1:{ports['s3']}"
        self.options = f"endpoint=http://{self.address}&region=us-east-1"
        wait_until(self._takes_writes, 120)

    def fresh_url(self):
        return f"s3://dummy-key:{QUOTED_PASSWORD}@kvloom/{uuid.uuid4().hex}?{self.options}"

    def _takes_writes(self):
        from obstore.exceptions import BaseError

        with contextlib.suppress(BaseError, OSError):
            backend = backend_of(self.fresh_url())
            for number in range(8):  # one of the first waits, for some seconds, until there are volumes
                backend.put(bytes([number]), [memoryview(bytes(30_000))])
            return True


class Mounts:
    """A mount namespace of the test's own, in which it can mount small volumes."""

    def __init__(self, stack):
        if subprocess.run([program("unshare"), "--mount", "true"], capture_output=True).returncode:
            pytest.skip("needs the right to make mount namespaces")
        command = [program("unshare"), "--mount", "sh", "-c", "echo; exec cat"]
        self._holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(self._holder.kill)
        self._holder.stdout.readline()
        self.enter = [program("nsenter"), f"--target={self._holder.pid}", "--mount"]

    def run(self, *command):
        subprocess.run([*self.enter, *map(str, command)], check=True)

    def tmpfs(self, point, options="size=8m"):
        """Mount a volume. Returns the path by which processes outside the namespace reach it."""
        self.run("mount", "-t", "tmpfs", "-o", options, "tmpfs", point)
        return Path(f"/proc/{self._holder.pid}/root{point}")


def backend_of(url):
    """The bare store, which nothing sweeps."""
    from kvloom.core.urls import Url
    from kvloom.store.tiers.schemes import open_backend

    return open_backend(Url.parse(url))
