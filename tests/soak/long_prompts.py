"""A tenant whose prompts are larger than a daemon's RAM. It stores and loads them all through the storm."""

import time
from collections import Counter

from soak.rig import MEMORY_MIB
from soak.tenant import TenantThread
from support import CHUNK, ENTRY

LONG_TOKENS = 5 * (MEMORY_MIB << 20) // 4 // ENTRY * CHUNK  # a quarter more than RAM
ROUND_SECONDS = 3  # between prompts, each of which sweeps away much of what the other clients have cached
RECOVERY_ATTEMPTS = 3
SALT = "long"


class LongPrompts(TenantThread):
    """Stores and loads long prompts on a thread, for as long as its `with` block runs."""

    def __init__(self, rig, seed):
        super().__init__(rig, seed, prompt_tokens=LONG_TOKENS, round_seconds=ROUND_SECONDS, threads=1)
        self._counts = Counter(prompts=0, loaded_whole=0, loaded_in_part=0)

    def finish(self):
        """Once all is healthy again, have each daemon's own disk keep a long prompt whole. Return the counts."""
        for daemon, cache in zip(self._rig.daemons, self._caches, strict=True):
            for _ in range(RECOVERY_ATTEMPTS):  # a directory may only just be coming back
                num_loaded = self._store_and_load(cache, cache, tiers=["memory", "disk"])
                if num_loaded == LONG_TOKENS:
                    break
                time.sleep(ROUND_SECONDS)
            else:
                self._rig.board.complain(f"no recovery: {daemon.name} has {num_loaded} of {LONG_TOKENS} tokens")
            cache.close()
        return dict(self._counts)

    def _run_round(self):
        num_loaded = self._store_and_load(*self._rng.choices(self._caches, k=2), tiers=None)
        self._counts.update(
            prompts=1, loaded_whole=int(num_loaded == LONG_TOKENS), loaded_in_part=int(0 < num_loaded < LONG_TOKENS)
        )

    def _store_and_load(self, writer, reader, tiers):
        """Store a new prompt, load it, and check every byte. Return the number of tokens that loaded."""
        request = self._new_prompt(SALT)
        self._engine.store(writer, request, tiers=tiers)
        self._engine.wipe()
        mask = reader.retrieve(request, self._engine.pages, self._engine.blocks)
        for cache in (writer, reader):
            if cache.faults.pop("error", 0) + cache.faults.pop("protocol", 0):
                self._rig.board.complain("a bug became a miss, in a long prompt")
        try:
            return self._engine.check(request, mask)
        except AssertionError:
            self._rig.board.complain(f"wrong bytes: in a long prompt, of which {int(mask.sum())} tokens loaded")
            return 0
