"""`python -m fuzz.files KIND FOLDER` reads many bad files of one kind, and prints how many it took and refused."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import yaml

from kvloom.cli.simulate import formats, sweep
from kvloom.config import load_settings
from kvloom.core import record
from kvloom.daemon.admin.state import PinRecord, State, StateFile
from kvloom.store import codecs

from fuzz.mutate import SECONDS, cap_memory, mutants

PATH = Path(sys.argv[2], "input")
SETTINGS = [
    {"memory": "1GiB", "disk": "kv", "disk_size": 10**9, "timeout": "5s", "blend": True, "blend_ratio": 0.15},
    {"remote": ["redis://:p@127.0.0.1:1/0?ttl=1h", "s3://b/p?size=1GB"], "http": "127.0.0.1:1", "chunk_size": 256},
    {"fleet": "redis://127.0.0.1:1", "fleet_listen": "[::1]:0", "fleet_token": "a" * 16, "ttl": "1h", "codec": "int8"},
    {"local_cpu": True, "max_local_cpu_size": 5.0, "local_disk": "file://kv/", "max_local_disk_size": 5.0},
    {
        "remote_url": "s3://b",
        "extra_config": {"s3_region": "r", "s3_num_io_threads": 4},
        "blend_recompute_ratios": [0.1],
    },
]
TRACES = [
    [{"timestamp": 1, "input_length": 1100, "hash_ids": [1, 2, 3]}] * 2,
    [{"timestamp": "1", "hash_ids": {"sys_prompt": [1], "history": []}}] * 2,
    [{"tokens": list(range(300)), "cache_salt": "a", "model": "m"}, {"body": {"prompt": [1, 2]}}],
]


def settings():
    for encode in (json.dumps, lambda value: yaml.dump(value, Dumper=yaml.CSafeDumper)):
        for _, data in mutants(SETTINGS, lambda value, encode=encode: encode(value).encode()):
            yield data, lambda: load_settings({}, PATH), ValueError


def traces():
    def lines(rows):
        return "\n".join(map(json.dumps, rows if isinstance(rows, list) else [rows])).encode()

    PATH.with_name("1_sys_prompt.jsonl").write_text('{"sys_prompt_id": 1, "token_length": 9}')
    for _, data in mutants(TRACES, lines):
        yield data, lambda: sweep.measure(formats.read_trace(PATH), 4096, "adaptive", 1), ValueError


def state():
    sample = msgspec.to_builtins(State(1, {"a": PinRecord([b"key"], 9)}, {"disk": {"": 4096}}))
    for _, data in mutants([json.loads(json.dumps(sample))]):
        yield data, lambda: StateFile(str(PATH)).read(), OSError


def records():
    """Past the checksum too, as if a faulty writer had sealed them."""
    plain = record.Header(b"key", b"parent", 0, 64, "model", "", 2, 2, 4096, b"scope", bytes(256), "float16:16:16")
    kv = [np.linspace(0, 1, plain.size // 2, dtype=np.float16).view(np.uint8).data]
    samples = []
    for codec in ("none", "lossless", "int8", "fp8", "int4"):
        head, *rest = record.sealed(*codecs.encode(plain, kv, codec))
        samples.append([json.loads(bytes(head[8:])), b"".join(rest)])

    def encode(value):
        head, rest = [*value, None, None][:2] if isinstance(value, list) else (value, b"")
        rest = rest if isinstance(rest, bytes) else b""
        return bytes(8) + json.dumps(head, default=repr).encode().ljust(4088) + rest

    def read():
        data = PATH.read_bytes()
        header = record.parse(data[:4096], b"key", len(data), lambda count: data[-count:])
        if header.stored and header.size < 1 << 26:  # a daemon decodes only what fits its arena
            codecs.decode(header, memoryview(data[4096:][: header.stored]), [memoryview(bytearray(header.size))])

    for _, data in mutants(samples, encode):
        yield data, read, record.BadRecord


def main():
    import kvloom.store.matching.index  # noqa: F401 (numba maps much)

    cap_memory(os.getpid())
    outcomes = Counter()
    for data, read, refusal in globals()[sys.argv[1]]():
        PATH.write_bytes(data)  # after a failure, this is the case
        signal.alarm(SECONDS)
        try:
            read()
            outcomes["taken"] += 1
        except refusal as error:
            assert 0 < len(str(error)) < 2000, str(error)[:300]
            outcomes["refused"] += 1
    print(json.dumps(outcomes))


main()
