"""Converts LMCache's storage backends to the URLs of kvloom's tiers, and checks that no protection is lost.

LMCache names a backend by a `remote_url` with keys in `extra_config`, or by the JSON object of an `--l2-adapter`.
In kvloom, one URL says it all.

Invariant: no error or note from here quotes a value, as any value may be a credential.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote, urlencode

from kvloom.config.lmcache import values
from kvloom.config.lmcache.rules import LMCacheOption, Support, WithNote, errors_naming
from kvloom.config.lmcache.tables import EXTRA_PREFIX, L2_ADAPTER_KEYS, L2_ADAPTER_TYPES, URL_SCHEMES
from kvloom.core.parsing import did_you_mean, parse_bool, parse_choice, parse_ttl
from kvloom.core.urls import BUILT_IN_SCHEMES, REDIS_SCHEMES, Url

# LMCache's schemes for Redis, and kvloom's for the same thing.
_REDIS_SCHEME_NAMES = {"resp": "redis", "redis-cluster": "redis+cluster", "redis-sentinel": "redis+sentinel"}
_LMCACHE_ONLY_SCHEMES = (*_REDIS_SCHEME_NAMES, "fs", "azure")
_BACKEND_NAMES = {"disk": "LocalDiskBackend", "remote": "RemoteBackend"}  # as `store_location` spells our tiers
_AMAZON_HOST = re.compile(
    r"(?P<bucket>.+?)\.s3(?:express-[\w-]+)?(?:[.-](?P<region>[a-z]{2}(?:-[a-z]+)+-\d))?\.amazonaws\.com"
)
_USERNAME_OPTIONS = ("valkey_username", "username", "LMCACHE_RESP_USERNAME")
_PASSWORD_OPTIONS = ("valkey_password", "password", "LMCACHE_RESP_PASSWORD")


class GetOption(Protocol):
    """Returns the value of one of several alternative options of a backend, or None if none is given.

    A name in uppercase is an environment variable. Any other is a key of `extra_config` or of an `--l2-adapter`.
    """

    def __call__(self, *names: str) -> object: ...


def table_name(name: str) -> str:
    """Return the name in the tables of a backend's variable, or of its key in `extra_config`."""
    return name if name.isupper() else EXTRA_PREFIX + name


# URLs


def convert_scheme(url: str) -> str:
    """Convert a URL in kvloom's own 'remote' if only LMCache has its scheme. Return any other URL as it is."""
    scheme = url.partition("://")[0].lower()
    if scheme not in _LMCACHE_ONLY_SCHEMES or _is_plugin_scheme(scheme):
        return url
    return _format_url(_convert_url(Url.parse(url), lambda *names: None))


def convert_remote_url(value: object, get_option: GetOption) -> str | WithNote:
    """Return kvloom's URL for LMCache's `remote_url` and the options that go with it."""
    text = str(value).strip()
    scheme = text.partition("://")[0]
    url = Url.parse(text.replace(f",{scheme}://", ","))  # LMCache lets each of several hosts repeat the scheme

    rule = URL_SCHEMES.get(url.scheme)
    if rule is None or rule.support == Support.REFUSED:
        if _is_kvloom_only_scheme(url.scheme):
            return text
        if rule is None:
            raise ValueError(f"{url.scheme}:// is unknown; {did_you_mean(url.scheme, URL_SCHEMES)}")
        raise ValueError(f"{url.scheme}:// is unsupported: {rule.text}")
    if rule.support != Support.PART:
        return WithNote(None, f"is {rule.support}: {rule.text}")

    converted = _format_url(_convert_url(url, get_option))
    if url.scheme == "fs" and "," in url.path:
        return WithNote(converted, "has several directories, and only the first is used")
    return converted


def _is_kvloom_only_scheme(scheme: str) -> bool:
    return scheme in BUILT_IN_SCHEMES or _is_plugin_scheme(scheme)


def _is_plugin_scheme(scheme: str) -> bool:
    return bool(metadata.entry_points(group="kvloom.tiers", name=scheme))


def _convert_url(url: Url, get_option: GetOption) -> Url:
    if url.scheme == "fs":
        first_directory = url.path.split(",")[0]
        return dataclasses.replace(url, scheme="file", place="", path=first_directory)  # its host is a placeholder
    if url.scheme == "azure":
        return _convert_azure_url(url, get_option)
    if url.scheme == "s3":
        return _convert_s3_url(url, get_option)
    return _convert_redis_url(url, get_option)


def _convert_azure_url(url: Url, get_option: GetOption) -> Url:
    account_url = str(get_option("azure_account_url") or "").strip()
    return _with_defaults(
        dataclasses.replace(url, scheme="az"),
        endpoint=account_url,
        account_name=values.strip_scheme(account_url).partition(".")[0],
        account_key=get_option("azure_account_key"),
        sas_key=get_option("azure_sas_token"),
    )


def _convert_s3_url(url: Url, get_option: GetOption) -> Url:
    """Split the host name, by which LMCache names a bucket, into the bucket and its region or endpoint."""
    region = get_option("s3_region")
    protocol = "http" if _is_on(get_option, "disable_tls") else "https"
    is_express = _is_on(get_option, "s3_enable_s3express")

    amazon_host = _AMAZON_HOST.fullmatch(url.place)
    if amazon_host:
        url = dataclasses.replace(url, place=amazon_host["bucket"])
        region = region or amazon_host["region"]
    elif re.search("[.:]", url.place) and "endpoint" not in url.options:
        url = _with_defaults(url, endpoint=f"{protocol}://{url.place}", virtual_hosted_style_request=True)
        url = dataclasses.replace(url, place=re.split("[.:]", url.place)[0])

    if not url.username and (key_id := get_option("aws_access_key_id")):
        secret = get_option("aws_secret_access_key") or ""
        url = dataclasses.replace(url, username=str(key_id), password=str(secret))
    return _with_defaults(url, region=region, s3_express=is_express)


def _convert_redis_url(url: Url, get_option: GetOption) -> Url:
    """Fold TLS, the cluster mode, the database, the login and the expiry into the URL. What it says already wins."""
    protocol, _, mode = _REDIS_SCHEME_NAMES.get(url.scheme, url.scheme).partition("+")
    valkey_mode = parse_choice(get_option("valkey_mode") or "standalone", "standalone", "cluster")
    if valkey_mode == "cluster" or _is_on(get_option, "cluster_mode"):
        mode = "cluster"
    if _is_on(get_option, "tls_enable") and protocol != "rediss":
        protocol += "s"
    scheme = f"{protocol}+{mode}" if mode else protocol

    path = url.path.rstrip("/")
    if not path and mode == "sentinel":
        path = "/" + os.environ.get("REDIS_SERVICE_NAME", "redismaster")
    elif not path and mode != "cluster":
        database = get_option("valkey_database", "database_id")
        path = f"/{database}" if database else ""

    username = str(url.username or get_option(*_USERNAME_OPTIONS) or "")
    password = str(url.password or get_option(*_PASSWORD_OPTIONS) or "")

    ttl = None
    ttl_switch = get_option("valkey_enable_ttl")
    if ttl_switch is None or parse_bool(ttl_switch):
        ttl = get_option("valkey_ttl_sec", "ttl_seconds")

    url = dataclasses.replace(url, scheme=scheme, path=path, username=username, password=password)
    return _with_defaults(url, ttl=ttl, prefix=get_option("key_prefix"), timeout=get_option("request_timeout"))


def _is_on(get_option: GetOption, name: str) -> bool:
    try:
        return parse_bool(get_option(name) or False)
    except ValueError as error:
        raise ValueError(f"{error} for {name!r}") from None


def _with_defaults(url: Url, **defaults: object) -> Url:
    """Return the URL with these query options, except for those that it has already and those that are empty or off."""
    options = {name: "true" if value is True else str(value).strip() for name, value in defaults.items() if value}
    return dataclasses.replace(url, options={**options, **url.options})


def _format_url(url: Url) -> str:
    """Return the whole URL, with the credentials that `str(url)` leaves out."""
    login = quote(url.username, safe="")
    if url.password:
        login += ":" + quote(url.password, safe="")
    if login:
        login += "@"
    text = f"{url.scheme}://{login}{url.place}{quote(url.path)}"
    if url.options:
        text += "?" + urlencode(url.options, safe=":/", quote_via=quote)
    return text


# --l2-adapter


class L2Tier(NamedTuple):
    """The tier that an `--l2-adapter` describes."""

    url: str
    private_directory: str | None  # set if no other node shares it, so that it can be the disk tier
    size: int  # in bytes, or 0 for no limit
    notes: list[str]


class _L2Spec:
    """The JSON object of one `--l2-adapter`. Reading a key removes it from `unread`."""

    def __init__(self, value: object, get_variable: GetOption) -> None:
        self.unread = {key: item for key, item in values.parse_mapping(value).items() if not values.is_unset(item)}
        self.type = parse_choice(self.unread.pop("type", ""), *L2_ADAPTER_TYPES)
        self._get_variable = get_variable

    def get(self, *names: str) -> object:
        """Return the value of the first of these keys, or else of a variable among the names. See `GetOption`."""
        for name in names:
            if name in self.unread:
                return self.unread.pop(name)
        return self._get_variable(*(name for name in names if name.isupper()))

    def require(self, name: str) -> object:
        """Return the value of a key that this type must have."""
        if name not in self.unread:
            raise ValueError(f"the type {self.type} needs {name!r}")
        return self.unread.pop(name)

    def require_text(self, name: str) -> str:
        """Return the value of a key that this type must have, as text."""
        return str(self.require(name)).strip()


def convert_l2_adapter(value: object, get_variable: GetOption) -> L2Tier:
    """Return the tier for one `--l2-adapter`. `get_variable` gives the credentials that the environment has for it."""
    spec = _L2Spec(value, get_variable)
    _refuse_unsupported(spec)
    size = values.parse_gb(spec.get("max_capacity_gb") or 0)
    private_directory = None
    notes = []

    if spec.type in ("fs", "fs_native"):
        path = os.path.abspath(os.path.expanduser(spec.require_text("base_path")))
        url = dataclasses.replace(Url.parse("file://"), path=path)
        if not _is_on(spec.get, "shared"):
            private_directory = path
    elif spec.type == "s3":
        host = values.strip_scheme(spec.require("s3_endpoint"))
        url = _convert_s3_url(Url.parse(f"s3://{host}"), spec.get)
    else:
        url = _convert_redis_url(Url.parse(f"redis://{_redis_hosts(spec)}"), spec.get)
        if size:
            notes.append("has 'max_capacity_gb', which is unsupported for Redis: set the server's maxmemory")
            size = 0

    notes += _notes_on_unread_keys(spec)
    return L2Tier(_format_url(_with_defaults(url, size=size)), private_directory, size, notes)


def _refuse_unsupported(spec: _L2Spec) -> None:
    """Raise ValueError for a type that kvloom lacks, an unknown key, encryption, or records that must not persist."""
    type_rule = L2_ADAPTER_TYPES[spec.type]
    if type_rule.support == Support.REFUSED:
        raise ValueError(f"the type {spec.type} is unsupported: {type_rule.text}")
    for name in spec.unread:
        if name not in L2_ADAPTER_KEYS:
            raise ValueError(f"unknown key {name[:100]!r}; {did_you_mean(name, L2_ADAPTER_KEYS)}")
    values.check_serde(spec.unread.get("serde"))
    if not parse_bool(spec.unread.get("persist_enabled", True)):
        raise ValueError("'persist_enabled' is false, but records outlive the daemon; set 'ttl', or use no such tier")


def _redis_hosts(spec: _L2Spec) -> str:
    if spec.type == "valkey":
        return ",".join(values.parse_list(spec.require("startup_nodes")))
    host = spec.require_text("host")
    port = values.parse_port(spec.require("port"))
    return f"{host}:{port}"


def _notes_on_unread_keys(spec: _L2Spec) -> list[str]:
    """Return a note for each key that did not reach the URL. Raise ValueError if a protective one did not."""
    notes = []
    for name, value in spec.unread.items():
        rule = L2_ADAPTER_KEYS[name]
        if rule.is_protective and not values.is_off(value):
            raise ValueError(f"{name!r} would not apply to this store of the type {spec.type}; remove it")
        if rule.support == Support.PART:
            notes.append(f"has {name!r}, which is not used with the type {spec.type}")
        else:
            notes.append(f"has {name!r}, which is {rule.support}: {rule.text}")
    return notes


# The check of the tiers in effect


class _Protection(NamedTuple):
    """Something that LMCache's options can ask of a tier, such as TLS."""

    option_names: tuple[str, ...]  # as for `GetOption`
    is_met: Callable[[object], bool]  # takes the option's value, and returns whether the URL does as it asks
    remedy: str


def check_protection(options: Mapping[str, LMCacheOption], settings: Mapping[str, Any]) -> None:
    """Raise ValueError if a tier in `settings` lacks the TLS, credentials, expiry or database that an option asks for.

    An option can fail to reach a tier in several ways: another name overrides it, or it belongs to the other way of
    naming a backend. So this checks the final settings, whatever led to them.
    """
    for text in (settings.get("remote") or "").split():
        url = Url.parse(text)
        for protection in _list_protections(url, options):
            _require(protection, url, options)

    store_location = options.get("store_location")
    if not store_location:
        return
    for tier, backend in _BACKEND_NAMES.items():
        if settings.get(tier) and backend.lower() not in str(store_location.value).lower():
            raise ValueError(f"{store_location} keeps KV out of {tier!r}, but kvloom writes to every tier; remove one")


def _require(protection: _Protection, url: Url, options: Mapping[str, LMCacheOption]) -> None:
    """Raise ValueError if an option asks for the protection, and the URL does not give it."""
    for name in protection.option_names:
        option = options.get(table_name(name))
        if not option:
            continue
        with errors_naming(option):
            is_met = protection.is_met(option.value)
        if not is_met:
            raise ValueError(f"{option} would not apply to {url}; {protection.remedy}, or remove that name")


def _list_protections(url: Url, options: Mapping[str, LMCacheOption]) -> list[_Protection]:
    """Return all that options can ask of this kind of tier."""
    if url.scheme in REDIS_SCHEMES:
        return _list_redis_protections(url, options)
    if url.scheme == "s3":
        key_options = ("aws_access_key_id", "aws_secret_access_key")
    elif url.scheme == "az":
        key_options = ("azure_account_key", "azure_sas_token")
    else:
        return []
    has_key = bool(url.password) or any("key" in name or "token" in name for name in url.options)
    return [_Protection(key_options, lambda _: has_key, "write the whole key in the URL")]


def _list_redis_protections(url: Url, options: Mapping[str, LMCacheOption]) -> list[_Protection]:
    protocol, _, mode = url.scheme.partition("+")
    has_tls = protocol in ("rediss", "valkeys")
    has_database = mode != "cluster" and url.path.rpartition("/")[2].isdecimal()
    url_ttl = url.option("ttl", parse_ttl)
    ttl_switch = options.get(table_name("valkey_enable_ttl"))
    is_ttl_off = ttl_switch is not None and values.is_off(ttl_switch.value)

    def expires_within(asked_ttl: object) -> bool:
        if is_ttl_off or values.is_off(asked_ttl):
            return True
        return url_ttl is not None and url_ttl <= parse_ttl(asked_ttl)

    write_login = "write USER:PASSWORD@ in the URL"
    write_database = "end the URL with the database's number, which a cluster does not have"
    return [
        _Protection(("tls_enable",), lambda value: has_tls or not parse_bool(value), "write rediss:// for TLS"),
        _Protection(_PASSWORD_OPTIONS, lambda _: bool(url.password), write_login),
        _Protection(_USERNAME_OPTIONS, lambda _: bool(url.username), write_login),
        _Protection(("valkey_ttl_sec",), expires_within, "give the URL that ttl"),
        _Protection(("valkey_database",), lambda value: has_database or values.is_off(value), write_database),
    ]
