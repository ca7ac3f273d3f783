"""The state that the soak's processes share. It is in files, so that a killed client's counts and complaints stay."""

import time
from pathlib import Path

import numpy as np

NUM_CLIENTS = 6
CLIENT_TIMEOUT_SECONDS = 1.0  # the clients' setting `timeout`, in seconds
# A call may wait for the lower tiers, and then for a daemon that has fallen silent.
MAX_CALL_SECONDS = 2 * CLIENT_TIMEOUT_SECONDS
CLOCK_TICK_SECONDS = 0.01
MAX_CLOCK_TICK_SECONDS = 0.25  # a longer tick means that the whole machine was paused
MAX_COMPLAINT_CHARACTERS = 600

TIERS = ("memory", "disk", "peer", "remote")
COUNTERS = (
    "requests",
    "asked",  # prompt tokens
    "loaded",  # tokens of prefixes
    "matched",  # tokens that were loaded at another position
    "cut_copies",  # loads whose copy process died after it had written some KV
    *TIERS,  # the tokens that were loaded from each
)
_STATE_FIELDS = (
    "era",  # which set of prompts the client is to use
    "is_idle",
    "is_paused",
    "clock",  # in seconds; see `Board.run_clocks`
    "slowest_call",  # in seconds
    "lease_trap",
)
IDLE_ERA = 0  # in which the clients make no requests
# A client that sees its lease trap armed stops the next time that it has a lease, so that it can be killed then.
TRAP_OFF, TRAP_ARMED, TRAP_SPRUNG = range(3)


class Board:
    """A row of numbers for each client, in a mapped file, and a file of complaints."""

    def __init__(self, folder):
        row_type = np.dtype([(name, "f8") for name in COUNTERS + _STATE_FIELDS])
        path = Path(folder, "board")
        self.rows = np.memmap(path, row_type, mode="r+" if path.exists() else "w+", shape=NUM_CLIENTS)
        self._complaints_path = Path(folder, "complaints")
        self._complaints_path.touch()

    def set_era(self, era):
        """Have all the clients turn to this era's prompts."""
        self.rows["era"] = era

    def run_clocks(self):
        """Advance the clients' clocks forever. A clock stops while its client, or the whole machine, is paused."""
        while True:
            started = time.monotonic()
            time.sleep(CLOCK_TICK_SECONDS)
            elapsed = min(time.monotonic() - started, MAX_CLOCK_TICK_SECONDS)
            self.rows["clock"] += np.where(self.rows["is_paused"], 0, elapsed)

    def totals(self):
        """Return each counter's sum over the clients."""
        return {name: int(self.rows[name].sum()) for name in COUNTERS}

    def complain(self, text):
        """Record a broken promise, which fails the soak test."""
        line = " ".join(text.split())[:MAX_COMPLAINT_CHARACTERS]
        with self._complaints_path.open("a") as file:
            file.write(line + "\n")

    def complaints(self):
        """Return the complaints of all the processes so far."""
        return self._complaints_path.read_text().splitlines()
