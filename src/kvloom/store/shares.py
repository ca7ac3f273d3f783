"""Each tenant's share of one tier. A tenant at its quota makes room among its own entries, the oldest first."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from kvloom.store.eviction import Lru

DEFAULT = "default"  # in the place of a tenant: each salt that has no quota of its own


def quota_in(quotas: Mapping[str, int], tenant: str) -> int | None:
    return quotas.get(tenant, quotas.get(DEFAULT) if tenant else None)


class Shares:
    def __init__(self) -> None:
        self.quotas: Mapping[str, int] = {}
        self.used: dict[str, int] = {}
        self._orders: defaultdict[str, Lru] = defaultdict(Lru)

    def quota(self, tenant: str) -> float:
        return math.inf if (quota := quota_in(self.quotas, tenant)) is None else quota

    def fits(self, tenant: str, size: int) -> bool:
        return self.used.get(tenant, 0) + size <= self.quota(tenant)

    def charge(self, tenant: str, size: int) -> None:
        """A negative size gives it back. A key is charged for as long as it is here."""
        self.used[tenant] = self.used.get(tenant, 0) + size
        if not self.used[tenant]:
            del self.used[tenant]
            self._orders.pop(tenant, None)

    def add(self, tenant: str, key: bytes) -> None:
        self._orders[tenant].add(key)

    def discard(self, tenant: str, key: bytes) -> None:
        if order := self._orders.get(tenant):
            order.discard(key)

    def touch(self, tenant: str, chain: Sequence[bytes]) -> None:
        if order := self._orders.get(tenant):
            order.touch(chain)

    def victim(self, tenant: str, evictable: Callable[[bytes], bool]) -> bytes | None:
        return order.victim(evictable) if (order := self._orders.get(tenant)) else None
