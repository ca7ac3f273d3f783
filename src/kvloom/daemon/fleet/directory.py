"""The fleet's directory: which nodes are alive, and which of them hold an entry or a text's anchor.

Invariant: all of that is a hint with an expiry. It may be lost, stale or emptied at any time, and costs only hits.
The notes, which hold the fleet's log of clears, have no expiry; the nodes write them again if they are lost.
"""

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any

import msgspec

from kvloom.core.parsing import parse_lifetime
from kvloom.core.protocol import ModelSpec
from kvloom.core.urls import Url
from kvloom.store.tiers import valkey

ID_BYTES = 8
DEFAULT_TTL = 15.0  # of a node without a heartbeat
HINT_SECONDS = 6 * 3600
KNOWN_SECONDS = 1.0  # for which a node's record is not asked for again
Hint = tuple[bytes, bytes]  # the name of a set, and a member that starts with a node's id


class NodeFormat(msgspec.Struct, frozen=True):
    """Nodes can serve each other only if these are equal."""

    protocol: int
    schema: int
    chunk_size: int

    def difference(self, other: "NodeFormat") -> str | None:
        """Of the other from this."""
        for name in self.__struct_fields__:
            if getattr(other, name) != getattr(self, name):
                return f"its {name} is {getattr(other, name)}, and not {getattr(self, name)}"
        return None


class FleetNode(msgspec.Struct):
    id: bytes  # new at each start
    name: str
    host: str
    port: Annotated[int, msgspec.Meta(ge=0, le=65_535)]
    machine: str  # a node that listens on loopback can serve only those with the same
    kind: NodeFormat
    version: str = ""
    tls: bool = False
    blend: bool = False
    entries: int = 0
    models: list[ModelSpec] = []


def entry_set(key: bytes) -> bytes:
    """Without the whole key, by which a reader of the directory could ask for the KV."""
    return b"e" + key[:12] + key[32:]


def anchor_set(anchor: bytes) -> bytes:
    return b"a" + anchor


class FleetDirectory:
    """Its methods block, and raise OSError."""

    def __init__(self, url: Url) -> None:
        url.allow_only(["ttl", *valkey.OPTIONS])
        self.url, self.ttl = url, url.option("ttl", parse_lifetime) or DEFAULT_TTL
        self.server = valkey.Valkey(url)
        self._prefix = f"{self.server.prefix}:fleet:".encode()
        self._known: dict[bytes, tuple[float, FleetNode]] = {}

    def heartbeat(self, node: FleetNode, hints: Sequence[Hint]) -> tuple[bool, bool]:
        """Whether the node was still listed, and whether `hints` all still are."""
        kind, life = msgspec.msgpack.encode(node.kind), round(1000 * self.ttl)

        def fill(batch: Any) -> None:
            batch.exists(self._prefix + b"node:" + node.id)
            for name, member in hints:
                batch.sismember(self._prefix + name, member)
            # One node stands for its kind, so that nobody has to read all nodes to see a misfit.
            for roster, name in ((b"node", node.id), (b"kind", kind)):
                batch.set(self._prefix + roster + b":" + name, msgspec.msgpack.encode(node), px=life)
                batch.sadd(self._prefix + roster, name)
                batch.expire(self._prefix + roster, HINT_SECONDS)

        listed, *found = self._batch(fill)[: 1 + len(hints)]
        return bool(listed), all(found)

    def leave(self, node: bytes) -> None:
        self._batch(lambda b: [b.unlink(self._prefix + b"node:" + node), b.srem(self._prefix + b"node", node)])

    def change(self, removed: Iterable[Hint], added: Iterable[Hint]) -> None:
        def fill(batch: Any) -> None:
            for name, member in removed:
                batch.srem(self._prefix + name, member)
            for name, member in added:
                batch.sadd(self._prefix + name, member)
                batch.expire(self._prefix + name, HINT_SECONDS)

        self._batch(fill)

    def find_holders(
        self, sets: Sequence[bytes], most: int | None = None
    ) -> tuple[list[set[bytes]], dict[bytes, FleetNode]]:
        """The ids of live nodes in each set, or in a random sample of it; and those nodes. It removes the dead."""
        names = [self._prefix + name for name in sets]
        found = self._batch(
            lambda b: [b.srandmember(name, most) if most else b.smembers(name) for name in names], list[bytes]
        )
        nodes = self.nodes({member[:ID_BYTES] for members in found for member in members})
        dead = [
            (name, m) for name, members in zip(sets, found, strict=True) for m in members if m[:ID_BYTES] not in nodes
        ]
        if dead:
            with contextlib.suppress(OSError):  # this user may only be allowed to read
                self.change(dead, ())
        return [nodes.keys() & {member[:ID_BYTES] for member in members} for members in found], nodes

    def nodes(self, ids: Collection[bytes]) -> dict[bytes, FleetNode]:
        """Those that are alive."""
        now = time.monotonic()
        known = {name: pair for name, pair in self._known.items() if pair[0] > now}
        if unknown := [name for name in ids if name not in known]:
            known |= {name: (now + KNOWN_SECONDS, node) for name, node in self._read(b"node", unknown).items()}
        self._known = known
        return {name: known[name][1] for name in ids if name in known}

    def all_nodes(self) -> list[FleetNode]:
        return self._roster(b"node")

    def one_node_per_format(self) -> list[FleetNode]:
        return self._roster(b"kind")

    def read_note(self, name: str) -> bytes | None:
        notes: list[bytes | None] = self._batch(lambda batch: batch.get(self._note(name)), bytes | None)
        return notes[0]

    def write_note(self, name: str, data: bytes) -> None:
        self._batch(lambda batch: batch.set(self._note(name), data))

    def delete_note(self, name: str) -> None:
        self._batch(lambda batch: batch.unlink(self._note(name)))

    def ping(self) -> None:
        with self._calling():
            self.server.ping()

    def close(self) -> None:
        self.server.close()

    def _note(self, name: str) -> bytes:
        return self._prefix + b"note:" + name.encode()

    def _roster(self, roster: bytes) -> list[FleetNode]:
        (names,) = self._batch(lambda batch: batch.smembers(self._prefix + roster), list[bytes])
        alive = self._read(roster, list(names))
        if dead := [(roster, name) for name in names if name not in alive]:
            with contextlib.suppress(OSError):
                self.change(dead, ())
        return sorted(alive.values(), key=lambda node: node.name)

    def _read(self, roster: bytes, names: list[bytes]) -> dict[bytes, FleetNode]:
        records = self._batch(lambda b: [b.get(self._prefix + roster + b":" + name) for name in names], bytes | None)
        nodes = {}
        for name, raw in zip(names, records, strict=True):
            with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
                nodes[name] = msgspec.msgpack.decode(raw or b"", type=FleetNode)
        return nodes

    def _batch(self, fill: Any, reply_type: Any = Any) -> list[Any]:
        """Run the commands that `fill` queues. A reply that is not a `reply_type` is a failure like any other."""
        with self._calling():
            return msgspec.convert(self.server.batch(fill), list[reply_type], builtin_types=[bytes])

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (the library's errors have no common base)
            raise OSError(self.url.scrub(str(error) or type(error).__name__)) from None
