"""Checks that the tiers in effect have the protection that LMCache's names ask for.

A name can fail to reach a tier in several ways: another name wins, or it belongs to another way of naming a store. So
the result is checked, whatever led to it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kvloom.config.lmcache import convert
from kvloom.config.lmcache.combined import blaming
from kvloom.config.lmcache.keys import EXTRA
from kvloom.config.lmcache.rules import Given
from kvloom.core.parsing import parse_lifetime, parse_switch
from kvloom.core.urls import REDIS_SCHEMES, Url

_BACKENDS = {"disk": "LocalDiskBackend", "remote": "RemoteBackend"}  # LMCache's names for our tiers


def check_protection(given: Mapping[str, Given], settings: Mapping[str, Any]) -> None:
    """Raise ValueError if a tier in `settings` lacks the TLS, credentials, expiry or database that `given` asks for."""
    for url in map(Url.parse, (settings.get("remote") or "").split()):
        for source, remedy in _unmet(given, url):
            raise ValueError(f"{source} would not apply to {url}; {remedy}, or remove that name")
    if location := given.get("store_location"):
        for tier, backend in _BACKENDS.items():
            if settings.get(tier) and backend.lower() not in str(location.value).lower():
                raise ValueError(f"{location} keeps KV out of {tier!r}, but kvloom writes to every tier; remove one")


def _unmet(given: Mapping[str, Given], url: Url) -> Iterator[tuple[Given, str]]:
    """Yield each name that the URL does not follow, with what would make it."""

    def unless(holds: Callable[[Any], object], names: str, remedy: str) -> Iterator[tuple[Given, str]]:
        for name in names.split():
            if source := given.get(name if name.isupper() else EXTRA + name):
                with blaming(source):
                    met = holds(source.value)
                if not met:
                    yield source, remedy

    if url.scheme in REDIS_SCHEMES:
        base, _, mode = url.scheme.partition("+")
        has_tls = base in ("rediss", "valkeys")
        has_database = mode != "cluster" and url.path.rpartition("/")[2].isdecimal()
        switch = given.get(f"{EXTRA}valkey_enable_ttl")
        ttl = url.option("ttl", parse_lifetime)

        def expires_within(value: object) -> bool:
            if convert.is_off(value) or (switch and convert.is_off(switch.value)):
                return True
            return ttl is not None and ttl <= parse_lifetime(value)

        login = "write USER:PASSWORD@ in the URL"
        yield from unless(lambda value: has_tls or not parse_switch(value), "tls_enable", "write rediss:// for TLS")
        yield from unless(lambda _: url.password, "valkey_password password LMCACHE_RESP_PASSWORD", login)
        yield from unless(lambda _: url.username, "valkey_username username LMCACHE_RESP_USERNAME", login)
        yield from unless(expires_within, "valkey_ttl_sec", "give the URL that ttl")
        yield from unless(
            lambda value: has_database or convert.is_off(value),
            "valkey_database",
            "end the URL with the database's number, which a cluster does not have",
        )
    elif url.scheme in ("s3", "az"):
        has_key = url.password or any("key" in option or "token" in option for option in url.options)
        names = "aws_access_key_id aws_secret_access_key" if url.scheme == "s3" else "azure_account_key azure_sas_token"
        yield from unless(lambda _: has_key, names, "write the whole key in the URL")
