"""Settings. A keyword or flag beats a KVLOOM_ variable, which beats the file, which beats the default."""

import dataclasses
import importlib.util
import ipaddress
import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from kvloom import host
from kvloom.keys import LOSSLESS, LOSSY
from kvloom.prompt import MAX_CHUNK_SIZE
from kvloom.urls import HIDDEN, REDIS_SCHEMES, Url, parse_urls
from kvloom.values import (
    did_you_mean,
    parse_choice,
    parse_count,
    parse_lifetime,
    parse_seconds,
    parse_share,
    parse_size,
    parse_switch,
    read_text_file,
    split_endpoint,
)

MAX_FILE_BYTES = 64 << 10
MAX_SOCKET_PATH = 103  # the shortest sun_path among Unix systems, less its NUL
MAX_DEFAULT_MEMORY = 16 << 30
DEFAULT_STAGING = 256 << 20
SELECTORS = ("question", "deviation", "first")
EVICTIONS = ("adaptive", "lru")
PREFIX = "KVLOOM_"
# Kubernetes sets these in every pod beside a Service whose name starts with "kvloom".
_SERVICE_LINK = re.compile(r"KVLOOM_(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT(_\d+_(TCP|UDP)\w*)?)")


def _path(value: object) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path.strip() or "\0" in path or "://" in path:
        raise ValueError("write a path on this machine")
    return os.path.abspath(os.path.expanduser(path))


def _socket_path(value: object) -> str:
    if len(os.fsencode(path := _path(value))) > MAX_SOCKET_PATH:
        raise ValueError(f"a socket's path may have at most {MAX_SOCKET_PATH} bytes; choose a shorter one")
    return path


def _endpoint(value: object) -> str:
    name, _, port = str(value).strip().lower().rpartition(":")
    name = "127.0.0.1" if name in ("", "localhost") else name
    if not port.isdecimal() or not 0 <= int(port[:6]) <= 65_535:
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
    disk: str | None = _setting(None, _path, "Directory of the disk tier.", daemon=True)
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
    remote: str | None = _setting(None, parse_urls, "URLs of shared tiers.", daemon=True, secret=True)
    fleet: str | None = _setting(None, _directory, "URL of the fleet's directory.", daemon=True, secret=True)
    fleet_listen: str | None = _setting(None, _endpoint, "HOST:PORT on which peers are served.", daemon=True)
    fleet_advertise: str | None = _setting(None, _advertised, "HOST[:PORT] at which they reach that.", daemon=True)
    fleet_name: str | None = _setting(None, _name, "This node's name, for routers.", daemon=True)
    fleet_token: str | None = _setting(None, _secret, "Secret that all peers have.", daemon=True, secret=True)
    fleet_tls: str | None = _setting(None, _path, "Directory of tls.crt, tls.key and ca.crt.", daemon=True)
    fleet_blend: bool = _setting(False, parse_switch, "Match text across the fleet.", daemon=True)
    blend_probe_stride: int = _setting(1, lambda v: parse_count(v, 1024), "Ask for every n-th anchor.", daemon=True)
    state: str | None = _setting(None, _path, "File that keeps pins and quotas.", daemon=True)
    ttl: float | None = _setting(None, parse_lifetime, "Time after which stored KV is removed, such as 12h.")


FIELDS = {field.name: field.metadata for field in dataclasses.fields(Settings)}


def load_settings(given: Mapping[str, object], file: object = None, serving: bool = False) -> Settings:
    """The effective settings. None means not given. With `serving`, `address` is the default for `listen`."""
    variables = {
        name: (value if name.upper().endswith("SEPARATOR") else value.strip()) or None
        for name, value in os.environ.items()
        if name.upper().startswith(PREFIX) and not _SERVICE_LINK.fullmatch(name)
    }
    named_file = variables.pop(f"{PREFIX}CONFIG", None)
    file = named_file if file is None else file
    found = {} if file is None else _parse(_read_file(file), f"in {file}")
    found |= _parse(variables.items(), "in the environment", PREFIX)
    found |= _parse(given.items(), "in the arguments")
    values: dict[str, Any] = {name: value for name, (value, _) in found.items()}
    if values.get("blend"):
        values["tail"] = True  # most passages are shorter than a chunk
    if serving and "address" in values:
        values.setdefault("listen", values.pop("address"))
    if "address" not in values:
        share = min(host.available_memory() // 4, MAX_DEFAULT_MEMORY)
        values = {"memory": max(share >> 20, 1) << 20, "chunk_size": 256, **values}
    elif clashes := [f"{name!r} ({found[name][1]})" for name in values if FIELDS[name]["daemon"]]:
        raise ValueError(
            f"'address' ({found['address'][1]}) names a running daemon, which has its own settings: "
            f"give {' and '.join(clashes)} to `kvloom server`, or leave 'address' out"
        )
    _check_exposure(values)
    return Settings(**{"threads": min(host.cores(), 8), **values})


def shown(settings: Settings) -> dict[str, Any]:
    """Without credentials."""
    values = dataclasses.asdict(settings)
    for name in (name for name, field in FIELDS.items() if field["secret"] and values[name]):
        is_url = FIELDS[name]["parse"] is not _secret
        values[name] = " ".join(Url.parse(url).shown() for url in values[name].split()) if is_url else HIDDEN
    return values


def has_credentials(given: Mapping[str, object]) -> bool:
    settings = [pair for pair in given.items() if pair[0] != "config"]
    secrets = {name: value for name, (value, _) in _parse(settings, "").items() if FIELDS[name]["secret"]}
    return HIDDEN in str(shown(Settings(**secrets)))  # type: ignore[arg-type]


def _check_exposure(values: Mapping[str, Any]) -> None:
    for name, key in (("http", "http_key"), ("fleet_listen", "fleet_token")):
        endpoint = values.get(name, "off")
        if (
            endpoint != "off"
            and key not in values
            and not ipaddress.ip_address(split_endpoint(endpoint)[0]).is_loopback
        ):
            raise ValueError(f"{name!r} is {values[name]}, beyond loopback, so it needs {key!r}")


def ignore_users_settings() -> None:
    """For commands that bring a cache of their own, and must not touch the user's."""
    for name in [name for name in os.environ if name.upper().startswith(PREFIX)]:
        del os.environ[name]


def _parse(pairs: Iterable[tuple[str, object]], where: str, prefix: str = "") -> dict[str, tuple[object, str]]:
    found: dict[str, tuple[object, str]] = {}
    for written, value in pairs:
        name = written.strip()[len(prefix) :].lower().replace("-", "_")
        if name not in FIELDS:
            hint = did_you_mean(name, FIELDS)
            if prefix:
                hint = re.sub(r"'(\w+)'", lambda near: repr(prefix + near[1].upper()), hint)
            raise ValueError(f"unknown setting {written[:100]!r} {where}; {hint}")
        if name in found:
            raise ValueError(f"setting {name!r} is given twice {where}")
        try:
            if value is not None and value != []:
                found[name] = FIELDS[name]["parse"](value), where
        except ValueError as error:
            quoted = "" if FIELDS[name]["secret"] or "@" in str(value)[:4096] else f" {reprlib.repr(value)}"
            raise ValueError(f"bad value{quoted} for {written!r} {where}: {error}") from None
    return found


def _read_file(file: object) -> list[tuple[str, object]]:
    try:
        content = read_text_file(_path(file), MAX_FILE_BYTES)
        try:  # JSON first, as YAML refuses its tabs
            pairs = json.loads(content, object_pairs_hook=tuple)
        except (ValueError, RecursionError):
            pairs = None
        return list(pairs if isinstance(pairs, tuple) else _yaml_pairs(content))
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:  # its own text quotes the line
            reason = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise ValueError(f"cannot read settings from {file}: {reason}") from None


def _yaml_pairs(content: str) -> Iterator[tuple[str, object]]:
    """Values stay text, so a file reads as variables do, and no tag or alias is ever expanded."""
    content = re.sub(r"(?m)[ \t\xa0]+(?=\r?$)|(?<=:)[\t\xa0]+", " ", content)  # YAML refuses these blanks
    name, mappings = None, 0
    items: list[str] | None = None
    for event in yaml.parse(content, yaml.BaseLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.MappingStartEvent) and not mappings:
            mappings = 1
        elif isinstance(event, yaml.SequenceStartEvent) and items is None and str(name).lower() == "remote":
            items = []
        elif isinstance(event, yaml.ScalarEvent) and items is not None:
            items.append(event.value)
        elif isinstance(event, yaml.SequenceEndEvent):
            yield str(name), items
            name, items = None, None
        elif isinstance(event, yaml.ScalarEvent) and mappings and name is None:
            name = event.value
        elif isinstance(event, yaml.ScalarEvent) and name is not None:
            unset = not event.style and event.value.lower() in ("", "~", "null")
            yield name, None if unset else event.value
            name = None
        elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
            about = f"{name!r} takes one plain value" if name else "expected one list of `name: value` lines"
            raise ValueError(f"line {line}: {about}")
