"""KV-aware routing: tells a router which nodes there are, and how much of a prompt each has cached.

The answers come from the directory's hints alone. No node is asked to confirm them.
"""

import time
from collections import defaultdict
from typing import Annotated, Any

import msgspec

from kvloom.core import keys
from kvloom.core.prompt import Prompt
from kvloom.core.protocol import ModelSpec
from kvloom.daemon.admin.commands import MAX_TOKENS, PromptFields
from kvloom.daemon.fleet.directory import NODE_CACHE_SECONDS, FleetDirectory, FleetNode, anchor_set_name, entry_set_name
from kvloom.store.matching import RUN_WINDOWS, WINDOW_TOKENS

MAX_KEYS = 1 << 16  # of one query, over all models

Instance = dict[str, Any]  # one item of `instances` in a reply's JSON


class RoutingQuery(PromptFields, kw_only=True):
    """The body of a router's lookup."""

    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_TOKENS)]
    model: str | None = None  # a fingerprint; by default, every model that a node has
    stride: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None  # in place of `blend_probe_stride`


class RoutingService:
    """Answers routers. Its methods block, and raise OSError if the directory fails and ValueError for a bad query."""

    def __init__(self, directory: FleetDirectory, default_stride: int) -> None:
        self._directory = directory
        self._default_stride = default_stride
        self._model_specs: list[ModelSpec] = []  # of all nodes
        self._model_specs_fresh_until = 0.0

    def list_instances(self) -> list[Instance]:
        """Return the description of every live node."""
        return [_describe_node(node) for node in self._directory.all_nodes()]

    def look_up_prefix(self, query: RoutingQuery) -> list[Instance]:
        """Return the nodes that have a prefix of the prompt, with its length in tokens, the longest first."""
        prompt = query.to_prompt()
        specs = self._find_model_specs(query.model)
        num_keys = sum(len(prompt) // spec.chunk_size * len(spec.model().kinds) for spec in specs)
        if num_keys > MAX_KEYS:
            raise ValueError(f"the prompt has over {MAX_KEYS} chunks in all; name a model, or send less of it")
        hits = []
        for spec in specs:
            hits += self._find_prefix_hits(prompt, spec)
        return _best_first(hits)

    def look_up_segments(self, query: RoutingQuery) -> list[Instance]:
        """Return the nodes that have text from anywhere in the prompt, with its spans as far as anchors show them."""
        prompt = query.to_prompt()
        stride = query.stride or self._default_stride
        hits = []
        for spec in self._find_model_specs(query.model):
            hits += self._find_segment_hits(prompt, spec, stride)
        return _best_first(hits)

    def _find_prefix_hits(self, prompt: Prompt, spec: ModelSpec) -> list[Instance]:
        """Return each node's leading run of whole chunks, for one model."""
        model = spec.model()
        entry_keys = keys.entry_keys(keys.chunk_keys(prompt, model, spec.chunk_size), model)
        holders = self._directory.find_holders([entry_set_name(key) for key in entry_keys])
        if not holders.node_ids:
            return []
        hits = []
        for node_id in holders.node_ids[0]:
            num_entries = _count_leading_sets_with(node_id, holders.node_ids)
            num_chunks = num_entries // len(model.kinds)
            hits.append(_describe_hit(holders.nodes[node_id], spec, num_chunks * spec.chunk_size))
        return hits

    def _find_segment_hits(self, prompt: Prompt, spec: ModelSpec, stride: int) -> list[Instance]:
        """Return the spans of the prompt whose anchors each node has, for one model."""
        from kvloom.daemon.fleet.text_matching import compute_anchors  # numba is slow to import

        exact_model = spec.model()
        anchors = []
        for model in (exact_model, keys.approximate_model(exact_model)):
            scope = keys.root_key(prompt, model, spec.chunk_size)
            anchors += compute_anchors(scope, bytes(prompt.token_bytes), stride)
        anchors.sort()
        holders = self._directory.find_holders([anchor_set_name(digest) for _, digest in anchors])

        positions_by_node = defaultdict[bytes, list[int]](list)
        for (position, _), node_ids in zip(anchors, holders.node_ids, strict=True):
            for node_id in node_ids:
                positions_by_node[node_id].append(position)
        hits = []
        for node_id, positions in positions_by_node.items():
            spans = _join_into_spans(positions, stride)
            num_tokens = sum(end - start for start, end in spans)
            hits.append(_describe_hit(holders.nodes[node_id], spec, num_tokens) | {"spans": spans})
        return hits

    def _find_model_specs(self, fingerprint: str | None) -> list[ModelSpec]:
        """Return the specs with this fingerprint that any node has. With None, return all."""
        specs = self._model_specs
        if not specs or time.monotonic() > self._model_specs_fresh_until:
            specs = list(dict.fromkeys(spec for node in self._directory.all_nodes() for spec in node.models))
            self._model_specs = specs
            self._model_specs_fresh_until = time.monotonic() + NODE_CACHE_SECONDS
        return [spec for spec in specs if fingerprint in (None, spec.fingerprint)]


def _count_leading_sets_with(node_id: bytes, sets: list[set[bytes]]) -> int:
    for count, node_ids in enumerate(sets):
        if node_id not in node_ids:
            return count
    return len(sets)


def _join_into_spans(anchor_positions: list[int], stride: int) -> list[tuple[int, int]]:
    """Return the start and end of each run of anchors that are close enough to be from one passage."""
    max_gap = 2 * RUN_WINDOWS * stride  # twice the longest step between anchors, as a chunk's end can cost one
    spans: list[tuple[int, int]] = []
    for position in anchor_positions:
        start = position
        if spans and position - spans[-1][1] <= max_gap:
            start, _ = spans.pop()
        spans.append((start, position + WINDOW_TOKENS))
    return spans


def _describe_node(node: FleetNode) -> Instance:
    return {
        "name": node.name,
        "host": node.host,
        "port": node.port,
        "version": node.version,
        "entries": node.entries,
        "tls": node.tls,
        "blend": node.blend,
        **msgspec.structs.asdict(node.kind),
        "models": [msgspec.structs.asdict(spec) for spec in node.models],
    }


def _describe_hit(node: FleetNode, spec: ModelSpec, num_tokens: int) -> Instance:
    return {"name": node.name, "host": node.host, "port": node.port, "model": spec.fingerprint, "tokens": num_tokens}


def _best_first(hits: list[Instance]) -> list[Instance]:
    """Drop the hits of no tokens, and sort the rest by most tokens and then by name."""
    return sorted((hit for hit in hits if hit["tokens"]), key=lambda hit: (-hit["tokens"], hit["name"]))
