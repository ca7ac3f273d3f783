"""Turns valid input into bad input: by changing a value, which gets past a parser's first checks, or its bytes."""

import json
import os
import random
import re
import resource

import msgspec
import psutil

from kvloom.core.protocol import MAX_FRAME_BYTES

CASES = int(os.environ.get("FUZZ_CASES", 1500))
EXTRA_MEMORY_BYTES = 1 << 30  # the cap, beyond what a process has when it is ready
CASE_SECONDS = 20  # the cap for one case

# What the mutations put in.
NUMBERS = [0, 1, -1, 3, 255, 1025, 65_537, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64 - 1, -(2**63), 0.5, 1e308, -0.0]
TEXTS = ["", " ", "a", "0", "-1", "1e999", "nan", "9" * 5000, "é\0\n", "²", "../..", "%", ":", "::::::", "a" * 300]
OTHERS = [None, True, float("nan"), float("inf"), [], {}, [[]], [None], {"": {}}, [0] * 70_000]
JUNK = [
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
JUNK += [b"[" * 20_000, b'{"a":' * 20_000, b"\x91" * 20_000, b"\xdd\xff\xff\xff\xff", b"9" * 5000, b"\xef\xbb\xbf"]
RESP_VALUES = [b"+OK", b"-ERR no", b"-LOADING", b"_", b"#t", b",1.5", b"$0\r\n", b"$1\r\na", b"*1\r\n:1", b"*1\r\n*0"]
RESP_VALUES += [b"%1\r\n+a\r\n+b", b"*1\r\n" * 20_000 + b":1"]


def cap_memory(pid):
    """Let a process's address space grow by at most EXTRA_MEMORY_BYTES from now on."""
    process = psutil.Process(pid)
    limit = process.memory_info().vms + EXTRA_MEMORY_BYTES
    process.rlimit(resource.RLIMIT_AS, (limit, limit))


def mutate_value(value, rng):
    """Return a copy in which one value, at any depth, is replaced, removed or duplicated."""
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        return _mutate_one_item(value, rng)
    if isinstance(value, bytes) and rng.random() < 0.8:
        return rng.choice([b"", value[:-1], value * 3, rng.randbytes(len(value))])
    if rng.random() < 0.7:
        return rng.choice(TEXTS if isinstance(value, str) else NUMBERS)
    return rng.choice(NUMBERS + TEXTS + OTHERS)


def _mutate_one_item(container, rng):
    is_dict = isinstance(container, dict)
    items = list(container.items() if is_dict else enumerate(container))
    position = rng.randrange(len(items))
    name, item = items[position]
    removed = []
    duplicated = [(name, item), (f"{name}x", item)]
    replaced = [(name, mutate_value(item, rng))]
    (new_items,) = rng.choices([removed, duplicated, replaced], weights=[1, 1, 12])
    items[position : position + 1] = new_items
    return dict(items) if is_dict else [item for _, item in items]


def mutate_bytes(data, rng):
    """Return `data` with a change at one position: cut off, a byte replaced, junk inserted, or started again."""
    position = rng.randrange(len(data) + 1)
    head = data[:position]
    tail = data[position:]
    return rng.choice([head, head + rng.randbytes(1) + tail[1:], head + rng.choice(JUNK) + tail, head + data])


def encode_json(value):
    return json.dumps(value).encode()


def mutants(samples, encode=encode_json, count=CASES):
    """Yield `count` encoded mutations of the samples, each after the index of its sample. A few are unchanged."""
    for seed in range(count):
        rng = random.Random(seed)
        index = seed % len(samples)
        value = samples[index]
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            value = mutate_value(value, rng)
        data = encode(value)
        if rng.random() < 0.25:
            data = mutate_bytes(data, rng)
        yield index, data


def framed(body):
    """Return `body` after its length."""
    return len(body).to_bytes(4, "little") + body


def misframed(body, rng):
    """Return `body` after a length that is not its own."""
    near = [len(body) + error for error in (-5, -1, 1, 4) if len(body) + error >= 0]
    length = rng.choice([*near, 0, 1, 257, MAX_FRAME_BYTES, MAX_FRAME_BYTES + 1, 2**31, 2**32 - 1])
    return length.to_bytes(4, "little") + body


def mutate_frame(data, rng):
    """Return a msgpack frame with another value, other bytes or another length. What is no frame gets other bytes."""
    body = data[4:]
    if data != framed(body):
        return mutate_bytes(data, rng)
    target = rng.choice(["value", "value", "value", "bytes", "length"])
    if target == "value":
        return framed(msgspec.msgpack.encode(mutate_value(msgspec.msgpack.decode(body), rng)))
    if target == "bytes":
        return framed(mutate_bytes(body, rng))
    return misframed(body, rng)


def mutate_resp(data, rng):
    """Return replies of Redis with one line changed into a value of any type or length, or with other bytes."""
    lines = list(re.finditer(rb"(?m)^[$*:+-][^\r\n]{0,20}\r\n", data))
    if not lines or rng.random() < 0.3:
        return mutate_bytes(data, rng)
    line = rng.choice(lines)
    length_or_integer = rng.choice([b"$", b"*", b":"]) + str(rng.choice(NUMBERS)).encode()
    new_line = rng.choice([length_or_integer, rng.choice(RESP_VALUES)]) + b"\r\n"
    return data[: line.start()] + new_line + data[line.end() :]
