"""The connection to Redis or Valkey, be it one server, a cluster or a Sentinel's master.

The Redis tier and the fleet's directory both use it.
"""

import contextlib
import functools
import os
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.retry import Retry
from redis.sentinel import SentinelManagedSSLConnection

from kvloom.core.urls import REDIS_SCHEMES, Url

SERVER_PORT = 6379
SENTINEL_PORT = 26379
_TLS_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
CONNECTION_OPTIONS = ("prefix", "sentinel_password", *_TLS_FILE_OPTIONS)  # of the URL, that this module reads

# Errors are compared by exact type. A subclass, such as "this is a replica" or "wrong password", means something else.
_COMMAND_ERRORS = (redis.ResponseError, redis.OutOfMemoryError, redis.exceptions.NoPermissionError)
_UNREACHABLE_ERRORS = (redis.ConnectionError, redis.TimeoutError, redis.exceptions.RedisClusterUnreachableError)

Client = redis.Redis | redis.RedisCluster
Pipeline = Any  # a server's or a cluster's; redis-py gives them the same commands, but no common type


class RedisConnection:
    """A client that connects at its first call, and again after any failure. That is also how it follows a failover."""

    def __init__(self, url: Url) -> None:
        """Check the URL, and raise ValueError if it is bad."""
        if url.scheme not in REDIS_SCHEMES:
            raise ValueError(f"{url} is not a redis:// or valkey:// URL")
        base_scheme, _, mode = url.scheme.partition("+")
        self.url = url
        self.prefix = url.options.get("prefix", "kvloom")  # of every key
        self._uses_sentinel = mode == "sentinel"
        self._uses_tls = base_scheme in ("rediss", "valkeys")
        self.hosts = url.hosts(SENTINEL_PORT if self._uses_sentinel else SERVER_PORT)
        self._master_name, self._database = _parse_path(url, has_master=self._uses_sentinel)
        self._url_names_cluster = mode == "cluster" or (not self._uses_sentinel and len(self.hosts) > 1)
        self._is_cluster = self._url_names_cluster  # a single host may turn out to be a cluster's, too
        self._check_database()

        self._socket_options: dict[str, Any] = {
            "socket_timeout": url.timeout,
            "socket_connect_timeout": url.timeout,
            "protocol": 2,
            "retry": Retry(NoBackoff(), retries=0),
        }
        tls_files = _find_tls_files(url, base_scheme, uses_tls=self._uses_tls)
        if self._uses_tls:
            self._socket_options |= {"ssl": True, **tls_files}
        self._server_options = self._socket_options | _login_options(url)

        self._client: Client | None = None
        self._cluster_nodes: list[tuple[str, int]] = []  # as last seen
        self._connect_lock = threading.Lock()

    def batch(self, add_commands: Callable[[Pipeline], object], *, atomic: bool = False) -> list[Any]:
        """Return the replies to the commands that `add_commands` gives a pipeline, in one round trip to each node."""

        def execute(client: Client) -> list[Any]:
            with client.pipeline(transaction=atomic) as pipeline:
                add_commands(pipeline)
                return list(pipeline.execute())

        with self._connected() as client:
            try:
                return execute(client)
            except redis.exceptions.MovedError:
                # With retries off, redis-py learns from a transaction where its slot has gone, but does not follow.
                return execute(client)

    def scan_hashes(self, pattern: str, *, page_keys: int) -> Iterator[bytes]:
        """Yield the names of the hashes that match a glob pattern, on all nodes. A name may come twice."""
        with self._connected() as client:
            yield from client.scan_iter(match=pattern, count=page_keys, _type="hash")

    def field_names(self, hash_name: str) -> list[bytes]:
        """Return the names of a hash's fields, or nothing if there is no such hash."""
        with self._connected() as client:
            names: Any = client.hkeys(hash_name)
            return list(names)

    @contextlib.contextmanager
    def borrow_connection(self, key_name: str) -> Iterator[redis.Connection]:
        """Yield a connection to the node that has a key. The caller must read every reply, or disconnect it."""
        with self._connected() as client:
            node: Any = client
            if isinstance(client, redis.RedisCluster):
                node = client.get_redis_connection(node.get_node_from_key(key_name))
            connection = node.connection_pool.get_connection()
            try:
                yield connection
            finally:
                node.connection_pool.release(connection)

    def ping(self) -> None:
        """Make a round trip to the server, or to every primary of a cluster."""
        with self._connected() as client:
            if isinstance(client, redis.RedisCluster):
                client.ping(target_nodes=client.PRIMARIES)
            else:
                client.ping()

    def close(self) -> None:
        """Close the connections."""
        self._discard(self._client)

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Client]:
        """Yield the client, connecting if need be. Any error but a refused command makes the next call reconnect."""
        client = None
        try:
            with self._connect_lock:
                client = self._client or self._connect()
                self._client = client
            yield client
        except (redis.RedisError, redis.RedisClusterException) as error:
            if type(error) not in _COMMAND_ERRORS:
                self._discard(client)
            if self._is_cluster and type(error) in _UNREACHABLE_ERRORS:
                raise OSError(f"{error} (each node must answer at the address that the cluster announces)") from None
            raise

    def _discard(self, client: Client | None) -> None:
        """Close a client, unless another thread has done so."""
        if client is not None and client is self._client:
            self._client = None
            client.close()

    def _check_database(self) -> None:
        if self._is_cluster and self._database:
            raise ValueError(
                f"{self.url} is a cluster, of which only database 0 can be used; "
                f"remove /{self._database}, and keep caches apart with ?prefix=NAME"
            )

    def _connect(self) -> Client:
        if self._uses_sentinel:
            return self._connect_through_sentinel()
        if self._url_names_cluster or self._cluster_nodes:
            return self._connect_to_cluster()
        # A single host is asked what it is, each time, until a cluster has been reached.
        host, port = self.hosts[0]
        with redis.Redis(host, port, **self._server_options) as probe:  # in database 0, as a cluster may refuse another
            self._is_cluster = _is_cluster_node(probe)
        if self._is_cluster:
            return self._connect_to_cluster()
        return redis.Redis(host, port, db=self._database, **self._server_options)

    def _connect_through_sentinel(self) -> Client:
        sentinel_options = self._socket_options | {"password": self.url.options.get("sentinel_password")}
        sentinels = redis.Sentinel(
            self.hosts, sentinel_kwargs=sentinel_options, db=self._database, **self._server_options
        )
        node_options = self._announced_node_options(SentinelManagedSSLConnection)
        master: redis.Redis = sentinels.master_for(self._master_name, **node_options)
        return master

    def _connect_to_cluster(self) -> Client:
        self._check_database()
        addresses = dict.fromkeys([*self.hosts, *self._cluster_nodes])  # the URL's hosts may all have been replaced
        cluster = redis.RedisCluster(
            startup_nodes=[ClusterNode(host, port) for host, port in addresses],
            **self._server_options,
            **self._announced_node_options(redis.SSLConnection),
        )
        self._cluster_nodes = [(node.host, node.port) for node in cluster.get_nodes()]
        return cluster

    def _announced_node_options(self, tls_connection_class: type) -> dict[str, Any]:
        """Return the options for connecting to the nodes that a cluster or a sentinel names."""
        if not self._uses_tls:
            return {}
        url_hosts = tuple(host for host, _ in self.hosts)
        return {"connection_class": _announced_node_class(tls_connection_class, url_hosts)}


def _parse_path(url: Url, *, has_master: bool) -> tuple[str, int]:
    """Return the name of the Sentinel's master, or "" if there is none, and the number of the database."""
    master_name = ""
    database = url.path.strip("/")
    if has_master:
        master_name, _, database = database.partition("/")
    database = database or "0"
    if has_master and not (master_name and database.isdecimal()):
        raise ValueError(f"end {url} with /MASTER, or /MASTER/DATABASE")
    if not database.isdecimal():
        raise ValueError(f"end {url} with /DATABASE")
    return master_name, int(database)


def _find_tls_files(url: Url, base_scheme: str, *, uses_tls: bool) -> dict[str, str]:
    """Return the URL's options that name files for TLS. Raise ValueError if they cannot be used."""
    files = {name: url.options[name] for name in _TLS_FILE_OPTIONS if name in url.options}
    if files and not uses_tls:
        raise ValueError(f"{url} has TLS options, so its scheme must start with {base_scheme}s")
    for name, file in files.items():
        if not os.access(file, os.R_OK):
            raise ValueError(f"cannot read {file}, the {name!r} of {url}")
    return files


def _login_options(url: Url) -> dict[str, Any]:
    if url.password:
        return {"username": url.username or None, "password": url.password}
    return {"username": None, "password": url.username or None}  # as in redis-cli, a name alone is a password


def _is_cluster_node(server: Any) -> bool:
    """Ask a server whether it is a part of a cluster, by whichever command it allows."""
    with contextlib.suppress(redis.ResponseError):  # an ACL counts INFO as @dangerous
        return bool(server.info("cluster").get("cluster_enabled"))
    with contextlib.suppress(redis.ResponseError):  # no ACL refuses HELLO, but a proxy may not know it
        reply = server.execute_command("HELLO", 2)
        fields = dict(zip(reply[::2], reply[1::2], strict=True))
        return bool(fields.get(b"mode") == b"cluster")
    return False


@functools.cache
def _announced_node_class(base: type, url_hosts: tuple[str, ...]) -> type:
    """Return a subclass of `base` that verifies as `_AnnouncedNode` does. redis-py takes a class, and no instance."""
    return type("AnnouncedNode", (_AnnouncedNode, base), {"url_hosts": url_hosts})


class _AnnouncedNode(redis.SSLConnection):
    """A TLS connection to a node whose certificate names either the node or a host of the URL.

    Managed clusters announce their nodes by IP address, and give all of them the certificate of the cluster's name.
    """

    url_hosts: tuple[str, ...]

    def _connect(self) -> socket.socket:
        """Connect to the node's address, once for each name that its certificate may have, until one is verified."""
        address = self.host
        is_host_name = any(character.isalpha() for character in address)
        likeliest_name = address if is_host_name else self.url_hosts[0]
        errors = []
        for name in dict.fromkeys([likeliest_name, address, *self.url_hosts]):
            plain_socket = redis.Connection._connect(self)
            self.host = name  # redis-py verifies the certificate against this attribute
            try:
                tls_socket: socket.socket = redis.SSLConnection._wrap_socket_with_ssl(self, plain_socket)
                return tls_socket
            except ssl.SSLCertVerificationError as error:
                errors.append(error)
            finally:
                self.host = address
                plain_socket.close()  # harmless after a success, as the TLS socket has taken its descriptor
        raise errors[0]
