"""Stands in for the computation of vLLM's model runner, and like it knows only the `SchedulerOutput`.

The forward pass checks all KV and state that a layer would read, and writes that of the step's tokens. Requests,
block tables, drafts and recurrent states are kept as in vLLM's `v1/worker/gpu/model_runner.py`.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from dry_gpu import context
from dry_gpu.layers import AttentionLayer, make_layers


@dataclass
class RequestState:
    block_ids: list[list[int]]
    digests: list[int]  # of the prompt, and of the tokens sampled so far
    num_computed_tokens: int  # unlike the scheduler's count, it never includes a rejected draft
    replay_start: int
    images: list[range]
    drafts: list[int] = field(default_factory=list)
    state_columns: dict[str, int] = field(default_factory=dict)  # where each recurrent layer's next step reads


@dataclass
class Query:
    """A request's part of one step."""

    req_id: str
    request: RequestState
    start: int
    end: int
    drafts: list[int]  # the last of its tokens
    digests: list[int]  # of the request's tokens, and then of the drafts
    checkpoints: dict[int, tuple[int, int]]  # by group: after how many tokens a state is exported, and to which block


class DryRunner:
    def __init__(self, model_runner):
        self._requests = {}
        self._queries = []
        self._num_spec_tokens = 0
        self._used_blocks = set()
        self.layers = make_layers(model_runner)
        self.wrong_layers = set()
        self.admissions = defaultdict(list)  # a request's cached tokens when it began, and after each preemption

    def update_requests(self, scheduled):
        for req_id in scheduled.finished_req_ids | (scheduled.preempted_req_ids or set()):
            self._requests.pop(req_id, None)
        for new in scheduled.scheduled_new_reqs:
            self._add_request(new)
        cached = scheduled.scheduled_cached_reqs
        for req_id, new_block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if new_block_ids is not None:
                self._append_blocks(self._requests[req_id], new_block_ids)
        if scheduled.new_block_ids_to_zero:
            for layer in self.layers:
                if isinstance(layer, AttentionLayer):
                    layer.pages.blocks[scheduled.new_block_ids_to_zero] = 0
        for source, target in scheduled.kv_cache_block_copies or ():
            self.copy_block(source, target)

    def copy_block(self, source, target):
        for layer in self.layers:
            layer.pages.blocks[target] = layer.pages.blocks[source]
        self._used_blocks.add(target)

    def forward(self, scheduled):
        """Run the target model."""
        self._queries = [self._make_query(req_id, scheduled) for req_id in scheduled.num_scheduled_tokens]
        self._num_spec_tokens = scheduled.num_spec_tokens_to_schedule
        for layer in self.layers:
            if not layer.is_draft:
                self._run(layer)

    def sample(self):
        """Return the new tokens of each request: its accepted drafts and one more, or none within a prefill."""
        return {query.req_id: self._sample(query) for query in self._queries}

    def postprocess(self):
        """Keep the recurrent states of accepted drafts, run the drafter, and return its drafts for each request."""
        for layer in self.layers:
            if layer.is_draft:
                self._run(layer)
            for query in self._queries:
                layer.postprocess(query)
        for query in self._queries:
            query.request.drafts = context.propose_drafts(query.request.digests[-1], self._num_spec_tokens)
        return {query.req_id: query.request.drafts for query in self._queries}

    def spoil(self):
        """Overwrite every block that a request has had."""
        if self._used_blocks:
            for layer in self.layers:
                layer.pages.blocks[sorted(self._used_blocks)] = 255
        self._used_blocks.clear()

    def _add_request(self, new):
        places = [feature.mm_position for feature in new.mm_features]
        request = RequestState(
            block_ids=[[] for _ in new.block_ids],
            digests=context.digests_of(context.with_images(new.prefill_token_ids, new.mm_features)),
            num_computed_tokens=new.num_computed_tokens,
            replay_start=new.replay_start,
            images=[range(place.offset, place.offset + place.length) for place in places],
        )
        self._append_blocks(request, new.block_ids)
        self._requests[new.req_id] = request
        self.admissions[new.req_id].append(new.num_computed_tokens)

    def _append_blocks(self, request, block_ids):
        for table, blocks in zip(request.block_ids, block_ids, strict=True):
            table.extend(blocks)
            self._used_blocks.update(blocks)

    def _make_query(self, req_id, scheduled):
        request = self._requests[req_id]
        # With async scheduling the scheduler has only placeholders, and it may pad a prompt's end with some.
        num_drafts = len(scheduled.scheduled_spec_decode_tokens.get(req_id, ()))
        drafts = (request.drafts + [context.NO_DRAFT] * num_drafts)[:num_drafts]
        by_group = scheduled.mamba_prefill_checkpoints or {}
        checkpoints = {group_id: exports[req_id] for group_id, exports in by_group.items() if req_id in exports}
        self._used_blocks.update(block for _, block in checkpoints.values())
        return Query(
            req_id=req_id,
            request=request,
            start=request.num_computed_tokens,
            end=request.num_computed_tokens + scheduled.num_scheduled_tokens[req_id],
            drafts=drafts,
            digests=request.digests + context.digests_of(drafts, request.digests[-1]),
            checkpoints=checkpoints,
        )

    def _run(self, layer):
        with layer.transfer_hooks():
            is_right = layer.forward(self._queries)
        if not is_right:
            self.wrong_layers.add(layer.name)

    def _sample(self, query):
        request = query.request
        if query.end < len(request.digests):
            request.num_computed_tokens = query.end
            return []
        tokens = []
        for draft in [*query.drafts, context.NO_DRAFT]:
            tokens.append(context.next_token(request.digests[-1]))
            request.digests.append(context.extend_digest(request.digests[-1], tokens[-1]))
            if draft != tokens[-1]:
                break
        request.num_computed_tokens = len(request.digests) - 1
        return tokens
