"""What the soak's own tenants share: each runs on a thread of the soak's process, with a client of each daemon."""

import itertools
import random
import threading

import kvloom

from soak.board import CLIENT_TIMEOUT_SECONDS
from support import MODEL, Engine, prompt


class TenantThread:
    """Calls a subclass's `_run_round` on a thread, for as long as its `with` block runs."""

    def __init__(self, rig, seed, *, prompt_tokens, round_seconds, **cache_settings):
        self._rig = rig
        self._rng = random.Random(seed)
        self._engine = Engine(tokens=prompt_tokens)
        self._caches = [
            kvloom.Cache(MODEL, address=daemon.address, timeout=CLIENT_TIMEOUT_SECONDS, **cache_settings)
            for daemon in rig.daemons
        ]
        self._prompt_tokens = prompt_tokens
        self._prompt_seeds = itertools.count()
        self._round_seconds = round_seconds
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _new_prompt(self, salt):
        return prompt(self._prompt_tokens, seed=next(self._prompt_seeds), salt=salt)

    def _run(self):
        try:
            while not self._stop.wait(self._round_seconds):
                self._run_round()
        except Exception as error:  # noqa: BLE001 (or the thread would end unnoticed)
            self._rig.board.complain(f"it could not go on: {type(self).__name__} met {error!r}")

    def _run_round(self):
        raise NotImplementedError
