"""What each kind of layer reads and writes in a step. Specs, groups and tensors are those that vLLM chose."""

import contextlib

import numpy as np
from vllm.distributed import get_dcp_group, get_tp_group, kv_transfer
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec, SparseCacheRole

from dry_gpu.pages import Pages, is_opaque, name_heads

WRONG = 1 << 32  # no context has this digest


def make_layers(model_runner):
    """Return the layers that own KV or state, in the model's order."""
    group_ids = {
        name: group_id
        for group_id, group in enumerate(model_runner.kv_cache_config.kv_cache_groups)
        for name in group.layer_names
    }
    layers = []
    for name, config in model_runner.get_kv_cache_layer_configs().items():
        if isinstance(config.spec, MambaSpec):
            layer_cls = RecurrentLayer
        elif issubclass(config.manager_cls, managers.CircularBufferManager):
            layer_cls = RingLayer
        elif issubclass(config.manager_cls, managers.DFlashSlidingWindowManager):
            layer_cls = DraftWindowLayer
        else:
            layer_cls = DraftLayer if config.is_draft else AttentionLayer
        layers.append(layer_cls(model_runner, name, group_ids[name]))
    return layers


def _total_num_kv_heads(model_runner, attention):
    """Return the KV heads of a layer over all ranks. They may differ between a model's layers."""
    for model in filter(None, [model_runner.get_model(), model_runner.get_draft_model()]):
        for parent in model.modules():
            if attention in parent.children():
                for module in (*parent.children(), parent):
                    if hasattr(module, "total_num_kv_heads"):
                        return module.total_num_kv_heads
    return model_runner.model_config.get_total_num_kv_heads()


class Layer:
    """Each subclass has a `kind`: the manual's words for what the layer keeps."""

    is_draft = False

    def __init__(self, model_runner, name, group_id):
        self.name = name
        self.group_id = group_id
        self.group = model_runner.kv_cache_config.kv_cache_groups[group_id]
        self.spec = self.group.kv_cache_specs[name]
        self.module = model_runner.compilation_config.static_forward_context[name]
        self.tensor = model_runner.kv_caches_by_layer[name]
        tp = get_tp_group()
        heads = name_heads(self.spec, _total_num_kv_heads(model_runner, self.module), tp.rank_in_group, tp.world_size)
        self.pages = Pages(name, self.spec, self.tensor, model_runner.kv_cache_config.num_blocks, heads)

    def forward(self, queries):
        """Write the step's KV or state, and return whether all that the layer read was right."""
        raise NotImplementedError

    def postprocess(self, query):
        """Do what follows sampling."""

    @contextlib.contextmanager
    def transfer_hooks(self):
        """Call the connector around the layer, as `maybe_transfer_kv_layer` does."""
        has_hooks = kv_transfer.has_kv_transfer_group() and isinstance(self.module, Attention | MLAAttention)
        if has_hooks:
            kv_transfer.get_kv_transfer_group().wait_for_layer_load(self.name)
        yield
        if has_hooks:
            kv_transfer.get_kv_transfer_group().save_kv_layer(self.name, self.tensor, None)


class AttentionLayer(Layer):
    """Has a state for each token or, if it compresses, for each `tokens_per_state` of them."""

    def __init__(self, model_runner, name, group_id):
        super().__init__(model_runner, name, group_id)
        self._dcp_size = get_dcp_group().world_size if self.group.dcp_sharded else 1
        self._dcp_rank = get_dcp_group().rank_in_group if self.group.dcp_sharded else 0
        self._interleave = model_runner.cp_interleave
        self._replay_tokens = max(group.prefix_replay_tokens for group in model_runner.kv_cache_config.kv_cache_groups)
        self._sees_whole_images = model_runner.model_config.is_mm_prefix_lm

    @property
    def kind(self):
        if self.spec.cache_role == SparseCacheRole.INDEXER:
            return "indexer"
        if self.spec.tokens_per_state > 1:
            return "compressed KV"
        if issubclass(self.group.manager_cls, managers.ChunkedLocalAttentionManager):
            kind = "chunked local attention"
        elif issubclass(self.group.manager_cls, managers.SlidingWindowManager):
            kind = "sliding window"
        else:
            kind = "MLA" if isinstance(self.spec, MLAAttentionSpec) else "full attention"
        return f"{kind} (packed)" if is_opaque(self.spec) else kind

    def forward(self, queries):
        # A request may hit blocks that another request writes in the same step, so all write before any reads.
        for query in queries:
            self.pages.write(*self._locate(query, self._first_written(query), query.end, self._digests(query)))
        return all(self._reads_right(query) for query in queries)

    def _reads_right(self, query):
        end = min(self._first_written(query), query.end)
        return self.pages.holds(*self._locate(query, self._first_read(query), end, self._digests(query)))

    def _digests(self, query):
        """Return the digest that each position's KV stands for."""
        digests = np.array(query.digests)
        for image in query.request.images:
            if self._sees_whole_images and query.end in image[1:]:  # its tokens would not see the rest of it
                digests[max(image.start, query.start) : query.end] = WRONG
        return digests

    def _first_read(self, query):
        """Return the first position that the step's first token attends to."""
        params = self.group.manager_config.params
        if issubclass(self.group.manager_cls, managers.ChunkedLocalAttentionManager):
            return query.start - query.start % params.attention_chunk_size
        if issubclass(self.group.manager_cls, managers.SlidingWindowManager):
            first = max(0, query.start - params.sliding_window + 1)
            return first if self.group.prefix_cacheable else max(first, query.request.replay_start)
        return 0

    def _first_written(self, query):
        """Return where the step's writes begin. A replay rebuilds windows, and leaves cached KV alone."""
        if query.request.replay_start and self.group.prefix_cacheable:
            return max(query.start, query.request.replay_start + self._replay_tokens)
        return query.start

    def _locate(self, query, start, end, digests):
        """Return the blocks, offsets and digests of this rank's states whose last token is in `[start, end)`."""
        tokens_per_state = self.spec.tokens_per_state
        states = np.arange(start // tokens_per_state, end // tokens_per_state)
        # With decode context parallelism, the ranks take turns at runs of `cp_kv_cache_interleave_size`.
        states = states[states // self._interleave % self._dcp_size == self._dcp_rank]
        local = states // (self._interleave * self._dcp_size) * self._interleave + states % self._interleave
        columns, offsets = np.divmod(local, self.spec.num_states)
        blocks = np.array(query.request.block_ids[self.group_id])[columns]
        return blocks, offsets, digests[(states + 1) * tokens_per_state - 1]


class DraftLayer(AttentionLayer):
    """A drafter's layer. It runs after sampling, and a position's KV depends on the tokens that follow it."""

    is_draft = True
    kind = "draft KV"

    def __init__(self, model_runner, name, group_id):
        super().__init__(model_runner, name, group_id)
        self._lookahead = model_runner.vllm_config.num_prefill_lookahead_tokens

    def _digests(self, query):
        """Positions of rejected drafts, and those whose next tokens are not yet known, get wrong bytes."""
        digests = np.full(len(query.digests), WRONG)
        final = query.request.digests[self._lookahead :][: query.request.num_computed_tokens]
        digests[: len(final)] = final
        return digests

    def _first_written(self, query):
        num_known_before = len(query.digests) - len(query.drafts)
        return max(0, min(super()._first_written(query), num_known_before - self._lookahead))


class DraftWindowLayer(DraftLayer):
    """A DFlash drafter's sliding window. It is only read after the last token, and only that tail has blocks."""

    kind = "draft KV (sliding window)"

    def _first_read(self, query):
        if query.end < len(query.digests):  # drafts within a prefill are discarded
            return query.end
        return max(0, query.request.num_computed_tokens - self.group.manager_config.params.sliding_window + 1)

    def forward(self, queries):
        for query in queries:
            blocks, offsets, digests = self._locate(query, self._first_written(query), query.end, self._digests(query))
            backed = blocks != NULL_BLOCK_ID
            self.pages.write(blocks[backed], offsets[backed], digests[backed])
        return all(self._reads_right(query) for query in queries)


class RingLayer(Layer):
    """Has one block for each request, which is never cached. It is only overwritten here."""

    kind = "ring buffer"

    def forward(self, queries):
        for query in queries:
            self.pages.blocks[query.request.block_ids[self.group_id]] = 255
        return True


class RecurrentLayer(Layer):
    """Has one state in a page. It moves through the block table as in vLLM's `v1/worker/mamba_utils.py`."""

    kind = "recurrent state"

    def forward(self, queries):
        is_right = all(self._reads_right(query) for query in queries)
        for query in queries:
            # The state before the first draft is the running one. That after each draft has a speculative block.
            for offset, end in enumerate(range(query.end - len(query.drafts), query.end + 1)):
                self._write(self._block(query, self._column(query.end) + offset), query.digests[end - 1])
            if self.group_id in query.checkpoints:
                num_tokens, block = query.checkpoints[self.group_id]
                self._write(block, query.digests[query.start + num_tokens - 1])
        return is_right

    def postprocess(self, query):
        """Select the state of the last accepted draft. If accepted drafts fill a block, copy its state there."""
        running = self._column(query.end)
        before_drafts = query.end - len(query.drafts)
        computed = query.request.num_computed_tokens
        query.request.state_columns[self.name] = running + computed - before_drafts
        boundary = computed - computed % self.spec.block_size
        if query.drafts and boundary >= before_drafts:
            source = self._block(query, running + boundary - before_drafts)
            self.pages.blocks[self._block(query, self._column(boundary))] = self.pages.blocks[source].clone()
            if self._column(boundary) == running:
                query.request.state_columns[self.name] = running

    def _reads_right(self, query):
        if query.start == 0:
            return True
        column = query.request.state_columns.get(self.name, self._column(query.start))
        return self.pages.holds([self._block(query, column)], [0], [query.digests[query.start - 1]])

    def _column(self, num_tokens):
        return (num_tokens - 1) // self.spec.block_size

    def _block(self, query, column):
        return query.request.block_ids[self.group_id][column]

    def _write(self, block, digest):
        self.pages.write([block], [0], [digest])
