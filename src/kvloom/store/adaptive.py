"""Evicts the key that is expected to bring the fewest hits, as far as it can afford to differ from LRU.

Invariants:
- Only the end of a chain is chosen, so no tail outlives its head.
- It trails LRU by at most ALLOWANCE of the keys requested. It follows what LRU would hold (the shadow). To evict one
  of those keys can cost one hit, so that takes a credit, which comes back if LRU drops the key unused. A hit that
  LRU would have missed earns one. With no credit it evicts only what LRU has dropped, or would drop next.
- Only `requested` teaches it. A key that no request has shown stays just as long as under LRU.

The shadow counts entries, so the bound is exact only where they are of one size.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from kvloom.store.history import Link, Node, Pool, Queue, Table
from kvloom.store.reuse import Reuse

ALLOWANCE = 0.0045
GHOSTS = 65_536  # it remembers this many keys that are not in RAM, and two more for each that is
SAMPLE = 48  # candidates from each pool
GRADES = 6  # of a count: 0, 1, 2 to 3, 4 to 7, 8 to 15, and more


def _kind(uses: int, fresh: int) -> int:
    """By how often the key was requested before, and by how many keys of its request are new.

    That tells a system prompt from a chat that goes on, and both from a long document that is read once.
    """
    return min(uses.bit_length(), GRADES - 1) * GRADES + min((fresh // 2).bit_length(), GRADES - 1)


class Adaptive:
    def __init__(self) -> None:
        self._nodes = Table()
        self._resident, self._ghosts, self._shadow = Queue(), Queue(), Queue()
        self._early, self._overdue = Pool(), Pool()  # ends of chains, that LRU would hold and would not
        self._reuse = Reuse(GRADES * GRADES)
        self._credit = 0.0
        self._victim: Node | None = None
        self._next: Node | None = None  # the last victim's parent, which follows it if it is worth no more
        self._bar = 0.0

    def __len__(self) -> int:
        """The keys that it knows of."""
        return self._resident.size + self._ghosts.size

    def add(self, key: bytes) -> None:
        node = self._nodes.get(key) or self._create(key)
        if not node.resident:
            self._ghosts.remove(node)
            self._resident.push(node)
            node.resident, node.staked = True, False
            if node.shadow is None:
                self._enter_shadow(node)
            if not node.children:
                self._tell_ancestors(node, 1)
            self._file(node)
            self._trim(2)

    def discard(self, key: bytes) -> None:
        if (node := self._nodes.get(key)) is None:
            return
        if node is not self._victim:  # LRU would have lost it too
            self._leave_shadow(node)
        elif node.shadow:
            node.staked = True
            self._credit -= 1
        self._victim = None
        if node.resident:
            self._resident.remove(node)
            self._ghosts.push(node)
            node.resident = False
            self._file(node)
            if not node.children:
                self._tell_ancestors(node, -1)

    def touch(self, chain: Sequence[bytes]) -> None:
        self._renew([node for key in chain if (node := self._nodes.get(key))])
        self._trim(len(chain))

    def requested(self, chain: Sequence[bytes], hit: int) -> None:
        if not chain:
            return
        reuse, known = self._reuse, {key: self._nodes.get(key) for key in chain}
        self._renew([node for node in known.values() if node])
        nodes = [node or self._create(key) for key, node in known.items()]
        for (kind, tick), keys in Counter((n.kind, n.tick) for n in nodes if n.uses and n.kind is not None).items():
            reuse.stop_watching(kind, tick, keys, returned=True)
        uses = [node.uses or int(at < hit) for at, node in enumerate(nodes)]  # a lower tier remembers for longer
        fresh, parent = uses.count(0), None
        kinds = [_kind(count, fresh) for count in uses]
        for node, count, kind in zip(nodes, uses, kinds, strict=True):
            node.uses, node.kind, node.tick = count + 1, kind, reuse.tick
            if node.parent is not parent:
                self._set_parent(node, parent)
            if node.resident:
                self._file(node)
            elif count:
                self._ghosts.renew(node)
            parent = node
        for kind, keys in Counter(kinds).items():
            reuse.watch(kind, keys)
        reuse.advance(len(nodes), self._resident.size)
        # Old winnings must not pay for a long run of losses.
        self._credit = min(self._credit + ALLOWANCE * len(nodes), self._resident.size)
        self._next = None
        self._trim(len(nodes))

    def victim(self, evictable: Callable[[bytes], bool]) -> bytes | None:
        self._victim = node = self._least_worth(evictable) or self._oldest(evictable)
        return node.key if node else None

    def _least_worth(self, evictable: Callable[[bytes], bool]) -> Node | None:
        pools = (self._overdue, self._early) if self._credit >= 1 else (self._overdue,)
        node = self._next
        if not (node and node.pool in pools and self._worth(node) <= self._bar and evictable(node.key)):
            candidates = [node for pool in pools for node in pool.sample(SAMPLE)]
            candidates.sort(key=lambda node: (self._worth(node), node.tick))
            if (node := next((node for node in candidates if evictable(node.key)), None)) is None:
                return None
            self._bar = self._worth(node)
        self._next = node.parent
        return node

    def _worth(self, node: Node) -> float:
        return -1.0 if node.kind is None else self._reuse.worth(node.kind, node.tick)

    def _oldest(self, evictable: Callable[[bytes], bool]) -> Node | None:
        """Those passed over are in use, so they count as young from now on."""
        for _ in range(self._resident.size):
            node: Node = self._resident.oldest
            if evictable(node.key):
                return node
            self._resident.renew(node)
            if node.shadow:
                self._shadow.renew(node.shadow)
        return None

    def _renew(self, chain: list[Node]) -> None:
        """To do it again changes nothing."""
        for parent, node in itertools.pairwise(chain):
            if node.kind is None and parent.kind is not None:  # stored past the prompt's end, as an answer is
                node.kind, node.tick = parent.kind, parent.tick
                self._set_parent(node, parent)
                self._file(node)
        for node in reversed(chain):
            if node.shadow:
                self._shadow.renew(node.shadow)
                node.staked = False
            elif node.resident:
                self._credit += 1
                self._enter_shadow(node)
                self._file(node)
            if node.resident:
                self._resident.renew(node)

    def _create(self, key: bytes) -> Node:
        self._ghosts.push(node := self._nodes.create(key))
        return node

    def _file(self, node: Node) -> None:
        """Put it in the pool where it belongs now, if any."""
        pool = None
        if node.resident and not node.children:
            pool = self._overdue if node.shadow is None else None if node.kind is None else self._early
        if pool is not node.pool:
            if node.pool:
                node.pool.remove(node)
            if pool:
                pool.add(node)

    def _tell_ancestors(self, node: Node, change: int) -> None:
        """That it now leads to a resident key (1), or no longer does (-1). The news passes over gaps in a chain."""
        while parent := node.parent:
            parent.children += change
            if parent.resident or parent.children > max(change, 0):
                self._file(parent)
                return
            node = parent

    def _set_parent(self, node: Node, parent: Node | None) -> None:
        if counted := node.resident or node.children:
            self._tell_ancestors(node, -1)
        node.parent = parent
        if counted:
            self._tell_ancestors(node, 1)

    def _enter_shadow(self, node: Node) -> None:
        node.shadow = Link(node.key)
        self._shadow.push(node.shadow)

    def _leave_shadow(self, node: Node) -> None:
        if node.shadow:
            self._shadow.remove(node.shadow)
            self._credit += node.staked
            node.shadow, node.staked = None, False
            self._file(node)

    def _trim(self, most: int) -> None:
        """A few at a time, so that the call after a large clear is as short as any."""
        for _ in range(min(most, self._shadow.size - self._resident.size)):
            self._leave_shadow(self._nodes[self._shadow.oldest.key])
        for _ in range(min(most, self._ghosts.size - GHOSTS - 2 * self._resident.size)):
            node: Node = self._ghosts.oldest
            if node.uses and node.kind is not None:
                self._reuse.stop_watching(node.kind, node.tick, 1, returned=False)
            node.staked = False  # whether LRU hits it can no longer be seen
            self._leave_shadow(node)
            self._set_parent(node, None)
            self._ghosts.remove(node)
            self._nodes.remove(node.key)
