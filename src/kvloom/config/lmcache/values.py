"""Reads LMCache's values, and converts them to the form that kvloom's settings take.

A value may be text, as in a variable, or already a number, a list or a dict, as in JSON. A converter raises ValueError
for a bad value, and returns a `WithNote` for one that kvloom cannot follow exactly.
"""

import json
import re
from decimal import Decimal
from typing import NoReturn

from kvloom.config.lmcache.rules import WithNote
from kvloom.core import host
from kvloom.core.parsing import dict_without_duplicates, parse_bool, parse_choice, read_text_file

DEFAULT_PORT = 5555  # of `lmcache server`
MAX_KEY_FILE_BYTES = 64 << 10
_SIZE = re.compile(r"(?P<number>\d{1,9}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:(?P<unit>[mgt])i?b?)?")
_UNIT_BYTES = {"m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_TRANSFER_MODES = {"engine_driven": "engine", "lmcache_driven": "server", "auto": "auto"}


# Reading a value


def _lowercase(value: object) -> str:
    return str(value).strip().lower()


def is_unset(value: object) -> bool:
    """Return whether the value is empty, or is a word for null."""
    if isinstance(value, str):
        return _lowercase(value) in ("", "none", "null")
    return value in (None, [], {})


def is_off(value: object) -> bool:
    """Return whether the value is false or 0, in any spelling."""
    return _lowercase(value) in ("false", "no", "off", "0")


def parse_gb(value: object) -> int:
    """Return a size in bytes. All of LMCache's units are binary, and a bare number counts its GB of 2^30 bytes."""
    match = _SIZE.fullmatch(_lowercase(value))
    if not match:
        raise ValueError("write a number of GB, of 2^30 bytes each, with no comma, such as 5 or 0.5")
    return int(Decimal(match["number"]) * _UNIT_BYTES[match["unit"] or "g"])


def parse_port(value: object) -> int:
    """Return a TCP port's number."""
    text = str(value).strip()
    if not re.fullmatch(r"\d{1,5}", text) or not 0 < int(text) < 65_536:
        raise ValueError("write a port from 1 to 65535")
    return int(text)


def parse_list(value: object) -> list[str]:
    """Return the non-empty items of a list, or of a text such as "a,b" or "[a, b]"."""
    if isinstance(value, list | tuple):
        items = list(value)
    else:
        items = re.sub(r"^\[(.*)\]$", r"\1", str(value).strip()).split(",")
    if isinstance(value, dict) or any(isinstance(item, dict | list) for item in items):
        raise ValueError("write a value, or a list of them")
    texts = [str(item).strip() for item in items]
    return [text for text in texts if text]


def parse_mapping(value: object) -> dict[str, object]:
    """Return a dict, or the JSON text of one, as a dict with lowercase keys."""
    if isinstance(value, str):
        try:
            value = json.loads(value, object_pairs_hook=dict_without_duplicates)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError("write names and their values, as in a JSON object")
    return {_lowercase(name): item for name, item in value.items()}


def strip_scheme(value: object) -> str:
    """Return an address without its scheme: "tcp://host:1" becomes "host:1"."""
    return str(value).strip().rpartition("://")[2]


def socket_for_port(port: object = DEFAULT_PORT) -> str:
    """Return the path of the Unix socket that stands for a port of LMCache's, in a server and in its engines alike."""
    number = parse_port(port)
    name = "server.sock" if number == DEFAULT_PORT else f"server-{number}.sock"
    return str(host.runtime_directory() / name)


# Converters, which the rules in `tables` name


def take_first(value: object) -> str | WithNote:
    """Return the first item of a list, with a note if any other item differs."""
    items = parse_list(value)
    if not items:
        raise ValueError("write a value, or a list of them")
    if len(set(items)) > 1:
        return WithNote(items[0], "has several values, and only the first is used")
    return items[0]


def convert_memory(value: object) -> int | WithNote:
    """Return the bytes for 'memory'. A size of 0 keeps the default."""
    size = parse_gb(value)
    if size == 0:
        return WithNote(None, "is 0, but all KV passes through RAM, so 'memory' keeps its default")
    return size


def convert_memory_per_rank(value: object) -> WithNote:
    """Return the bytes for 'memory', from a size that LMCache would take once for each rank."""
    size = convert_memory(value)
    if isinstance(size, WithNote):
        return size
    note = "is the daemon's total here, and is not multiplied by the ranks; with several, set 'memory' to their sum"
    return WithNote(size, note)


def convert_blend_ratio(value: object) -> str | WithNote:
    """Return the first of a list of ratios. Refuse a decimal comma, which would read as a list that starts with 0."""
    if re.fullmatch(r"0,\d+", str(value).strip()):
        raise ValueError("it is ambiguous, as a comma parts the items of a list; write a point, as in 0.15")
    return take_first(value)


def convert_milliseconds(value: object) -> str:
    """Return a number of milliseconds as a duration with its unit."""
    return _lowercase(value).removesuffix("ms") + "ms"


def convert_eviction_policy(value: object) -> str | WithNote:
    """Return the nearest of kvloom's eviction policies."""
    policy = parse_choice(value, "lru", "isolatedlru", "arc", "lfu", "fifo", "mru", "noop")
    if policy == "lru":
        return policy
    if policy == "isolatedlru":
        note = "becomes 'lru'; a tenant's quota holds under any policy, and one without it has no limit"
        return WithNote("lru", note)
    if policy == "noop":
        return WithNote(None, "is unsupported: a full cache always evicts; pin what must stay")
    return WithNote("adaptive", "becomes 'adaptive', as kvloom has only that and 'lru'")


def convert_transfer_mode(value: object) -> str:
    """Return the value for 'transfer'."""
    return _TRANSFER_MODES[parse_choice(value, *_TRANSFER_MODES)]


def convert_engine_type(value: object) -> bool:
    """Return whether the engine type turns blending on."""
    return parse_choice(value, "default", "blend") == "blend"


def convert_coordinator_url(value: object) -> object:
    """Return the URL for 'fleet' if it names Redis or Valkey. The URL of an LMCache coordinator only gets a note."""
    if _lowercase(value).startswith(("redis", "valkey")):
        return value
    return WithNote(None, "is not used: daemons find each other in Redis or Valkey, and share nothing without 'fleet'")


def convert_advertised_url(value: object) -> WithNote:
    """Return the HOST:PORT for 'fleet_advertise'."""
    return WithNote(strip_scheme(value), "becomes 'fleet_advertise'; peers also need 'fleet_listen' and 'fleet_token'")


def read_api_key(value: object) -> str | WithNote:
    """Return the first API key in a file, or in a list of files."""
    paths = value if isinstance(value, list) else [value]
    keys = []
    for path in paths:
        try:
            keys += read_text_file(str(path).strip(), MAX_KEY_FILE_BYTES).split()
        except OSError as error:
            raise ValueError(f"cannot read the file: {error.strerror}") from None
        except UnicodeError:
            raise ValueError("cannot read the file: it is not text") from None
    if not keys:
        raise ValueError("the file has no key")
    if len(set(keys)) > 1:
        return WithNote(keys[0], "has several keys, and only the first is accepted")
    return keys[0]


def check_serde(value: object) -> WithNote:
    """Return the note on a serializer of records. Refuse one that encrypts."""
    serde = _lowercase(value)
    if "aes" in serde or "crypt" in serde:
        raise ValueError("kvloom does not encrypt records; use an encrypted store")
    if serde == "naive":
        return WithNote(None, "is not needed: records are plain by default")
    note = "is unsupported: records stay plain; set 'codec' to lossless, int8, fp8 or int4 to shrink them"
    return WithNote(None, note)


def check_local_cpu(value: object) -> WithNote:
    """Return the note on the switch for the RAM tier, which kvloom cannot turn off."""
    if parse_bool(value):
        return WithNote(None, "is not needed: RAM is always the first tier")
    return WithNote(None, "is unsupported when false: RAM is always the first tier; give a small 'memory'")


def refuse_priority_limit(value: object) -> NoReturn:
    """Refuse any limit. Unlike a switch, it is not off when it is 0."""
    raise ValueError("requests of every priority are stored; send kvloom.skip_save with those to leave out")
