"""From what an operator names, a model or a prompt, to fingerprints and keys."""

import asyncio
from dataclasses import dataclass

from kvloom import wire
from kvloom.chain import Chain
from kvloom.commands import Target
from kvloom.keys import approximate_model, fingerprints_of
from kvloom.model import Model
from kvloom.operate.traffic import Traffic
from kvloom.prompt import Prompt
from kvloom.store.store import Store

MAX_KEYS = 1 << 16  # of one command, over all models


@dataclass(frozen=True, slots=True)
class Sought:
    """A prompt under one model."""

    request: wire.Served
    tails: dict[bytes, int]  # the entries of each short chunk that it could end with, and that chunk's tokens

    @property
    def keys(self) -> list[bytes]:
        return [*self.request.keys, *self.tails]

    def run(self, present: set[bytes]) -> int:
        """Its leading tokens, if those keys are there."""
        request = self.request
        entries = next((at for at, key in enumerate(request.keys) if key not in present), None)
        if entries is not None:
            return entries // request.width * request.chunk_size
        tail = max((tokens for key, tokens in self.tails.items() if key in present), default=0)
        return len(request.keys) // request.width * request.chunk_size + tail


class Targets:
    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store, self._traffic = store, traffic
        self._names: dict[str, str] = {}  # by fingerprint
        self._stored_as: dict[str, str] = {}  # each derived fingerprint's own

    def introduce(self, card: wire.Card, name: str) -> None:
        self._store.note_model(card)
        known = {one.fingerprint for one in self._store.cards}
        names = self._names | ({card.fingerprint: name} if name else {})
        self._names = {fingerprint: names[fingerprint] for fingerprint in known & names.keys()}
        self._stored_as = {derived: own for own in known for derived in fingerprints_of(own)}

    def name_of(self, fingerprint: str) -> str | None:
        return self._names.get(self._stored_as.get(fingerprint, fingerprint))

    def models(self) -> list[dict[str, object]]:
        return [
            {"name": self.name_of(card.fingerprint), "fingerprint": card.fingerprint, "dtype": card.dtype}
            for card in self._store.cards
        ]

    def fingerprints(self, model: str, stored: set[str]) -> set[str]:
        """All under which the named model's KV is kept. `stored` are those that records have."""
        if named := {fingerprint for fingerprint, name in self._names.items() if name == model}:
            return set().union(*map(fingerprints_of, named))
        known = stored | {card.fingerprint for card in self._store.cards}
        near = {model} if model in known or len(model) < 4 else {one for one in known if one.startswith(model)}
        if len(near) > 1:
            raise ValueError(f"{len(near)} fingerprints start with {model!r}; give more of it")
        return fingerprints_of(near.pop() if near else model)

    def knows(self, fingerprints: set[str]) -> bool:
        return any(card.fingerprint in fingerprints for card in self._store.cards)

    async def resolve(self, target: Target, blended: bool = False) -> list[Sought]:
        """Under each model that it may mean, the one in use last first. `blended` adds where blends store it."""
        if (target.tokens is None) == (target.request is None):
            raise ValueError("give either a prompt's tokens, or a recent request")
        if target.request is not None:
            if target.salt is not None or target.adapter is not None or target.tags or target.media:
                raise ValueError("a request has its own salt, adapter, tags and media")
            return [Sought(one.request, {}) for one in self._traffic.find(target.request)]
        cards = list(reversed(self._store.cards))
        if (model := target.card.fingerprint if target.card else target.model) is not None:
            wanted = self.fingerprints(model, set())
            cards = [card for card in cards if card.fingerprint in wanted]
        cards += [target.card] if target.card and target.card not in cards else []
        if not cards:
            known = ", ".join(sorted({self.name_of(one.fingerprint) or one.fingerprint for one in self._store.cards}))
            what = "a model" if model is None else f"the model {model!r}"
            raise ValueError(
                f"no engine with {what} has joined this daemon since its start; it knows {known or 'none'}"
            )
        prompt = target.prompt()
        if sum(len(prompt) // card.chunk_size * len(card.model().kinds) for card in cards) > MAX_KEYS:
            raise ValueError(f"the prompt has over {MAX_KEYS} chunks in all; name a model, or send less of it")
        models = [(card.model(), card.chunk_size) for card in cards]
        models += [(approximate_model(one), size) for one, size in models if blended]
        return await asyncio.to_thread(lambda: [_seek(prompt, *one) for one in models])


def _seek(prompt: Prompt, model: Model, chunk_size: int) -> Sought:
    chain = Chain.of(prompt, model, chunk_size, window_only=False)
    last = chain.tokens // chain.chunk_size
    ends = chain.tail_ends(last)[:64]
    return Sought(chain.served(), {key: end - chain.tokens for end in ends for key in chain.tail_keys(last, end)})
