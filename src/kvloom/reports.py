"""What a client tells its daemon for the operator's sake: its requests, counts, timings and models.

None of it is answered, so none of it makes a request wait.
"""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Mapping

from kvloom import wire
from kvloom.client import CacheFault, Client

MAX_TIMINGS, MAX_MODELS = 4096, 64


class Reports:
    def __init__(self, client: Client) -> None:
        self.totals: dict[str, Mapping[str, int]] = {"faults": client.faults}  # running counts, by what they count
        self.timings: deque[tuple[str, float]] = deque(maxlen=MAX_TIMINGS)
        self._client = client
        self._told: dict[str, Counter[str]] = {}
        self._models: dict[wire.Card, str] = {}
        self._introduced: tuple[object, object] = None, None  # to which connection, and which models
        self._tallying = threading.Lock()
        client.on_tick = self.tally

    def introduce(self, card: wire.Card, name: str = "") -> None:
        """It is told again to a daemon that restarts."""
        if card not in self._models or (name and self._models[card] != name[-256:]):
            self._models = dict([*self._models.items(), (card, name[-256:])][-MAX_MODELS:])

    def send(self, message: wire.Served | wire.Retain | wire.Claim) -> None:
        with contextlib.suppress(CacheFault, ValueError):  # such as a name that is not Unicode
            if (connection := self._client.connection()).operates:
                connection.send(message)

    def tally(self) -> None:
        """Send what is new, unless another thread is doing so."""
        if self._tallying.acquire(blocking=False):
            try:
                with contextlib.suppress(CacheFault, ValueError):
                    self._tally()
            finally:
                self._tallying.release()

    def _tally(self) -> None:
        if not (connection := self._client.connection()).operates:
            return
        now = {name: Counter(dict(counts)) for name, counts in list(self.totals.items())}
        counts = {name: dict(news) for name in now if (news := now[name] - self._told.get(name, Counter()))}
        timings = [self.timings.popleft() for _ in range(len(self.timings))]
        models, known = self._models, self._introduced
        new = [] if known[0] is connection.ids and known[1] is models else list(models.items())
        self._told, self._introduced = now, (connection.ids, models)
        if counts or timings or new:
            connection.send(wire.Tally(0, counts, [(what, min(took, 86_400)) for what, took in timings], new))
