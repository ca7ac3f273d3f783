"""LMCache's remote URLs and `--l2-adapter` objects, as kvloom's URLs.

Invariant: no error or note from here holds a value, as any may be a credential.
"""

import dataclasses
import os
import re
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple
from urllib.parse import quote, urlencode

from kvloom.config.lmcache import convert, keys
from kvloom.config.lmcache.rules import (
    PART,
    REFUSED,
    Noted,
    find,
    part,
    protective,
    refused,
    table,
    unneeded,
    unsupported,
)
from kvloom.core.parsing import did_you_mean, parse_choice, parse_switch
from kvloom.core.urls import Url

Option = Callable[..., object]  # the value of the first of these names that is given, or None

_NO_SUCH_STORE = refused("use Redis, Valkey, an object store, a shared directory or 'fleet'")
_REDIS = {"resp": "redis", "redis-cluster": "redis+cluster", "redis-sentinel": "redis+sentinel"}

SCHEMES = table(
    {
        "redis rediss valkey": part("remote", "the same URL"),
        "resp": part("remote", "redis://"),
        "redis-cluster": part("remote", "redis+cluster://"),
        "redis-sentinel": part("remote", "redis+sentinel://, with the master in REDIS_SERVICE_NAME"),
        "fs": part("remote", "file://, with the first path of several"),
        "s3": part("remote", "s3://BUCKET, with the region or endpoint from the host name"),
        "azure": part("remote", "az://"),
        "blackhole": unneeded("it stands for no store"),
        "unix": refused("reach Redis over TCP, as redis://127.0.0.1:6379"),
        "lm": refused("share a `kvloom server` on one machine, or use Redis, Valkey or 'fleet' between several"),
        "mooncakestore infinistore hf3fs eic sagemaker-hyperpod bigtable hfbucket audit mock": _NO_SUCH_STORE,
        "external plugin": refused("add the tier as a 'kvloom.tiers' entry point"),
    }
)

ADAPTERS = table(
    {
        "fs fs_native": part("disk", "if it is the first and not shared; else file:// in 'remote'"),
        "resp valkey": part("remote", "redis://"),
        "s3": SCHEMES["s3"],
        "nixl_store nixl_store_dynamic mooncake_store aerospike bigtable sagemaker-hyperpod hfbucket raw_block dax "
        "mock fault_inject": _NO_SUCH_STORE,
        "plugin native_plugin": SCHEMES["plugin"],
    }
)

ADAPTER_KEYS = table(
    {
        "type base_path shared host port startup_nodes cluster_mode request_timeout s3_endpoint s3_region "
        "s3_enable_s3express disable_tls": part("remote", "or 'disk'"),
        "database_id key_prefix tls_enable ttl_seconds username password aws_access_key_id "
        "aws_secret_access_key": protective(part("remote", "an error with a type that does not have it")),
        "max_capacity_gb": part("disk_size", "or a URL's size; for Redis, set the server's maxmemory"),
        "num_workers num_read_workers per_op_workers s3_num_io_threads": keys.THREADS,
        "relative_tmp_dir use_odirect read_ahead_size read_max_bytes_in_flight": keys.OWN_IO,
        "s3_prefer_http2 connection_timeout": keys.EXTRA_KEYS["extra_config.s3_prefer_http2"],
        "persist_enabled": unneeded("records always outlive the daemon, so false is an error"),
        "eviction": unneeded("a tier with a size drops its oldest records"),
        "serde": unsupported("records stay plain unless you set 'codec'; aesgcm is refused, as none is encrypted"),
    }
)


class Adapter(NamedTuple):
    url: str
    directory: str | None  # if it could be the disk tier
    size: int
    notes: list[str]


def respelled(text: str) -> str:
    """For 'remote': a URL whose scheme only LMCache has is translated, and any other is left alone."""
    scheme = text.partition("://")[0].lower()
    only_theirs = scheme in (*_REDIS, "fs", "azure") and not _is_plugin(scheme)
    return _text(_translate(Url.parse(text), lambda *_: None)) if only_theirs else text


def remote_url(value: object, option: Option) -> object:
    text = str(value).strip()
    url = Url.parse(text.replace(f",{text.partition('://')[0]}://", ","))  # each host may repeat the scheme
    if not (rule := SCHEMES.get(url.scheme)) or rule.verdict == REFUSED:
        if url.scheme in ("gs", "az", "file") or url.scheme.startswith(("redis+", "valkey+")) or _is_plugin(url.scheme):
            return text
        why = f"is unsupported: {rule.text}" if rule else f"is unknown; {did_you_mean(url.scheme, SCHEMES)}"
        raise ValueError(f"{url.scheme}:// {why}")
    if rule.verdict != PART:
        return Noted(None, f"is {rule.verdict}: {rule.text}")
    if url.scheme == "fs" and "," in url.path:
        return Noted(_text(_translate(url, option)), "has several directories, and only the first is used")
    return _text(_translate(url, option))


def adapter(value: object, variable: Option) -> Adapter:
    """Translate one `--l2-adapter`. `variable` gives the credentials that the environment has for it."""
    fields = {name: item for name, item in convert.mapping(value).items() if not convert.is_unset(item)}
    kind = parse_choice(fields.pop("type", ""), *ADAPTERS)
    if ADAPTERS[kind].verdict == REFUSED:
        raise ValueError(f"the type {kind} is unsupported: {ADAPTERS[kind].text}")
    for name in (name for name in fields if name not in ADAPTER_KEYS):
        raise ValueError(f"unknown key {name[:100]!r}; {did_you_mean(name, ADAPTER_KEYS)}")
    convert.serde(fields.get("serde"))  # it refuses one that encrypts
    if not parse_switch(fields.get("persist_enabled", True)):
        raise ValueError("'persist_enabled' is false, but records outlive the daemon; set 'ttl', or use no such tier")

    def option(*names: str) -> object:
        own = next((fields.pop(name) for name in names if name in fields), None)
        return variable(*filter(str.isupper, names)) if own is None else own

    def needed(name: str) -> str:
        if name not in fields:
            raise ValueError(f"the type {kind} needs {name!r}")
        return ",".join(convert.items(option(name))) if name == "startup_nodes" else str(option(name)).strip()

    size, directory = convert.size(option("max_capacity_gb") or 0), None
    notes = []
    if kind in ("fs", "fs_native"):
        url = Url("file", "", os.path.abspath(os.path.expanduser(needed("base_path"))), "", "", {})
        directory = None if _is_on(option, "shared") else url.path
    elif kind == "s3":
        url = _s3(Url.parse(f"s3://{convert.endpoint(needed('s3_endpoint'))}"), option)
    else:
        place = needed("startup_nodes") if kind == "valkey" else f"{needed('host')}:{convert.port(needed('port'))}"
        url = _redis(Url.parse(f"redis://{place}"), option)
        notes += ["has 'max_capacity_gb', which is unsupported for Redis: set the server's maxmemory"] * bool(size)
        size = 0
    for name in fields:
        rule = find(name, ADAPTER_KEYS)
        assert rule, "unknown keys were refused"
        if rule.protects and not convert.is_off(fields[name]):
            raise ValueError(f"{name!r} would not apply to this store of the type {kind}; remove it")
        why = f"{rule.verdict}: {rule.text}" if rule.verdict != PART else f"not used with the type {kind}"
        notes.append(f"has {name!r}, which is {why}")
    return Adapter(_text(_with(url, size=size)), directory, size, notes)


def _translate(url: Url, option: Option) -> Url:
    if url.scheme == "fs":  # its host is a placeholder
        return dataclasses.replace(url, scheme="file", place="", path=url.path.split(",")[0])
    if url.scheme == "azure":
        account = str(option("azure_account_url") or "").strip()
        named = {"endpoint": account, "account_name": convert.endpoint(account).partition(".")[0]}
        keys = {"account_key": option("azure_account_key"), "sas_key": option("azure_sas_token")}
        return _with(dataclasses.replace(url, scheme="az"), **named, **keys)
    return _s3(url, option) if url.scheme == "s3" else _redis(url, option)


def _redis(url: Url, option: Option) -> Url:
    base, _, mode = _REDIS.get(url.scheme, url.scheme).partition("+")
    clustered = parse_choice(option("valkey_mode") or "standalone", "standalone", "cluster") == "cluster"
    if clustered or _is_on(option, "cluster_mode"):
        mode = "cluster"
    if _is_on(option, "tls_enable") and base != "rediss":
        base += "s"
    path = url.path.rstrip("/")
    if mode == "sentinel" and not path:
        path = f"/{os.environ.get('REDIS_SERVICE_NAME', 'redismaster')}"
    elif mode != "cluster" and not path and (database := option("valkey_database", "database_id")):
        path = f"/{database}"
    username = url.username or option("valkey_username", "username", "LMCACHE_RESP_USERNAME")
    password = url.password or option("valkey_password", "password", "LMCACHE_RESP_PASSWORD")
    expires = option("valkey_enable_ttl")
    ttl = option("valkey_ttl_sec", "ttl_seconds") if expires is None or parse_switch(expires) else None
    url = Url(f"{base}+{mode}".rstrip("+"), url.place, path, str(username or ""), str(password or ""), url.options)
    return _with(url, ttl=ttl, prefix=option("key_prefix"), timeout=option("request_timeout"))


def _s3(url: Url, option: Option) -> Url:
    """LMCache names a bucket by its host name."""
    region, plain = option("s3_region"), _is_on(option, "disable_tls")
    express = _is_on(option, "s3_enable_s3express")
    if amazon := re.fullmatch(
        r"(.+?)\.s3(?:express-[\w-]+)?(?:[.-]([a-z]{2}(?:-[a-z]+)+-\d))?\.amazonaws\.com", url.place
    ):
        url, region = dataclasses.replace(url, place=amazon[1]), region or amazon[2]
    elif re.search("[.:]", url.place) and "endpoint" not in url.options:
        url = _with(url, endpoint=f"http{'' if plain else 's'}://{url.place}", virtual_hosted_style_request=True)
        url = dataclasses.replace(url, place=re.split("[.:]", url.place)[0])
    if not url.username and (key := option("aws_access_key_id")):
        url = dataclasses.replace(url, username=str(key), password=str(option("aws_secret_access_key") or ""))
    return _with(url, region=region, s3_express=express)


def _is_on(option: Option, name: str) -> bool:
    try:
        return parse_switch(option(name) or False)
    except ValueError as error:
        raise ValueError(f"{error} for {name!r}") from None


def _with(url: Url, **options: object) -> Url:
    given = {name: "true" if value is True else str(value).strip() for name, value in options.items() if value}
    return dataclasses.replace(url, options={**given, **url.options})


def _text(url: Url) -> str:
    """With its credentials."""
    user = quote(url.username, safe="") + (f":{quote(url.password, safe='')}" if url.password else "")
    query = urlencode(url.options, safe=":/", quote_via=quote)
    return f"{url.scheme}://{user}{'@' * bool(user)}{url.place}{quote(url.path)}{'?' * bool(query)}{query}"


def _is_plugin(scheme: str) -> bool:
    return bool(metadata.entry_points(group="kvloom.tiers", name=scheme))
