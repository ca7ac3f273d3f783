"""The connector's halves. Rank 0 runs both, in one process; every other rank runs a worker.

The engine cannot be told that a load failed. So a lookup promises only what rank 0 holds in RAM, and a rank whose own
load then falls short gets the bytes from rank 0. Saves end within their step, as the engine reuses blocks unannounced.
"""

import contextlib
import logging
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorrt_llm
import torch
from tensorrt_llm._torch.pyexecutor.connectors import kv_cache_connector as base
from tensorrt_llm._utils import mpi_allgather, mpi_broadcast, mpi_rank

from kvloom.checkpoint import combine
from kvloom.client.cache import Cache
from kvloom.client.cache_client import CacheClient
from kvloom.client.copy import streams
from kvloom.client.leased import LeasedPrefix
from kvloom.client.lookup import fastest_tokens
from kvloom.client.pages import Pages
from kvloom.core.model import Model
from kvloom.core.prompt import Prompt, last_stop
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import Bypass, Bypasses
from kvloom.engines.identity import of_ranks
from kvloom.engines.trtllm.identity import Identities, check_engine
from kvloom.engines.wrapping import wrap

log = logging.getLogger("kvloom")

NO_PAGE = -1  # in a block table


@dataclass(frozen=True, slots=True)
class Move:
    request: int
    prompt: Prompt
    blocks: list[int]
    tokens: range
    found_under: int = 0  # for a load: the index of the model's fingerprint that has it


@dataclass(slots=True)
class Step:
    loads: list[Move] = field(default_factory=list)
    saves: list[Move] = field(default_factory=list)


@dataclass(slots=True)
class _State:
    request: Any
    prompt: Prompt
    blocks: list[int] = field(default_factory=list)
    saved: int = 0
    found_under: int = 0


class KVLoomWorker(base.KvCacheConnectorWorker):  # type: ignore[misc]
    leader: "KVLoomWorker | None" = None  # the engine gives a scheduler no way to its worker

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        check_engine(llm_args)
        if llm_args.kv_cache_config.enable_partial_reuse:  # the engine builds its cache manager later
            llm_args.kv_cache_config.enable_partial_reuse = False
            log.info("turned enable_partial_reuse off, as a hit must start where a block does")
        self.block_size: int = llm_args.kv_cache_config.tokens_per_block
        self.held: dict[int, LeasedPrefix] = {}  # by request, on rank 0
        self.identities = Identities(llm_args, tensorrt_llm.__version__)
        self.notice = ""  # the reason to give for each miss, if KV is reused only within this run

    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        """It is [block, layer, K or V, content]. The order of the content is left unread, so only whole blocks move."""
        identity = combine(of_ranks, *mpi_allgather(self.identities.model))
        if doubt := max(mpi_allgather(self.identities.doubt)):
            self.notice = f"no_identity: {doubt}, so KV is reused only within this run of the engine"
            log.warning("%s", self.notice)
        if kv_cache_tensor.ndim != 4 or kv_cache_tensor.shape[2] > 2 or kv_cache_tensor.shape[3] % self.block_size:
            raise ValueError(f"kvloom does not know how to copy KV of shape {tuple(kv_cache_tensor.shape)}")
        if kv_cache_tensor.shape[2] == 1 and kv_cache_tensor.shape[3] != self.block_size * self.identities.latent_width:
            raise ValueError("the engine's MLA blocks are not of tokens_per_block tokens; set that to 64")
        pool = kv_cache_tensor.unflatten(3, (self.block_size, 1, -1))  # each rank's content counts as one head
        shape = pool.shape[1], self._llm_args.tensor_parallel_size, pool.shape[-1], pool.dtype
        client = CacheClient.open(engine_id=mpi_broadcast(uuid.uuid4().hex, root=0))
        if client.lossy:
            client.close()
            raise ValueError("a lossy 'codec' must tell tokens from channels, which this engine's blocks do not show")
        chunk_size = mpi_broadcast(client.chunk_size, root=0)
        self.caches = [Cache.of_client(client, Model(name, *shape), chunk_size=chunk_size) for name in identity.names]
        self.cache = self.caches[0]  # the only one that is stored to
        if self.cache.chunk_size % self.block_size:
            raise ValueError(f"'chunk_size' must be a multiple of the block size, {self.block_size}")
        self._pool, self.pages = pool, _pages(pool, mpi_rank())
        self.cache.notes.leave_to_adapter()
        for one in reversed(self.caches):
            one.introduce(str(self._llm_args.model))
        self.cache.prepare(self.pages)
        if not mpi_rank():
            KVLoomWorker.leader = self

    def start_load_kv(self, stream: Any) -> None:
        step = self._metadata or Step()
        loads, step.loads = step.loads, []  # a step with no new output leaves the last one's in place
        with self._on(stream):
            for move in loads:
                held = self.held.pop(move.request, None)
                if not all(mpi_allgather(self._load(move, held))):
                    self._load_from_leader(move, held)

    def wait_for_layer_load(self, layer_idx: int, stream: Any) -> None:
        """Loads have ended before the forward pass begins."""

    def save_kv_layer(self, layer_idx: int, stream: Any) -> None:
        """Saves begin when it has ended."""

    def wait_for_save(self, stream: Any) -> None:
        step = self._metadata or Step()
        saves, step.saves = step.saves, []
        with self._on(stream):
            for move in saves:
                self.cache.store(move.prompt, self.pages, move.blocks, skip=move.tokens.start)

    def get_finished(self, finished: list[int], started_loading: list[int]) -> tuple[list[int], list[int]]:
        return [], []

    def _load(self, move: Move, held: LeasedPrefix | None) -> bool:
        if held:
            held.copy(self.pages, move.blocks, move.tokens)
            return True
        cache = self.caches[move.found_under]
        mask = cache.retrieve(move.prompt, self.pages, move.blocks, skip=move.tokens.start, limit=move.tokens.stop)
        return int(mask.sum()) == len(move.tokens)

    def _load_from_leader(self, move: Move, held: LeasedPrefix | None) -> None:
        """A block at a time, through the engine's own transport."""
        for start in move.tokens[:: self.block_size]:
            _, layers, sides, tokens, _, dim = self._pool.shape
            block = torch.empty(1, layers, sides, tokens, self.cache.model.kv_heads, dim, dtype=self._pool.dtype)
            if held:
                held.copy(_pages(block, 0), [0] * len(move.blocks), range(start, start + tokens))
            block = mpi_broadcast(block.view(torch.uint8), root=0).view(block.dtype)
            self._pool[move.blocks[start // tokens], ..., 0, :].copy_(block[0, ..., mpi_rank(), :])

    @contextlib.contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        device = self.pages.device
        with streams.on(device, stream) if streams.has_streams(device) else contextlib.nullcontext():
            yield


class KVLoomScheduler(base.KvCacheConnectorScheduler):  # type: ignore[misc]
    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self.bypasses = Bypasses()
        self._states: dict[int, _State] = {}
        self.whole_requests: dict[int, Any] = {}  # by id; see `_note_whole_request`

    @property
    def _worker(self) -> KVLoomWorker:
        assert KVLoomWorker.leader, "the engine registers its KV before it schedules a request"
        return KVLoomWorker.leader

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        whole = self.whole_requests.get(request.request_id, request)
        self.request_finished(request, [])  # a paused request starts again
        if request.is_dummy_request or not (worker := KVLoomWorker.leader):
            return 0, False
        worker.cache.notes.leave_to_adapter(bypasses=self.bypasses)
        name = str(request.request_id)
        try:
            prompt = worker.identities.prompt(whole)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            reason = self.bypasses.count(error if isinstance(error, Bypass) else Bypass("error", repr(error)))
            worker.cache.notes.report_bypass(len(request.get_tokens(0)), MissReason.parse(reason), name)
            return 0, False
        state = self._states[request.request_id] = _State(request, prompt)
        limit = (len(prompt) - 1) // worker.block_size * worker.block_size  # the last token is computed, for its logits
        reason = ""
        if num_computed_tokens % worker.block_size:
            reason = self.bypasses.count(Bypass("partial_block", "the engine's own hit ends within a block"))
        elif request.return_context_logits or getattr(whole, "py_return_context_logits", False):
            reason = "skip_load: the request wants its context's logits"
        if reason or limit <= num_computed_tokens:
            worker.cache.note_request(prompt, {}, skip=num_computed_tokens, name=name, reason=reason or worker.notice)
            return 0, False
        holds = [cache.hold(prompt, worker.pages, skip=num_computed_tokens, limit=limit) for cache in worker.caches]
        held = max(holds, key=lambda one: one.end)  # any other is released as it is dropped
        state.found_under = holds.index(held)
        end = max(last_stop(prompt, held.end, worker.block_size, whole_media=True), held.start)
        exact = fastest_tokens(held.tiers, end - held.start)
        worker.cache.note_request(prompt, exact, skip=held.start, name=name, reason=worker.notice)
        if end == held.start:
            return 0, False
        held.end, worker.held[request.request_id] = end, held
        return end - held.start, False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        """The scheduler's output names the same blocks."""

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        step = Step()
        for data in (*scheduler_output.new_requests, *scheduler_output.cached_requests):
            if state := self._states.get(data.request_id):
                state.blocks += data.new_block_ids
                self._plan(step, data, state)
        return step

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        self._states.pop(request.request_id, None)
        self.whole_requests.pop(request.request_id, None)
        if KVLoomWorker.leader:
            KVLoomWorker.leader.held.pop(request.request_id, None)
        return False

    def _plan(self, step: Step, data: Any, state: _State) -> None:
        worker, name, prompt = self._worker, data.request_id, state.prompt
        size, chunk = worker.block_size, worker.cache.chunk_size
        first = size * max((at + 1 for at, block in enumerate(state.blocks) if block == NO_PAGE), default=0)
        blocks = [max(block, 0) for block in state.blocks]  # nothing before `first` is touched
        if held := worker.held.get(name):
            # The engine may take less than it was offered. It then computes the rest over what was loaded.
            if tokens := range(max(held.start, first), min(held.end // size, len(blocks)) * size):
                step.loads.append(Move(name, prompt, blocks, tokens, state.found_under))
            else:
                del worker.held[name]
        end = data.computed_position + data.num_scheduled_tokens
        if held:  # in a load's step, the engine's position leaves out what it took
            end += getattr(state.request, "py_num_connector_matched_tokens", 0)
        start, end = max(state.saved, first), min(end, len(prompt), len(blocks) * size) // chunk * chunk
        if end > start:
            cut, state.saved = Prompt(prompt.tokens[:end], prompt.media, prompt.adapter, prompt.salt), end
            step.saves.append(Move(name, cut, blocks, range(start, end)))


def _note_whole_request(should_add: Callable[[Any, Any], bool], manager: Any, request: Any) -> bool:
    """The engine's first cache manager looks a request up from C++, which hides all that only Python knows of it.

    It makes this call just before, with the whole request.
    """
    if isinstance(manager.scheduler, KVLoomScheduler):
        manager.scheduler.whole_requests[request.request_id] = request
    return should_add(manager, request)


wrap(base.KvCacheConnectorManager, "should_add_sequence", _note_whole_request)


def _pages(pool: torch.Tensor, first_head: int) -> Pages:
    keys, *values = (side.unbind(1) for side in pool.unbind(2))
    return Pages(keys, values[0] if values else None, first_head)
