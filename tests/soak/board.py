"""What the soak's processes tell each other. It is in files, so a killed client's counts and complaints stay."""

import time
from pathlib import Path

import numpy as np

CLIENTS = 6
TIERS = ("memory", "disk", "peer", "remote")
COUNTS = ("requests", "asked", "loaded", "matched", "cut_copies", *TIERS)
LAID, TAKEN = 1, 2  # a bait asks a client to stop while it holds a lease
TIMEOUT = 1.0
DEADLINE = 2 * TIMEOUT  # a call may wait on lower tiers, and then on a daemon that has fallen silent


class Board:
    def __init__(self, folder):
        self._complaints, path = Path(folder, "complaints"), Path(folder, "board")
        row = np.dtype([(name, "f8") for name in (*COUNTS, "slowest", "era", "resting", "clock", "paused", "bait")])
        self.rows = np.memmap(path, row, "r+" if path.exists() else "w+", shape=CLIENTS)
        self._complaints.touch()

    def set_era(self, era):
        """Each era has prompts of its own. In era 0 the clients rest."""
        self.rows["era"] = era

    def keep_time(self):
        """For the clients, from outside them. A clock stands while its client is paused, or the whole machine is."""
        while True:
            before = time.monotonic()
            time.sleep(0.01)
            self.rows["clock"] += min(time.monotonic() - before, 0.25) * (1 - self.rows["paused"])

    def totals(self):
        return {name: int(self.rows[name].sum()) for name in COUNTS}

    def complain(self, text):
        with self._complaints.open("a") as file:
            file.write(" ".join(text.split())[:600] + "\n")

    def complaints(self):
        return self._complaints.read_text().splitlines()
