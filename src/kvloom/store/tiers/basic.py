"""A program's own tier may have only the basic methods, with a `describe` of one key.

It then serves as a disk that has no quotas or listings, and that an operator cannot clear.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from kvloom.record import BadRecord, Header
from kvloom.store.tiers.base import Label, Tier, one_by_one
from kvloom.wire import DISK


def completed(tier: Tier) -> Tier:
    return tier if hasattr(tier, "kind") else cast(Tier, _Completed(tier))


class _Completed:
    kind, trouble = DISK, None

    def __init__(self, basic: Any) -> None:
        self._basic = basic

    def __getattr__(self, name: str) -> Any:
        return getattr(self._basic, name)

    def describe_all(self, keys: Sequence[bytes]) -> list[Header | BadRecord | None]:
        found = one_by_one(self._basic.describe, keys)
        return [None if isinstance(one, Header) and one.expired else one for one in found]

    def capacity_for(self, tenant: str) -> float:
        return float(self._basic.capacity)

    def delete(self, keys: Sequence[bytes], why: str | None) -> None:
        raise OSError(f"the tier {self._basic.name!r} cannot delete")

    def used_by_tenant(self) -> Mapping[str, int]:
        return {}

    def labels(self, keys: Iterable[bytes] | None) -> Iterable[tuple[bytes, Label]]:
        return ()

    def set_quotas(self, quotas: Mapping[str, int]) -> None: ...

    def watch(self, tell: Callable[[bytes, bool], object]) -> None: ...

    def expire(self) -> None: ...

    def read_note(self, name: str) -> bytes | None:
        return None
