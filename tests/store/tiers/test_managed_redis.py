"""Redis as clouds run it: a TLS cluster that announces addresses, and users who may not run dangerous commands."""

import contextlib

import pytest

import kvloom

import services
from services import QUOTED_PASSWORD, backend_of
from support import CHUNK, Engine, hit, prompt, wait_until

LONG = prompt(12 * CHUNK)


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    """Yield a TLS cluster. Its certificate is for `localhost`, and its nodes announce themselves as 127.0.0.1."""
    folder = tmp_path_factory.mktemp("managed")
    with contextlib.ExitStack() as stack:
        yield services.Cluster(stack, folder, tls=services.write_certificates(folder / "tls", "localhost"))


def by_name(url):
    return url.replace("@127.0.0.1", "@localhost")


def as_limited_user(url, servers):
    for server in servers:
        server.call("ACL", "SETUSER", "limited", "on", ">secret", "~*", "+@all", "-@dangerous")
    return url.replace(f":{QUOTED_PASSWORD}@", "limited:secret@")


def fill(cache):
    Engine().store(cache, LONG, tiers=["remote"])
    return cache.flush()


def test_a_tls_cluster_that_announces_addresses_is_verified_by_the_name_in_its_url(managed, open_cache, engine):
    cache = open_cache(remote=by_name(managed.fresh_url()))
    assert fill(cache)
    assert engine.load(cache, LONG) == 12 * CHUNK
    assert cache.stats()["healthy"]


@pytest.mark.parametrize("scheme", ["rediss", "rediss+cluster"])
def test_a_certificate_for_neither_the_url_nor_the_node_is_refused(scheme, managed, open_cache):
    cache = open_cache(remote=managed.fresh_url().replace("rediss", scheme))
    wait_until(lambda: "mismatch" in cache.stats()["trouble"].get("remote", ""))


def test_a_tls_master_that_a_sentinel_names_by_address_is_verified_likewise(cleanup, tmp_path, open_cache, engine):
    tls = services.write_certificates(tmp_path / "tls", "localhost")
    master = services.Valkey(cleanup, tmp_path, tls=tls)
    lines = [f"sentinel monitor main 127.0.0.1 {master.port} 1", f'sentinel auth-pass main "{services.PASSWORD}"']
    sentinel = services.Valkey(cleanup, tmp_path, "--sentinel", config=lines, tls=tls)
    url = by_name(sentinel.url).replace("rediss", "rediss+sentinel").replace("?", "/main?")
    cache = open_cache(remote=f"{url}&sentinel_password={QUOTED_PASSWORD}")
    assert fill(cache)
    assert engine.load(cache, LONG) == 12 * CHUNK


def test_a_node_that_announces_an_address_where_nothing_listens_is_named(managed, open_cache, cleanup):
    port = services.free_port()
    for server in managed.servers:
        server.call("CONFIG", "SET", "cluster-announce-tls-port", port)
        cleanup.callback(server.call, "CONFIG", "SET", "cluster-announce-tls-port", 0)
    cache = open_cache(remote=by_name(managed.fresh_url()))
    wait_until(lambda: f"127.0.0.1:{port}" in cache.stats()["trouble"].get("remote", ""))
    assert "announce" in cache.stats()["trouble"]["remote"]


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_a_user_without_dangerous_commands_has_a_tier_and_a_fleet(kind, service, open_cache, engine):
    server = service(kind)
    url = as_limited_user(server.fresh_url(), getattr(server, "servers", [server]))
    cache = open_cache(remote=url, ttl=600)
    assert fill(cache)
    assert engine.load(cache, LONG) == 12 * CHUNK
    cleared = kvloom.Admin(cache.address).clear(all=True)
    assert (cleared["cleared"]["remote"]["entries"], cleared["failed"]) == (12, {})

    fleet = {"fleet": as_limited_user(server.fresh_url(), []), "fleet_token": services.TOKEN}
    storing_node = open_cache(**fleet)
    loading_node = open_cache(**fleet)
    engine.store(storing_node, LONG)
    wait_until(lambda: hit(loading_node, LONG) == 12 * CHUNK)
    assert all(node.stats()["healthy"] for node in (cache, storing_node, loading_node))


def test_a_database_is_refused_on_a_cluster_and_used_on_one_server(service, own_redis, open_cache):
    for url in ("redis+cluster://127.0.0.1:1/3", "redis://127.0.0.1:1,127.0.0.1:2/3"):
        with pytest.raises(ValueError, match="only database 0"):
            backend_of(url)
    cache = open_cache(remote=service("cluster").fresh_url().replace("?", "/3?"))
    assert not fill(cache)
    wait_until(lambda: "only database 0" in cache.stats()["trouble"].get("remote", ""))
    assert fill(open_cache(remote=own_redis.url.replace("?", "/3?")))
    assert list(own_redis.call("INFO", "keyspace")) == ["db3"]
