"""A real engine in the soak's storm. `VLLM_SOAK_FAULTS` makes it longer."""

import itertools
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from soak.board import CLIENT_TIMEOUT_SECONDS
from soak.faults import SERVER_FAULTS, run_storm
from soak.rig import Rig
from support import wait_until
from vllm_engine import COLD, connector, same, tokens

FAULTS = int(os.environ.get("VLLM_SOAK_FAULTS", len(SERVER_FAULTS)))


def test_no_fault_fails_a_request_or_changes_its_answer_and_hits_come_back(cleanup, start_vllm, llama):
    rig = Rig(cleanup)
    dice = random.Random(0)
    counts = Counter()
    engine = start_vllm(
        llama, connector(address=rig.daemons[1].address, chunk_size=128, timeout=CLIENT_TIMEOUT_SECONDS)
    )
    requests = [{"tokens": tokens(300 + 20 * n, n // 2), "cache_salt": "ab"[n % 2]} for n in range(24)]
    cold = engine.generate(*(request | {"params": COLD} for request in requests))
    assert not same(cold[0], cold[2])

    with ThreadPoolExecutor(1) as pool:
        faults = pool.submit(run_storm, rig, SERVER_FAULTS, 0, lambda count: count >= FAULTS)
        while not faults.done():
            chosen = dice.sample(range(len(requests)), 4)
            for number, answer in zip(chosen, engine.generate(*(requests[n] for n in chosen)), strict=True):
                assert same(answer, cold[number])
                counts.update(requests=1, hits=bool(answer["cached"]), **answer["kvloom"]["tiers"])
    print(dict(counts), faults.result())
    assert 0 < counts["hits"] < counts["requests"]

    seeds = itertools.count(1000)
    wait_until(lambda: [engine.check({"tokens": tokens(300, seed)}) for seed in [next(seeds)] * 2] == [[0], [256]])
    wait_until(lambda: all((now := one.admin.status())["healthy"] and not now["leases"] for one in rig.daemons))
