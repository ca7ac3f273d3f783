"""`prefetch`, `move`, pins and quotas."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from kvloom.core import protocol
from kvloom.core.parsing import format_size, parse_lifetime, parse_size
from kvloom.core.threads import ThreadPool
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.state import Pinned, Place, State, StateFile
from kvloom.daemon.admin.targets import Sought, Targets
from kvloom.daemon.admin.tier_ops import PATIENCE, TierOps
from kvloom.store.shares import quota_in
from kvloom.store.store import Store

log = logging.getLogger("kvloom")
T = TypeVar("T")

PINNED_SHARE = 0.9  # of a tier; the rest is what stores and loads pass through
MAX_PINS = MAX_QUOTAS = 10_000
LOOK_SECONDS = 1.0  # between looks at the state file
RENEW_SECONDS = 30.0  # between the uses that keep pinned records young on remote tiers


class PinCommands:
    def __init__(self, store: Store, errands: TierOps, targets: Targets, holds: PinTable, file: StateFile) -> None:
        self.trouble: str | None = None
        self._store, self._errands, self._targets, self._holds = store, errands, targets, holds
        self._file, self._filer, self._state = file, ThreadPool("state", 1).start(), State()
        self._pinning = asyncio.Lock()
        with self._reading():  # now, as the disk tier is about to be brought within its bound
            self._apply(self._file.read())
        self._tasks = [asyncio.create_task(self._follow_file()), asyncio.create_task(self._renew())]

    async def prefetch(self, command: commands.Prefetch) -> dict[str, Any]:
        sought, keys = await self._find(command)
        arrived = await self._errands.copy(keys, protocol.MEMORY)
        done = {"tokens": sought.run(arrived), "cached_tokens": sought.run({*keys})}
        return done if arrived.issuperset(sought.request.keys) else done | self._failed(None)

    async def move(self, command: commands.Move) -> dict[str, Any]:
        """An entry leaves its source only once it is known to be at its goal. A pinned one stays."""
        source = command.source or protocol.MEMORY
        if source == command.to:
            raise ValueError(f"to move to {source}, name another source; `prefetch` copies to memory")
        readers = self._errands.tiers(source)
        sought, keys = await self._find(command)
        await self._errands.flush()
        arrived = await self._errands.copy(keys, command.to)
        leaving = [key for key in keys if key in arrived and not (command.keep or self._holds.keeps(key, source))]
        for reader in [None] if source == protocol.MEMORY else readers:
            await self._errands.remove(leaving, reader, "evicted")
        left = await self._errands.locate(keys, source)
        done = {"tokens": sought.run(arrived), "cached_tokens": sought.run({*keys}), "entries_left": len(left)}
        return done if arrived.issuperset(sought.request.keys) else done | self._failed(source, command.to)

    async def pin(self, command: commands.Pin) -> dict[str, Any]:
        expires = 0 if command.ttl is None else time.time() + _parsed("ttl", parse_lifetime, command.ttl)
        capacity = next((one.tier.capacity for one in self._errands.tiers(command.tier)), None)
        capacity = capacity or self._store.index.space.capacity
        sought, keys = await self._find(command)
        if not keys:
            raise ValueError("none of this prompt is cached; send it to the engine first")
        async with self._pinning:
            lease = self._store.lease(keys)
            try:
                arrived = await self._errands.copy(keys, command.tier)
                headers = await self._store.describe(keys, time.monotonic() + PATIENCE)
                size = sum(
                    one.size if command.tier == protocol.MEMORY else one.record_bytes for one in headers.values()
                )
                whose = sought.run(arrived), sought.request.model, sought.request.tenant
                pin = Pinned(keys, size // len(keys), command.tier, *whose, expires)
                if len(arrived) < len(keys) or self._holds.bytes_with(pin) > PINNED_SHARE * capacity:
                    room = f"{format_size(int(PINNED_SHARE * capacity))} of {command.tier}"
                    taken = format_size(self._holds.bytes[command.tier])
                    raise ValueError(
                        f"it does not fit in its tenant's quota, or in the {room} for pins ({taken} taken)"
                    )
                name = command.name or keys[-1].hex()[:12] + "-disk" * (command.tier == protocol.DISK)
                await self._change(lambda state: msgspec.structs.replace(state, pins=state.pins | {name: pin}))
            finally:
                self._store.release(lease)
        return self._shown(name, pin)

    async def unpin(self, command: commands.Unpin) -> dict[str, Any]:
        """By its name, or each pin that lies within the prompt."""
        if (command.name is None) != command.names_a_prompt:
            raise ValueError("give either a pin's name, or its prompt")
        if command.name is None:
            keys = {key for sought in await self._targets.resolve(command) for key in sought.keys}
            names = {name for name, pin in self._holds.pins.items() if keys.issuperset(pin.keys)}
        elif not (names := {command.name} & self._holds.pins.keys()):
            raise ValueError(f"no pin is called {command.name!r}; `kvloom pins` lists them")
        if names:
            await self._change(lambda s: msgspec.structs.replace(s, pins={n: s.pins[n] for n in s.pins.keys() - names}))
        return {"unpinned": sorted(names)}

    async def pins(self, _: commands.Pins) -> dict[str, Any]:
        pins = [self._shown(name, pin) for name, pin in sorted(self._holds.pins.items())]
        return {"pins": pins, "retained": sorted(self._holds.retained), "bytes": dict(self._holds.bytes)}

    async def quota(self, command: commands.Quota) -> dict[str, Any]:
        given: dict[Place, str | int | None] = {"memory": command.memory, "disk": command.disk}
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
        await self._errands.flush()
        return self._share_of(tenant)

    async def quotas(self, _: commands.Quotas) -> dict[str, Any]:
        used = self._used()
        tenants = set().union(*used.values(), *self._state.quotas.values())
        return {"tenants": [self._share_of(tenant, used) for tenant in sorted(tenants)]}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._filer.shutdown()

    async def _find(self, target: commands.Target) -> tuple[Sought, list[bytes]]:
        """Under the model that has the most of it: the prompt, and those of its keys that are on some tier."""
        found = [(one, await self._errands.locate(one.keys)) for one in await self._targets.resolve(target)]
        sought, places = max(found, key=lambda pair: (pair[0].run({*pair[1]}), len(pair[1])))
        return sought, list(places)

    def _failed(self, *kinds: str | None) -> dict[str, Any]:
        """For a command that fell short: the failing tiers of those kinds."""
        names = {one.tier.name for kind in kinds for one in self._errands.tiers(kind)}
        failed = {name: why for name, why in self._store.stats()["trouble"].items() if name in names}
        return {"failed": failed} if failed else {}

    def _shown(self, name: str, pin: Pinned) -> dict[str, Any]:
        whose = {"model": pin.model, "model_name": self._targets.name_of(pin.model)}
        about = {"tier": pin.tier, "tokens": pin.tokens, "bytes": pin.entry_bytes * len(pin.keys)}
        about |= {"missing_entries": sum(not self._store.holds(key) for key in pin.keys)}
        return {
            "name": name,
            **whose,
            "tenant": pin.tenant or commands.UNSALTED,
            **about,
            "expires": pin.expires or None,
        }

    def _used(self) -> dict[Place, dict[str, int]]:
        disk = {tenant: size for one in self._store.readers for tenant, size in one.tier.used_by_tenant().items()}
        return {"memory": self._store.index.shares.used, "disk": disk}

    def _share_of(self, tenant: str, used: dict[Place, dict[str, int]] | None = None) -> dict[str, Any]:
        share: dict[str, Any] = {"tenant": tenant or commands.UNSALTED}
        for tier, sizes in (used or self._used()).items():
            quotas = self._state.quotas.get(tier, {})
            share |= {f"{tier}_bytes": sizes.get(tenant, 0), f"{tier}_quota": quota_in(quotas, tenant)}
        return share

    async def _change(self, edit: Callable[[State], State]) -> None:
        def bounded(state: State) -> State:
            if len((state := edit(state)).pins) > MAX_PINS or sum(map(len, state.quotas.values())) > MAX_QUOTAS:
                raise ValueError(f"there can be {MAX_PINS} pins and {MAX_QUOTAS} quotas at most")
            return state

        self._apply(await asyncio.wrap_future(self._filer.submit(self._file.change, bounded)))

    def _apply(self, state: State) -> None:
        if state is self._state:
            return
        before, self._state, index = self._state, state, self._store.index
        self._holds.set_pins({name: pin for name, pin in state.pins.items() if not pin.expired})
        if state.quotas != before.quotas:
            index.shares.quotas = state.quotas.get("memory", {})
            for tenant in list(index.shares.used):
                index.trim(tenant)
            for reader in self._store.readers:
                reader.tier.set_quotas(state.quotas.get("disk", {}))
            self._store.start_tidying()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
            self.trouble = None
        except OSError as error:
            if not self.trouble:
                log.warning("%s", error)
            self.trouble = str(error)

    async def _follow_file(self) -> None:
        while self._file.path:
            await asyncio.sleep(LOOK_SECONDS)
            with self._reading():
                self._apply(await asyncio.wrap_future(self._filer.submit(self._file.read)))

    async def _renew(self) -> None:
        """It also brings pinned entries back into RAM, as after a restart."""
        while True:
            for pin in self._holds:
                for writer in self._store.writers:
                    writer.touch(pin.keys)
                if pin.tier == protocol.MEMORY and not all(self._store.in_memory(pin.keys)):
                    await self._errands.fetch(list(await self._errands.locate(pin.keys)))
            await asyncio.sleep(RENEW_SECONDS)


def _parse_quota(value: object) -> int | None:
    word = str(value).strip().lower()
    return None if word == "none" else 0 if word == "0" else parse_size(value)


def _parsed(name: str, parse: Callable[[object], T], value: object) -> T:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"bad value for {name!r}: {error}") from None
