"""`python -m fuzz.files KIND FOLDER` reads many bad files of one kind, and prints how many it took and refused.

Each kind has a generator of cases: a file's bytes, a call that reads the file, and the error with which it may refuse.
"""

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
from kvloom.daemon.admin.state import PinRecord, PinsAndQuotas, StateFile
from kvloom.store import codecs

from fuzz.mutate import CASE_SECONDS, cap_memory, encode_json, mutants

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


def settings_cases():
    def encode_yaml(value):
        return yaml.dump(value, Dumper=yaml.CSafeDumper).encode()

    for encode in (encode_json, encode_yaml):
        for _, data in mutants(SETTINGS, encode):
            yield data, lambda: load_settings({}, PATH), ValueError


def trace_cases():
    def encode_lines(value):
        rows = value if isinstance(value, list) else [value]
        return b"\n".join(encode_json(row) for row in rows)

    PATH.with_name("1_sys_prompt.jsonl").write_text('{"sys_prompt_id": 1, "token_length": 9}')
    for _, data in mutants(TRACES, encode_lines):
        yield data, lambda: sweep.measure_capacity(formats.read_trace(PATH), 4096, "adaptive", 1), ValueError


def state_cases():
    sample = msgspec.to_builtins(PinsAndQuotas(1, {"a": PinRecord([b"key"], 9)}, {"disk": {"": 4096}}))
    for _, data in mutants([json.loads(json.dumps(sample))]):
        yield data, lambda: StateFile(str(PATH)).read(), OSError


def record_cases():
    """The checksum is not verified, as a faulty writer would have given a bad record a right one."""
    raw_header = record.Header(b"key", b"parent", 0, 64, "model", "", 2, 2, 4096, b"scope", bytes(256), "float16:16:16")
    kv = [np.linspace(0, 1, raw_header.kv_bytes // 2, dtype=np.float16).view(np.uint8).data]
    samples = []  # each is the JSON of a header block, and the bytes after that block
    for codec in ("none", "lossless", "int8", "fp8", "int4"):
        header_block, *rest = record.build_record(*codecs.encode(raw_header, kv, codec))
        samples.append([json.loads(bytes(header_block[8:])), b"".join(rest)])

    def encode(value):
        # A mutation may have left the sample any number of items, or replaced all of it.
        items = value if isinstance(value, list) else [value]
        document, rest = [*items, None, None][:2]
        if not isinstance(rest, bytes):
            rest = b""
        return bytes(8) + json.dumps(document, default=repr).encode().ljust(record.HEADER_BYTES - 8) + rest

    def read():
        data = PATH.read_bytes()
        header = record.parse(data[: record.HEADER_BYTES], b"key", len(data), lambda count: data[-count:])
        if header.encoded_bytes and header.kv_bytes < 1 << 26:  # a daemon decodes only what fits its arena
            encoded = data[record.HEADER_BYTES :][: header.encoded_bytes]
            codecs.decode(header, memoryview(encoded), [memoryview(bytearray(header.kv_bytes))])

    for _, data in mutants(samples, encode):
        yield data, read, record.BadRecord


CASES_BY_KIND = {"settings": settings_cases, "traces": trace_cases, "state": state_cases, "records": record_cases}


def main():
    import kvloom.store.matching.index  # noqa: F401 (numba maps much memory, so it must come before the cap)

    cap_memory(os.getpid())
    outcomes = Counter()
    for data, read, allowed_error in CASES_BY_KIND[sys.argv[1]]():
        PATH.write_bytes(data)  # after a failure, the file shows the case
        signal.alarm(CASE_SECONDS)
        try:
            read()
            outcomes["taken"] += 1
        except allowed_error as error:
            assert 0 < len(str(error)) < 2000, str(error)[:300]
            outcomes["refused"] += 1
    print(json.dumps(outcomes))


main()
