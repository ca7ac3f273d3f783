"""The connector's halves. Rank 0 runs both, in one process; every other rank runs a worker.

The engine cannot be told that a load failed. So a lookup promises only what rank 0 holds in RAM, and a rank whose own
load then falls short gets the bytes from rank 0. Saves end within their step, as the engine reuses blocks unannounced.
"""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorrt_llm
import torch
from tensorrt_llm._torch.pyexecutor.connectors import kv_cache_connector as base
from tensorrt_llm._utils import mpi_allgather, mpi_broadcast, mpi_rank

from kvloom.cache import Cache
from kvloom.checkpoint import Unidentified
from kvloom.engines.bypass import Bypass, Bypasses
from kvloom.engines.stops import last_stop
from kvloom.engines.trtllm.identity import Identities, check_engine
from kvloom.kv import streams
from kvloom.kv.held import Held
from kvloom.kv.lookup import Hit
from kvloom.kv.pages import Pages
from kvloom.model import UNIDENTIFIED, Model
from kvloom.prompt import Prompt

log = logging.getLogger("kvloom")

NO_PAGE = -1  # in a block table


@dataclass(frozen=True, slots=True)
class Move:
    request: int
    prompt: Prompt
    blocks: list[int]
    tokens: range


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


class KVLoomWorker(base.KvCacheConnectorWorker):  # type: ignore[misc]
    leader: "KVLoomWorker | None" = None  # the engine gives a scheduler no way to its worker

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        check_engine(llm_args)
        if llm_args.kv_cache_config.enable_partial_reuse:  # the engine builds its cache manager later
            llm_args.kv_cache_config.enable_partial_reuse = False
            log.info("turned enable_partial_reuse off, as a hit must start where a block does")
        self.block_size: int = llm_args.kv_cache_config.tokens_per_block
        self.held: dict[int, Held] = {}  # by request, on rank 0
        self.identities: Identities | None = None
        with contextlib.suppress(Unidentified):
            self.identities = Identities(llm_args, tensorrt_llm.__version__)

    def register_kv_caches(self, kv_cache_tensor: torch.Tensor) -> None:
        """It is [block, layer, K or V, content]. The order of the content is left unread, so only whole blocks move."""
        names = set(mpi_allgather(self.identities and self.identities.model))
        if kv_cache_tensor.ndim != 4 or kv_cache_tensor.shape[2] > 2 or kv_cache_tensor.shape[3] % self.block_size:
            raise ValueError(f"kvloom does not know how to copy KV of shape {tuple(kv_cache_tensor.shape)}")
        if self.identities is None or len(names) > 1:
            raise ValueError("kvloom needs every rank to load the same model from its own, unchanged files")
        if kv_cache_tensor.shape[2] == 1 and kv_cache_tensor.shape[3] != self.block_size * self.identities.latent_width:
            raise ValueError("the engine's MLA blocks are not of tokens_per_block tokens; set that to 64")
        pool = kv_cache_tensor.unflatten(3, (self.block_size, 1, -1))  # each rank's content counts as one head
        shape = pool.shape[1], self._llm_args.tensor_parallel_size, pool.shape[-1], pool.dtype
        cache = Cache(UNIDENTIFIED, engine_id=mpi_broadcast(uuid.uuid4().hex, root=0))
        if cache.lossy:
            cache.close()
            raise ValueError("a lossy 'codec' must tell tokens from channels, which this engine's blocks do not show")
        self.cache = cache.for_model(
            Model(self.identities.model, *shape), chunk_size=mpi_broadcast(cache.chunk_size, root=0)
        )
        if self.cache.chunk_size % self.block_size:
            raise ValueError(f"'chunk_size' must be a multiple of the block size, {self.block_size}")
        self._pool, self.pages = pool, _pages(pool, mpi_rank())
        self.cache.notes.leave_to_adapter()
        self.cache.introduce()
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

    def _load(self, move: Move, held: Held | None) -> bool:
        if held:
            held.copy(self.pages, move.blocks, move.tokens)
            return True
        mask = self.cache.retrieve(move.prompt, self.pages, move.blocks, skip=move.tokens.start, limit=move.tokens.stop)
        return int(mask.sum()) == len(move.tokens)

    def _load_from_leader(self, move: Move, held: Held | None) -> None:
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

    @property
    def _worker(self) -> KVLoomWorker:
        assert KVLoomWorker.leader, "the engine registers its KV before it schedules a request"
        return KVLoomWorker.leader

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        self.request_finished(request, [])  # a paused request starts again
        if request.is_dummy_request or not (worker := KVLoomWorker.leader) or not worker.identities:
            return 0, False
        worker.cache.notes.leave_to_adapter(bypasses=self.bypasses)
        name = str(request.request_id)
        try:
            prompt = worker.identities.prompt(request)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            reason = self.bypasses.count(error if isinstance(error, Bypass) else Bypass("error", repr(error)))
            worker.cache.notes.bypassed(len(request.get_tokens(0)), reason, name)
            return 0, False
        self._states[request.request_id] = _State(request, prompt)
        limit = (len(prompt) - 1) // worker.block_size * worker.block_size  # the last token is computed, for its logits
        reason = ""
        if num_computed_tokens % worker.block_size:
            reason = self.bypasses.count(Bypass("partial_block", "the engine's own hit ends within a block"))
        elif request.return_context_logits or getattr(request, "py_return_context_logits", False):
            reason = "skip_load: the request wants its context's logits"
        if reason or limit <= num_computed_tokens:
            worker.cache.note_request(prompt, {}, skip=num_computed_tokens, name=name, reason=reason)
            return 0, False
        held = worker.cache.hold(prompt, worker.pages, skip=num_computed_tokens, limit=limit)
        end = max(last_stop(prompt, held.end, worker.block_size, whole_media=True), held.start)
        exact = Hit(held.end, held.tiers).tiers_of(end - held.start)
        worker.cache.note_request(prompt, exact, skip=held.start, name=name)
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
                step.loads.append(Move(name, prompt, blocks, tokens))
            else:
                del worker.held[name]
        end = data.computed_position + data.num_scheduled_tokens
        if held:  # in a load's step, the engine's position leaves out what it took
            end += getattr(state.request, "py_num_connector_matched_tokens", 0)
        start, end = max(state.saved, first), min(end, len(prompt), len(blocks) * size) // chunk * chunk
        if end > start:
            cut, state.saved = Prompt(prompt.tokens[:end], prompt.media, prompt.adapter, prompt.salt), end
            step.saves.append(Move(name, cut, blocks, range(start, end)))


def _pages(pool: torch.Tensor, first_head: int) -> Pages:
    keys, *values = (side.unbind(1) for side in pool.unbind(2))
    return Pages(keys, values[0] if values else None, first_head)
