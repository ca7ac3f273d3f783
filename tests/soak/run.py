"""A soak: a calm spell, a storm of faults, and a calm spell that must be as good as the first."""

import contextlib
import itertools
import time
from pathlib import Path

import psutil

from kvloom.store.store import DRAFT_SECONDS

from soak import faults
from soak.board import CLIENTS, TIERS
from soak.deleter import Deleter
from soak.rig import Rig

ERA = 8000  # requests of the storm, after which it turns to its other set of prompts
START_SECONDS = 120
RECOVERED = 0.9  # of the first hit rate
MUST_LOAD = *TIERS, "least_loaded", "matched"
GROWTH_MIB = 32  # bounded histories and pools still fill after the first spell
FELT = "_errors", "_failures", "_timeouts", "corrupt_records"
POOLED_SOCKETS = 96  # one for each thread that may talk to Valkey or to a peer, or serve one


class Soak:
    def __init__(self, rig, calm, patience):
        self._patience = patience  # seconds for things to settle
        self._rig, self._board, self._calm, self._eras = rig, rig.board, calm, itertools.count(1)
        self._sizes = []  # of the lasting daemon, as each era of the storm starts

    def run(self, kinds, seed, requests, least_faults):
        started = time.monotonic()
        self._rest()
        before, used = self._calm_spell(), self._use()
        with Deleter(self._rig, seed) as deleter:
            counts, struck = self._storm(kinds, seed, requests, least_faults)
        self._rest()
        assert not self._board.complaints(), "the storm drew complaints"
        self._expect("no recovery", lambda: [one["trouble"] for one in self._statuses() if not one["healthy"]])
        deletions = deleter.finish()
        for _ in range(2):  # the first may begin while a killed copier is being replaced
            after = self._calm_spell()
            if after["hit_rate"] >= RECOVERED * before["hit_rate"] and all(map(after.get, MUST_LOAD)):
                break
        else:
            self._board.complain(f"no recovery: {before} before, and {after} after")
        felt = {name: count for name, count in self._statuses()[0].items() if name.endswith(FELT) and count}
        growth = self._check_for_leaks(used)
        return {
            "storm": counts,
            "faults": sum(struck.values()),
            "faults_by_kind": struck,
            "deletions": deletions,
            "felt_by_daemon0": felt,
            "hit_rate_before": before["hit_rate"],
            "hit_rate_after": after["hit_rate"],
            "slowest_call_s": round(self._board.rows["slowest"].max(), 2),
            "memory_growth_mib": growth,
            "daemon0_mib_by_era": self._sizes,
            "seconds": round(time.monotonic() - started),
        }

    def _calm_spell(self):
        """On prompts that no tier has yet, so every tier must take writes too."""
        start, loaded = self._board.totals(), self._board.rows["loaded"].copy()
        self._board.set_era(next(self._eras))
        deadline = time.monotonic() + START_SECONDS + self._calm / 10
        while self._since(start)["requests"] < self._calm:
            assert time.monotonic() < deadline, "the clients hang"
            self._watch()
        self._rest()
        return self._since(start) | {"least_loaded": int(min(self._board.rows["loaded"] - loaded))}  # by one client

    def _storm(self, kinds, seed, requests, least_faults):
        start, first = self._board.totals(), next(self._eras)

        def enough(count):
            self._watch()
            self._board.set_era(first + (served := self._since(start)["requests"]) // ERA % 2)
            if served // ERA >= len(self._sizes):
                self._sizes.append(round(_own_mib(self._rig.daemons[0]), 1))
            return (count >= least_faults and served >= requests) or self._board.complaints()

        struck = faults.storm(self._rig, kinds, seed, enough)
        self._eras = itertools.count(first + 2)
        return self._since(start), struck

    def _check_for_leaks(self, before):
        if not self._expect("leaked lease", lambda: sum(status["leases"] for status in self._statuses())):
            return None

        def more(name, slack=0):
            return {part: now[name] for part, now in self._use().items() if now[name] > before[part][name] + slack}

        self._expect("leaked descriptor", lambda: more("descriptors") or more("sockets", POOLED_SOCKETS))
        self._expect("leaked memory", lambda: more("arenas") or more("mib", GROWTH_MIB))
        growth = {part: round(now["mib"] - before[part]["mib"], 1) for part, now in self._use().items()}
        for daemon in self._rig.daemons:
            daemon.admin.clear(tier="memory")
        self._expect("leaked KV", lambda: sum(status["memory_bytes"] for status in self._statuses()), DRAFT_SECONDS)
        for part in self._rig.clients + self._rig.daemons:
            part.kill()
        self._expect("leaked process", self._rig.processes)
        return growth

    def _use(self):
        """Of the processes that last."""
        use = {}
        for part in (part for part in self._rig.daemons + self._rig.clients if part.lasting):
            sockets = len(part.process.net_connections("tcp"))
            use[part.name] = {
                "sockets": sockets,
                "descriptors": part.process.num_fds() - sockets,
                "arenas": Path(f"/proc/{part.process.pid}/maps").read_text().count("memfd:"),
                "mib": _own_mib(part),
            }
        return use

    def _statuses(self):
        return [daemon.admin.status() for daemon in self._rig.daemons]

    def _since(self, start):
        counts = {name: count - start[name] for name, count in self._board.totals().items()}
        return counts | {"hit_rate": round(counts["loaded"] / max(counts["asked"], 1), 3)}

    def _rest(self):
        self._board.set_era(0)
        self._board.rows["resting"] = 0
        self._expect("a client hangs", lambda: self._watch() or not self._board.rows["resting"].all(), START_SECONDS)

    def _watch(self):
        time.sleep(0.02)
        for part in self._rig.daemons + self._rig.clients:
            if part.lock.acquire(blocking=False):
                ended = part.process.poll()
                part.lock.release()
                assert ended is None, f"{part.name} ended by itself, with {ended}"

    def _expect(self, complaint, wrong, longer=0):
        deadline = time.monotonic() + self._patience + longer
        while (found := wrong()) and time.monotonic() < deadline:
            time.sleep(0.1)
        if found:
            self._board.complain(f"{complaint}: {found}")
        return not found


def _own_mib(part):
    memory = part.process.memory_info()
    return (memory.rss - memory.shared) / 2**20


def soak(kinds, seed, requests, least_faults, calm, bug="", may_mount=False):
    with contextlib.ExitStack() as stack:
        rig, report = Rig(stack, bug, may_mount), {}
        rig.add_clients(CLIENTS, seed)
        try:
            report = Soak(rig, calm, 3 if bug else 30).run(kinds, seed, requests, least_faults)
        except (AssertionError, OSError, psutil.Error) as error:
            rig.board.complain(f"it could not go on: {error!r}")
        complaints = rig.board.complaints()
        return report | {
            "real_disk_full": may_mount,
            "complaints": complaints[:100],
            "logs": complaints and rig.keep_logs(),
        }
