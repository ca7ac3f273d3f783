"""Good input, made bad: by its values, which gets past a parser's first checks, or by its bytes."""

import json
import os
import random
import re
import resource

import msgspec
import psutil

from kvloom.core.protocol import MAX_FRAME_BYTES

CASES = int(os.environ.get("FUZZ_CASES", 1500))
MORE_MEMORY, SECONDS = 1 << 30, 20  # the caps: beyond what a process has when it is ready, and for one case
NUMBERS = [0, 1, -1, 3, 255, 1025, 65_537, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64 - 1, -(2**63), 0.5, 1e308, -0.0]
TEXTS = ["", " ", "a", "0", "-1", "1e999", "nan", "9" * 5000, "é\0\n", "²", "../..", "%", ":", "::::::", "a" * 300]
OTHERS = [None, True, float("nan"), float("inf"), [], {}, [[]], [None], {"": {}}, [0] * 70_000]
SCRAPS = [
    b"\0",
    b"\xff",
    b'"',
    b"\\ud800",
    b"\r",
    b"\n",
    b"\t",
    b"&a ",
    b"*a",
    b"!!python/name:os.getpid ",
    b"- ",
    b": ",
]
SCRAPS += [b"[" * 20_000, b'{"a":' * 20_000, b"\x91" * 20_000, b"\xdd\xff\xff\xff\xff", b"9" * 5000, b"\xef\xbb\xbf"]
RESP_VALUES = [b"+OK", b"-ERR no", b"-LOADING", b"_", b"#t", b",1.5", b"$0\r\n", b"$1\r\na", b"*1\r\n:1", b"*1\r\n*0"]
RESP_VALUES += [b"%1\r\n+a\r\n+b", b"*1\r\n" * 20_000 + b":1"]


def cap_memory(pid):
    most = (process := psutil.Process(pid)).memory_info().vms + MORE_MEMORY
    process.rlimit(resource.RLIMIT_AS, (most, most))


def changed(value, dice):
    """A copy in which one value, at any depth, is another, is gone, or is there twice."""
    if isinstance(value, dict | list) and value and dice.random() < 0.95:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        name, item = items[at := dice.randrange(len(items))]
        new = [[], [(name, item), (f"{name}x", item)], [(name, changed(item, dice))]]
        items[at : at + 1] = dice.choices(new, [1, 1, 12])[0]
        return dict(items) if isinstance(value, dict) else [item for _, item in items]
    if isinstance(value, bytes) and dice.random() < 0.8:
        return dice.choice([b"", value[:-1], value * 3, dice.randbytes(len(value))])
    alike = TEXTS if isinstance(value, str) else NUMBERS
    return dice.choice(alike if dice.random() < 0.7 else NUMBERS + TEXTS + OTHERS)


def scrambled(data, dice):
    at = dice.randrange(len(data) + 1)
    head, tail = data[:at], data[at:]
    return dice.choice([head, head + dice.randbytes(1) + tail[1:], head + dice.choice(SCRAPS) + tail, head + data])


def mutants(samples, encode=lambda value: json.dumps(value).encode(), count=CASES):
    """Each with the number of its sample."""
    for seed in range(count):
        value = samples[number := seed % len(samples)]
        for _ in range((dice := random.Random(seed)).choice([0, 1, 1, 1, 2, 3])):
            value = changed(value, dice)
        yield number, scrambled(encode(value), dice) if dice.random() < 0.25 else encode(value)


def framed(body):
    return len(body).to_bytes(4, "little") + body


def misframed(body, dice):
    """`body` after a length that is not its own."""
    near = [len(body) + off for off in (-5, -1, 1, 4) if len(body) + off >= 0]
    length = dice.choice([*near, 0, 1, 257, MAX_FRAME_BYTES, MAX_FRAME_BYTES + 1, 2**31, 2**32 - 1])
    return length.to_bytes(4, "little") + body


def spoilt_frame(data, dice):
    """A msgpack frame with another value, other bytes or another length. What is no frame gets other bytes."""
    if data != framed(body := data[4:]):
        return scrambled(data, dice)
    way = dice.choice(["value", "value", "value", "bytes", "length"])
    if way == "value":
        return framed(msgspec.msgpack.encode(changed(msgspec.msgpack.decode(body), dice)))
    return framed(scrambled(body, dice)) if way == "bytes" else misframed(body, dice)


def spoilt_resp(data, dice):
    """Replies of Redis with one line changed into a value of any type or length, or with other bytes."""
    lines = list(re.finditer(rb"(?m)^[$*:+-][^\r\n]{0,20}\r\n", data))
    if not lines or dice.random() < 0.3:
        return scrambled(data, dice)
    line = dice.choice(lines)
    numbered = dice.choice([b"$", b"*", b":"]) + str(dice.choice(NUMBERS)).encode()
    return data[: line.start()] + dice.choice([numbered, dice.choice(RESP_VALUES)]) + b"\r\n" + data[line.end() :]
