"""A tenant that has its prompts cleared, or gives them a ttl, all through the storm. None may ever come back."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter

import kvloom
from kvloom.daemon.admin.clear_log import WRITE_RETRY_SECONDS

from soak.board import TIMEOUT
from support import CHUNK, MODEL, Engine, prompt

ASKED, ANSWERED = 2 * CHUNK + 20, 3 * CHUNK
TTL = 1
GRACE = 2  # seconds past a ttl, which is rounded up
RECENT = 4  # prompts that are looked for in each round, beside as many older ones


class Deleter:
    """It works on a thread, for as long as its `with` block runs."""

    def __init__(self, rig, seed):
        self._rig = rig
        self._dice = random.Random(seed)
        self._numbers = itertools.count()
        self._engine = Engine(tokens=ANSWERED)
        self._caches = [kvloom.Cache(MODEL, address=daemon.address, timeout=TIMEOUT) for daemon in rig.daemons]
        self._gone = []  # each prompt that must never load again, and why
        self._expiring = []  # each prompt with a ttl, and when it must have gone
        self._counts = Counter(cleared=0, expired=0, clears_with_errors=0)
        self._errors = Counter()  # by the kind of place that a clear named
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def finish(self):
        """Once all is healthy again, clear one more prompt and look for all of them. Returns the counts."""
        deadline = time.monotonic() + 3 * WRITE_RETRY_SECONDS  # a daemon may still be on its way back to the log
        while (failed := self._clear_one()) and time.monotonic() < deadline:
            time.sleep(0.2)
        if failed:
            self._rig.board.complain(f"no recovery: a clear still ends with {failed}")
        self._note_expired()
        for one, why in self._gone:
            self._look_for(one, why)
        for cache in self._caches:
            cache.close()
        return {**self._counts, "errors": dict(self._errors)}

    def _run(self):
        try:
            while not self._stop.wait(0.2):
                self._expiring.append((self._spread("expiring", ttl=TTL), time.time() + TTL + GRACE))
                self._clear_one()
                self._note_expired()
                older = self._dice.sample(self._gone, min(len(self._gone), RECENT))
                for one, why in self._gone[-RECENT:] + older:
                    self._look_for(one, why)
        except Exception as error:  # noqa: BLE001 (or the thread would end unnoticed)
            self._rig.board.complain(f"it could not go on: the deleter met {error!r}")

    def _spread(self, salt, ttl=None):
        """Store a new prompt with its answer through one daemon, and load it through the other."""
        new = prompt(ANSWERED, seed=next(self._numbers), salt=salt)
        writer, reader = self._dice.sample(self._caches, 2)
        self._engine.store(writer.with_settings(ttl=ttl) if ttl else writer, new)
        time.sleep(self._dice.choice([0, 0.1]))  # some writes are still under way
        self._load(reader, new)
        return new

    def _clear_one(self):
        """Return what the clear said is left. The daemon that is never killed leads it."""
        new, failed = self._spread("leaving"), {"command": "no answer"}
        with contextlib.suppress(OSError):
            admin = self._rig.daemons[0].admin
            result = admin.clear(new.head(ASKED)) if self._dice.random() < 0.7 else admin.clear(salt="leaving")
            failed = result["failed"]
        self._counts["clears_with_errors" if failed else "cleared"] += 1
        self._errors.update(place.split()[0] for place in failed)
        if not failed:
            self._gone.append((new, "cleared"))
        return failed

    def _note_expired(self):
        while self._expiring and self._expiring[0][1] < time.time():
            self._gone.append((self._expiring.pop(0)[0], "expired"))
            self._counts["expired"] += 1

    def _look_for(self, one, why):
        for number, cache in enumerate(self._caches):
            for skip in range(0, ANSWERED, CHUNK):
                if self._load(cache, one, skip):
                    self._rig.board.complain(f"came back: {why} KV from token {skip} on, through daemon{number}")
                    return

    def _load(self, cache, one, skip=0):
        return int(cache.retrieve(one, self._engine.pages, self._engine.blocks, skip=skip).sum())
