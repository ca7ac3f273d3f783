"""The fleet's directory in Valkey or Redis: which nodes are alive, and which of them contain an entry or an anchor.

An anchor is the digest of a few tokens of stored text; see `text_matching`. Every name starts with `PREFIX:fleet:`.

    node:ID         one node's `FleetNode`, which expires without heartbeats
    node            the set of those IDs
    kind:FORMAT     the `FleetNode` of one node with this `NodeFormat`, which expires likewise
    kind            the set of those FORMATs
    eKEY            the set of the nodes that contain an entry
    aANCHOR         the set of the nodes that contain an anchor, each followed by the start of the chunk's key
    note:NAME       a note of the fleet's log of clears

Invariant: all but the notes is a hint with an expiry. It may be lost, stale or emptied at any time, and that costs only
hits. The notes have no expiry, and the nodes write them again if they are lost.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from redis.client import Pipeline

from kvloom.core.parsing import parse_ttl
from kvloom.core.protocol import ModelSpec
from kvloom.core.urls import Url
from kvloom.store.selection import CHAIN_HASH_BYTES
from kvloom.store.tiers import redis_connection

NODE_ID_BYTES = 8
DEFAULT_NODE_TTL_SECONDS = 15.0  # seconds after its last heartbeat for which a node counts as alive
HINT_TTL_SECONDS = 6 * 3600
NODE_CACHE_SECONDS = 1.0  # for which a node's description is not read again
_HINTED_HASH_BYTES = 12  # of a key's chain hash, which are all that the directory learns
# A roster is a set of names, with a `FleetNode` stored for each.
_NODE_ROSTER = b"node"
_FORMAT_ROSTER = b"kind"

Hint = tuple[bytes, bytes]  # the name of a set, and a member of it that starts with a node's id


class NodeFormat(msgspec.Struct, frozen=True):
    """What nodes must agree on to serve each other. The directory stores the fields by name."""

    protocol: int  # the version of `peer_protocol`
    schema: int  # the version of the keys
    chunk_size: int

    def describe_mismatch(self, other: "NodeFormat") -> str | None:
        """Return the first way in which `other` differs from this format, or None if they are equal."""
        for field in self.__struct_fields__:
            ours = getattr(self, field)
            theirs = getattr(other, field)
            if theirs != ours:
                return f"its {field} is {theirs}, and not {ours}"
        return None


class FleetNode(msgspec.Struct):
    """A daemon's description of itself. The directory stores the fields by name."""

    id: bytes  # new at each start
    name: str
    host: str  # where peers reach it
    port: Annotated[int, msgspec.Meta(ge=0, le=65_535)]
    machine: str  # a node that listens on loopback can serve only those with the same `machine`
    kind: NodeFormat
    version: str = ""  # of kvloom
    tls: bool = False
    blend: bool = False  # whether it announces anchors
    entries: int = 0
    models: list[ModelSpec] = []


class Holders(NamedTuple):
    """The live nodes that some sets of hints name."""

    node_ids: list[set[bytes]]  # for each set
    nodes: dict[bytes, FleetNode]  # by id


class HeartbeatResult(NamedTuple):
    """What the directory still had when a node's heartbeat arrived."""

    had_node: bool
    had_all_hints: bool


class _CachedNode(NamedTuple):
    node: FleetNode
    fresh_until: float


def entry_set_name(key: bytes) -> bytes:
    """Return the name of the set of the nodes that contain an entry."""
    # Most of the chunk's digest is left out: with the whole key, a reader of the directory could ask for the KV.
    return b"e" + key[:_HINTED_HASH_BYTES] + key[CHAIN_HASH_BYTES:]


def key_start_in(set_name: bytes) -> bytes:
    """Return the first bytes of the key that has this `entry_set_name`."""
    return set_name[1 : 1 + _HINTED_HASH_BYTES]


def anchor_set_name(anchor: bytes) -> bytes:
    """Return the name of the set of the nodes that contain an anchor."""
    return b"a" + anchor


class FleetDirectory:
    """A client of the directory, for any thread. Its methods block, and raise OSError if the server fails."""

    def __init__(self, url: Url) -> None:
        url.allow_only(["ttl", *redis_connection.CONNECTION_OPTIONS])
        self.url = url
        self.node_ttl = url.option("ttl", parse_ttl) or DEFAULT_NODE_TTL_SECONDS
        self.server = redis_connection.RedisConnection(url)
        self._prefix = f"{self.server.prefix}:fleet:".encode()
        self._node_cache: dict[bytes, _CachedNode] = {}  # replaced and never changed, so it needs no lock

    # Nodes

    def heartbeat(self, node: FleetNode, sample_hints: Sequence[Hint]) -> HeartbeatResult:
        """List `node` for another `node_ttl`. Return whether it and `sample_hints` were still there."""
        description = msgspec.msgpack.encode(node)
        ttl_ms = round(1000 * self.node_ttl)

        def join_roster(pipeline: Pipeline, roster: bytes, name: bytes) -> None:
            pipeline.set(self._description_key(roster, name), description, px=ttl_ms)
            pipeline.sadd(self._prefix + roster, name)
            pipeline.expire(self._prefix + roster, HINT_TTL_SECONDS)

        def queue_commands(pipeline: Pipeline) -> None:
            pipeline.exists(self._description_key(_NODE_ROSTER, node.id))
            for set_name, member in sample_hints:
                pipeline.sismember(self._prefix + set_name, member)  # type: ignore[arg-type]  # it takes bytes too
            join_roster(pipeline, _NODE_ROSTER, node.id)
            # One node stands for its format, so that nobody has to read all nodes to find an incompatible one.
            join_roster(pipeline, _FORMAT_ROSTER, msgspec.msgpack.encode(node.kind))

        had_node, *later_replies = self._run_pipeline(queue_commands)
        return HeartbeatResult(had_node=bool(had_node), had_all_hints=all(later_replies[: len(sample_hints)]))

    def remove_node(self, node_id: bytes) -> None:
        """Unlist a node that is stopping. Its hints go when they expire, or when a lookup meets them."""

        def queue_commands(pipeline: Pipeline) -> None:
            pipeline.unlink(self._description_key(_NODE_ROSTER, node_id))
            pipeline.srem(self._prefix + _NODE_ROSTER, node_id)

        self._run_pipeline(queue_commands)

    def live_nodes(self, node_ids: Collection[bytes]) -> dict[bytes, FleetNode]:
        """Return those of the nodes that are alive, by id. The answer may be `NODE_CACHE_SECONDS` old."""
        now = time.monotonic()
        cache = {node_id: cached for node_id, cached in self._node_cache.items() if cached.fresh_until > now}
        uncached = [node_id for node_id in node_ids if node_id not in cache]
        if uncached:
            for node_id, node in self._read_descriptions(_NODE_ROSTER, uncached).items():
                cache[node_id] = _CachedNode(node, fresh_until=now + NODE_CACHE_SECONDS)
        self._node_cache = cache
        return {node_id: cache[node_id].node for node_id in node_ids if node_id in cache}

    def all_nodes(self) -> list[FleetNode]:
        """Return every live node, sorted by name."""
        return self._read_roster(_NODE_ROSTER)

    def one_node_per_format(self) -> list[FleetNode]:
        """Return a live node of each format that the fleet has, sorted by name."""
        return self._read_roster(_FORMAT_ROSTER)

    def _read_roster(self, roster: bytes) -> list[FleetNode]:
        """Return a roster's live nodes, and remove the names of its dead ones."""
        (names,) = self._run_pipeline(lambda pipeline: pipeline.smembers(self._prefix + roster), list[bytes])
        alive = self._read_descriptions(roster, names)
        self._remove_if_allowed([(roster, name) for name in names if name not in alive])
        return sorted(alive.values(), key=lambda node: node.name)

    def _read_descriptions(self, roster: bytes, names: list[bytes]) -> dict[bytes, FleetNode]:
        """Return the nodes that are stored for a roster's `names`, without any that is gone or unreadable."""

        def queue_commands(pipeline: Pipeline) -> None:
            for name in names:
                pipeline.get(self._description_key(roster, name))

        descriptions = self._run_pipeline(queue_commands, bytes | None)
        nodes = {}
        for name, description in zip(names, descriptions, strict=True):
            with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
                nodes[name] = msgspec.msgpack.decode(description or b"", type=FleetNode)
        return nodes

    def _description_key(self, roster: bytes, name: bytes) -> bytes:
        return self._prefix + roster + b":" + name

    # Hints

    def add_hints(self, hints: Iterable[Hint]) -> None:
        """Add hints, and start the expiry of their sets anew."""

        def queue_commands(pipeline: Pipeline) -> None:
            for set_name, member in hints:
                pipeline.sadd(self._prefix + set_name, member)
                pipeline.expire(self._prefix + set_name, HINT_TTL_SECONDS)

        self._run_pipeline(queue_commands)

    def remove_hints(self, hints: Iterable[Hint]) -> None:
        """Remove hints. One that is not there is no error."""

        def queue_commands(pipeline: Pipeline) -> None:
            for set_name, member in hints:
                pipeline.srem(self._prefix + set_name, member)

        self._run_pipeline(queue_commands)

    def find_holders(self, set_names: Sequence[bytes], sample_size: int | None = None) -> Holders:
        """Return the live nodes in each set, or in a random sample of it. Remove the hints of dead nodes."""

        def queue_commands(pipeline: Pipeline) -> None:
            for set_name in set_names:
                if sample_size:
                    pipeline.srandmember(self._prefix + set_name, sample_size)
                else:
                    pipeline.smembers(self._prefix + set_name)

        members_by_set: list[list[bytes]] = self._run_pipeline(queue_commands, list[bytes])
        ids_by_set = [{member[:NODE_ID_BYTES] for member in members} for members in members_by_set]
        nodes = self.live_nodes(set().union(*ids_by_set))
        dead_hints = [
            (set_name, member)
            for set_name, members in zip(set_names, members_by_set, strict=True)
            for member in members
            if member[:NODE_ID_BYTES] not in nodes
        ]
        self._remove_if_allowed(dead_hints)
        return Holders([nodes.keys() & node_ids for node_ids in ids_by_set], nodes)

    def _remove_if_allowed(self, dead_hints: list[Hint]) -> None:
        if dead_hints:
            with contextlib.suppress(OSError):  # this user may only be allowed to read
                self.remove_hints(dead_hints)

    # Notes

    def read_note(self, name: str) -> bytes | None:
        """Return a note, or None if there is none."""
        notes: list[bytes | None] = self._run_pipeline(
            lambda pipeline: pipeline.get(self._note_key(name)), bytes | None
        )
        return notes[0]

    def write_note(self, name: str, data: bytes) -> None:
        """Store or replace a note."""
        self._run_pipeline(lambda pipeline: pipeline.set(self._note_key(name), data))

    def delete_note(self, name: str) -> None:
        """Remove a note, if it is there."""
        self._run_pipeline(lambda pipeline: pipeline.unlink(self._note_key(name)))

    def _note_key(self, name: str) -> bytes:
        return self._prefix + b"note:" + name.encode()

    # The connection

    def ping(self) -> None:
        """Make one round trip to the server."""
        with self._translating_errors():
            self.server.ping()

    def close(self) -> None:
        """Close the connections to the server."""
        self.server.close()

    def _run_pipeline(self, queue_commands: Callable[[Pipeline], object], reply_type: Any = Any) -> list[Any]:
        """Run commands in one round trip. A reply that is not a `reply_type` is a failure like any other."""
        with self._translating_errors():
            replies = self.server.batch(queue_commands)
            return msgspec.convert(replies, list[reply_type], builtin_types=[bytes])

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn any error into an OSError that shows no credentials."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the library's errors have no common base)
            raise OSError(self.url.scrub(str(error) or type(error).__name__)) from None
