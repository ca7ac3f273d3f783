"""The commands `list` and `clear`. Both turn their filter into a `Selection` of entries, in the same way."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np

from kvloom.core import host, protocol
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.lineage import chunk_size_in
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.clear.coordinator import ClearCoordinator
from kvloom.daemon.admin.clear.sweeper import ClearSweep
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.targets import TargetResolver
from kvloom.daemon.admin.tier_ops import TIER_IS_BEHIND, TIER_TIMEOUT_SECONDS, TierOps
from kvloom.store.eviction import DEFAULT_TENANT
from kvloom.store.listing import KEYS_PER_BATCH, Listing, Mask
from kvloom.store.reader import TierReader
from kvloom.store.selection import CHAIN_HASH_BYTES, Selection, short_key
from kvloom.store.store import Store
from kvloom.store.tiers.tier import batches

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
            "pinned_entries": len(sweep.pinned),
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
                listings[reader.tier.name] = await self._tier_ops.list_tier(reader, selection, keys_to_list)
            except OSError as error:
                failed[reader.tier.name] = str(error)
        if command.tier in (None, protocol.MEMORY):
            listings[protocol.MEMORY] = await self._tier_ops.list_headers(self._tier_ops.visible_headers(), selection)
        result = await self._tier_ops.run_cpu_work(self._describe_listings, listings, selection, command.limit)
        listings.clear()
        await self._tier_ops.run_cpu_work(host.release_free_memory)
        return result | {"failed": failed}

    def _describe_listings(self, listings: dict[str, Listing], selection: Selection, limit: int) -> CommandResult:
        """Return the `groups` and the `entries` of a result. This runs on a thread."""
        selection = selection.with_descendants(list(listings.values()))
        groups = []
        entries = []
        for tier, listing in listings.items():
            selected = selection.matching_rows(listing)
            groups.append(self._describe_groups(tier, listing, selected))
            entries.append(self._describe_entries(tier, listing, selected))
        return {
            "groups": _encode_list(itertools.chain(*groups)),
            "entries": _encode_list(itertools.islice(itertools.chain(*entries), limit)),
        }

    def _describe_groups(self, tier: str, listing: Listing, selected: Mask) -> Iterator[dict[str, Any]]:
        """Yield the totals of each model and tenant that has selected entries."""
        rows = listing.rows
        is_first_of_chunk = rows["key_length"] <= CHAIN_HASH_BYTES  # a chunk's other entries have longer keys
        totals = {
            "entries": listing.sum_by_owner(selected, selected),
            "tokens": listing.sum_by_owner(rows["tokens"], selected & is_first_of_chunk),
            "bytes": listing.sum_by_owner(rows["size"], selected),
            "pinned_entries": listing.sum_by_owner(
                selected, self._pin_table.pinned_rows(listing, tier, among=selected)
            ),
        }
        for number, owner in sorted(enumerate(listing.owners), key=lambda numbered: numbered[1]):
            if totals["entries"][number]:
                yield self._describe_owner(tier, *owner) | {name: sums[number] for name, sums in totals.items()}

    def _describe_entries(self, tier: str, listing: Listing, selected: Mask) -> Iterator[dict[str, Any]]:
        row_numbers = np.flatnonzero(selected)
        keys = itertools.chain.from_iterable(listing.key_batches(row_numbers))
        for row_number, key in zip(row_numbers, keys, strict=True):
            row = listing.rows[row_number]
            yield self._describe_owner(tier, *listing.owners[row["owner"]]) | {
                "key": key.hex(),
                "tokens": int(row["tokens"]),
                "bytes": int(row["size"]),
                "pinned": self._pin_table.is_pinned(key, tier),
                "expires": int(row["expires"]) or None,
            }

    def _describe_owner(self, tier: str, model: str, tenant: str) -> dict[str, Any]:
        return {
            "tier": tier,
            "model": model,
            "model_name": self._targets.models.name_of(model),
            "tenant": tenant or commands.UNSALTED,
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
                stored |= await self._tier_ops.run_on_tier(reader, partial(_list_models, reader))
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
        headers = self._tier_ops.visible_headers()
        await self._tier_ops.wait_for_first_scan(TIER_TIMEOUT_SECONDS)

        def find_most_common() -> set[int]:
            in_memory = (header.lineage for header in headers)
            on_disk = (info.lineage for disk in self._tier_ops.disks for _, info in disk.tier.list_entries(None))
            counts = Counter(
                size for lineage in itertools.chain(in_memory, on_disk) if (size := chunk_size_in(lineage))
            )
            return {size for size, _ in counts.most_common(MAX_CHUNK_SIZES)}

        return await self._tier_ops.run_cpu_work(find_most_common) | {self._chunk_size}


def _parse_keys(hex_keys: list[str]) -> set[bytes]:
    try:
        return {bytes.fromhex(key) for key in hex_keys} - {b""}
    except ValueError:
        raise ValueError("a key is written in hex, as `kvloom list --limit N` shows it") from None


def _list_models(reader: TierReader) -> set[str]:
    return {info.model for _, info in reader.tier.list_entries(None)}


def _encode_list(items: Iterable[object]) -> msgspec.Raw:
    """Return a list as JSON. It is encoded in batches, as one call for a long list would keep the GIL throughout."""
    encoded = bytearray(b"[")
    for number, batch in enumerate(batches(items, KEYS_PER_BATCH)):
        if number:
            encoded += b","
        encoded += msgspec.json.encode(batch)[1:-1]
    encoded += b"]"
    return msgspec.Raw(encoded)
