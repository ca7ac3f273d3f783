"""A soak's phases: calm, a storm of faults, calm again with as good a hit rate, and a check for leaks."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from kvloom.store.store import PARTIAL_ENTRY_SECONDS

from soak import faults
from soak.board import IDLE_ERA, NUM_CLIENTS, TIERS
from soak.deleter import Deleter
from soak.histories import fill_key_histories
from soak.long_prompts import LongPrompts
from soak.rig import Rig
from support import records

REQUESTS_PER_ERA = 8000  # the storm alternates between two sets of prompts
CLIENT_TIMEOUT_SECONDS = 120  # for the clients to start, or to stop making requests
SETTLE_SECONDS = 30  # for a check to come true after the storm
SETTLE_SECONDS_WITH_BUG = 3  # a planted bug is expected to fail a check
MAX_REPORTED_COMPLAINTS = 100

MIN_RECOVERED_SHARE = 0.9  # of the hit rate before the storm
MUST_BE_NONZERO_AFTER_STORM = (*TIERS, "least_loaded", "matched")
MAX_GROWTH_MIB = 32  # the smaller histories and the pools are still filling after the first calm phase
MAX_POOLED_SOCKETS = 96  # one for each thread that may talk to Valkey or to a peer, or serve a peer
ERROR_COUNTER_SUFFIXES = ("_errors", "_failures", "_timeouts", "corrupt_records")


@dataclass(frozen=True)
class SoakPlan:
    """Which faults a soak injects, and how long it lasts."""

    fault_kinds: list[Callable]
    seed: int
    min_storm_requests: int
    min_faults: int
    calm_requests: int  # in each calm phase
    fills_histories: bool  # before memory is first measured


def run_soak(plan, *, bug_code="", may_mount=False):
    """Run a soak on a new rig, and return its report. It has passed if the report has no complaints."""
    with contextlib.ExitStack() as stack:
        rig = Rig(stack, bug_code=bug_code, may_mount=may_mount)
        rig.start_clients(NUM_CLIENTS, plan.seed)
        try:
            report = Soak(rig, plan, SETTLE_SECONDS_WITH_BUG if bug_code else SETTLE_SECONDS).run()
        except (AssertionError, OSError, psutil.Error) as error:
            rig.board.complain(f"it could not go on: {error!r}")
            report = {}
        complaints = rig.board.complaints()
        return report | {
            "real_disk_full": may_mount,
            "complaints": complaints[:MAX_REPORTED_COMPLAINTS],
            "logs": rig.save_logs() if complaints else [],
        }


class Soak:
    """Steers the clients of a rig through the phases."""

    def __init__(self, rig, plan, settle_seconds):
        self._rig = rig
        self._board = rig.board
        self._plan = plan
        self._settle_seconds = settle_seconds
        self._last_era = IDLE_ERA
        self._daemon_mib_by_era = []  # of the permanent daemon, as each era of the storm starts

    def run(self):
        """Run all the phases, and return their figures."""
        started = time.monotonic()
        self._idle_clients()
        if self._plan.fills_histories:
            fill_key_histories(self._rig.daemons[0])
        before = self._run_calm_phase()
        resources_before = self._measure_resources()

        with Deleter(self._rig, self._plan.seed) as deleter, LongPrompts(self._rig, self._plan.seed) as long:
            storm_counts, faults_by_kind = self._run_storm()
        self._idle_clients()
        assert not self._board.complaints(), "the storm drew complaints"

        self._expect_none("no recovery", self._daemon_problems)
        recovered_at = time.time()
        deletions = deleter.finish()
        long_prompts = long.finish()
        after = self._check_recovery(before)
        self._expect_none("no recovery: unused directories", lambda: self._volumes_unused_since(recovered_at))
        daemon_errors = self._permanent_daemon_errors()
        growth_mib = self._check_for_leaks(resources_before)
        return {
            "storm": storm_counts,
            "faults": sum(faults_by_kind.values()),
            "faults_by_kind": faults_by_kind,
            "deletions": deletions,
            "long_prompts": long_prompts,
            "felt_by_daemon0": daemon_errors,
            "hit_rate_before": before["hit_rate"],
            "hit_rate_after": after["hit_rate"],
            "slowest_call_s": round(self._board.rows["slowest_call"].max(), 2),
            "memory_growth_mib": growth_mib,
            "daemon0_mib_by_era": self._daemon_mib_by_era,
            "seconds": round(time.monotonic() - started),
        }

    # Phases

    def _run_calm_phase(self):
        """Return the counts of requests with no faults. The prompts are new, so every tier must take writes too."""
        totals_before = self._board.totals()
        loaded_before = self._board.rows["loaded"].copy()
        self._board.set_era(self._new_era())
        deadline = time.monotonic() + CLIENT_TIMEOUT_SECONDS + self._plan.calm_requests / 10
        while self._counts_since(totals_before)["requests"] < self._plan.calm_requests:
            assert time.monotonic() < deadline, "the clients hang"
            self._pause_and_check_processes()
        self._idle_clients()
        loaded_by_client = self._board.rows["loaded"] - loaded_before
        return self._counts_since(totals_before) | {"least_loaded": int(min(loaded_by_client))}

    def _run_storm(self):
        """Return the counts of the requests during the storm, and those of its faults. A complaint ends it early."""
        totals_before = self._board.totals()
        eras = [self._new_era(), self._new_era()]

        def is_enough(num_faults):
            self._pause_and_check_processes()
            num_requests = self._counts_since(totals_before)["requests"]
            num_finished_eras = num_requests // REQUESTS_PER_ERA
            self._board.set_era(eras[num_finished_eras % 2])
            if num_finished_eras >= len(self._daemon_mib_by_era):
                self._daemon_mib_by_era.append(round(self._rig.daemons[0].private_mib(), 1))
            if self._board.complaints():
                return True
            return num_faults >= self._plan.min_faults and num_requests >= self._plan.min_storm_requests

        faults_by_kind = faults.run_storm(self._rig, self._plan.fault_kinds, self._plan.seed, is_enough)
        return self._counts_since(totals_before), faults_by_kind

    def _check_recovery(self, before):
        """Complain unless a calm phase does about as well as the one before the storm. Return its counts."""
        for _ in range(2):  # the first try may begin while a killed copy process is being replaced
            after = self._run_calm_phase()
            has_hit_rate = after["hit_rate"] >= MIN_RECOVERED_SHARE * before["hit_rate"]
            if has_hit_rate and all(after[name] for name in MUST_BE_NONZERO_AFTER_STORM):
                return after
        self._board.complain(f"no recovery: {before} before, and {after} after")
        return after

    def _check_for_leaks(self, resources_before):
        """Complain of any leak, and return how many MiB each permanent process has grown. It ends the processes."""
        if not self._expect_none("leaked lease", lambda: self._sum_over_daemons("leases")):
            return None

        def grown(resource, slack=0):
            """Return the processes that use more of the resource than before, with how much they use."""
            return {
                name: usage[resource]
                for name, usage in self._measure_resources().items()
                if usage[resource] > resources_before[name][resource] + slack
            }

        self._expect_none("leaked descriptor", lambda: grown("descriptors") or grown("sockets", MAX_POOLED_SOCKETS))
        self._expect_none("leaked memory", lambda: grown("arenas") or grown("mib", MAX_GROWTH_MIB))
        growth_mib = {
            name: round(usage["mib"] - resources_before[name]["mib"], 1)
            for name, usage in self._measure_resources().items()
        }

        for daemon in self._rig.daemons:
            daemon.admin.clear(tier="memory")
        # An entry that only some ranks have written takes that long to expire.
        self._expect_none(
            "leaked KV", lambda: self._sum_over_daemons("memory_bytes"), extra_seconds=PARTIAL_ENTRY_SECONDS
        )

        for member in self._rig.clients + self._rig.daemons:
            member.kill()
        self._expect_none("leaked process", self._rig.find_processes)
        return growth_mib

    # Measurements

    def _counts_since(self, totals_before):
        counts = {name: total - totals_before[name] for name, total in self._board.totals().items()}
        return counts | {"hit_rate": round(counts["loaded"] / max(counts["asked"], 1), 3)}

    def _measure_resources(self):
        """Return what each permanent process uses, by its name."""
        usage = {}
        for member in self._rig.daemons + self._rig.clients:
            if not member.is_permanent:
                continue
            num_sockets = len(member.process.net_connections("tcp"))
            usage[member.name] = {
                "sockets": num_sockets,
                "descriptors": member.process.num_fds() - num_sockets,
                "arenas": Path(f"/proc/{member.process.pid}/maps").read_text().count("memfd:"),
                "mib": member.private_mib(),
            }
        return usage

    def _volumes_unused_since(self, since):
        """Return the names of the disk directories that have no record from after that time."""

        def is_new(path):
            with contextlib.suppress(FileNotFoundError):
                return path.stat().st_mtime > since

        volumes = [volume for daemon in self._rig.daemons for volume in daemon.volumes]
        return [volume.name for volume in volumes if not any(map(is_new, records(volume)))]

    def _daemon_statuses(self):
        return [daemon.admin.status() for daemon in self._rig.daemons]

    def _sum_over_daemons(self, statistic):
        return sum(status[statistic] for status in self._daemon_statuses())

    def _daemon_problems(self):
        return [status["trouble"] for status in self._daemon_statuses() if not status["healthy"]]

    def _permanent_daemon_errors(self):
        status = self._daemon_statuses()[0]
        return {name: count for name, count in status.items() if name.endswith(ERROR_COUNTER_SUFFIXES) and count}

    # Steering and waiting

    def _new_era(self):
        """Return an era whose prompts no client has used."""
        self._last_era += 1
        return self._last_era

    def _idle_clients(self):
        """Have the clients stop making requests, and wait until all of them have."""

        def is_any_client_busy():
            self._pause_and_check_processes()
            return not self._board.rows["is_idle"].all()

        self._board.set_era(IDLE_ERA)
        self._board.rows["is_idle"] = False
        self._expect_none("a client hangs", is_any_client_busy, extra_seconds=CLIENT_TIMEOUT_SECONDS)

    def _pause_and_check_processes(self):
        """Sleep for a moment, and fail if a process has ended that no fault is acting on."""
        time.sleep(0.02)
        for member in self._rig.daemons + self._rig.clients:
            if member.lock.acquire(blocking=False):
                try:
                    member.assert_running()
                finally:
                    member.lock.release()

    def _expect_none(self, complaint, find_problem, extra_seconds=0):
        """Wait until `find_problem` finds nothing, and return True. If the time runs out, complain and return False."""
        deadline = time.monotonic() + self._settle_seconds + extra_seconds
        while problem := find_problem():
            if time.monotonic() >= deadline:
                self._board.complain(f"{complaint}: {problem}")
                return False
            time.sleep(0.1)
        return True
