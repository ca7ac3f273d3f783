"""The announcer on its own, with a real directory."""

import contextlib
import random
import threading
import tracemalloc
from collections import Counter

import pytest

from kvloom.core.urls import Url
from kvloom.daemon.fleet import announcer
from kvloom.daemon.fleet.directory import FleetDirectory, FleetNode, NodeFormat, anchor_set_name, entry_set_name
from kvloom.store.miss_history import MissHistory

from support import wait_until

NODE = FleetNode(b"12345678", "node", "127.0.0.1", 1, "", NodeFormat(protocol=1, schema=1, chunk_size=256))
ANCHOR = b"anchor.."


class Node:
    """A node that has keys and no KV."""

    def __init__(self, fleet):
        self.keys = set()
        self.counters = Counter()
        self.directory = FleetDirectory(Url.parse(fleet))
        self.announcer = announcer.Announcer(
            self.directory, lambda: NODE, self.keys.__contains__, self.counters, MissHistory()
        )
        self.announcer.start()

    def set_keys(self, keys):
        changed = self.keys ^ set(keys)
        self.keys ^= changed
        for key in changed:
            self.announcer.announce(key)
        self.announcer.flush().result()

    def hinted(self, keys):
        holders = self.directory.find_holders(list(map(entry_set_name, keys)))
        return [key for key, node_ids in zip(keys, holders.node_ids, strict=True) if node_ids]


@pytest.fixture
def node(fleet):
    node = Node(fleet)
    with contextlib.closing(node.announcer):
        yield node


def make_keys(count):
    rng = random.Random(0)
    return [rng.randbytes(32) for _ in range(count)]


def test_a_key_takes_fewer_bytes_than_its_own(node, monkeypatch):
    monkeypatch.setattr(node.directory, "add_hints", lambda hints: None)  # which is slow under tracemalloc
    keys = make_keys(40_000)
    node.set_keys(keys[:20_000])  # the shards, whose number is fixed
    node.keys.update(keys)
    tracemalloc.start()
    try:
        for key in keys[20_000:]:
            node.announcer.announce(key)
        node.announcer.flush().result()
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/kvloom/*")])
    finally:
        tracemalloc.stop()
    assert node.counters["fleet_announced"] == len(keys)
    assert 0 < sum(trace.size for trace in snapshot.traces) < 32 * len(keys)


def test_a_chunks_entries_and_anchors_come_and_go_apart(node):
    (key,) = make_keys(1)
    keys = [key, key + b"\1"]
    node.set_keys(keys)
    for _ in range(2):
        node.announcer.announce(key, ANCHOR)
    node.set_keys([key])
    assert (node.hinted(keys), node.counters["fleet_announced"]) == ([key], 3)
    assert node.directory.find_holders([anchor_set_name(ANCHOR)]).node_ids == [{NODE.id}]
    node.set_keys([])
    assert node.hinted(keys) == []
    assert node.directory.find_holders([anchor_set_name(ANCHOR)]).node_ids == [set()]


@pytest.mark.parametrize("fails", [False, True])
def test_withdrawals_are_dropped_only_while_the_directory_fails(fails, node, monkeypatch):
    monkeypatch.setattr(announcer, "MAX_WITHDRAWALS", announcer.BATCH_KEYS)
    keys = make_keys(4 * announcer.BATCH_KEYS)
    node.set_keys(keys)
    is_down = threading.Event()
    remove_hints = node.directory.remove_hints

    def remove_unless_down(hints):
        if is_down.is_set():
            raise OSError("it is down")
        remove_hints(hints)

    monkeypatch.setattr(node.directory, "remove_hints", remove_unless_down)
    if fails:
        is_down.set()
    node.set_keys([])
    wait_until(lambda: not fails or node.counters["fleet_errors"] > 1)
    is_down.clear()
    wait_until(lambda: not node.announcer.last_error)
    node.announcer.flush().result()
    num_left = len(node.hinted(keys))
    assert 0 < num_left < len(keys) if fails else num_left == 0
