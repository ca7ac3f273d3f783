"""Each setting: its name, its default and its parser."""

import dataclasses
import importlib.util
import ipaddress
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvloom.config.lmcache.stores import respelled
from kvloom.core.host import MAX_SOCKET_PATH
from kvloom.core.keys import LOSSLESS, LOSSY
from kvloom.core.parsing import (
    parse_choice,
    parse_count,
    parse_lifetime,
    parse_seconds,
    parse_share,
    parse_size,
    parse_switch,
)
from kvloom.core.prompt import MAX_CHUNK_SIZE
from kvloom.core.urls import HIDDEN, REDIS_SCHEMES, Url, parse_urls

DEFAULT_STAGING = 384 << 20  # four buffers, so that a GiB takes 11 batches
SELECTORS = ("question", "deviation", "first")
EVICTIONS = ("adaptive", "lru")


def parse_path(value: object) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path.strip() or "\0" in path or "://" in path:
        raise ValueError("write a path on this machine")
    return os.path.abspath(os.path.expanduser(path))


def _socket_path(value: object) -> str:
    if len(os.fsencode(path := parse_path(value))) > MAX_SOCKET_PATH:
        raise ValueError(f"a socket's path may have at most {MAX_SOCKET_PATH} bytes; choose a shorter one")
    return path


def _endpoint(value: object) -> str:
    name, _, port = str(value).strip().lower().rpartition(":")
    name = "127.0.0.1" if name in ("", "localhost") else name
    if not port.isdecimal() or len(port) > 20 or int(port) > 65_535:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8080")
    ipaddress.ip_address(name.strip("[]"))
    return f"{name}:{int(port)}"


def _http(value: object) -> str:
    return "off" if str(value).strip().lower() in ("off", "false", "no") else _endpoint(value)


def _advertised(value: object) -> str:
    found = re.fullmatch(r"([a-z0-9._-]{1,253}|\[[0-9a-f:.]+\])(?::(\d{1,5}))?", str(value).strip().lower())
    if not found or int(found[2] or 0) > 65_535:
        raise ValueError("write HOST or HOST:PORT")
    return f"{found[1]}:{int(found[2] or 0)}"


def _remote(value: object) -> str:
    return " ".join(map(respelled, parse_urls(value).split()))


def _directory(value: object) -> str:
    if " " in (url := parse_urls(value)) or Url.parse(url).scheme not in REDIS_SCHEMES:
        raise ValueError("write one URL of Redis or Valkey, such as redis://127.0.0.1:6379")
    return url


def _secret(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{16,1024}", value.strip()):
        raise ValueError("write 16 to 1024 ASCII characters with no blank, as from `openssl rand -hex 16`")
    return value.strip()


def _name(value: object) -> str:
    if not 0 < len(name := str(value).strip()) <= 256 or not name.isprintable():
        raise ValueError("write a name of 1 to 256 characters")
    return name


def _codec(value: object) -> str:
    codec = parse_choice(value, "none", LOSSLESS, *LOSSY)
    if codec != "none" and not importlib.util.find_spec("zstandard"):  # the lossy ones fall back on it
        raise ValueError("a codec needs the package zstandard; run `pip install 'kvloom[zstd]'`")
    return codec


def _separator(value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= 256:
        raise ValueError("write a text of 1 to 256 characters")
    return value


def _setting(
    default: object, parse: Callable[[object], object], about: str, daemon: bool = False, secret: bool = False
) -> Any:
    metadata = {"parse": parse, "about": about, "daemon": daemon, "secret": secret}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True, slots=True)
class Settings:
    address: str | None = _setting(None, _socket_path, "Socket of a running daemon to use.")
    memory: int | None = _setting(None, parse_size, "RAM for KV, in total for the daemon.", daemon=True)
    disk: str | None = _setting(None, parse_path, "Directory of the disk tier.", daemon=True)
    disk_size: int = _setting(32 << 30, parse_size, "Most that the directory's records may take.", daemon=True)
    eviction: str = _setting(EVICTIONS[0], lambda v: parse_choice(v, *EVICTIONS), "adaptive or lru.", daemon=True)
    listen: str | None = _setting(None, _socket_path, "Socket on which the daemon serves.", daemon=True)
    http: str | None = _setting(None, _http, "HOST:PORT for health and status, or off.", daemon=True)
    pin_timeout: float = _setting(300.0, parse_seconds, "Seconds until a forgotten pin ends.", daemon=True)
    chunk_size: int | None = _setting(None, lambda v: parse_count(v, MAX_CHUNK_SIZE), "Tokens in a chunk.")
    tail: bool = _setting(False, parse_switch, "Also cache a prompt's last, partial chunk.")
    save_generated: bool = _setting(True, parse_switch, "Also cache generated tokens, for a chat's next turn.")
    layerwise: bool = _setting(False, parse_switch, "In vLLM, copy a layer at a time, beside the forward pass.")
    timeout: float = _setting(5.0, parse_seconds, "Seconds that a call may wait before it is a miss.")
    threads: int | None = _setting(None, lambda v: parse_count(v, 256), "Threads that copy KV.")
    blend: bool = _setting(False, parse_switch, "Reuse text at any position. Answers may differ.")
    staging: int = _setting(DEFAULT_STAGING, parse_size, "GPU memory through which KV is copied.")
    transfer: str = _setting(
        "engine", lambda v: parse_choice(v, "engine", "server", "auto"), "Who copies KV: engine, server or auto."
    )
    blend_ratio: float = _setting(0.15, parse_share, "Share of the reused tokens that is recomputed.")
    blend_selector: str = _setting(SELECTORS[0], lambda v: parse_choice(v, *SELECTORS), "How those are chosen.")
    blend_check_layer: int = _setting(1, lambda v: parse_count(v, 1023), "Layer at which 'deviation' compares K.")
    blend_separator: str | None = _setting(None, _separator, "Text that ends a reused span.")
    blend_step: int = _setting(512, lambda v: parse_count(v, 1 << 20), "In vLLM, most tokens blended in one step.")
    codec: str | None = _setting(None, _codec, "For the lower tiers: none, lossless, int8, fp8 or int4.")
    always_load: bool = _setting(False, parse_switch, "Load a hit even if computing it would be faster.")
    http_key: str | None = _setting(None, _secret, "Bearer key of the HTTP API.", daemon=True, secret=True)
    remote: str | None = _setting(None, _remote, "URLs of shared tiers.", daemon=True, secret=True)
    fleet: str | None = _setting(None, _directory, "URL of the fleet's directory.", daemon=True, secret=True)
    fleet_listen: str | None = _setting(None, _endpoint, "HOST:PORT on which peers are served.", daemon=True)
    fleet_advertise: str | None = _setting(None, _advertised, "HOST[:PORT] at which they reach that.", daemon=True)
    fleet_name: str | None = _setting(None, _name, "This node's name, for routers.", daemon=True)
    fleet_token: str | None = _setting(None, _secret, "Secret that all peers have.", daemon=True, secret=True)
    fleet_tls: str | None = _setting(None, parse_path, "Directory of tls.crt, tls.key and ca.crt.", daemon=True)
    fleet_blend: bool = _setting(False, parse_switch, "Match text across the fleet.", daemon=True)
    blend_probe_stride: int = _setting(1, lambda v: parse_count(v, 1024), "Ask for every n-th anchor.", daemon=True)
    state: str | None = _setting(None, parse_path, "File that keeps pins and quotas.", daemon=True)
    ttl: float | None = _setting(None, parse_lifetime, "Time after which stored KV is removed, such as 12h.")
    blend_clients: bool = _setting(False, parse_switch, "Turn 'blend' on in clients that do not set it.", daemon=True)


FIELDS = {field.name: field.metadata for field in dataclasses.fields(Settings)}


def shown(settings: Settings) -> dict[str, Any]:
    """Without credentials."""
    values = dataclasses.asdict(settings)
    for name in (name for name, field in FIELDS.items() if field["secret"] and values[name]):
        is_url = FIELDS[name]["parse"] is not _secret
        values[name] = " ".join(Url.parse(url).shown() for url in values[name].split()) if is_url else HIDDEN
    return values
