"""Both ends of a connection know which user the other is."""

import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest

import kvloom
from kvloom.client.copy_process.messages import Detach
from kvloom.client.copy_process.server import CopyProcessServer
from kvloom.core import protocol, users

from other_users import OWNER, STRANGER, directory_of, output_of, python_as
from support import CHUNK, hit, kvloom_command, prompt, wait_until

FOUR_CHUNKS = prompt(4 * CHUNK)

# It greets as a daemon does. For each line on stdin, it prints how many bytes it has been sent.
LISTENER = """
import contextlib, os, socket, sys, threading
from kvloom.core import protocol
listener = socket.create_server(sys.argv[1], family=socket.AF_UNIX)
os.chmod(sys.argv[1], 0o777)
os.ftruncate(arena := os.memfd_create("arena"), 1 << 20)
received = []

def listen():
    while True:
        with listener.accept()[0] as client, contextlib.suppress(OSError):
            socket.send_fds(client, [protocol.frame(protocol.Hello(protocol.VERSION, 32))], [arena])
            received.append(len(client.recv(1 << 16)))

threading.Thread(target=listen, daemon=True).start()
print("ready")
for _ in sys.stdin:
    print(sum(received))
"""


class Listener:
    """A process of the user `uid` that poses as a daemon."""

    def __init__(self, stack, uid, path):
        self.path = str(path)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(python_as(uid, LISTENER, path), **pipes))
        assert self.process.stdout.readline() == "ready\n"

    def received(self):
        print(file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())


@pytest.fixture
def squatter(cleanup):
    """Another user's socket, in a directory like /tmp."""
    return Listener(cleanup, STRANGER, directory_of(cleanup, 0, 0o1777) / "kv.sock")


@pytest.mark.parametrize("setting", ["address", "listen"])
def test_an_engine_sends_nothing_to_another_users_socket(setting, squatter, open_cache, engine, caplog):
    private = {"engine_id": str(uuid.uuid4())} if setting == "listen" else {}
    cache = open_cache(**{setting: squatter.path}, **private)
    assert engine.store(cache, FOUR_CHUNKS) == hit(cache, FOUR_CHUNKS) == 0
    assert cache.faults.keys() == {"untrusted"}
    assert squatter.received() == 0
    assert caplog.text.count(f"another user (uid {STRANGER}) listens at {squatter.path}") == 1


def test_an_engine_that_reconnects_checks_again(cleanup, start_daemon, open_cache, engine):
    path = directory_of(cleanup, 0, 0o1777) / "kv.sock"
    daemon = start_daemon(address=path)
    cache = open_cache(address=path)
    assert engine.store(cache, FOUR_CHUNKS) == 4 * CHUNK
    daemon.stop()
    path.unlink()
    squatter = Listener(cleanup, STRANGER, path)
    wait_until(lambda: not engine.store(cache, FOUR_CHUNKS) and cache.faults["untrusted"])
    assert squatter.received() == 0
    path.unlink()
    daemon.start()
    wait_until(lambda: engine.store(cache, FOUR_CHUNKS) == 4 * CHUNK)


def test_commands_send_nothing_to_another_users_socket(squatter):
    with pytest.raises(PermissionError, match=f"uid {STRANGER}"):
        kvloom.Admin(squatter.path).explain(FOUR_CHUNKS)
    done = kvloom_command("clear", "--salt", "a", "--address", squatter.path)
    assert done.returncode == 1
    assert f"uid {STRANGER}" in done.stderr
    assert squatter.received() == 0


@pytest.mark.parametrize(
    ("name", "owner", "mode", "trusted"),
    [
        ("run", OWNER, 0o755, True),
        (f"kvloom-{OWNER}", OWNER, 0o700, True),
        ("kvloom-0", OWNER, 0o700, False),  # root's own, which another user made first
        ("run", OWNER, 0o775, False),
        ("run", OWNER, 0o1777, False),
        ("run", STRANGER, 0o755, False),
    ],
)
def test_root_trusts_the_owner_of_a_directory_that_nobody_else_can_write(name, owner, mode, trusted, cleanup):
    folder = directory_of(cleanup, 0) / name
    folder.mkdir()
    os.chown(folder, OWNER, OWNER)
    listener = Listener(cleanup, OWNER, folder / "kv.sock")
    os.chown(folder, owner, owner)
    folder.chmod(mode)
    if trusted:
        with users.connect_unix(listener.path, 30) as connection:
            connection.sendall(b"hello")
            wait_until(lambda: listener.received() == 5)
    else:
        with pytest.raises(users.UntrustedPeer):
            users.connect_unix(listener.path, 30)


CONNECT = """
import sys
from kvloom.core import users
try:
    users.connect_unix(sys.argv[1], 30)
    print("trusted")
except users.UntrustedPeer as error:
    print(error)
"""


def test_any_other_user_trusts_only_itself_and_root(cleanup):
    listeners = [Listener(cleanup, uid, directory_of(cleanup, uid) / "kv.sock") for uid in (OWNER, 0, STRANGER)]
    answers = [output_of(python_as(OWNER, CONNECT, listener.path)) for listener in listeners]
    assert [answer == "trusted\n" for answer in answers] == [True, True, False]


def test_the_uid_that_stands_for_all_unmapped_users_is_not_trusted(squatter):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--user", "true"]).returncode:
        pytest.skip("needs the right to make user namespaces")
    assert "does not map" in output_of(["unshare", "--user", sys.executable, "-c", CONNECT, squatter.path])


CALLER = """
import socket, sys
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    try:
        connection.sendall(bytes.fromhex(sys.argv[2]))
        print(len(connection.recv(4096)))
    except ConnectionError:
        print(0)
"""


def bytes_answered(uid, path, request=b""):
    """Send a request to a Unix socket as the user `uid`, and return the length of the answer."""
    return int(output_of(python_as(uid, CALLER, path, request.hex())))


def test_a_daemon_refuses_another_user_whatever_its_sockets_mode(cleanup, open_cache, caplog):
    path = directory_of(cleanup, 0) / "kv.sock"
    cache = open_cache(listen=path)
    path.chmod(0o666)
    assert bytes_answered(STRANGER, path) == 0
    assert bytes_answered(0, path) > 0
    assert cache.stats()["refused_clients"] == 1
    assert f"refused uid {STRANGER}" in caplog.text


def test_the_copier_refuses_another_user(cleanup):
    path = directory_of(cleanup, 0) / "copier.sock"
    request = protocol.frame(Detach())
    listener = cleanup.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
    path.chmod(0o666)
    answered = []
    for uid in (STRANGER, 0):
        threading.Thread(target=lambda: CopyProcessServer()._answer(listener.accept()[0]), daemon=True).start()
        answered.append(bytes_answered(uid, path, request) > 0)
    assert answered == [False, True]


DIALLER = """
import socket, sys
connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))
sys.stdin.read()
"""


def listen_on(stack, host):
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return stack.enter_context(socket.create_server((host, 0), family=family))
    except OSError:
        pytest.skip(f"cannot listen on {host}")


@pytest.mark.parametrize(
    ("host", "dialled"), [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")]
)
def test_the_user_of_a_tcp_connection_is_known_until_it_closes(host, dialled, cleanup):
    listen_on(cleanup, "::1" if ":" in dialled else host)  # skips the test if it needs IPv6, and there is none
    listener = listen_on(cleanup, host)
    port = listener.getsockname()[1]
    with socket.create_connection((dialled, port)), listener.accept()[0] as own:
        assert users.check_tcp_peer(own) == os.geteuid()
    with subprocess.Popen(python_as(STRANGER, DIALLER, dialled, port), stdin=subprocess.PIPE):
        theirs = cleanup.enter_context(listener.accept()[0])
        with pytest.raises(users.UntrustedPeer, match=f"uid {STRANGER}"):
            users.check_tcp_peer(theirs)
    with pytest.raises(users.UntrustedPeer, match="closed"):  # the kernel now shows it as root's
        users.check_tcp_peer(theirs)


def test_a_caller_that_reset_its_connection_is_not_taken_for_the_next_user_of_its_port(cleanup):
    listener = listen_on(cleanup, "127.0.0.1")
    with socket.create_connection(listener.getsockname()) as first:
        first.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        stale, address = listener.accept()
    with stale, socket.create_connection(listener.getsockname(), source_address=address), listener.accept()[0] as new:
        assert users.check_tcp_peer(new) == os.geteuid()
        with pytest.raises(users.UntrustedPeer):
            users.check_tcp_peer(stale)


def test_the_manual_puts_no_socket_in_a_directory_that_all_can_write():
    root = Path(__file__).parents[2]
    pages = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("examples/*.py"), *root.glob("deploy/*")]
    shared = re.compile(r"(?:/tmp|/dev/shm)/[\w.-]+\.sock")
    assert shared.search("--listen /tmp/kv.sock")
    assert not [page.name for page in pages if shared.search(page.read_text())]
