"""The commands `list` and `clear`. Both turn their filter into a `Selection` of entries, in the same way."""

import asyncio
import itertools
from collections import Counter, defaultdict
from typing import Any

import msgspec

from kvloom.core import protocol
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.lineage import Lineage
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.clear.coordinator import ClearCoordinator
from kvloom.daemon.admin.clear.sweeper import ClearSweep
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.targets import TargetResolver
from kvloom.daemon.admin.tier_ops import TIER_IS_BEHIND, TIER_TIMEOUT_SECONDS, Listing, TierOps
from kvloom.store.eviction import DEFAULT_TENANT, EntryInfo
from kvloom.store.selection import CHAIN_HASH_BYTES, Selection, short_key
from kvloom.store.store import Store

CLEAR_SECONDS = 570.0  # after this, `clear` answers with what is done so far; it is under the limit of all commands
MAX_CHUNK_SIZES = 16  # for which a prompt's tokens are digested


class EntryCommands:
    """Handles `list` and `clear`."""

    def __init__(
        self,
        store: Store,
        tier_ops: TierOps,
        targets: TargetResolver,
        pin_table: PinTable,
        clears: ClearCoordinator,
        chunk_size: int | None,
    ) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._targets = targets
        self._pin_table = pin_table
        self._clears = clears
        self._chunk_size = chunk_size or DEFAULT_CHUNK_SIZE

    # clear

    async def clear(self, command: commands.ClearCommand) -> CommandResult:
        """Remove the selected entries. With `tier`, only from this daemon's tiers of that kind."""
        filters = (command.tier, command.model, command.keys, commands.tenant_of(command))
        has_filter = command.names_a_prompt or any(value is not None for value in filters)
        if not has_filter and not command.all:
            raise ValueError("name a tier, a model, a tenant or a prompt to clear, or ask for all")
        selection, known_keys = await self._select(command)
        sweep = ClearSweep(selection.with_unknown_tenant(), force=command.force, known_keys=known_keys)
        if command.tier:
            await self._clears.clear_tiers_of_kind(sweep, command.tier)
        else:
            task = self._clears.start_clear(sweep, forget_stopped=command.forget_stopped)
            try:
                await asyncio.wait_for(asyncio.shield(task), CLEAR_SECONDS)
            except TimeoutError:
                sweep.failed["clear"] = f"the shared tiers were not done in {CLEAR_SECONDS:g} s; it goes on"
        return {
            "cleared": {tier: dict(totals) for tier, totals in reversed(sweep.cleared.items())},
            "pinned_entries": len(sweep.pinned_keys),
            "failed": sweep.leftovers(),
        }

    # list

    async def list_entries(self, command: commands.ListCommand) -> CommandResult:
        """Return the totals of the selected entries by tier, model and tenant, and up to `limit` of the entries."""
        failed: dict[str, str] = {}
        readers = self._tier_ops.readers_of(command.tier)
        if readers:
            late_tiers = await self._tier_ops.flush()
            failed = {reader.tier.name: TIER_IS_BEHIND for reader in readers if reader.tier.name in late_tiers}
        selection, known_keys = await self._select(command)

        # Only a listing of the whole tier shows the entries that go on from a prompt.
        keys_to_list = known_keys if known_keys and not selection.prompt else None
        listings: dict[str, Listing] = {}  # by the tier's name
        for reader in reversed(readers):
            try:
                listings[reader.tier.name] = await self._tier_ops.list_entries(reader, keys_to_list)
            except OSError as error:
                failed[reader.tier.name] = str(error)
        if command.tier in (None, protocol.MEMORY):
            listings[protocol.MEMORY] = await self._list_memory()
        all_entries = itertools.chain.from_iterable(listing.items() for listing in listings.values())
        selection = await self._tier_ops.run_cpu_work(selection.with_descendants, all_entries)

        groups: list[dict[str, Any]] = []
        entries: list[dict[str, Any]] = []
        for tier, listing in listings.items():
            selected = await self._tier_ops.run_cpu_work(_filter_listing, listing, selection)
            totals = await self._tier_ops.run_cpu_work(self._sum_by_model_and_tenant, tier, selected)
            for (model, tenant), counts in sorted(totals.items()):
                groups.append(self._describe_group(tier, model, tenant) | counts)
            for key, info in itertools.islice(selected.items(), command.limit - len(entries)):
                entries.append(self._describe_entry(tier, key, info))
        return {"groups": groups, "entries": entries, "failed": failed}

    async def _list_memory(self) -> Listing:
        headers = [entry.header for entry in self._store.index.entries.values()]
        return await self._tier_ops.run_cpu_work(
            lambda: {header.key: EntryInfo.from_header(header, header.kv_bytes) for header in headers}
        )

    def _sum_by_model_and_tenant(self, tier: str, listing: Listing) -> dict[tuple[str, str], Counter[str]]:
        totals = defaultdict[tuple[str, str], Counter[str]](Counter)
        for key, info in listing.items():
            is_first_of_chunk = len(key) <= CHAIN_HASH_BYTES  # a chunk's other entries have longer keys
            counts = totals[info.model, info.tenant]
            counts["entries"] += 1
            counts["tokens"] += info.tokens if is_first_of_chunk else 0
            counts["bytes"] += info.size
            counts["pinned_entries"] += 1 if self._pin_table.is_pinned(key, tier) else 0
        return totals

    def _describe_group(self, tier: str, model: str, tenant: str) -> dict[str, Any]:
        return {
            "tier": tier,
            "model": model,
            "model_name": self._targets.models.name_of(model),
            "tenant": tenant or commands.UNSALTED,
        }

    def _describe_entry(self, tier: str, key: bytes, info: EntryInfo) -> dict[str, Any]:
        return self._describe_group(tier, info.model, info.tenant) | {
            "key": key.hex(),
            "tokens": info.tokens,
            "bytes": info.size,
            "pinned": self._pin_table.is_pinned(key, tier),
            "expires": info.expires or None,
        }

    # From a filter to a selection

    async def _select(self, command: commands.EntryFilter) -> tuple[Selection, set[bytes]]:
        """Return what a command selects, and the whole keys that are known to be among it."""
        tenant = commands.tenant_of(command)
        if tenant == DEFAULT_TENANT:
            raise ValueError(f"{DEFAULT_TENANT!r} is a tenant for quotas only")
        tenants = None if tenant is None else frozenset([tenant])

        known_keys: set[bytes] = set()
        if command.names_a_prompt:
            if command.keys is not None:
                raise ValueError("give a prompt or keys, not both")
            chunk_sizes = await self._chunk_sizes() if command.tokens is not None else set()
            traced = await self._targets.trace(command, chunk_sizes)
            prompt_tenants = frozenset(traced.tenants)
            if tenants is not None:
                prompt_tenants &= tenants
            known_keys = traced.keys
            selection = Selection(tenants=prompt_tenants, prompt=traced.trace)
        elif command.adapter is not None or command.tags or command.media or command.card:
            raise ValueError("an adapter, tags, media and a card select entries only together with a prompt's tokens")
        elif command.keys is not None:
            known_keys = _parse_keys(command.keys)
            selection = Selection(tenants=tenants, keys=frozenset(map(short_key, known_keys)))
        else:
            selection = Selection(tenants=tenants)
        models = await self._select_models(command)
        return msgspec.structs.replace(selection, models=models), known_keys

    async def _select_models(self, command: commands.EntryFilter) -> frozenset[str] | None:
        """Return the fingerprints of the command's model, or None if it names no model."""
        model = command.requested_model
        if model is None:
            return None
        if command.card or self._targets.is_unambiguous(model):
            return frozenset(self._targets.fingerprints(model, stored={model}))

        # `model` may be the start of a fingerprint. Every tier is listed, as it could mean one model on each.
        stored = {entry.header.model for entry in self._store.index.entries.values()}
        has_seen_all_tiers = await self._tier_ops.rescan_disk()
        for reader in self._tier_ops.readers_of(command.tier):
            if model in stored:  # it is a whole fingerprint after all
                break
            try:
                listing = await self._tier_ops.list_entries(reader, None)
                stored |= await self._tier_ops.run_cpu_work(_models_of, listing)
            except OSError:
                has_seen_all_tiers = False
        fingerprints = self._targets.fingerprints(model, stored=stored)
        if fingerprints & stored or self._targets.knows_any(fingerprints) or command.keys is not None:
            return frozenset(fingerprints)
        no_entry = "no entry" if has_seen_all_tiers else "no entry of the tiers that answer"
        raise ValueError(
            f"no engine with the model {model!r} has joined this daemon since its start, and {no_entry} "
            "has that fingerprint; `kvloom list` shows those that are cached"
        )

    async def _chunk_sizes(self) -> set[int]:
        """Return the daemon's chunk size, and the most common ones among the entries on this machine."""
        headers = [entry.header for entry in self._store.index.entries.values()]
        await self._tier_ops.wait_for_first_scan(TIER_TIMEOUT_SECONDS)

        def find_most_common() -> set[int]:
            in_memory = (header.lineage for header in headers)
            on_disk = (info.lineage for disk in self._tier_ops.disks for _, info in disk.tier.list_entries(None))
            lineages = map(Lineage.unpack, itertools.chain(in_memory, on_disk))
            counts = Counter(lineage.chunk_size for lineage in lineages if lineage and lineage.chunk_size)
            return {size for size, _ in counts.most_common(MAX_CHUNK_SIZES)}

        return await self._tier_ops.run_cpu_work(find_most_common) | {self._chunk_size}


def _parse_keys(hex_keys: list[str]) -> set[bytes]:
    try:
        return {bytes.fromhex(key) for key in hex_keys} - {b""}
    except ValueError:
        raise ValueError("a key is written in hex, as `kvloom list --limit N` shows it") from None


def _filter_listing(listing: Listing, selection: Selection) -> Listing:
    return {key: info for key, info in listing.items() if selection.matches(key, info)}


def _models_of(listing: Listing) -> set[str]:
    return {info.model for info in listing.values()}
