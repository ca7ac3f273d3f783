"""Good input, made bad: by its values, which gets past a parser's first checks, or by its bytes."""

import json
import os
import random
import resource

import psutil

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
