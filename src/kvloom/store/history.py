"""What the adaptive policy knows of each key, in containers that never stop to copy or scan all that they hold.

The garbage collector does not see links, as its pass over millions would stop the daemon. So each container undoes
its own cycles when it goes.
"""

from typing import Any

import msgspec

SHARDS = 251  # a prime, since each dict goes by the low bits of the same hash


class Link(msgspec.Struct, eq=False, gc=False):
    """A place in a `Queue`."""

    key: bytes = b""
    older: Any = None
    younger: Any = None


class Node(Link, eq=False, gc=False):
    resident: bool = False
    shadow: Link | None = None  # its place in LRU's order, if LRU would hold it
    staked: bool = False  # it was evicted ahead of LRU, and has not been missed since
    uses: int = 0  # requests
    kind: int | None = None  # as of its last request
    tick: int = 0  # of that request
    parent: "Node | None" = None
    children: int = 0  # that are resident, or lead to one that is
    pool: "Pool | None" = None
    slot: int = 0  # in that pool


class Table:
    """Nodes by key. One dict of millions would stop the daemon each time that it was rebuilt."""

    def __init__(self) -> None:
        self._shards: list[dict[bytes, Node]] = [{} for _ in range(SHARDS)]

    def __getitem__(self, key: bytes) -> Node:
        return self._shards[hash(key) % SHARDS][key]

    def get(self, key: bytes) -> Node | None:
        return self._shards[hash(key) % SHARDS].get(key)

    def create(self, key: bytes) -> Node:
        node = self._shards[hash(key) % SHARDS][key] = Node(key)
        return node

    def remove(self, key: bytes) -> None:
        del self._shards[hash(key) % SHARDS][key]

    def __del__(self) -> None:
        for shard in self._shards:
            for node in shard.values():
                node.parent = node.pool = None


class Queue:
    """Links, from the oldest to the youngest."""

    def __init__(self) -> None:
        self.size = 0
        self._end = Link()
        self._end.older = self._end.younger = self._end

    @property
    def oldest(self) -> Any:
        return self._end.younger

    def push(self, link: Link) -> None:
        end = self._end
        link.older, link.younger = end.older, end
        end.older.younger = link
        end.older = link
        self.size += 1

    def remove(self, link: Link) -> None:
        link.older.younger, link.younger.older = link.younger, link.older
        link.older = link.younger = None
        self.size -= 1

    def renew(self, link: Link) -> None:
        self.remove(link)
        self.push(link)

    def __del__(self) -> None:
        while self.size:
            self.remove(self.oldest)
        self._end.older = self._end.younger = None


class Pool:
    """A set of nodes to sample from."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._turn = 0

    def add(self, node: Node) -> None:
        node.pool, node.slot = self, len(self._nodes)
        self._nodes.append(node)

    def remove(self, node: Node) -> None:
        if (last := self._nodes.pop()) is not node:
            self._nodes[node.slot], last.slot = last, node.slot
        node.pool = None

    def sample(self, most: int) -> list[Node]:
        """Evenly spaced, and others each time."""
        stride = len(self._nodes) // most + 1
        self._turn += 1
        return self._nodes[self._turn % stride :: stride]
