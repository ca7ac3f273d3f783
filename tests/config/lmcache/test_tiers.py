"""LMCache's remote URLs and `--l2-adapter` objects."""

import json

import pytest

from kvloom.config import load_settings, resolve_settings
from kvloom.config.lmcache.sources import option_from_flag
from kvloom.core.urls import Url

import services
from support import CHUNK, prompt

EXPRESS_BUCKET = "kv--use1-az4--x-s3"


def resolve_l2_adapters(*specs):
    """Return the settings and the notes for one `--l2-adapter` flag for each spec."""
    flag = option_from_flag("--l2-adapter", [json.dumps(spec) for spec in specs])
    return resolve_settings({}, lmcache_flags=[flag])


@pytest.mark.parametrize(
    ("lmcache_url", "extra", "kvloom_url"),
    [
        ("rediss://u:p%40@a:1/2", {}, "rediss://u:p%40@a:1/2"),
        ("resp://a:1", {"username": "u", "password": "p@/"}, "redis://u:p%40%2F@a:1"),
        ("redis-cluster://a:1,redis-cluster://b:2", {}, "redis+cluster://a:1,b:2"),
        ("redis-sentinel://a:1,b:2", {}, "redis+sentinel://a:1,b:2/redismaster"),
        ("valkey://a:1", {"valkey_mode": "cluster", "tls_enable": "True"}, "valkeys+cluster://a:1"),
        ("valkey://a", {"valkey_database": 3, "valkey_enable_ttl": 1, "valkey_ttl_sec": 60}, "valkey://a/3?ttl=60"),
        ("fs://host:0/kv/a,/kv/b", {}, "file:///kv/a"),
        ("s3://my.kv.s3.us-east-1.amazonaws.com", {}, "s3://my.kv?region=us-east-1"),
        (
            f"s3://{EXPRESS_BUCKET}.s3express-use1-az4.us-east-1.amazonaws.com",
            {"s3_enable_s3express": True, "aws_access_key_id": "k", "aws_secret_access_key": "s"},
            f"s3://k:s@{EXPRESS_BUCKET}?region=us-east-1&s3_express=true",
        ),
        (
            "s3://kv.store.internal:9000",
            {"disable_tls": True},
            "s3://kv?endpoint=http://kv.store.internal:9000&virtual_hosted_style_request=true",
        ),
        ("azure://kv", {"azure_account_url": "https://me.blob"}, "az://kv?endpoint=https://me.blob&account_name=me"),
        ("blackhole://a:0", {}, None),
    ],
)
def test_a_remote_url_and_its_extra_config_become_one_of_our_urls(lmcache_url, extra, kvloom_url):
    assert load_settings({"lmcache.remote_url": lmcache_url, "lmcache.extra_config": extra}).remote == kvloom_url


def test_our_own_setting_takes_lmcaches_schemes_too():
    assert load_settings({"remote": "fs:///kv resp://a:1 s3://a.b"}).remote == "file:///kv redis://a:1 s3://a.b"


@pytest.mark.parametrize(
    ("url", "cause"), [("lm://a:1", "unsupported: share a `kvloom server`"), ("rdis://a", "did you mean 'redis'")]
)
def test_a_store_that_kvloom_lacks_is_refused_with_the_alternative(url, cause):
    with pytest.raises(ValueError, match=cause):
        load_settings({"lmcache.remote_url": url})


def test_the_first_directory_is_the_disk_and_other_adapters_are_remote_tiers_in_order():
    settings, notes = resolve_l2_adapters(
        {"type": "fs", "base_path": "/nfs", "shared": True},
        {"type": "fs_native", "base_path": "/kv", "max_capacity_gb": 2, "num_workers": 4},
        {"type": "valkey", "startup_nodes": "a:1,b:2", "cluster_mode": True, "key_prefix": "x", "max_capacity_gb": 1},
        {"type": "s3", "s3_endpoint": "s3://kv", "s3_region": "r", "max_capacity_gb": 1},
    )
    assert (settings.disk, settings.disk_size) == ("/kv", 2 << 30)
    assert settings.remote == "file:///nfs redis+cluster://a:1,b:2?prefix=x s3://kv?size=1073741824&region=r"
    assert "'num_workers', which is not needed" in notes[0]
    assert "maxmemory" in notes[1]


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        ({"type": "fs"}, "needs 'base_path'"),
        ({"type": "fs", "base_pth": "/a"}, "did you mean 'base_path'"),
        ({"type": "valky"}, "did you mean 'valkey'"),
        ({"type": "mooncake_store"}, "unsupported: use Redis"),
        ({"type": "fs", "base_path": "/a", "serde": {"type": "aesgcm", "key": "s3cr3t"}}, "does not encrypt"),
        ({"type": "resp", "host": "a", "port": "x", "password": "s3cr3t"}, "write a port"),
        ([], "JSON object"),
    ],
)
def test_a_bad_adapter_is_refused_with_its_cause_and_no_credential(adapter, cause):
    with pytest.raises(ValueError, match=cause) as error:
        resolve_l2_adapters(adapter)
    assert "s3cr3t" not in str(error.value)


def start_valkey(stack, folder):
    """Start a Valkey server, and return LMCache's `remote_url` and `extra_config` for it."""
    return f"resp://127.0.0.1:{services.Valkey(stack, folder).port}", {"password": services.PASSWORD}


def start_s3(stack, folder):
    """Start an S3 server, and return LMCache's `remote_url` and `extra_config` for it."""
    url = Url.parse(services.S3(stack, folder).fresh_url())
    keys = {"aws_access_key_id": url.username, "aws_secret_access_key": url.password}
    # This server has no host names for buckets, and takes the bucket from the start of the path.
    return url.options["endpoint"].replace("http", "s3") + "/kvloom", keys | {"s3_region": "r", "disable_tls": True}


@pytest.mark.parametrize("start_store", [start_valkey, start_s3])
def test_what_one_cache_writes_to_a_real_store_under_lmcaches_names_another_loads(
    start_store, cleanup, tmp_path, open_cache, engine
):
    remote_url, extra_config = start_store(cleanup, tmp_path)
    keys = {"lmcache.remote_url": remote_url, "lmcache.extra_config": extra_config}
    writer = open_cache(**keys)
    engine.store(writer, prompt(2 * CHUNK))
    assert writer.flush()
    assert engine.load(open_cache(**keys), prompt(2 * CHUNK)) == 2 * CHUNK
