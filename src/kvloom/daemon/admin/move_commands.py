"""The commands `prefetch` and `move`, which take a prompt's entries from tier to tier."""

from kvloom.core import protocol
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.targets import TargetResolver
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.store.listing import KEYS_PER_BATCH
from kvloom.store.store import Store
from kvloom.store.tiers.tier import batches


class MoveCommands:
    """Handles `prefetch` and `move`.

    In their results, `tokens` is how much of the prompt is at its destination, and `cached_tokens` how much of it was
    on any tier.
    """

    def __init__(self, store: Store, tier_ops: TierOps, targets: TargetResolver, pin_table: PinTable) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._targets = targets
        self._pin_table = pin_table

    async def prefetch(self, command: commands.PrefetchCommand) -> CommandResult:
        """Load what is cached of a prompt into RAM."""
        prompt, keys = await self._targets.find_cached(command)
        arrived = await self._tier_ops.copy_to(keys, protocol.MEMORY)
        result: CommandResult = {"tokens": prompt.hit_tokens(arrived), "cached_tokens": prompt.hit_tokens(set(keys))}
        if not arrived.issuperset(prompt.request.keys):
            result |= self._describe_failing_tiers(None)
        return result

    async def move(self, command: commands.MoveCommand) -> CommandResult:
        """Move a prompt's entries. Each leaves its source only once it is at its destination. A pinned one stays."""
        source = command.source or protocol.MEMORY
        if source == command.to:
            raise ValueError(f"to move to {source}, name another source; `prefetch` copies to memory")
        source_readers = self._tier_ops.readers_of(source)
        prompt, keys = await self._targets.find_cached(command)
        await self._tier_ops.flush()
        arrived = await self._tier_ops.copy_to(keys, command.to)

        leaving = []
        if not command.keep:
            leaving = [key for key in keys if key in arrived and not self._pin_table.is_pinned(key, source)]
        if source == protocol.MEMORY:
            await self._tier_ops.remove_from_memory(batches(leaving, KEYS_PER_BATCH), "evicted")
        else:
            for reader in source_readers:
                await self._tier_ops.delete_records(reader, [leaving], "evicted")

        still_at_source = await self._tier_ops.locate(keys, source)
        result: CommandResult = {
            "tokens": prompt.hit_tokens(arrived),
            "cached_tokens": prompt.hit_tokens(set(keys)),
            "entries_left": len(still_at_source),
        }
        if not arrived.issuperset(prompt.request.keys):
            result |= self._describe_failing_tiers(source, command.to)
        return result

    def _describe_failing_tiers(self, *kinds: str | None) -> CommandResult:
        """Return the field `failed` with the errors of the tiers of these kinds, or no field if none is failing."""
        names = {reader.tier.name for kind in kinds for reader in self._tier_ops.readers_of(kind)}
        failed = {name: error for name, error in self._store.stats()["trouble"].items() if name in names}
        return {"failed": failed} if failed else {}
