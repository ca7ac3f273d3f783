"""A client process of the soak: a fake engine that checks every byte that it loads, and times every call."""

import contextlib
import dataclasses
import itertools
import random
import sys
import time

import torch

import kvloom
from kvloom.client.rpc import Connection

from soak.board import CLIENT_TIMEOUT_SECONDS, IDLE_ERA, MAX_CALL_SECONDS, TRAP_ARMED, TRAP_SPRUNG, Board
from support import CHUNK, MODEL, UNTOUCHED, Engine, prompt, true_kv

MODELS = [
    MODEL,
    dataclasses.replace(MODEL, fingerprint="retrained"),
    dataclasses.replace(MODEL, windows=(None, 16, 16)),
]
LAYOUTS = ("token-major", "packed", "transposed")
SETTINGS_BY_CLIENT = [
    {"blend": True},
    {},
    {"transfer": "server"},
    {"blend": True},
    {"codec": "lossless"},
    {"tail": True},
]
# The same tokens have different KV under each of these.
PROMPT_IDENTITIES = [
    {},
    {"salt": "a"},
    {"salt": "b"},
    {"salt": "a", "adapter": "x"},
    {"media": [kvloom.Media("cat", 40, 30)]},
]
STRANGER_SALT = "stores nothing"  # of a tenant that must never hit
NUM_DOCUMENTS = 100
MIN_PROMPT_TOKENS = 70
MAX_PROMPT_TOKENS = 6 * CHUNK
NEW_PREFIX = [150_000] * 5  # no document has this token
IDLE_POLL_SECONDS = 0.02


class SoakClient:
    """Makes random requests forever, in every way that `Cache` offers."""

    def __init__(self, board, number, address, seed):
        self._board = board
        self._row = board.rows[number]
        self._number = number
        self._rng = random.Random(seed)
        self._silent_since = 0.0
        self._longest_silence = 0.0
        self._watch_arrivals()
        cache = kvloom.Cache(
            MODEL, address=address, timeout=CLIENT_TIMEOUT_SECONDS, threads=1, **SETTINGS_BY_CLIENT[number]
        )
        layout = LAYOUTS[number % len(LAYOUTS)]
        self._caches_and_engines = [
            (cache.for_model(model), Engine(model, MAX_PROMPT_TOKENS, layout)) for model in MODELS
        ]
        for _, engine in self._caches_and_engines:
            cache.prepare(engine.pages)

    def run(self):
        while True:
            era = int(self._row["era"])
            self._row["is_idle"] = era == IDLE_ERA
            if era == IDLE_ERA:
                time.sleep(IDLE_POLL_SECONDS)
                continue
            faults = self._serve_request(era)
            if faults["unavailable"] or faults["copier"]:
                time.sleep(IDLE_POLL_SECONDS)  # or quick misses on a dead daemon would make up the count of requests

    def _serve_request(self, era):
        """Load a random prompt and check it, and store what missed. Return the faults that the load counted."""
        cache, engine = self._rng.choice(self._caches_and_engines)
        request = self._random_prompt(era)
        load = self._rng.choice([self._load, self._load_after_async_lookup, self._load_by_layer, self._load_leased])

        faults_before = cache.faults.copy()
        engine.wipe()
        mask = load(cache, engine, request)
        faults = cache.faults - faults_before
        num_loaded = int(mask.sum())
        if problem := self._find_wrong_bytes(cache, engine, request, mask, faults):
            self._board.complain(
                f"wrong bytes: {problem}; client {self._number}, {load.__name__}, {num_loaded} tokens, {faults}"
            )

        if cache.settings.blend and self._rng.random() < 0.5:
            self._check_moved_text(cache, engine, request)
        if request.salt != STRANGER_SALT and len(request) - num_loaded >= CHUNK:
            engine.compute(request)
            store = self._rng.choice([self._store, self._store, self._store_by_layer, self._store_by_rank])
            store(cache, engine, request)

        num_bugs = cache.faults.pop("error", 0) + cache.faults.pop("protocol", 0)
        if num_bugs:
            self._board.complain("a bug became a miss; the log has its traceback")
        self._row["requests"] += 1
        self._row["asked"] += len(request)
        self._row["loaded"] += num_loaded
        return faults

    def _random_prompt(self, era):
        """Return the start of one of the era's documents. Three times in four, it is the first document."""
        identity = self._rng.choice(PROMPT_IDENTITIES) if self._rng.random() < 0.97 else {"salt": STRANGER_SALT}
        length = self._rng.randint(MIN_PROMPT_TOKENS, MAX_PROMPT_TOKENS)
        document = int(NUM_DOCUMENTS * self._rng.random() ** 16)
        return prompt(length, seed=(era, document), **identity)

    def _watch_arrivals(self):
        """End a silence whenever KV arrives. That is not seen in a copy process, whose calls are timed whole."""
        read_in_pieces = Connection.read_in_pieces

        def watched(*arguments, **options):
            with contextlib.closing(read_in_pieces(*arguments, **options)) as pieces:
                for piece in pieces:
                    if piece.slots:
                        self._end_silence()
                    yield piece

        Connection.read_in_pieces = watched

    def _end_silence(self):
        now = self._row["clock"]
        self._longest_silence = max(self._longest_silence, now - self._silent_since)
        self._silent_since = now

    def _timed(self, function, *arguments, **options):
        """Call the function and return its result. Complain if it goes on for too long with no KV arriving."""
        self._silent_since = self._row["clock"]
        self._longest_silence = 0.0
        result = function(*arguments, **options)
        self._end_silence()
        seconds = self._longest_silence
        self._row["slowest_call"] = max(self._row["slowest_call"], seconds)
        if seconds > MAX_CALL_SECONDS:
            caller = sys._getframe(1).f_code.co_name
            self._board.complain(
                f"late call: {function.__name__} in {caller} took {seconds:.2f} s; client {self._number}"
            )
        return result

    # Checks

    def _find_wrong_bytes(self, cache, engine, request, mask, faults):
        """Return what is wrong with the pages after a load that reported `mask`, or None."""
        if request.salt == STRANGER_SALT:
            has_hit = mask.any() or (cache.settings.blend and self._timed(cache.match, request))
            if has_hit:
                return "another tenant's"

        kv = engine.read()
        prompt_kv = kv[:, :, : len(request)]
        kv_after_prompt = kv[:, :, len(request) :]
        is_correct = prompt_kv == true_kv(request, cache.model)
        is_untouched = prompt_kv == UNTOUCHED
        if not is_correct[:, :, mask].all():
            return "in what was loaded"
        if not (kv_after_prompt == UNTOUCHED).all() or not (is_correct | is_untouched).all():
            return "beside what was loaded"
        if not is_untouched[:, :, ~mask].all():
            if not faults["copier"]:  # docs/reference/gpu.md allows this only of a copy process that dies
                return "true KV that was not reported"
            self._row["cut_copies"] += 1
        return None

    def _check_moved_text(self, cache, engine, request):
        """Load the request's text at a later position, as a blend does. KV that an image has touched must not come."""
        shift = len(NEW_PREFIX)
        text = kvloom.Prompt(request.tokens[: MAX_PROMPT_TOKENS - shift], adapter=request.adapter, salt=request.salt)
        moved = kvloom.Prompt([*NEW_PREFIX, *text.tokens], adapter=request.adapter, salt=request.salt)
        engine.wipe()
        text_kv = true_kv(text, cache.model)
        expected = torch.full_like(engine.read(), UNTOUCHED)

        with self._timed(cache.find, moved) as matches:
            leased = self._timed(cache.hold_pieces, moved, matches.pieces, engine.pages)
        with contextlib.closing(leased):
            if leased.pieces:
                self._timed(list, leased.copy_layers(engine.pages, engine.blocks))
            for segment in leased.pieces:
                expected[:, :, segment.start : segment.end] = text_kv[:, :, segment.start - shift : segment.end - shift]
                self._row["matched"] += segment.end - segment.start
        if not torch.equal(engine.read(), expected):
            self._board.complain(f"wrong bytes: in matched text; client {self._number}")

    # Ways to load. Each returns the mask of the tokens that it loaded.

    def _load(self, cache, engine, request):
        with self._timed(cache.lookup, request) as hit:
            mask = self._timed(cache.retrieve, request, engine.pages, engine.blocks)
        if int(mask.sum()) == hit.tokens:
            for tier, num_tokens in hit.tiers.items():
                self._row[tier] += num_tokens
        return mask

    def _load_after_async_lookup(self, cache, engine, request):
        cache.lookup_async(request).cancel()  # if it is done already, its pins must end when it is dropped
        with self._timed(cache.lookup_async(request).result):
            return self._timed(cache.retrieve, request, engine.pages, engine.blocks)

    def _load_by_layer(self, cache, engine, request):
        steps = self._timed(list, cache.retrieve_layers(request, engine.pages, engine.blocks))
        return steps[-1].mask

    def _load_leased(self, cache, engine, request):
        prefix = self._timed(cache.hold, request, engine.pages)
        time.sleep(self._rng.random() / 200)  # the other clients evict meanwhile
        end = prefix.end
        if end and self._row["lease_trap"] == TRAP_ARMED:
            self._row["lease_trap"] = TRAP_SPRUNG
            time.sleep(60)  # until `kill_client_with_lease` kills this process
        if end:
            self._timed(prefix.copy, engine.pages, engine.blocks, range(end))
        self._timed(prefix.release)
        return torch.arange(len(request)) < end

    # Ways to store

    def _store(self, cache, engine, request):
        tiers = self._rng.choice([None, None, ["memory"], ["remote"]])
        self._timed(cache.store, request, engine.pages, engine.blocks, tiers=tiers)

    def _store_by_layer(self, cache, engine, request):
        """Store a layer at a time. One store in three is abandoned after its first layer."""
        max_steps = self._rng.choice([1, None, None])
        with contextlib.closing(cache.store_layers(request, engine.pages, engine.blocks)) as steps:
            self._timed(list, itertools.islice(steps, max_steps))

    def _store_by_rank(self, cache, engine, request):
        """Store as two tensor-parallel ranks would, with two heads each."""
        for first_head in (0, 2):
            heads = slice(first_head, first_head + 2)
            keys, values = ([layer[:, :, heads] for layer in layers] for layers in engine.pages.sides)
            self._timed(cache.store, request, kvloom.Pages(keys, values, first_head), engine.blocks)


def main():
    torch.set_num_threads(1)
    folder, number, address, seed = sys.argv[1:]
    SoakClient(Board(folder), int(number), address, seed).run()
