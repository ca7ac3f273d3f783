"""LMCache's values, as kvloom's parsers take them."""

import json
import re
from decimal import Decimal
from typing import NoReturn

from kvloom.config.lmcache.rules import Noted
from kvloom.core import host
from kvloom.core.parsing import parse_choice, parse_switch, read_text_file, unique_names

DEFAULT_PORT = 5555
PER_RANK = "is the daemon's total here, and is not multiplied by the ranks; with several, set 'memory' to their sum"


def is_unset(value: object) -> bool:
    return value.strip().lower() in ("", "none", "null") if isinstance(value, str) else value in (None, [], {})


def is_off(value: object) -> bool:
    return str(value).strip().lower() in ("false", "no", "off", "0")


def size(value: object) -> int:
    """Bytes. Every unit of LMCache's is binary, and a bare number is in its GB."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([mgt])i?b?)?", str(value).strip().lower())
    if not found:
        raise ValueError("write a number of GB, of 2^30 bytes each, with no comma, such as 5 or 0.5")
    return int(Decimal(found[1]) * (1 << {"m": 20, "t": 40}.get(found[2], 30)))


def memory(value: object) -> object:
    return size(value) or Noted(None, "is 0, but all KV passes through RAM, so 'memory' keeps its default")


def memory_per_rank(value: object) -> object:
    return Noted(size(value), PER_RANK) if size(value) else memory(value)


def first(value: object) -> object:
    """Of a list, one value, or a text with commas."""
    if not (found := items(value)):
        raise ValueError("write a value, or a list of them")
    return found[0] if len(set(found)) == 1 else Noted(found[0], "has several values, and only the first is used")


def items(value: object) -> list[str]:
    listed = value if isinstance(value, list | tuple) else re.sub(r"^\[(.*)\]$", r"\1", str(value).strip()).split(",")
    if any(isinstance(item, dict | list) for item in (*listed, *[value] * isinstance(value, dict))):
        raise ValueError("write a value, or a list of them")
    return [text for item in listed if (text := str(item).strip())]


def ratio(value: object) -> object:
    if re.fullmatch(r"0,\d+", str(value).strip()):
        raise ValueError("it is ambiguous, as a comma parts the items of a list; write a point, as in 0.15")
    return first(value)


def milliseconds(value: object) -> str:
    return f"{str(value).strip().lower().removesuffix('ms')}ms"


def policy(value: object) -> object:
    name = parse_choice(value, "lru", "isolatedlru", "arc", "lfu", "fifo", "mru", "noop")
    if name == "isolatedlru":
        return Noted("lru", "becomes 'lru'; a tenant's quota holds under any policy, and one without it has no limit")
    if name == "noop":
        return Noted(None, "is unsupported: a full cache always evicts; pin what must stay")
    return name if name == "lru" else Noted("adaptive", "becomes 'adaptive', as kvloom has only that and 'lru'")


def serde(value: object) -> object:
    if re.search("aes|crypt", str(value).lower()):
        raise ValueError("kvloom does not encrypt records; use an encrypted store")
    if str(value).strip().lower() == "naive":
        return Noted(None, "is not needed: records are plain by default")
    return Noted(None, "is unsupported: records stay plain; set 'codec' to lossless, int8, fp8 or int4 to shrink them")


def priority_limit(value: object) -> NoReturn:
    """Refuse any limit. Unlike a switch, it is not off when it is 0."""
    raise ValueError("requests of every priority are stored; send kvloom.skip_save with those to leave out")


def transfer(value: object) -> str:
    modes = {"engine_driven": "engine", "lmcache_driven": "server", "auto": "auto"}
    return modes[parse_choice(value, *modes)]


def engine_type(value: object) -> bool:
    return parse_choice(value, "default", "blend") == "blend"


def local_cpu(value: object) -> Noted:
    if parse_switch(value):
        return Noted(None, "is not needed: RAM is always the first tier")
    return Noted(None, "is unsupported when false: RAM is always the first tier; give a small 'memory'")


def coordinator(value: object) -> object:
    if str(value).strip().lower().startswith(("redis", "valkey")):
        return value
    return Noted(None, "is not used: daemons find each other in Redis or Valkey, and share nothing without 'fleet'")


def advertised(value: object) -> Noted:
    return Noted(endpoint(value), "becomes 'fleet_advertise'; peers also need 'fleet_listen' and 'fleet_token'")


def endpoint(value: object) -> str:
    return str(value).strip().rpartition("://")[2]


def key_files(value: object) -> object:
    paths = value if isinstance(value, list) else [value]
    try:
        keys = [key for path in paths for key in read_text_file(str(path).strip(), 64 << 10).split()]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"cannot read the file: {getattr(error, 'strerror', 'it is not text')}") from None
    if not keys:
        raise ValueError("the file has no key")
    return keys[0] if len(set(keys)) == 1 else Noted(keys[0], "has several keys, and only the first is accepted")


def port(value: object) -> int:
    if not re.fullmatch(r"\d{1,5}", text := str(value).strip()) or not 0 < int(text) < 65_536:
        raise ValueError("write a port from 1 to 65535")
    return int(text)


def socket_of(number: object = DEFAULT_PORT) -> str:
    """What stands for a port of LMCache's, in its server and its engines alike."""
    name = "server.sock" if port(number) == DEFAULT_PORT else f"server-{port(number)}.sock"
    return str(host.runtime_directory() / name)


def mapping(value: object) -> dict[str, object]:
    """One, or its JSON."""
    try:
        found = json.loads(value, object_pairs_hook=unique_names) if isinstance(value, str) else value
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(found, dict):
        raise ValueError("write names and their values, as in a JSON object")
    return {str(name).strip().lower(): item for name, item in found.items()}
