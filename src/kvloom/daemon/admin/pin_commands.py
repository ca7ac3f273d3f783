"""`prefetch`, `move`, pins and quotas."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from kvloom.core import protocol
from kvloom.core.parsing import format_size, parse_lifetime, parse_size
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.state import PinRecord, PinTier, State, StateFile, StateWatcher
from kvloom.daemon.admin.targets import ResolvedPrompt, TargetResolver
from kvloom.daemon.admin.tier_ops import PATIENCE, TierOps
from kvloom.store.eviction import find_quota
from kvloom.store.store import Store

T = TypeVar("T")

PINNED_SHARE = 0.9  # of a tier; the rest is what stores and loads pass through
MAX_PINS = MAX_QUOTAS = 10_000
RENEW_SECONDS = 30.0  # between the uses that keep pinned records young on remote tiers


class PinCommands:
    def __init__(
        self, store: Store, tier_ops: TierOps, targets: TargetResolver, pin_table: PinTable, file: StateFile
    ) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._targets = targets
        self._pin_table = pin_table
        self._pinning = asyncio.Lock()
        self._quotas: dict[PinTier, dict[str, int]] = {}
        # This applies the state at once, as the disk tier is about to be brought within its bound.
        self.state = StateWatcher(file, self._apply)
        self._renewing = asyncio.create_task(self._renew())

    async def prefetch(self, command: commands.PrefetchCommand) -> dict[str, Any]:
        resolved, keys = await self._find(command)
        arrived = await self._tier_ops.copy(keys, protocol.MEMORY)
        done = {"tokens": resolved.leading_tokens(arrived), "cached_tokens": resolved.leading_tokens({*keys})}
        return done if arrived.issuperset(resolved.request.keys) else done | self._failed(None)

    async def move(self, command: commands.MoveCommand) -> dict[str, Any]:
        """An entry leaves its source only once it is known to be at its goal. A pinned one stays."""
        source = command.source or protocol.MEMORY
        if source == command.to:
            raise ValueError(f"to move to {source}, name another source; `prefetch` copies to memory")
        readers = self._tier_ops.readers_of(source)
        resolved, keys = await self._find(command)
        await self._tier_ops.flush()
        arrived = await self._tier_ops.copy(keys, command.to)
        leaving = [
            key for key in keys if key in arrived and not (command.keep or self._pin_table.is_pinned(key, source))
        ]
        for reader in [None] if source == protocol.MEMORY else readers:
            await self._tier_ops.remove(leaving, reader, "evicted")
        left = await self._tier_ops.locate(keys, source)
        done = {
            "tokens": resolved.leading_tokens(arrived),
            "cached_tokens": resolved.leading_tokens({*keys}),
            "entries_left": len(left),
        }
        return done if arrived.issuperset(resolved.request.keys) else done | self._failed(source, command.to)

    async def pin(self, command: commands.PinCommand) -> dict[str, Any]:
        expires = 0 if command.ttl is None else time.time() + _parsed("ttl", parse_lifetime, command.ttl)
        capacity = next((one.tier.capacity for one in self._tier_ops.readers_of(command.tier)), None)
        capacity = capacity or self._store.index.allocator.capacity
        resolved, keys = await self._find(command)
        if not keys:
            raise ValueError("none of this prompt is cached; send it to the engine first")
        async with self._pinning:
            lease = self._store.open_lease(keys)
            try:
                arrived = await self._tier_ops.copy(keys, command.tier)
                headers = await self._store.describe(keys, time.monotonic() + PATIENCE)
                size = sum(
                    one.size if command.tier == protocol.MEMORY else one.record_bytes for one in headers.values()
                )
                whose = resolved.leading_tokens(arrived), resolved.request.model, resolved.request.tenant
                pin = PinRecord(keys, size // len(keys), command.tier, *whose, expires)
                if len(arrived) < len(keys) or self._pin_table.bytes_with(pin) > PINNED_SHARE * capacity:
                    room = f"{format_size(int(PINNED_SHARE * capacity))} of {command.tier}"
                    taken = format_size(self._pin_table.bytes[command.tier])
                    raise ValueError(
                        f"it does not fit in its tenant's quota, or in the {room} for pins ({taken} taken)"
                    )
                name = command.name or keys[-1].hex()[:12] + "-disk" * (command.tier == protocol.DISK)
                await self._change(lambda state: msgspec.structs.replace(state, pins=state.pins | {name: pin}))
            finally:
                self._store.release(lease)
        return self._shown(name, pin)

    async def unpin(self, command: commands.UnpinCommand) -> dict[str, Any]:
        """By its name, or each pin that lies within the prompt."""
        if (command.name is None) != command.names_a_prompt:
            raise ValueError("give either a pin's name, or its prompt")
        if command.name is None:
            keys = {key for resolved in await self._targets.resolve(command) for key in resolved.keys}
            names = {name for name, pin in self._pin_table.pins.items() if keys.issuperset(pin.keys)}
        elif not (names := {command.name} & self._pin_table.pins.keys()):
            raise ValueError(f"no pin is called {command.name!r}; `kvloom pins` lists them")
        if names:
            await self._change(lambda s: msgspec.structs.replace(s, pins={n: s.pins[n] for n in s.pins.keys() - names}))
        return {"unpinned": sorted(names)}

    async def pins(self, _: commands.PinsCommand) -> dict[str, Any]:
        pins = [self._shown(name, pin) for name, pin in sorted(self._pin_table.pins.items())]
        return {"pins": pins, "retained": sorted(self._pin_table.retained), "bytes": dict(self._pin_table.bytes)}

    async def quota(self, command: commands.QuotaCommand) -> dict[str, Any]:
        given: dict[PinTier, str | int | None] = {"memory": command.memory, "disk": command.disk}
        sizes = {tier: _parsed(tier, _parse_quota, size) for tier, size in given.items() if size is not None}
        if (tenant := commands.tenant_of(command)) is None or not sizes:
            raise ValueError("give a salt or a tenant, and a size for memory, disk or both")

        def edit(state: State) -> State:
            quotas = {tier: dict(state.quotas.get(tier, {})) for tier in given}
            for tier, size in sizes.items():
                quotas[tier].pop(tenant, None)
                quotas[tier] |= {} if size is None else {tenant: size}
            return msgspec.structs.replace(state, quotas=quotas)

        await self._change(edit)
        await self._tier_ops.flush()
        return self._share_of(tenant)

    async def quotas(self, _: commands.QuotasCommand) -> dict[str, Any]:
        used = self._used()
        tenants = set().union(*used.values(), *self._quotas.values())
        return {"tenants": [self._share_of(tenant, used) for tenant in sorted(tenants)]}

    def close(self) -> None:
        self._renewing.cancel()
        self.state.close()

    async def _find(self, target: commands.Target) -> tuple[ResolvedPrompt, list[bytes]]:
        """Under the model that has the most of it: the prompt, and those of its keys that are on some tier."""
        found = [(one, await self._tier_ops.locate(one.keys)) for one in await self._targets.resolve(target)]
        resolved, places = max(found, key=lambda pair: (pair[0].leading_tokens({*pair[1]}), len(pair[1])))
        return resolved, list(places)

    def _failed(self, *kinds: str | None) -> dict[str, Any]:
        """For a command that fell short: the failing tiers of those kinds."""
        names = {one.tier.name for kind in kinds for one in self._tier_ops.readers_of(kind)}
        failed = {name: why for name, why in self._store.stats()["trouble"].items() if name in names}
        return {"failed": failed} if failed else {}

    def _shown(self, name: str, pin: PinRecord) -> dict[str, Any]:
        whose = {"model": pin.model, "model_name": self._targets.models.name_of(pin.model)}
        about = {"tier": pin.tier, "tokens": pin.tokens, "bytes": pin.entry_bytes * len(pin.keys)}
        about |= {"missing_entries": sum(not self._store.find_local_tier(key) for key in pin.keys)}
        return {
            "name": name,
            **whose,
            "tenant": pin.tenant or commands.UNSALTED,
            **about,
            "expires": pin.expires or None,
        }

    def _used(self) -> dict[PinTier, dict[str, int]]:
        disk = self._store.disk
        return {"memory": self._store.index.ledger.used_by_tenant, "disk": dict(disk.used_by_tenant()) if disk else {}}

    def _share_of(self, tenant: str, used: dict[PinTier, dict[str, int]] | None = None) -> dict[str, Any]:
        share: dict[str, Any] = {"tenant": tenant or commands.UNSALTED}
        for tier, sizes in (used or self._used()).items():
            quotas = self._quotas.get(tier, {})
            share |= {f"{tier}_bytes": sizes.get(tenant, 0), f"{tier}_quota": find_quota(quotas, tenant)}
        return share

    async def _change(self, edit: Callable[[State], State]) -> None:
        def bounded(state: State) -> State:
            if len((state := edit(state)).pins) > MAX_PINS or sum(map(len, state.quotas.values())) > MAX_QUOTAS:
                raise ValueError(f"there can be {MAX_PINS} pins and {MAX_QUOTAS} quotas at most")
            return state

        await self.state.change(bounded)

    def _apply(self, state: State) -> None:
        self._pin_table.set_pins({name: pin for name, pin in state.pins.items() if not pin.expired})
        if state.quotas == self._quotas:
            return
        self._quotas = state.quotas
        index = self._store.index
        index.ledger.quotas = state.quotas.get("memory", {})
        for tenant in list(index.ledger.used_by_tenant):
            index.enforce_quota(tenant)
        if self._store.disk:
            self._store.disk.set_quotas(state.quotas.get("disk", {}))
        self._store.start_scan()

    async def _renew(self) -> None:
        """It also brings pinned entries back into RAM, as after a restart."""
        while True:
            for pin in self._pin_table:
                for writer in self._store.writers:
                    writer.touch(pin.keys)
                if pin.tier == protocol.MEMORY and not all(self._store.find_in_memory(pin.keys)):
                    await self._tier_ops.fetch(list(await self._tier_ops.locate(pin.keys)))
            await asyncio.sleep(RENEW_SECONDS)


def _parse_quota(value: object) -> int | None:
    word = str(value).strip().lower()
    return None if word == "none" else 0 if word == "0" else parse_size(value)


def _parsed(name: str, parse: Callable[[object], T], value: object) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"bad value for {name!r}: {error}") from None
