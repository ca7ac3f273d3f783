"""Evicts the key that is expected to bring the fewest hits, as far as it can afford to differ from LRU.

Invariants:
- Only the end of a chain is chosen, so no tail outlives its head.
- It trails LRU by at most ALLOWANCE of the keys requested. It follows what LRU would hold (the shadow). To evict one
  of those keys can cost one hit, so that takes a credit, which comes back if LRU drops the key unused. A hit that
  LRU would have missed earns one. With no credit it evicts only what LRU has dropped, or would drop next.
- Only `requested` teaches it. A key that no request has shown stays just as long as under LRU.

The shadow counts entries, so the bound is exact only where they are of one size.

How soon keys of each kind are requested again, learnt as requests come, and so what each is worth keeping.

Time counts requested keys, and is read in ticks. A key's age is the time since its last request, whether or not it
is in RAM: so what is learnt does not depend on what was evicted. The work of a tick is the same at any size.

What the adaptive policy knows of each key, in containers that never stop to copy or scan all that they hold.

The garbage collector does not see links, as its pass over millions would stop the daemon. So each container undoes
its own cycles when it goes.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

ALLOWANCE = 0.0045
GHOSTS = 65_536  # it remembers this many keys that are not in RAM, and two more for each that is
SAMPLE = 48  # candidates from each pool
GRADES = 6  # of a count: 0, 1, 2 to 3, 4 to 7, 8 to 15, and more


def _kind(uses: int, fresh: int) -> int:
    """By how often the key was requested before, and by how many keys of its request are new.

    That tells a system prompt from a chat that goes on, and both from a long document that is read once.
    """
    return min(uses.bit_length(), GRADES - 1) * GRADES + min((fresh // 2).bit_length(), GRADES - 1)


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


TICKS = 1024  # a key is watched for this many
TICKS_A_FILL = 16  # in the time that it takes to request as many keys as RAM holds
SHORTEST_TICK = 64
RANKING = 4  # ticks from one reckoning of worth to the next
HALF_LIFE = 512  # of evidence, in ticks
PRIOR = 4  # a kind's own evidence counts as much as all the others' once it has this many requests' worth of returns
_EDGES = np.array([0, *(2 ** (step / 2) for step in range(12, 64))])  # of the bands of age
_WIDTHS = np.diff(_EDGES)
_BANDS = len(_WIDTHS)

Floats = NDArray[np.float64]


class Reuse:
    def __init__(self, kinds: int) -> None:
        self.tick = 0
        self._now = self._requests = 0
        self._starts = np.zeros(TICKS)  # a tick's row is its number modulo TICKS
        self._waiting = np.zeros((TICKS, kinds))  # keys that were last requested in that tick
        self._band = [0] * TICKS  # that they are in
        self._returns, self._exposure = np.zeros((2, _BANDS, kinds))
        self._level = np.ones(kinds)  # each kind's rate of return, as a multiple of the common one
        self._worth = [[0.0] * _BANDS] * kinds

    def worth(self, kind: int, tick: int) -> float:
        """The hits that a key last requested in `tick` will bring for each unit of time in RAM."""
        return self._worth[kind][self._band[tick % TICKS]] if self.tick - tick < TICKS else 0.0

    def watch(self, kind: int, keys: int) -> None:
        self._waiting[self.tick % TICKS, kind] += keys

    def stop_watching(self, kind: int, tick: int, keys: int, returned: bool) -> None:
        if self.tick - tick < TICKS:
            self._waiting[tick % TICKS, kind] -= keys
            if returned:
                self._returns[self._band[tick % TICKS], kind] += keys

    def advance(self, keys: int, resident: int) -> None:
        """By one request."""
        self._now += keys
        self._requests += 1
        if (elapsed := self._now - self._starts[self.tick % TICKS]) >= max(SHORTEST_TICK, resident / TICKS_A_FILL):
            self._expose(elapsed)
            self.tick += 1
            self._starts[self.tick % TICKS], self._waiting[self.tick % TICKS] = self._now, 0
            bands = np.searchsorted(_EDGES, self._now - self._starts + elapsed / 2, "right") - 1
            self._band = np.minimum(bands, _BANDS - 1).tolist()
            if self.tick % RANKING == 0:
                self._worth = _best_rates(self._hazards().T).tolist()

    def _expose(self, elapsed: float) -> None:
        rows = np.arange(self.tick, max(self.tick - TICKS, -1), -1) % TICKS  # the youngest first
        bands = np.array(self._band)[rows]
        firsts = np.flatnonzero(np.diff(bands, prepend=-1))
        self._exposure[bands[firsts]] += elapsed * np.add.reduceat(self._waiting[rows], firsts)
        self._exposure *= 0.5 ** (1 / HALF_LIFE)
        self._returns *= 0.5 ** (1 / HALF_LIFE)

    def _hazards(self) -> Floats:
        """[band, kind]: returns a unit of time. With little evidence, a kind's level times the band's common rate."""
        returns, exposure, prior = self._returns, self._exposure, PRIOR * self._now / self._requests
        common = (returns.sum(1) / (exposure @ self._level + 1) + 1e-15)[:, None]
        expected = common * exposure
        self._level = (returns.sum(0) + prior) / (expected.sum(0) + prior)
        hazards: Floats = common * (returns + prior) / (expected + prior / self._level)
        return hazards


def _best_rates(hazards: Floats) -> Floats:
    """[kind, band]: hits over time held, from that band to whichever later one makes it highest (Gittins's index)."""
    decay = hazards * _WIDTHS
    left = np.exp(-np.minimum(decay, 3))  # some always stay, so that the later bands do not round to nothing
    hits = np.cumprod(left, 1) / left * -np.expm1(-decay)
    held = hits / hazards
    best, gain, cost = hazards.copy(), hits, held
    for more in range(1, _BANDS):
        gain, cost = gain[:, :-1] + hits[:, more:], cost[:, :-1] + held[:, more:]
        np.maximum(best[:, :-more], gain / cost, out=best[:, :-more])
    return best


SHARDS = 251  # a prime, since each dict goes by the low bits of the same hash
