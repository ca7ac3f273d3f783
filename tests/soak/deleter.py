"""A tenant that has its prompts cleared, or gives them a ttl, all through the storm. None may ever load again."""

import itertools
import time
from collections import Counter, deque

from kvloom.daemon.admin.clear.log import WRITE_RETRY_SECONDS

from soak.tenant import TenantThread
from support import CHUNK

# A prompt is stored with its answer, and cleared by the question alone.
QUESTION_TOKENS = 2 * CHUNK + 20
STORED_TOKENS = 3 * CHUNK
TTL_SECONDS = 1
EXPIRY_GRACE_SECONDS = 2  # because a ttl is rounded up
ROUND_SECONDS = 0.2
CHECKS_PER_ROUND = 4  # of the newest deleted prompts, and as many of any age
CLEARED_SALT = "leaving"
EXPIRING_SALT = "expiring"


class Deleter(TenantThread):
    """Stores and deletes prompts on a thread, for as long as its `with` block runs."""

    def __init__(self, rig, seed):
        super().__init__(rig, seed, prompt_tokens=STORED_TOKENS, round_seconds=ROUND_SECONDS)
        self._deleted = []  # each prompt that must never load again, with "cleared" or "expired"
        self._expiring = deque()  # the time by which each prompt with a ttl must be gone, with the prompt
        self._counts = Counter(cleared=0, expired=0, clears_with_errors=0)
        self._clear_errors = Counter()  # by the kind of place that a clear could not reach

    def finish(self):
        """Once all is healthy again, clear one more prompt and check every deleted one. Return the counts."""
        deadline = time.monotonic() + 3 * WRITE_RETRY_SECONDS  # a daemon may still be reconnecting to the log of clears
        while failures := self._store_and_clear():
            if time.monotonic() >= deadline:
                self._rig.board.complain(f"no recovery: a clear still ends with {failures}")
                break
            time.sleep(ROUND_SECONDS)
        self._collect_expired()
        self._check_gone(self._deleted)
        for cache in self._caches:
            cache.close()
        return {**self._counts, "errors": dict(self._clear_errors)}

    def _run_round(self):
        expiring = self._store_on_both_daemons(EXPIRING_SALT, ttl=TTL_SECONDS)
        self._expiring.append((time.time() + TTL_SECONDS + EXPIRY_GRACE_SECONDS, expiring))
        self._store_and_clear()
        self._collect_expired()
        of_any_age = self._rng.sample(self._deleted, min(len(self._deleted), CHECKS_PER_ROUND))
        self._check_gone(self._deleted[-CHECKS_PER_ROUND:] + of_any_age)

    def _store_on_both_daemons(self, salt, ttl=None):
        """Store a new prompt through one daemon, load it through the other, and return it."""
        new_prompt = self._new_prompt(salt)
        writer, reader = self._rng.sample(self._caches, 2)
        self._engine.store(writer.with_settings(ttl=ttl) if ttl else writer, new_prompt)
        time.sleep(self._rng.choice([0, 0.1]))  # without the pause, the writes to lower tiers are still under way
        self._load(reader, new_prompt)
        return new_prompt

    def _store_and_clear(self):
        """Store a new prompt, and clear it or its whole tenant. Return the places where the clear failed."""
        new_prompt = self._store_on_both_daemons(CLEARED_SALT)
        admin = self._rig.daemons[0].admin  # that daemon is never killed
        try:
            if self._rng.random() < 0.7:
                failures = admin.clear(new_prompt.head(QUESTION_TOKENS))["failed"]
            else:
                failures = admin.clear(salt=CLEARED_SALT)["failed"]
        except OSError:
            failures = {"command": "no answer"}

        if failures:
            self._counts["clears_with_errors"] += 1
            self._clear_errors.update(place.split()[0] for place in failures)
        else:
            self._counts["cleared"] += 1
            self._deleted.append((new_prompt, "cleared"))
        return failures

    def _collect_expired(self):
        while self._expiring:
            gone_by, expiring = self._expiring[0]
            if gone_by >= time.time():
                return
            self._expiring.popleft()
            self._deleted.append((expiring, "expired"))
            self._counts["expired"] += 1

    def _check_gone(self, deleted):
        """Complain of each of these prompts that loads, from any chunk on and through either daemon."""
        for deleted_prompt, reason in deleted:
            for number, skip in itertools.product(range(len(self._caches)), range(0, STORED_TOKENS, CHUNK)):
                if self._load(self._caches[number], deleted_prompt, skip):
                    self._rig.board.complain(f"came back: {reason} KV from token {skip} on, through daemon{number}")
                    break

    def _load(self, cache, request, skip=0):
        """Return the number of tokens that load."""
        return int(cache.retrieve(request, self._engine.pages, self._engine.blocks, skip=skip).sum())
