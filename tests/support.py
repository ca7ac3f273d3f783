"""What the tests share: an engine whose KV is a known function of its prompt, and daemons in other processes."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch

import kvloom
from kvloom.cli.bench.layouts import make_pages
from kvloom.client.transfer import LocalTransfers
from kvloom.daemon.server import is_listening

MODEL = kvloom.Model("tests", layers=3, kv_heads=4, head_dim=8, dtype=torch.float32)
CHUNK, BLOCK = 32, 8
ENTRY = CHUNK * 3 * 4 * 8 * 2 * 4  # bytes of one chunk of MODEL
RECORD = ENTRY + 4096
UNTOUCHED = -1.0


def prompt(length, seed=0, **extras):
    """Prompts of one seed are prefixes of each other."""
    return kvloom.Prompt(np.random.default_rng(seed).integers(0, 150_000, length), **extras)


def true_kv(of, model=MODEL):
    """[layer, K or V, token, head, dim]. A token's depends on all before it, and on whose the prompt is."""
    state = zlib.crc32(repr((model.fingerprint, of.adapter, of.salt, dict(of.tags))).encode())
    media = {item.offset: item.id for item in of.media}
    states = [state := zlib.crc32(repr((token, media.get(at))).encode(), state) for at, token in enumerate(of.tokens)]
    places = torch.arange(model.layers * 2 * model.kv_heads * model.head_dim)
    places = places.view(model.layers, 2, 1, model.kv_heads, model.head_dim)
    return ((torch.tensor(states, dtype=torch.long).view(-1, 1, 1) + 7919 * places) % 2**24).to(model.dtype)


class Engine:
    """A pool of shuffled blocks."""

    device = "cpu"  # `--device` sets it for the tests that are marked `gpu`

    def __init__(self, model=MODEL, tokens=1024, layout="token-major"):
        self.model = model
        self.pages, self.pools = make_pages(model, layout, tokens // BLOCK, BLOCK, self.device)
        self._random = np.random.default_rng(0)
        self.wipe()

    def wipe(self, shuffle=True):
        if shuffle:
            self.blocks = self._random.permutation(self.pages.num_blocks).tolist()
        for pool in self.pools:
            pool.fill_(UNTOUCHED)

    def compute(self, of):
        self.wipe()
        positions = torch.arange(len(of))
        blocks = torch.tensor(self.blocks)[positions // BLOCK]
        for layer, sides in enumerate(true_kv(of, self.model)):
            for views, side in zip(self.pages.sides, sides, strict=True):
                views[layer][blocks, positions % BLOCK] = side.to(self.device)

    def read(self):
        """The whole pool in the order of the blocks, laid out as `true_kv`."""
        sides = [torch.stack([view[self.blocks].flatten(0, 1) for view in views]) for views in self.pages.sides]
        return torch.stack(sides, 1).cpu()

    def store(self, cache, of, **options):
        self.compute(of)
        return cache.store(of, self.pages, self.blocks, **options)

    def load(self, cache, of, **options):
        """The count of tokens loaded. It checks them, and that nothing else was written."""
        self.wipe()
        return self.check(of, cache.retrieve(of, self.pages, self.blocks, **options))

    def check(self, of, mask):
        assert (mask.dtype, mask.shape) == (torch.bool, (len(of),))
        wanted = torch.full_like(got := self.read(), UNTOUCHED)
        wanted[:, :, : len(of)][:, :, mask] = true_kv(of, self.model)[:, :, mask]
        assert torch.equal(got, wanted)
        return int(mask.sum())


def forbid_local_copies(set_attribute=setattr):
    """Leave only the copy process able to load and store."""
    for method in ("load", "load_layers", "store", "store_layers"):
        set_attribute(LocalTransfers, method, None)


def hit(cache, of, **options):
    with cache.lookup(of, **options) as found:
        return found.tokens


def records(disk):
    # Unlike `rglob`, `os.walk` does not fail if a daemon removes a folder meanwhile.
    files = (Path(folder, name) for folder, _, names in os.walk(disk) for name in names)
    return sorted(file for file in files if file.suffix == ".safetensors")


def record_of(disk, of, chunk, model=MODEL):
    name = kvloom.chunk_keys(of, model, CHUNK)[chunk].hex()
    return Path(disk, "v1", name[:2], f"{name}.safetensors")


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def kvloom_command(*arguments, **options):
    command = [sys.executable, "-m", "kvloom", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


class Api:
    """A free port for a daemon's `http`, and requests to it."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.endpoint = f"127.0.0.1:{spare.getsockname()[1]}"

    def send(self, method, path, body=None, headers=()):
        connection = http.client.HTTPConnection(self.endpoint, timeout=60)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
            data = (reply := connection.getresponse()).read().decode()
            return reply.status, json.loads(data) if "json" in reply.getheader("Content-Type", "") else data
        finally:
            connection.close()


class Daemon:
    """`kvloom server`. The code `first` runs in its process before it starts."""

    def __init__(self, address, *flags, first=""):
        self.address = str(address)
        self.flags = [str(flag) for flag in flags]
        self._program = ["-c", f"{first}\nfrom kvloom.cli.main import main\nmain()"] if first else ["-m", "kvloom"]
        self.start()

    def start(self):
        defaults = ["--listen", self.address, "--http", "off", "--memory", "8MiB", "--chunk-size", str(CHUNK)]
        self.process = subprocess.Popen([sys.executable, *self._program, "server", *defaults, *self.flags])
        wait_until(lambda: is_listening(self.address) or self.process.poll() is not None)
        assert self.process.poll() is None

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait()
