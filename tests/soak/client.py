"""One client of the soak: an engine that checks every byte that it loads, and times every call."""

import contextlib
import dataclasses
import itertools
import random
import sys
import time

import torch

import kvloom

from soak.board import DEADLINE, LAID, TAKEN, TIMEOUT, Board
from support import CHUNK, MODEL, UNTOUCHED, Engine, prompt, true_kv

MODELS = [
    MODEL,
    dataclasses.replace(MODEL, fingerprint="retrained"),
    dataclasses.replace(MODEL, windows=(None, 16, 16)),
]
STRANGER = "stores nothing"
WHOSE = [{}, {"salt": "a"}, {"salt": "b"}, {"salt": "a", "adapter": "x"}, {"media": [kvloom.Media("cat", 40, 30)]}]
SETTINGS = [{"blend": True}, {}, {"transfer": "server"}, {"blend": True}, {"codec": "lossless"}, {"tail": True}]
DOCUMENTS, LONGEST = 100, 6 * CHUNK  # three requests in four are for the first document
LEAD = [150_000] * 5  # no document has this token


class Client:
    def __init__(self, board, number, address, seed):
        self._board, self._row, self._dice = board, board.rows[number], random.Random(seed)
        self._number = number
        cache = kvloom.Cache(MODEL, address=address, timeout=TIMEOUT, threads=1, **SETTINGS[number])
        self._caches = [cache.for_model(model) for model in MODELS]
        self._engines = [
            Engine(model, LONGEST, ("token-major", "packed", "transposed")[number % 3]) for model in MODELS
        ]
        for engine in self._engines:
            cache.prepare(engine.pages)

    def run(self):
        while True:
            self._row["resting"] = not (era := int(self._row["era"]))
            if not era or not self._request(era):
                time.sleep(0.02)  # or misses on a dead daemon would make up the count of requests

    def _request(self, era):
        dice = self._dice
        cache, engine = dice.choice(list(zip(self._caches, self._engines, strict=True)))
        whose = dice.choice(WHOSE) if dice.random() < 0.97 else {"salt": STRANGER}
        asked = prompt(dice.randint(70, LONGEST), (era, int(DOCUMENTS * dice.random() ** 16)), **whose)
        before, load = cache.faults.copy(), dice.choice([self._load, self._load_later, self._load_layers, self._hold])
        engine.wipe()
        loaded = int((mask := load(cache, engine, asked)).sum())
        if wrong := self._wrong(cache, engine, asked, mask, faults := cache.faults - before):
            self._board.complain(
                f"wrong bytes: {wrong}; client {self._number}, {load.__name__}, {loaded} tokens, {faults}"
            )
        if cache.settings.blend and dice.random() < 0.5:
            self._load_moved(cache, engine, asked)
        if asked.salt != STRANGER and len(asked) - loaded >= CHUNK:
            engine.compute(asked)
            dice.choice([self._store, self._store, self._store_layers, self._store_ranks])(cache, engine, asked)
        if cache.faults.pop("error", 0) + cache.faults.pop("protocol", 0):
            self._board.complain("a bug became a miss; the log has its traceback")
        for name, count in (("requests", 1), ("asked", len(asked)), ("loaded", loaded)):
            self._row[name] += count
        return not (faults["unavailable"] or faults["copier"])

    def _wrong(self, cache, engine, asked, mask, faults):
        if asked.salt == STRANGER and (mask.any() or (cache.settings.blend and self._call(cache.match, asked))):
            return "another tenant's"
        pool = engine.read()
        true, untouched = pool[:, :, : len(asked)] == true_kv(asked, cache.model), pool == UNTOUCHED
        if not true[:, :, mask].all():
            return "in what was loaded"
        if not (untouched[:, :, len(asked) :].all() and (true | untouched[:, :, : len(asked)]).all()):
            return "beside what was loaded"
        if not untouched[:, :, : len(asked)][:, :, ~mask].all():
            if not faults["copier"]:  # docs/reference/gpu.md allows this of a copier that dies, and of nothing else
                return "true KV that was not reported"
            self._row["cut_copies"] += 1
        return None

    def _call(self, call, *arguments, **options):
        started, result = self._row["clock"], call(*arguments, **options)
        self._row["slowest"] = max(self._row["slowest"], took := self._row["clock"] - started)
        if took > DEADLINE:
            self._board.complain(f"late call: {call.__name__} took {took:.2f} s; client {self._number}")
        return result

    def _load(self, cache, engine, asked):
        with self._call(cache.lookup, asked) as hit:
            mask = self._call(cache.retrieve, asked, engine.pages, engine.blocks)
        for tier, tokens in hit.tiers.items():
            self._row[tier] += tokens * (int(mask.sum()) == hit.tokens)
        return mask

    def _load_later(self, cache, engine, asked):
        cache.lookup_async(asked).cancel()  # or, if it is done, its pins end as it is dropped
        with self._call(cache.lookup_async(asked).result):
            return self._call(cache.retrieve, asked, engine.pages, engine.blocks)

    def _load_layers(self, cache, engine, asked):
        return self._call(list, cache.retrieve_layers(asked, engine.pages, engine.blocks))[-1].mask

    def _hold(self, cache, engine, asked):
        held = self._call(cache.hold, asked, engine.pages)
        time.sleep(self._dice.random() / 200)  # the others evict meanwhile
        if held.end and self._row["bait"] == LAID:
            self._row["bait"] = TAKEN
            time.sleep(60)  # it is killed now
        if end := held.end:
            self._call(held.copy, engine.pages, engine.blocks, range(end))
        self._call(held.release)
        return torch.arange(len(asked)) < end

    def _load_moved(self, cache, engine, asked):
        """What a blend loads: the same text later in a prompt. KV that an image has touched must not come."""
        text = kvloom.Prompt(asked.tokens[: LONGEST - len(LEAD)], adapter=asked.adapter, salt=asked.salt)
        moved = kvloom.Prompt([*LEAD, *text.tokens], adapter=asked.adapter, salt=asked.salt)
        engine.wipe()
        wanted, true = torch.full_like(engine.read(), UNTOUCHED), true_kv(text, cache.model)
        with self._call(cache.find, moved) as found:
            held = self._call(cache.hold_pieces, moved, found.pieces, engine.pages)
        with contextlib.closing(held):
            if held.pieces:
                self._call(list, held.copy_layers(engine.pages, engine.blocks))
            for piece in held.pieces:
                wanted[:, :, piece.start : piece.end] = true[:, :, piece.start - len(LEAD) : piece.end - len(LEAD)]
                self._row["matched"] += piece.end - piece.start
        if not torch.equal(engine.read(), wanted):
            self._board.complain(f"wrong bytes: in matched text; client {self._number}")

    def _store(self, cache, engine, asked):
        tiers = self._dice.choice([None, None, ["memory"], ["remote"]])
        self._call(cache.store, asked, engine.pages, engine.blocks, tiers=tiers)

    def _store_layers(self, cache, engine, asked):
        """Some are given up."""
        with contextlib.closing(cache.store_layers(asked, engine.pages, engine.blocks)) as steps:
            self._call(list, itertools.islice(steps, self._dice.choice([1, None, None])))

    def _store_ranks(self, cache, engine, asked):
        for first in (0, 2):
            share = kvloom.Pages(
                *([view[:, :, first : first + 2] for view in side] for side in engine.pages.sides), first
            )
            self._call(cache.store, asked, share, engine.blocks)


def main():
    torch.set_num_threads(1)
    folder, number, address, seed = sys.argv[1:]
    Client(Board(folder), int(number), address, seed).run()
