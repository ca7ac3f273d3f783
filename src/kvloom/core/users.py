"""Which user of this machine is at the other end of a connection. The kernel says so, and never the other end.

Invariant: any doubt about who it is counts as a stranger.
"""

import functools
import os
import re
import socket
import stat
import struct
from pathlib import Path
from typing import NamedTuple

ROOT = 0

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_ANY = 0xFFFF_FFFF  # state, or cookie
_NETLINK_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence number, port
_DIAG_REQUEST = struct.Struct("=BBxxIHH16s16sIII")  # family, protocol, states, ports, addresses, interface, cookie
_DIAG_REPLY = struct.Struct("=xB62xII")  # state, uid, inode
_CREDENTIALS = struct.Struct("=iII")  # pid, uid, gid


class Untrusted(PermissionError):
    """The other end is another user, or cannot be identified."""


class Process(NamedTuple):
    pid: int  # 0 if it is outside this process's PID namespace
    uid: int

    def __str__(self) -> str:
        return f"uid {self.uid} (pid {self.pid})"


def is_trusted(uid: int) -> bool:
    """Whether `uid` is this process's own user, or root."""
    return uid in (os.geteuid(), ROOT) and _names_one_user(uid)


def connect_unix(path: str, timeout: float) -> socket.socket:
    """Connect to the Unix socket at `path`. Raises Untrusted, with nothing sent, if a stranger listens there."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(path)
        server = unix_peer(connection)
        # A daemon serves only its own user and root, so only root has a reason to use another user's.
        if not is_trusted(server.uid) and not (os.geteuid() == ROOT and _owns_directory(server.uid, path)):
            raise Untrusted(
                f"{_describe(server.uid)} listens at {path}, so nothing is sent there; run the daemon as this "
                "user, with its socket in a directory that only that user can write"
            )
    except BaseException:
        connection.close()
        raise
    return connection


def unix_peer(connection: socket.socket) -> Process:
    """Return the process that made the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return Process(pid, uid)


def check_tcp_peer(connection: socket.socket) -> int:
    """Return the user at the other end of a TCP connection. Raises Untrusted unless it is this one or root."""
    try:
        uid = _tcp_peer_uid(connection)
    except OSError as error:
        raise Untrusted(f"the user at the other end is unknown ({error.strerror or error})") from None
    if not is_trusted(uid):
        raise Untrusted(f"the other end is {_describe(uid)}")
    return uid


def _tcp_peer_uid(connection: socket.socket) -> int:
    """Ask the kernel for the one socket at the other end. Unlike /proc/net/tcp, that is quick on a busy host."""
    family = connection.family
    their_host, their_port = connection.getpeername()[:2]
    own_host, own_port = connection.getsockname()[:2]
    ports = socket.htons(their_port), socket.htons(own_port)
    hosts = [socket.inet_pton(family, host.partition("%")[0]) for host in (their_host, own_host)]
    request = _DIAG_REQUEST.pack(family, socket.IPPROTO_TCP, _ANY, *ports, *hosts, 0, _ANY, _ANY)
    header = _NETLINK_HEADER.pack(_NETLINK_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # the kernel answers within `send`
    if _NETLINK_HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the kernel knows no such socket on this machine")
    state, uid, inode = _DIAG_REPLY.unpack_from(reply, _NETLINK_HEADER.size)
    # A closed socket shows uid 0, and for one that is gone the kernel answers with any listener on its port.
    if state != _TCP_ESTABLISHED or not inode:
        raise OSError("it has closed its socket")
    connection.getpeername()  # fails after a reset, when the port may have gone to another user
    return int(uid)


def _owns_directory(uid: int, path: str) -> bool:
    """Whether the directory that holds `path` belongs to `uid`, and nobody else can write it."""
    directory = Path(path).absolute().parent
    # Anyone can be the first to make /tmp/kvloom-UID, but its name says whose it must be.
    if (named := re.fullmatch(r"kvloom-(\d+)", directory.name)) and int(named[1]) != uid:
        return False
    status = directory.stat()
    return status.st_uid == uid and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and _names_one_user(uid)


def _describe(uid: int) -> str:
    return f"another user (uid {uid})" if _names_one_user(uid) else "a user that this user namespace does not map"


def _names_one_user(uid: int) -> bool:
    """False for the uid that a user namespace shows for all the users that it does not map."""
    return uid != _overflow_uid() or Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]


@functools.cache
def _overflow_uid() -> int:
    setting = Path("/proc/sys/kernel/overflowuid")
    return int(setting.read_text()) if setting.exists() else 65_534
