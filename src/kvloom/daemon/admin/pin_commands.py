"""The commands `pin`, `unpin` and `pins`, and the task that keeps pinned entries in place.

A command never changes the `PinTable` itself. It edits the state file, from which the table is then set, as after
another daemon's edit.
"""

import asyncio
import time

import msgspec

from kvloom.core import protocol
from kvloom.core.parsing import format_size, parse_ttl
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.state import PinRecord, PinsAndQuotas, PinTier, StateWatcher
from kvloom.daemon.admin.targets import TargetResolver
from kvloom.daemon.admin.tier_ops import TIER_TIMEOUT_SECONDS, TierOps
from kvloom.store.store import Store

MAX_PINNED_SHARE = 0.9  # of a tier; stores and loads pass through the rest
RENEW_SECONDS = 30.0  # between the touches that keep pinned records from being evicted by remote tiers
DEFAULT_NAME_CHARACTERS = 12  # of the pin's last key, in hex


class PinCommands:
    """Handles `pin`, `unpin` and `pins`."""

    def __init__(
        self, store: Store, tier_ops: TierOps, targets: TargetResolver, pin_table: PinTable, state: StateWatcher
    ) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._targets = targets
        self._pin_table = pin_table
        self._state = state
        self._pin_lock = asyncio.Lock()  # so that two pins cannot both take the last room
        self._renewal_task = asyncio.create_task(self._renew_forever())

    async def pin(self, command: commands.PinCommand) -> CommandResult:
        """Copy what is cached of a prompt to the command's tier, and keep it there."""
        expires = _expiry_after(command.ttl)
        max_pinned_bytes = MAX_PINNED_SHARE * self._capacity_of(command.tier)
        prompt, keys = await self._targets.find_cached(command)
        if not keys:
            raise ValueError("none of this prompt is cached; send it to the engine first")
        name = command.name or _default_name(keys, command.tier)

        def add_pin(state: PinsAndQuotas) -> PinsAndQuotas:
            return msgspec.structs.replace(state, pins=state.pins | {name: pin})

        async with self._pin_lock:
            lease = self._store.open_lease(keys)  # it pins the keys until the new pin does
            try:
                arrived = await self._tier_ops.copy_to(keys, command.tier)
                total_bytes = await self._size_on_tier(keys, command.tier)
                pin = PinRecord(
                    keys=keys,
                    entry_bytes=total_bytes // len(keys),
                    tier=command.tier,
                    tokens=prompt.hit_tokens(arrived),
                    model=prompt.request.model,
                    tenant=prompt.request.tenant,
                    expires=expires,
                )
                if len(arrived) < len(keys) or self._pin_table.pinned_bytes_with(pin) > max_pinned_bytes:
                    room = f"{format_size(int(max_pinned_bytes))} of {command.tier}"
                    taken = format_size(self._pin_table.pinned_bytes[command.tier])
                    raise ValueError(
                        f"it does not fit in its tenant's quota, or in the {room} for pins ({taken} taken)"
                    )
                await self._state.change(add_pin)
            finally:
                self._store.release(lease)
        return self._describe(name, pin)

    async def unpin(self, command: commands.UnpinCommand) -> CommandResult:
        """End the pin with the command's name, or each pin that lies within its prompt."""
        has_name = command.name is not None
        if has_name == command.names_a_prompt:
            raise ValueError("give either a pin's name, or its prompt")
        if command.name is None:
            keys = {key for prompt in await self._targets.resolve(command) for key in prompt.keys}
            names = {name for name, pin in self._pin_table.pins.items() if keys.issuperset(pin.keys)}
        elif command.name in self._pin_table.pins:
            names = {command.name}
        else:
            raise ValueError(f"no pin is called {command.name!r}; `kvloom pins` lists them")

        def remove_pins(state: PinsAndQuotas) -> PinsAndQuotas:
            kept = {name: pin for name, pin in state.pins.items() if name not in names}
            return msgspec.structs.replace(state, pins=kept)

        if names:
            await self._state.change(remove_pins)
        return {"unpinned": sorted(names)}

    async def list_pins(self, _: commands.PinsCommand) -> CommandResult:
        """Return the pins, the names of what engines retain, and the pinned bytes of each tier."""
        pins = sorted(self._pin_table.pins.items())
        return {
            "pins": await self._tier_ops.run_cpu_work(lambda: [self._describe(name, pin) for name, pin in pins]),
            "retained": sorted(self._pin_table.retained),
            "bytes": dict(self._pin_table.pinned_bytes),
        }

    def close(self) -> None:
        """Stop renewing the pinned entries."""
        self._renewal_task.cancel()

    def _capacity_of(self, tier: PinTier) -> int:
        readers = self._tier_ops.readers_of(tier)
        if readers and readers[0].tier.capacity:
            return readers[0].tier.capacity
        return self._store.index.allocator.capacity

    async def _size_on_tier(self, keys: list[bytes], tier: PinTier) -> int:
        """Return the bytes that these keys take together, as entries in RAM or as records on disk."""
        headers = await self._store.describe(keys, time.monotonic() + TIER_TIMEOUT_SECONDS)
        if tier == protocol.MEMORY:
            return sum(header.kv_bytes for header in headers.values())
        return sum(header.record_bytes for header in headers.values())

    def _describe(self, name: str, pin: PinRecord) -> CommandResult:
        return {
            "name": name,
            "model": pin.model,
            "model_name": self._targets.models.name_of(pin.model),
            "tenant": pin.tenant or commands.UNSALTED,
            "tier": pin.tier,
            "tokens": pin.tokens,
            "bytes": pin.entry_bytes * len(pin.keys),
            "missing_entries": sum(1 for key in pin.keys if not self._store.find_local_tier(key)),
            "expires": pin.expires or None,
        }

    async def _renew_forever(self) -> None:
        """Mark pinned records as used, and load entries that are pinned in RAM back into it, as after a restart."""
        while True:
            for pin in self._pin_table.all_pins():
                for writer in self._store.writers:
                    writer.touch(pin.keys)
                if pin.tier == protocol.MEMORY and not all(self._store.find_in_memory(pin.keys)):
                    cached_keys = list(await self._tier_ops.locate(pin.keys))
                    await self._tier_ops.load_into_memory(cached_keys)
                await asyncio.sleep(0)
            await asyncio.sleep(RENEW_SECONDS)


def _expiry_after(ttl: str | float | None) -> float:
    """Return the Unix time at which a pin with this `ttl` ends, or 0 for never."""
    if ttl is None:
        return 0
    try:
        return time.time() + parse_ttl(ttl)
    except ValueError as error:
        raise ValueError(f"bad value for 'ttl': {error}") from None


def _default_name(keys: list[bytes], tier: PinTier) -> str:
    """Return a name that differs between prompts and between tiers, as a pin replaces any other of its name."""
    name = keys[-1].hex()[:DEFAULT_NAME_CHARACTERS]
    return f"{name}-disk" if tier == protocol.DISK else name
