"""Show that a daemon's memory levels off. It prints a report as JSON, and exits with status 1 if the memory grows.

A daemon's histories are bounded, but so large that the soak test never fills them. Here every request brings a new
tenant and a new prompt, so they fill in the first phase. The memory must then stay level through as many tenants
again, and through a storm of the soak test's faults.
"""

import argparse
import contextlib
import itertools
import json
import sys
import time

import kvloom
from kvloom.store import miss_history

from soak import faults
from soak.board import IDLE_ERA, NUM_CLIENTS
from soak.bugs import KEPT_TENANTS
from soak.deleter import Deleter
from soak.long_prompts import LongPrompts
from soak.rig import Rig
from support import CHUNK, MODEL, Engine, prompt

# Each brings three keys and three digests, so the history is full after five sixths of these.
TENANTS_PER_PHASE = miss_history.MAX_ITEMS // 2
PROMPT_TOKENS = 3 * CHUNK
SAMPLES_PER_PHASE = 8
TENANTS_PER_CONNECTION = 256
TENANTS_PER_WRITE = 16  # the others stay in RAM, which is quicker
TTL_SECONDS = 1
ERA_SECONDS = 5  # after which the storm's clients turn to new prompts
MAX_GROWTH_MIB = 4  # in one phase, which is 64 bytes for each tenant


def serve_tenants(daemon, numbers):
    """Have each of these tenants miss, store a prompt, and load it. Return the daemon's MiB as that goes on."""
    engine = Engine()
    samples = []
    for first in numbers[::TENANTS_PER_CONNECTION]:
        with kvloom.Cache(MODEL, address=daemon.address, timeout=60, blend=True, threads=1) as cache:
            expiring = cache.with_settings(ttl=TTL_SECONDS)
            for number in range(first, first + TENANTS_PER_CONNECTION):
                request = prompt(PROMPT_TOKENS, seed=number, salt=f"tenant {number}")
                writer = expiring if number % 3 else cache
                tiers = ["memory"] if number % TENANTS_PER_WRITE else None
                cache.note_request(request, {})
                assert writer.store(request, engine.pages, engine.blocks, tiers=tiers) == PROMPT_TOKENS
            assert cache.retrieve(request, engine.pages, engine.blocks).any()
        samples.append(daemon.private_mib())
    return samples


def run_storm(rig, seconds):
    """Run the soak test's storm, with new prompts all the time. Return the permanent daemon's MiB as that goes on."""
    samples = []
    started = time.monotonic()

    def is_enough(_):
        elapsed = time.monotonic() - started
        rig.board.set_era(IDLE_ERA + 1 + elapsed // ERA_SECONDS)
        samples.append(rig.daemons[0].private_mib())
        return elapsed > seconds

    rig.start_clients(NUM_CLIENTS, seed=0)
    with Deleter(rig, seed=0), LongPrompts(rig, seed=0):
        faults.run_storm(rig, faults.CLIENT_FAULTS + faults.SERVER_FAULTS, 0, is_enough)
    return samples


def highest_of_each_part(samples):
    """Return the most MiB in each of `SAMPLES_PER_PHASE` equal parts of a phase."""
    ends = [len(samples) * part // SAMPLES_PER_PHASE for part in range(SAMPLES_PER_PHASE + 1)]
    return [round(max(samples[start:end]), 1) for start, end in itertools.pairwise(ends) if start < end]


def main():
    parser = argparse.ArgumentParser(prog="soak.level", description=__doc__)
    parser.add_argument("--storm", type=int, default=180, help="seconds of faults at the end; 0 leaves them out")
    parser.add_argument("--python", default=sys.executable, help="another Python for the daemons, with kvloom's needs")
    parser.add_argument("--plant", action="store_true", help="keep every tenant's name, which this test must catch")
    args = parser.parse_args()

    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        rig = Rig(stack, bug_code=KEPT_TENANTS if args.plant else "", daemon_python=args.python)
        if rig.daemons[0].process.poll() is not None:
            sys.exit(f"the daemon did not start: {(rig.folder / 'daemon0.log').read_text()}")
        filling = serve_tenants(rig.daemons[0], range(TENANTS_PER_PHASE))
        full = serve_tenants(rig.daemons[0], range(TENANTS_PER_PHASE, 2 * TENANTS_PER_PHASE))
        mib = {"filling": highest_of_each_part(filling), "full": highest_of_each_part(full)}
        growth_mib = {"full": max(full) - max(filling)}
        if args.storm:
            # Its first half starts threads, connections and work that the other phases had no use for.
            storm = run_storm(rig, args.storm)
            mib["storm"] = highest_of_each_part(storm)
            growth_mib["storm"] = max(storm) - max(*full, *storm[: len(storm) // 2])
        complaints = rig.board.complaints()
    complaints += [f"it grew by {mib:.1f} MiB: {phase}" for phase, mib in growth_mib.items() if mib > MAX_GROWTH_MIB]
    growth_mib = {phase: round(mib, 1) for phase, mib in growth_mib.items()}
    seconds = round(time.monotonic() - started)
    print(json.dumps({"daemon_mib": mib, "growth_mib": growth_mib, "seconds": seconds, "complaints": complaints}))
    sys.exit(1 if complaints else 0)


if __name__ == "__main__":
    main()
