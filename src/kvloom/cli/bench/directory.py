"""What a fleet costs its directory. The nodes are simulated: real announcers, with keys and no KV."""

import contextlib
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from kvloom.cli.bench.harness import expect, timed
from kvloom.cli.bench.valkey import own_server
from kvloom.daemon.fleet.announcer import Announcer
from kvloom.daemon.fleet.directory import DEFAULT_TTL, ID_BYTES, FleetDirectory, FleetNode, NodeFormat, entry_set
from kvloom.daemon.fleet.peers import CANDIDATES
from kvloom.store.miss_history import MissHistory

CHAIN = 32  # chunks of a lookup: 8,192 tokens
SHARED = 4  # of them, a system prompt that every node has
LOOKUPS = 1000


def measure(nodes: int, entries: int, say: Callable[[str], object]) -> dict[str, float]:
    dice, counters = random.Random(0), Counter[str]()
    shared = [dice.randbytes(32) for _ in range(SHARED)]
    own = [[dice.randbytes(32) for _ in range(max(entries, CHAIN) - SHARED)] for _ in range(nodes)]
    with own_server() as server, contextlib.ExitStack() as stack:

        def used() -> Counter[str]:
            info: dict[str, Any] = server.batch(lambda batch: batch.info())[0]
            figures: Any = {"cpu": info["used_cpu_sys"] + info["used_cpu_user"], "memory": info["used_memory"]}
            return Counter(figures)

        announcers = []
        for number in range(nodes):
            node = FleetNode(dice.randbytes(ID_BYTES), f"node-{number}", "127.0.0.1", 0, "", NodeFormat(1, 1, 256))
            announcers.append(
                Announcer(FleetDirectory(server.url), partial(_same, node), lambda key: True, counters, MissHistory())
            )
            announcers[-1].start()
            stack.callback(announcers[-1].close)
        futures.wait([announcer.flush() for announcer in announcers])
        say("idle")
        start = used()
        time.sleep(DEFAULT_TTL)
        idle = used()
        say("announcing")
        for announcer, keys in zip(announcers, own, strict=True):
            for key in (*shared, *keys):
                announcer.announce(key)
            announcer.flush().result()
        filled, total = used(), nodes * (SHARED + len(own[0]))
        say("lookups")
        directory = stack.enter_context(contextlib.closing(FleetDirectory(server.url)))
        chains = [[entry_set(key) for key in (*shared, *dice.choice(own)[: CHAIN - SHARED])] for _ in range(LOOKUPS)]
        expect("lookup", (all(directory.find_holders(chains[0])[0]), counters["fleet_errors"]), (True, 0))
        seconds = [timed(directory.find_holders, chain, CANDIDATES) for chain in chains]
        asked = used()
    return {
        "nodes": nodes,
        "entries": total,
        "bytes_an_entry": (filled["memory"] - idle["memory"]) / total,
        "server_us_an_entry": 1e6 * (filled["cpu"] - idle["cpu"]) / total,
        "server_us_a_lookup": 1e6 * (asked["cpu"] - filled["cpu"]) / LOOKUPS,
        "idle_share_of_a_core": (idle["cpu"] - start["cpu"]) / DEFAULT_TTL,
        "lookup_ms": 1e3 * statistics.median(seconds),
        "lookup_p99_ms": 1e3 * sorted(seconds)[LOOKUPS * 99 // 100],
    }


def _same(node: FleetNode) -> FleetNode:
    return node
