"""Authentication of local connections: which Unix user is at the other end of a socket, and whether to trust it.

Invariant: the user id comes from the kernel, never from the peer, and a peer that cannot be identified is untrusted.
"""

import functools
import os
import re
import socket
import stat
import struct
from pathlib import Path
from typing import NamedTuple

ROOT_UID = 0
_DEFAULT_OVERFLOW_UID = 65_534
_IDENTITY_UID_MAP = ["0", "0", str(2**32 - 1)]  # /proc/self/uid_map, when every user is mapped
_CREDENTIALS = struct.Struct("=iII")  # pid, uid, gid

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_ESTABLISHED = 1
_ALL_TCP_STATES = 0xFFFF_FFFF
_ANY_INTERFACE = 0
_NO_COOKIE = (0xFFFF_FFFF, 0xFFFF_FFFF)
_NETLINK_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence number, port
_DIAG_REQUEST = struct.Struct("=BBxxIHH16s16sIII")  # family, protocol, states, ports, addresses, interface, cookie
_DIAG_REPLY = struct.Struct("=xB62xII")  # state, uid, inode
_MAX_REPLY_BYTES = 4096


class UntrustedPeer(PermissionError):
    """The other end of a connection is another user, or cannot be identified."""


class PeerProcess(NamedTuple):
    """The process at the other end of a Unix socket."""

    pid: int  # 0 if it is outside this process's PID namespace
    uid: int

    def __str__(self) -> str:
        return f"uid {self.uid} (pid {self.pid})"


def is_trusted(uid: int) -> bool:
    """Return whether `uid` is this process's own user, or root."""
    return uid in (os.geteuid(), ROOT_UID) and _is_mapped(uid)


def connect_unix(path: str, timeout: float) -> socket.socket:
    """Connect to the Unix socket at `path`. Raise PermissionError, with nothing sent, if its listener is untrusted."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(path)
        server = unix_peer(connection)
        if not _is_trusted_server(server.uid, path):
            raise UntrustedPeer(
                f"{_describe_user(server.uid)} listens at {path}, so nothing is sent there; run the daemon as this "
                "user, with its socket in a directory that only that user can write"
            )
    except BaseException:
        connection.close()
        raise
    return connection


def unix_peer(connection: socket.socket) -> PeerProcess:
    """Return the process that made the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _gid = _CREDENTIALS.unpack(credentials)
    return PeerProcess(pid, uid)


def check_tcp_peer(connection: socket.socket) -> int:
    """Return the uid at the other end of a local TCP connection. Raise PermissionError unless it is trusted."""
    try:
        uid = _tcp_peer_uid(connection)
    except OSError as error:
        raise UntrustedPeer(f"the user at the other end is unknown ({error.strerror or error})") from None
    if not is_trusted(uid):
        raise UntrustedPeer(f"the other end is {_describe_user(uid)}")
    return uid


def _is_trusted_server(uid: int, socket_path: str) -> bool:
    if is_trusted(uid):
        return True
    # A daemon serves only its own user and root, so only root has a reason to use another user's.
    return os.geteuid() == ROOT_UID and _owns_socket_directory(uid, socket_path)


def _owns_socket_directory(uid: int, socket_path: str) -> bool:
    """Return whether a socket's directory belongs to `uid`, and nobody else can write it."""
    directory = Path(socket_path).absolute().parent
    # Anyone can be the first to make /tmp/kvloom-UID, but its name says whose it must be.
    runtime_name = re.fullmatch(r"kvloom-(?P<uid>\d+)", directory.name)
    if runtime_name and int(runtime_name["uid"]) != uid:
        return False
    status = directory.stat()
    is_writable_by_others = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid == uid and not is_writable_by_others and _is_mapped(uid)


def _tcp_peer_uid(connection: socket.socket) -> int:
    """Ask the kernel who owns the socket at the other end. Unlike /proc/net/tcp, netlink is quick on a busy host."""
    query = _peer_socket_query(connection)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(query)
        reply = kernel.recv(_MAX_REPLY_BYTES, socket.MSG_DONTWAIT)  # The kernel answers within `send`.
    _length, reply_type, *_ = _NETLINK_HEADER.unpack_from(reply)
    if reply_type != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the kernel knows no such socket on this machine")

    state, uid, inode = _DIAG_REPLY.unpack_from(reply, _NETLINK_HEADER.size)
    # A closed socket shows uid 0, and for one that is gone the kernel answers with any listener on its port.
    if state != _TCP_ESTABLISHED or not inode:
        raise OSError("it has closed its socket")
    connection.getpeername()  # This raises after a reset, when the port may have gone to another user.
    return int(uid)


def _peer_socket_query(connection: socket.socket) -> bytes:
    """Build the sock_diag request for the socket whose source is the peer, and whose destination is this end."""
    family = connection.family
    peer_host, peer_port = connection.getpeername()[:2]
    own_host, own_port = connection.getsockname()[:2]
    request = _DIAG_REQUEST.pack(
        family,
        socket.IPPROTO_TCP,
        _ALL_TCP_STATES,
        socket.htons(peer_port),
        socket.htons(own_port),
        socket.inet_pton(family, peer_host.partition("%")[0]),  # without any IPv6 zone
        socket.inet_pton(family, own_host.partition("%")[0]),
        _ANY_INTERFACE,
        *_NO_COOKIE,
    )
    header = _NETLINK_HEADER.pack(_NETLINK_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    return header + request


def _describe_user(uid: int) -> str:
    return f"another user (uid {uid})" if _is_mapped(uid) else "a user that this user namespace does not map"


def _is_mapped(uid: int) -> bool:
    """Return whether `uid` identifies one user. A user namespace shows all unmapped users as the overflow uid."""
    if uid != _overflow_uid():
        return True
    return Path("/proc/self/uid_map").read_text().split() == _IDENTITY_UID_MAP


@functools.cache
def _overflow_uid() -> int:
    setting = Path("/proc/sys/kernel/overflowuid")
    return int(setting.read_text()) if setting.exists() else _DEFAULT_OVERFLOW_UID
