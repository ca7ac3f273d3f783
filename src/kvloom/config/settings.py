"""Declares each setting: its name, its default, its parser and its line in `--help`.

A field of `Settings` is by that alone a keyword, a KVLOOM_ variable and a key of the file. If it is a daemon's, it is
also a flag of `kvloom server`. A new one needs a row in docs/reference/settings.md.

Invariant: a parser accepts its own result, because a value may be passed to another process and parsed again.
"""

import dataclasses
import importlib.util
import ipaddress
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from kvloom.config.lmcache.tiers import convert_scheme
from kvloom.core.host import MAX_SOCKET_PATH_BYTES
from kvloom.core.keys import LOSSLESS_CODEC, LOSSY_CODECS
from kvloom.core.parsing import (
    parse_bool,
    parse_choice,
    parse_count,
    parse_fraction,
    parse_size,
    parse_timeout,
    parse_ttl,
)
from kvloom.core.prompt import MAX_CHUNK_SIZE
from kvloom.core.urls import REDACTED, REDIS_SCHEMES, Url, parse_urls

DEFAULT_STAGING_BYTES = 384 << 20  # bytes, in four buffers, so that a GiB takes 11 batches
BLEND_SELECTORS = ("question", "deviation", "first")  # the ways in which blending chooses the tokens to recompute
EVICTION_POLICIES = ("adaptive", "lru")
LIST_SETTINGS = ("disk", "remote")  # a file may give them as lists, and their flags may be repeated
MAX_DISK_DIRECTORIES = 32
_MAX_PORT = 65_535
_MAX_TEXT_CHARACTERS = 256

Parser = Callable[[object], Any]


# Parsers. Each raises a ValueError that says what to write.


def parse_path(value: object) -> str:
    """Return an absolute path on this machine. A URL is refused."""
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path.strip() or "\0" in path or "://" in path:
        raise ValueError("write a path on this machine")
    return os.path.abspath(os.path.expanduser(path))


def _parse_directories(value: object) -> str | tuple[str, ...]:
    """Return the path of one directory, or those of several. They come as a list, or as text with commas."""
    items = value if isinstance(value, list | tuple) else [value]
    paths = tuple(dict.fromkeys(parse_path(path) for item in items for path in _split_paths(item)))
    if not 0 < len(paths) <= MAX_DISK_DIRECTORIES:
        raise ValueError(f"write 1 to {MAX_DISK_DIRECTORIES} paths on this machine")
    return paths[0] if len(paths) == 1 else paths


def _split_paths(value: object) -> Sequence[object]:
    """Split text at its commas, unless it names a directory that exists."""
    if not isinstance(value, str) or os.path.isdir(os.path.expanduser(value)):
        return [value]
    if value.lstrip().startswith("["):
        raise ValueError("write the paths with commas between them, and no brackets")
    if "," not in value:
        return [value]
    # In an absolute path, a comma is a part of a name unless another path starts after it.
    separator = r",(?=\s*(?:[/~,]|\.\.?/|$))" if os.path.isabs(value) else ","
    return [path.strip() for path in re.split(separator, value) if path.strip()]


def list_directories(disk: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the directories in a parsed value of the setting `disk`."""
    return (disk,) if isinstance(disk, str) else tuple(disk or ())


def _parse_socket_path(value: object) -> str:
    path = parse_path(value)
    if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
        raise ValueError(f"a socket's path may have at most {MAX_SOCKET_PATH_BYTES} bytes; choose a shorter one")
    return path


def _parse_listen_endpoint(value: object) -> str:
    """Return IP:PORT. The host is loopback if it is left out."""
    host, _, port = str(value).strip().lower().rpartition(":")
    if host in ("", "localhost"):
        host = "127.0.0.1"
    if not port.isdecimal() or len(port) > 20 or int(port) > _MAX_PORT:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8080")
    ipaddress.ip_address(host.strip("[]"))  # raises ValueError for a host name
    return f"{host}:{int(port)}"


def _parse_http_endpoint(value: object) -> str:
    """Return IP:PORT, or "off"."""
    if str(value).strip().lower() in ("off", "false", "no"):
        return "off"
    return _parse_listen_endpoint(value)


def _parse_advertised_endpoint(value: object) -> str:
    """Return HOST:PORT, where the host may be a name. The port is 0 if it is left out."""
    pattern = r"(?P<host>[a-z0-9._-]{1,253}|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?"
    match = re.fullmatch(pattern, str(value).strip().lower())
    if not match or int(match["port"] or 0) > _MAX_PORT:
        raise ValueError("write HOST or HOST:PORT")
    return f"{match['host']}:{int(match['port'] or 0)}"


def _parse_remote_urls(value: object) -> str:
    """Return the URLs separated by spaces, with kvloom's schemes in place of LMCache's."""
    return " ".join(convert_scheme(url) for url in parse_urls(value).split())


def _parse_fleet_url(value: object) -> str:
    urls = parse_urls(value)
    if " " in urls or Url.parse(urls).scheme not in REDIS_SCHEMES:
        raise ValueError("write one URL of Redis or Valkey, such as redis://127.0.0.1:6379")
    return urls


def _parse_secret(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{16,1024}", value.strip()):
        raise ValueError("write 16 to 1024 ASCII characters with no blank, as from `openssl rand -hex 16`")
    return value.strip()


def _parse_node_name(value: object) -> str:
    name = str(value).strip()
    if not 0 < len(name) <= _MAX_TEXT_CHARACTERS or not name.isprintable():
        raise ValueError(f"write a name of 1 to {_MAX_TEXT_CHARACTERS} characters")
    return name


def _parse_separator(value: object) -> str:
    """Return the text unchanged: its spaces are a part of it."""
    if not isinstance(value, str) or not 0 < len(value) <= _MAX_TEXT_CHARACTERS:
        raise ValueError(f"write a text of 1 to {_MAX_TEXT_CHARACTERS} characters")
    return value


def _parse_codec(value: object) -> str:
    codec = parse_choice(value, "none", LOSSLESS_CODEC, *LOSSY_CODECS)
    # The lossy codecs need the package too, as they fall back on the lossless one.
    if codec != "none" and not importlib.util.find_spec("zstandard"):
        raise ValueError("a codec needs the package zstandard; run `pip install 'kvloom[zstd]'`")
    return codec


def _one_of(*choices: str) -> Parser:
    return lambda value: parse_choice(value, *choices)


def _count_up_to(limit: int) -> Parser:
    return lambda value: parse_count(value, limit)


# The settings


class SettingSpec(TypedDict):
    """All that is declared about a setting, besides its name and its default."""

    parse: Parser
    help: str
    daemon: bool  # it configures the daemon, so a client of a running daemon cannot set it
    secret: bool  # its value may contain a credential


def _setting(default: object, parse: Parser, help: str, *, daemon: bool = False, secret: bool = False) -> Any:
    spec = SettingSpec(parse=parse, help=help, daemon=daemon, secret=secret)
    return dataclasses.field(default=default, repr=not secret, metadata={"spec": spec})


def _daemon_setting(default: object, parse: Parser, help: str, *, secret: bool = False) -> Any:
    return _setting(default, parse, help, daemon=True, secret=secret)


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The parsed settings, with sizes in bytes and times in seconds. Get them from `load_settings`."""

    # A client
    address: str | None = _setting(None, _parse_socket_path, "Socket of a running daemon to connect to.")
    chunk_size: int | None = _setting(None, _count_up_to(MAX_CHUNK_SIZE), "Tokens in a chunk, the unit of caching.")
    tail: bool = _setting(False, parse_bool, "Also cache a prompt's last, partial chunk.")
    save_generated: bool = _setting(True, parse_bool, "Also cache generated tokens, for a chat's next turn.")
    ttl: float | None = _setting(None, parse_ttl, "Time after which stored KV expires, such as 12h.")
    codec: str | None = _setting(None, _parse_codec, "Compression below RAM: none, lossless, int8, fp8 or int4.")
    timeout: float = _setting(5.0, parse_timeout, "Seconds without progress after which a call counts as a miss.")
    always_load: bool = _setting(False, parse_bool, "Load a hit even if a prefill would be faster.")

    # How a client copies KV
    layerwise: bool = _setting(False, parse_bool, "In vLLM, copy layer by layer, overlapped with the forward pass.")
    threads: int | None = _setting(None, _count_up_to(256), "Number of threads that copy KV.")
    staging: int = _setting(DEFAULT_STAGING_BYTES, parse_size, "GPU memory for the buffers through which KV is copied.")
    transfer: str = _setting("engine", _one_of("engine", "server", "auto"), "Who copies KV: engine, server or auto.")

    # Blending in a client
    blend: bool = _setting(False, parse_bool, "Reuse KV of text at any position (CacheBlend). Answers may differ.")
    blend_ratio: float = _setting(0.15, parse_fraction, "Fraction of the reused tokens to recompute.")
    blend_selector: str = _setting("question", _one_of(*BLEND_SELECTORS), "How to choose the tokens to recompute.")
    blend_check_layer: int = _setting(1, _count_up_to(1023), "Layer at which the selector 'deviation' compares K.")
    blend_separator: str | None = _setting(None, _parse_separator, "Text that ends a reused segment.")
    blend_step: int | None = _setting(None, _count_up_to(1 << 20), "In vLLM, the most tokens to blend in one step.")

    # The daemon's tiers
    memory: int | None = _daemon_setting(None, parse_size, "Total CPU RAM for the KV cache, such as 16GiB.")
    disk: str | tuple[str, ...] | None = _daemon_setting(None, _parse_directories, "Directories of the disk tier.")
    disk_size: int = _daemon_setting(32 << 30, parse_size, "Size limit of the disk tier, over all its directories.")
    remote: str | None = _daemon_setting(None, _parse_remote_urls, "URLs of remote tiers, such as Redis.", secret=True)
    eviction: str = _daemon_setting("adaptive", _one_of(*EVICTION_POLICIES), "Eviction policy: adaptive or lru.")
    pin_timeout: float = _daemon_setting(300.0, parse_timeout, "Seconds after which a forgotten pin expires.")
    state: str | None = _daemon_setting(None, parse_path, "File that keeps pins and quotas across restarts.")
    trace: str | None = _daemon_setting(None, parse_path, "Directory in which to record requests' keys, as a trace.")

    # How the daemon serves
    listen: str | None = _daemon_setting(None, _parse_socket_path, "Unix socket on which the daemon listens.")
    http: str | None = _daemon_setting(None, _parse_http_endpoint, "HOST:PORT of the HTTP API and metrics, or off.")
    http_key: str | None = _daemon_setting(None, _parse_secret, "Bearer key of the HTTP API.", secret=True)
    blend_clients: bool = _daemon_setting(False, parse_bool, "Turn 'blend' on in clients that do not set it.")

    # Several nodes
    fleet: str | None = _daemon_setting(None, _parse_fleet_url, "Redis URL of the fleet's directory.", secret=True)
    fleet_listen: str | None = _daemon_setting(None, _parse_listen_endpoint, "HOST:PORT on which to serve peers.")
    fleet_advertise: str | None = _daemon_setting(None, _parse_advertised_endpoint, "HOST[:PORT] for peers to dial.")
    fleet_name: str | None = _daemon_setting(None, _parse_node_name, "This node's name, for routers.")
    fleet_token: str | None = _daemon_setting(None, _parse_secret, "Secret that all peers share.", secret=True)
    fleet_tls: str | None = _daemon_setting(None, parse_path, "Directory with tls.crt, tls.key and ca.crt.")
    fleet_blend: bool = _daemon_setting(False, parse_bool, "Find text to blend on the other nodes too.")
    blend_probe_stride: int = _daemon_setting(1, _count_up_to(1024), "Ask the directory for only every n-th anchor.")

    @property
    def disk_directories(self) -> tuple[str, ...]:
        """The directories in `disk`, of which there may be none."""
        return list_directories(self.disk)


SETTING_SPECS: dict[str, SettingSpec] = {field.name: field.metadata["spec"] for field in dataclasses.fields(Settings)}
DAEMON_SETTINGS = tuple(name for name, spec in SETTING_SPECS.items() if spec["daemon"])


def normalize_name(written_name: str) -> str:
    """Return a name as the code spells it: "Disk-Size" becomes "disk_size"."""
    return written_name.strip().lower().replace("-", "_")


def redacted_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as a dict that is safe to print, with each credential hidden."""
    values = dataclasses.asdict(settings)
    for name, spec in SETTING_SPECS.items():
        if not spec["secret"] or not values[name]:
            continue
        if spec["parse"] is _parse_secret:
            values[name] = REDACTED
        else:
            values[name] = " ".join(Url.parse(url).shown() for url in values[name].split())
    return values
