"""What a router asks of the directory: who is there, and who holds how much of a prompt. It keeps no state."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from kvloom.core import keys
from kvloom.core.keys import entry_keys
from kvloom.core.model import Model
from kvloom.core.protocol import ModelSpec
from kvloom.daemon.admin.commands import MAX_TOKENS, PromptFields
from kvloom.daemon.fleet.directory import KNOWN_SECONDS, FleetDirectory, FleetNode, anchor_set, entry_set
from kvloom.store.matching import RUN, WINDOW

MAX_KEYS = 1 << 16  # of one question, over all models


class RoutingQuery(PromptFields, kw_only=True):
    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_TOKENS)]
    model: str | None = None  # a fingerprint; by default, each that a node has
    stride: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None


class RoutingService:
    """Its methods block. They raise OSError for the directory, and ValueError for the question."""

    def __init__(self, directory: FleetDirectory, stride: int) -> None:
        self._directory, self._stride = directory, stride
        self._cards: tuple[float, list[ModelSpec]] = 0.0, []

    def instances(self) -> list[dict[str, Any]]:
        return [
            _named(node)
            | {"version": node.version, "entries": node.entries, "tls": node.tls, "blend": node.blend}
            | msgspec.structs.asdict(node.kind)
            | {"models": [msgspec.structs.asdict(card) for card in node.models]}
            for node in self._directory.all_nodes()
        ]

    def lookup(self, question: RoutingQuery) -> list[dict[str, Any]]:
        """Each node's leading run of whole chunks."""
        prompt, rows, models = question.prompt(), [], list(self._models(question))
        if sum(len(prompt) // card.chunk_size * len(model.kinds) for card, model in models) > MAX_KEYS:
            raise ValueError(f"the prompt has over {MAX_KEYS} chunks in all; name a model, or send less of it")
        for card, model in models:
            chain = entry_keys(keys.chunk_keys(prompt, model, card.chunk_size), model)
            holders, nodes = self._directory.find_holders([entry_set(key) for key in chain])
            for name in holders[0] if holders else ():
                run = next((at for at, ids in enumerate(holders) if name not in ids), len(holders))
                rows.append(_row(nodes[name], card, run // len(model.kinds) * card.chunk_size))
        return _best_first(rows)

    def blend_lookup(self, question: RoutingQuery) -> list[dict[str, Any]]:
        """Where each node's text is, as far as anchors show it."""
        from kvloom.daemon.fleet import text_matching  # numba is slow to import

        prompt, rows, stride = question.prompt(), [], question.stride or self._stride
        for card, model in self._models(question):
            scopes = [keys.root_key(prompt, one, card.chunk_size) for one in (model, keys.approximate_model(model))]
            probes = sorted(
                pair for scope in scopes for pair in text_matching.anchors(scope, bytes(prompt.packed), stride)
            )
            holders, nodes = self._directory.find_holders([anchor_set(digest) for _, digest in probes])
            spans = defaultdict[bytes, list[list[int]]](list)
            for (place, _), ids in zip(probes, holders, strict=True):
                for own in (spans[name] for name in ids):
                    if own and place - own[-1][1] <= 2 * RUN * stride:  # a chunk's end can cost an anchor
                        own[-1][1] = place + WINDOW
                    else:
                        own.append([place, place + WINDOW])
            for name, own in spans.items():
                rows.append(_row(nodes[name], card, sum(end - start for start, end in own)) | {"spans": own})
        return _best_first(rows)

    def _models(self, question: RoutingQuery) -> Iterator[tuple[ModelSpec, Model]]:
        until, cards = self._cards
        if time.monotonic() > until or not cards:
            cards = list(dict.fromkeys(card for node in self._directory.all_nodes() for card in node.models))
            self._cards = time.monotonic() + KNOWN_SECONDS, cards
        for card in cards:
            if question.model in (None, card.fingerprint):
                yield card, card.model()


def _named(node: FleetNode) -> dict[str, Any]:
    return {"name": node.name, "host": node.host, "port": node.port}


def _row(node: FleetNode, card: ModelSpec, tokens: int) -> dict[str, Any]:
    return _named(node) | {"model": card.fingerprint, "tokens": tokens}


def _best_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted((row for row in rows if row["tokens"]), key=lambda row: (-row["tokens"], row["name"]))
