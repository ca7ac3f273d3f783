"""A connection to Redis or Valkey, be it one server, a cluster or a Sentinel's master."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.retry import Retry

from kvloom.urls import REDIS_SCHEMES, Url

_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
OPTIONS = ("prefix", "sentinel_password", *_TLS_FILES)


def is_cluster(client: object) -> bool:
    return isinstance(client, redis.RedisCluster)


class Valkey:
    """It connects at the first call, and again after any failure. That is also how it follows a failover."""

    def __init__(self, url: Url) -> None:
        if url.scheme not in REDIS_SCHEMES:
            raise ValueError(f"{url} is not a redis:// or valkey:// URL")
        base, _, mode = url.scheme.partition("+")
        self.url, self._sentinel, tls = url, mode == "sentinel", base in ("rediss", "valkeys")
        self.prefix = url.options.get("prefix", "kvloom")
        self.hosts = url.hosts(26379 if self._sentinel else 6379)
        path = url.path.strip("/")
        self._master, _, database = path.partition("/") if self._sentinel else ("", "", path)
        if (self._sentinel and not self._master) or not (database or "0").isdecimal():
            raise ValueError(f"end {url} with {'/MASTER, or /MASTER/DATABASE' if self._sentinel else '/DATABASE'}")
        self._database, self._clustered = int(database or 0), mode == "cluster"
        files = {name: url.options[name] for name in _TLS_FILES if name in url.options}
        if files and not tls:
            raise ValueError(f"{url} has TLS options, so its scheme must start with {base}s")
        for name in (name for name, file in files.items() if not os.access(file, os.R_OK)):
            raise ValueError(f"cannot read {files[name]}, the {name!r} of {url}")
        self._link: dict[str, Any] = {"socket_timeout": url.timeout, "socket_connect_timeout": url.timeout}
        self._link |= {"protocol": 2, "retry": Retry(NoBackoff(), 0), **({"ssl": True, **files} if tls else {})}
        # As in redis-cli, a name alone is a password.
        user, password = (url.username, url.password) if url.password else ("", url.username)
        self._login: dict[str, Any] = self._link | {"username": user or None, "password": password or None}
        self._client: Any = None
        self._members: list[tuple[str, int]] = []  # of a cluster, as last seen
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        with self._lock:
            client = self._client = self._client or self._connect()
        try:
            yield client
        except (redis.RedisError, redis.RedisClusterException) as error:
            if type(error) not in (redis.ResponseError, redis.OutOfMemoryError, redis.exceptions.NoPermissionError):
                self._drop(client)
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

    def _connect(self) -> Any:
        if self._sentinel:
            asking = self._link | {"password": self.url.options.get("sentinel_password")}
            sentinel = redis.Sentinel(self.hosts, sentinel_kwargs=asking, db=self._database, **self._login)
            return sentinel.master_for(self._master)
        if not self._clustered and len(self.hosts) == 1:
            single: Any = redis.Redis(*self.hosts[0], self._database, **self._login)
            try:
                self._clustered = bool(single.info("cluster").get("cluster_enabled"))
            except redis.ResponseError:  # this user may not ask
                return single
            if not self._clustered:
                return single
            single.close()
        seeds = [ClusterNode(*host) for host in dict.fromkeys([*self.hosts, *self._members])]
        cluster = redis.RedisCluster(startup_nodes=seeds, **self._login)
        self._members = [(node.host, node.port) for node in cluster.get_nodes()]
        return cluster
