"""A connection to Redis or Valkey, be it one server, a cluster or a Sentinel's master."""

import contextlib
import functools
import os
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

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_UNREACHABLE = (redis.ConnectionError, redis.TimeoutError, redis.exceptions.RedisClusterUnreachableError)
OPTIONS = ("prefix", "sentinel_password", *_TLS_FILES)


def is_cluster(client: object) -> bool:
    return isinstance(client, redis.RedisCluster)


class Valkey:
    """It connects at the first call, and again after any failure. That is also how it follows a failover."""

    def __init__(self, url: Url) -> None:
        if url.scheme not in REDIS_SCHEMES:
            raise ValueError(f"{url} is not a redis:// or valkey:// URL")
        base, _, mode = url.scheme.partition("+")
        self.url = url
        self.prefix = url.options.get("prefix", "kvloom")
        self._sentinel = mode == "sentinel"
        self._tls = base in ("rediss", "valkeys")
        self.hosts = url.hosts(26379 if self._sentinel else 6379)
        path = url.path.strip("/")
        self._master, _, database = path.partition("/") if self._sentinel else ("", "", path)
        if (self._sentinel and not self._master) or not (database or "0").isdecimal():
            raise ValueError(f"end {url} with {'/MASTER, or /MASTER/DATABASE' if self._sentinel else '/DATABASE'}")
        self._database = int(database or 0)
        self._url_names_cluster = mode == "cluster" or (not self._sentinel and len(self.hosts) > 1)
        self._clustered = self._url_names_cluster
        self._check_database()
        files = {name: url.options[name] for name in _TLS_FILES if name in url.options}
        if files and not self._tls:
            raise ValueError(f"{url} has TLS options, so its scheme must start with {base}s")
        for name, file in files.items():
            if not os.access(file, os.R_OK):
                raise ValueError(f"cannot read {file}, the {name!r} of {url}")
        self._link: dict[str, Any] = {
            "socket_timeout": url.timeout,
            "socket_connect_timeout": url.timeout,
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
        }
        if self._tls:
            self._link |= {"ssl": True, **files}
        # As in redis-cli, a name alone is a password.
        user, password = (url.username, url.password) if url.password else ("", url.username)
        self._login: dict[str, Any] = self._link | {"username": user or None, "password": password or None}
        self._client: Any = None
        self._members: list[tuple[str, int]] = []  # of a cluster, as last seen
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        client = None
        try:
            with self._lock:
                client = self._client = self._client or self._connect()
            yield client
        except (redis.RedisError, redis.RedisClusterException) as error:
            if type(error) not in (redis.ResponseError, redis.OutOfMemoryError, redis.exceptions.NoPermissionError):
                self._drop(client)
            if self._clustered and type(error) in _UNREACHABLE:
                raise OSError(f"{error} (each node must answer at the address that the cluster announces)") from None
            raise

    def batch(self, fill: Callable[[Any], object], atomic: bool = False) -> list[Any]:
        """The replies to the commands that `fill` gives a pipeline. It is one round trip, also to a cluster."""

        def run(client: Any) -> list[Any]:
            with client.pipeline(transaction=atomic) as pipeline:
                fill(pipeline)
                return list(pipeline.execute())

        with self.client() as client:
            # With retries off, the library learns from a transaction where its slot has gone, but does not follow.
            with contextlib.suppress(redis.exceptions.MovedError):
                return run(client)
            return run(client)

    def ping(self) -> None:
        with self.client() as client:
            client.ping(**{"target_nodes": client.PRIMARIES} if is_cluster(client) else {})

    def close(self) -> None:
        self._drop(self._client)

    def _drop(self, client: Any) -> None:
        if client is not None and client is self._client:
            self._client = None
            client.close()

    def _check_database(self) -> None:
        if self._clustered and self._database:
            raise ValueError(
                f"{self.url} is a cluster, of which only database 0 can be used; "
                f"remove /{self._database}, and keep caches apart with ?prefix=NAME"
            )

    def _connect(self) -> Any:
        if self._sentinel:
            asking = self._link | {"password": self.url.options.get("sentinel_password")}
            sentinel = redis.Sentinel(self.hosts, sentinel_kwargs=asking, db=self._database, **self._login)
            return sentinel.master_for(self._master, **self._announced_nodes(SentinelManagedSSLConnection))
        if not self._url_names_cluster and not self._members:  # ask until a cluster has been reached
            with redis.Redis(*self.hosts[0], **self._login) as first:  # a cluster may refuse another database
                self._clustered = _is_in_cluster(first)
            if not self._clustered:
                return redis.Redis(*self.hosts[0], self._database, **self._login)
        self._check_database()
        seeds = [ClusterNode(*host) for host in dict.fromkeys([*self.hosts, *self._members])]
        cluster = redis.RedisCluster(startup_nodes=seeds, **self._login, **self._announced_nodes(redis.SSLConnection))
        self._members = [(node.host, node.port) for node in cluster.get_nodes()]
        return cluster

    def _announced_nodes(self, base: type) -> dict[str, Any]:
        """Return the options for connecting to the nodes that a cluster or a sentinel names."""
        if not self._tls:
            return {}
        return {"connection_class": _announced_node_class(base, tuple(host for host, _ in self.hosts))}


@functools.cache
def _announced_node_class(base: type, url_hosts: tuple[str, ...]) -> type:
    return type("AnnouncedNode", (_AnnouncedNode, base), {"url_hosts": url_hosts})


class _AnnouncedNode(redis.SSLConnection):
    """TLS to a node whose certificate names either the node or a host of the URL.

    Managed clusters announce their nodes by IP address, and give all of them the certificate of the cluster's name.
    """

    url_hosts: tuple[str, ...]

    def _connect(self) -> Any:
        address = self.host
        first = address if any(map(str.isalpha, address)) else self.url_hosts[0]  # the likelier
        mismatches = []
        for name in dict.fromkeys([first, address, *self.url_hosts]):
            plain = redis.Connection._connect(self)
            self.host = name  # which the library verifies
            try:
                return redis.SSLConnection._wrap_socket_with_ssl(self, plain)
            except ssl.SSLCertVerificationError as error:
                mismatches.append(error)
            finally:
                self.host = address
                plain.close()  # a socket that was wrapped no longer has the descriptor
        raise mismatches[0]


def _is_in_cluster(server: Any) -> bool:
    with contextlib.suppress(redis.ResponseError):  # an ACL counts INFO as @dangerous
        return bool(server.info("cluster").get("cluster_enabled"))
    with contextlib.suppress(redis.ResponseError):  # no ACL refuses HELLO, but a proxy may not know it
        reply = server.execute_command("HELLO", 2)
        return bool(dict(zip(reply[::2], reply[1::2], strict=True)).get(b"mode") == b"cluster")
    return False
