"""The scheduler, which only rank 0 runs: it looks each request up, and plans every step's loads and stores.

Invariant: the engine is promised only tokens whose bytes are leased in RAM, so that their load cannot fail.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensorrt_llm._torch.pyexecutor.connectors import kv_cache_connector

from kvloom.client.leased import LeasedPrefix
from kvloom.client.lookup import fastest_tokens
from kvloom.core.prompt import Prompt, align_hit_end
from kvloom.core.protocol import MissReason
from kvloom.engines.bypass import Bypass, BypassCounter, as_bypass
from kvloom.engines.trtllm.worker import BlockLoad, BlockStore, KVLoomWorker, StepCopies
from kvloom.engines.wrapping import wrap_function

NO_PAGE = -1  # in the engine's block table, for a block that has no memory


@dataclass(slots=True)
class _ScheduledRequest:
    """What is kept of a request from its lookup until it finishes."""

    request: Any
    prompt: Prompt
    cache_index: int = 0  # which of the worker's `caches` has its hit
    blocks: list[int] = field(default_factory=list)  # its block table so far
    stored_end: int = 0  # the position up to which stores have been planned


class KVLoomScheduler(kv_cache_connector.KvCacheConnectorScheduler):  # type: ignore[misc]
    """The half of the connector that decides what is loaded and stored."""

    def __init__(self, llm_args: Any) -> None:
        super().__init__(llm_args)
        self.bypasses = BypassCounter()
        # By request id.
        self.python_requests: dict[int, Any] = {}  # see `_keep_python_request`
        self._requests: dict[int, _ScheduledRequest] = {}

    @property
    def _worker(self) -> KVLoomWorker:
        """The worker in this process, whose cache the scheduler shares."""
        assert KVLoomWorker.leader, "the engine registers its KV before it schedules a request"
        return KVLoomWorker.leader

    # The lookup

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        """Return how many tokens will be loaded after those that the engine has, and False, as no load is async."""
        python_request = self.python_requests.get(request.request_id, request)
        self._forget(request.request_id)  # a request that was paused starts again
        if request.is_dummy_request or KVLoomWorker.leader is None:
            return 0, False
        worker = self._worker
        worker.cache.notes.add_counters(bypasses=self.bypasses)  # the worker had no cache yet when this was made
        name = str(request.request_id)

        try:
            prompt = worker.prompt_reader.read(python_request)
        except Exception as error:  # noqa: BLE001 (the engine boundary)
            bypass = as_bypass(error)
            self.bypasses.record(bypass)
            worker.cache.notes.report_bypass(len(request.get_tokens(0)), bypass.miss_reason, name)
            return 0, False
        state = _ScheduledRequest(request, prompt)
        self._requests[request.request_id] = state  # so it is stored, even if nothing is loaded

        reason = self._reason_not_to_load(request, python_request, num_computed_tokens)
        hit = None if reason else self._lease_hit(state, num_computed_tokens)
        num_hit_tokens = hit.end - hit.start if hit else 0
        tokens_by_tier = fastest_tokens(hit.tiers, num_hit_tokens) if hit else {}
        worker.cache.note_request(
            prompt, tokens_by_tier, skip=num_computed_tokens, name=name, reason=reason or worker.miss_reason
        )
        return num_hit_tokens, False

    def _reason_not_to_load(self, request: Any, python_request: Any, num_computed_tokens: int) -> MissReason | None:
        if num_computed_tokens % self._worker.block_size:
            bypass = Bypass("partial_block", "the engine's own hit ends within a block")
            self.bypasses.record(bypass)
            return bypass.miss_reason
        if request.return_context_logits or getattr(python_request, "py_return_context_logits", False):
            return MissReason("skip_load", "the request wants its context's logits")
        return None

    def _lease_hit(self, state: _ScheduledRequest, start: int) -> LeasedPrefix | None:
        """Lease the whole blocks that are cached from `start` on, until their load. Return None for a miss."""
        worker = self._worker
        prompt = state.prompt
        limit = _round_down(len(prompt) - 1, worker.block_size)  # the engine needs the last token, for its logits
        if limit <= start:
            return None
        hits = [cache.hold(prompt, worker.pages, skip=start, limit=limit) for cache in worker.caches]
        hit = max(hits, key=lambda candidate: candidate.end)  # any other is released as it is dropped
        end = align_hit_end(prompt, hit.end, worker.block_size, whole_media=True)
        if end <= start:
            return None
        hit.end = end
        state.cache_index = hits.index(hit)
        worker.leased_hits[state.request.request_id] = hit
        return hit

    # Each step

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        """Do nothing, as the scheduler's output names the same blocks."""

    def build_connector_meta(self, scheduler_output: Any) -> StepCopies:
        """Return the loads and stores of the step that the engine has just scheduled."""
        step = StepCopies()
        for scheduled in (*scheduler_output.new_requests, *scheduler_output.cached_requests):
            if state := self._requests.get(scheduled.request_id):
                state.blocks += scheduled.new_block_ids
                self._plan_copies(step, scheduled, state)
        return step

    def _plan_copies(self, step: StepCopies, scheduled: Any, state: _ScheduledRequest) -> None:
        """Add a request's load, if one is due, and the store of the chunks that the step completes."""
        worker = self._worker
        request_id = scheduled.request_id
        paged = _tokens_with_pages(state.blocks, worker.block_size)
        blocks = [max(block, 0) for block in state.blocks]  # any valid id will do for a block that no copy touches
        computed_end = scheduled.computed_position + scheduled.num_scheduled_tokens

        if hit := worker.leased_hits.get(request_id):
            # The engine may take less than it was offered. It then computes the rest over what was loaded.
            tokens = range(max(hit.start, paged.start), min(hit.end, paged.stop))
            if tokens:
                step.loads.append(BlockLoad(request_id, state.prompt, blocks, tokens, state.cache_index))
            else:
                del worker.leased_hits[request_id]
            # In the step of a load, the engine's position leaves out the tokens that it took.
            computed_end += getattr(state.request, "py_num_connector_matched_tokens", 0)

        store_start = max(state.stored_end, paged.start)
        store_end = _round_down(min(computed_end, len(state.prompt), paged.stop), worker.cache.chunk_size)
        if store_end > store_start:
            step.stores.append(BlockStore(state.prompt.head(store_end), blocks, store_start))
            state.stored_end = store_end

    # The end of a request

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        """Forget the request. Return False, as no store is still reading its blocks."""
        self._forget(request.request_id)
        return False

    def _forget(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
        self.python_requests.pop(request_id, None)
        if KVLoomWorker.leader:
            KVLoomWorker.leader.leased_hits.pop(request_id, None)  # dropping it ends its lease


def _tokens_with_pages(blocks: list[int], block_size: int) -> range:
    """Return the positions after the last block that has no page, up to the end of the block table."""
    first_block = max((index + 1 for index, block in enumerate(blocks) if block == NO_PAGE), default=0)
    return range(first_block * block_size, len(blocks) * block_size)


def _round_down(position: int, multiple: int) -> int:
    return position // multiple * multiple


def _keep_python_request(should_add_sequence: Callable[[Any, Any], bool], manager: Any, request: Any) -> bool:
    """Keep a request's Python object for its lookup.

    The engine's first cache manager looks a request up from C++, which hides the `py_` fields that only Python has.
    It calls `should_add_sequence` just before, with the Python object.
    """
    if isinstance(manager.scheduler, KVLoomScheduler):
        manager.scheduler.python_requests[request.request_id] = request
    return should_add_sequence(manager, request)


wrap_function(kv_cache_connector.KvCacheConnectorManager, "should_add_sequence", _keep_python_request)
