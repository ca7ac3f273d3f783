"""`list` and `clear`: from a command to the entries that it selects."""

import asyncio
import itertools
from collections import Counter, defaultdict
from typing import Any

import msgspec

from kvloom.core import protocol
from kvloom.core.keys import DEFAULT_CHUNK_SIZE
from kvloom.core.lineage import Lineage
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.clear_coordinator import ClearCoordinator
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.sweeper import BEHIND, ClearSweep
from kvloom.daemon.admin.targets import TargetResolver
from kvloom.daemon.admin.tier_ops import PATIENCE, TierOps
from kvloom.store.eviction import DEFAULT_TENANT, EntryInfo
from kvloom.store.reader import TierReader
from kvloom.store.selection import Selection, short_key
from kvloom.store.store import Store

CLEAR_SECONDS = 570.0  # after which the command answers with what is done so far; under the limit of all commands
MAX_CHUNK_SIZES = 16  # that a prompt's tokens are digested for

EntryInfos = dict[bytes, EntryInfo]  # and no list of pairs, a million of which would keep the garbage collector busy
Rows = list[dict[str, Any]]


class EntryCommands:
    def __init__(
        self,
        store: Store,
        tier_ops: TierOps,
        targets: TargetResolver,
        pin_table: PinTable,
        clearing: ClearCoordinator,
        chunk_size: int | None,
    ) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._targets = targets
        self._pin_table = pin_table
        self._clearing = clearing
        self._chunk_size = chunk_size or DEFAULT_CHUNK_SIZE

    async def list(self, command: commands.ListCommand) -> dict[str, Any]:
        failed: dict[str, str] = {}
        readers = self._tier_ops.readers_of(command.tier)
        if readers:
            behind = await self._tier_ops.flush()
            failed |= {reader.tier.name: BEHIND for reader in readers if reader.tier.name in behind}
        selection, keys = await self._select(command)
        found: dict[str, EntryInfos] = {}
        for reader in reversed(readers):
            try:
                found[reader.tier.name] = await self._labels(reader, None if selection.prompt else keys or None)
            except OSError as error:
                failed[reader.tier.name] = str(error)
        if command.tier in (None, protocol.MEMORY):
            found[protocol.MEMORY] = await self._labels_in_memory()
        everywhere = itertools.chain.from_iterable(labels.items() for labels in found.values())
        selection = await self._tier_ops.run_cpu_work(selection.with_descendants, everywhere)
        groups, entries = Rows(), Rows()
        for name, every in found.items():
            labels = await self._tier_ops.run_cpu_work(_fitting, selection, every)
            for (model, tenant), counts in sorted(
                (await self._tier_ops.run_cpu_work(self._totals, name, labels)).items()
            ):
                groups.append(self._about(name, model, tenant) | counts)
            for key, label in itertools.islice(labels.items(), command.limit - len(entries)):
                pinned = self._pin_table.is_pinned(key, name)
                about = {"key": key.hex(), "tokens": label.tokens, "bytes": label.size, "pinned": pinned}
                entries.append(
                    self._about(name, label.model, label.tenant) | about | {"expires": label.expires or None}
                )
        return {"groups": groups, "entries": entries, "failed": failed}

    async def clear(self, command: commands.ClearCommand) -> dict[str, Any]:
        given = command.tier, command.model, command.keys, commands.tenant_of(command)
        if not (command.all or command.names_a_prompt or any(one is not None for one in given)):
            raise ValueError("name a tier, a model, a tenant or a prompt to clear, or ask for all")
        selection, keys = await self._select(command)
        sweep = ClearSweep(selection.with_unknown_tenant(), command.force, keys)
        if command.tier:
            await self._clearing.sweeper.sweep_only(sweep, command.tier)
        else:
            clearing = self._clearing.start(sweep, forget_stopped=command.forget_stopped)
            try:
                await asyncio.wait_for(asyncio.shield(clearing), CLEAR_SECONDS)
            except TimeoutError:
                sweep.failed["clear"] = f"the shared tiers were not done in {CLEAR_SECONDS:g} s; it goes on"
        cleared = {tier: dict(counts) for tier, counts in reversed(sweep.cleared.items())}
        return {"cleared": cleared, "pinned_entries": len(sweep.pinned), "failed": sweep.leftovers()}

    async def _select(self, command: commands.EntryFilter) -> tuple[Selection, set[bytes]]:
        """Return what a command selects, and the whole keys that are known to be among it."""
        tenant = commands.tenant_of(command)
        if tenant == DEFAULT_TENANT:
            raise ValueError(f"{DEFAULT_TENANT!r} is a tenant for quotas only")
        selection = Selection(tenants=None if tenant is None else frozenset([tenant]))
        keys: set[bytes] = set()
        if command.names_a_prompt:
            if command.keys is not None:
                raise ValueError("give a prompt or keys, not both")
            sizes = await self._chunk_sizes() if command.tokens is not None else set()
            trace, tenants, keys = await self._targets.trace(command, sizes)
            selection = Selection(tenants=frozenset(tenants & (selection.tenants or tenants)), prompt=trace)
        elif command.adapter is not None or command.tags or command.media or command.card:
            raise ValueError("an adapter, tags, media and a card select entries only together with a prompt's tokens")
        elif command.keys is not None:
            try:
                keys = {bytes.fromhex(key) for key in command.keys} - {b""}
            except ValueError:
                raise ValueError("a key is written in hex, as `kvloom list --limit N` shows it") from None
            selection = msgspec.structs.replace(selection, keys=frozenset(map(short_key, keys)))
        return msgspec.structs.replace(selection, models=await self._models(command)), keys

    async def _models(self, command: commands.EntryFilter) -> frozenset[str] | None:
        """Return the fingerprints of the command's model. Only the start of one makes it look at the tiers."""
        model = command.card.fingerprint if command.card else command.model
        if model is None:
            return None
        if command.card or self._targets.is_unambiguous(model):
            return frozenset(self._targets.fingerprints(model, {model}))
        stored = {entry.header.model for entry in self._store.index.entries.values()}
        is_complete = await self._tier_ops.scan()
        for reader in self._tier_ops.readers_of(
            command.tier
        ):  # all, or the start of a fingerprint could mean two models
            if model in stored:
                break
            try:
                stored |= await self._tier_ops.run_cpu_work(_models_of, await self._labels(reader, None))
            except OSError:
                is_complete = False
        models = self._targets.fingerprints(model, stored)
        if not (models & stored or self._targets.knows(models) or command.keys is not None):
            where = "no entry" if is_complete else "no entry of the tiers that answer"
            raise ValueError(
                f"no engine with the model {model!r} has joined this daemon since its start, and {where} "
                "has that fingerprint; `kvloom list` shows those that are cached"
            )
        return frozenset(models)

    async def _chunk_sizes(self) -> set[int]:
        """Return the daemon's chunk size, and those of the entries on this machine."""
        headers = [entry.header for entry in self._store.index.entries.values()]
        disks = [reader.tier for reader in self._clearing.sweeper.disks]
        await self._tier_ops.await_first_scan(PATIENCE)

        def collect() -> set[int]:
            on_disk = (label.lineage for tier in disks for _, label in tier.list_entries(None))
            lineages = map(Lineage.unpack, itertools.chain((header.lineage for header in headers), on_disk))
            counts = Counter(lineage.chunk_size for lineage in lineages if lineage and lineage.chunk_size)
            return {size for size, _ in counts.most_common(MAX_CHUNK_SIZES)}

        return await self._tier_ops.run_cpu_work(collect) | {self._chunk_size}

    async def _labels(self, reader: TierReader, keys: set[bytes] | None) -> EntryInfos:
        return await self._tier_ops.run_on_tier(reader, lambda: dict(reader.tier.list_entries(keys)))

    async def _labels_in_memory(self) -> EntryInfos:
        headers = [entry.header for entry in self._store.index.entries.values()]
        return await self._tier_ops.run_cpu_work(
            lambda: {header.key: EntryInfo.from_header(header, header.size) for header in headers}
        )

    def _totals(self, tier: str, labels: EntryInfos) -> dict[tuple[str, str], Counter[str]]:
        totals = defaultdict[tuple[str, str], Counter[str]](Counter)
        for key, label in labels.items():
            counts = totals[label.model, label.tenant]
            counts["entries"] += 1
            counts["tokens"] += label.tokens * (len(key) <= 32)  # a chunk's other entries have longer keys
            counts["bytes"] += label.size
            counts["pinned_entries"] += self._pin_table.is_pinned(key, tier)
        return totals

    def _about(self, tier: str, model: str, tenant: str) -> dict[str, Any]:
        name = self._targets.models.name_of(model)
        return {"tier": tier, "model": model, "model_name": name, "tenant": tenant or commands.UNSALTED}


def _fitting(selection: Selection, labels: EntryInfos) -> EntryInfos:
    return {key: label for key, label in labels.items() if selection.matches(key, label)}


def _models_of(labels: EntryInfos) -> set[str]:
    return {label.model for label in labels.values()}
