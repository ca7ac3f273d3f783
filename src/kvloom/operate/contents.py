"""`list` and `clear`: what each tier holds, by model and tenant."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from typing import Any

from kvloom import commands, wire
from kvloom.operate.errands import Errands
from kvloom.operate.holds import Holds
from kvloom.operate.targets import Targets
from kvloom.store.reader import Reader
from kvloom.store.shares import DEFAULT
from kvloom.store.store import Store
from kvloom.store.tiers.base import Label

Rows = list[dict[str, Any]]
Labels = list[tuple[bytes, Label]]


class Contents:
    def __init__(self, store: Store, errands: Errands, targets: Targets, holds: Holds) -> None:
        self._store, self._errands, self._targets, self._holds = store, errands, targets, holds

    async def list(self, command: commands.List) -> dict[str, Any]:
        groups, entries, failed = [], Rows(), dict[str, str]()
        async for name, _, labels in self._select(command, failed):
            for (model, tenant), counts in sorted((await asyncio.to_thread(self._totals, name, labels)).items()):
                groups.append(self._about(name, model, tenant) | counts)
            for key, label in labels[: command.limit - len(entries)]:
                pinned = self._holds.keeps(key, name)
                about = {"key": key.hex(), "tokens": label.tokens, "bytes": label.size, "pinned": pinned}
                entries.append(
                    self._about(name, label.model, label.tenant) | about | {"expires": label.expires or None}
                )
        return {"groups": groups, "entries": entries, "failed": failed}

    async def clear(self, command: commands.Clear) -> dict[str, Any]:
        given = command.tier, command.model, command.keys, commands.tenant_of(command)
        if not (command.all or command.names_a_prompt or any(one is not None for one in given)):
            raise ValueError("name a tier, a model, a tenant or a prompt to clear, or ask for all")
        cleared, spared, failed = {}, set[bytes](), dict[str, str]()
        if command.tier == wire.MEMORY:
            await self._errands.flush()  # or what is still queued would be lost to the lower tiers too
        async for name, reader, labels in self._select(command, failed):
            pinned = set() if command.force else {key for key, _ in labels if self._holds.keeps(key, name)}
            sizes = {key: label.size for key, label in labels if key not in pinned}
            spared |= pinned
            try:
                await self._errands.remove([*sizes], reader, "cleared")
                cleared[name] = {"entries": len(sizes), "bytes": sum(sizes.values())}
            except OSError as error:
                failed[name] = str(error)
        return {"cleared": cleared, "pinned_entries": len(spared), "failed": failed}

    async def _select(
        self, command: commands.Selection, failed: dict[str, str]
    ) -> AsyncIterator[tuple[str, Reader | None, Labels]]:
        """RAM comes last, as a hit may bring an entry back from below in the meantime."""
        tenant, keys = commands.tenant_of(command), await self._keys(command)
        if tenant == DEFAULT:
            raise ValueError(f"{DEFAULT!r} is a tenant for quotas only")
        readers, below = self._errands.tiers(command.tier), dict[Reader, Labels]()
        behind = await self._errands.flush() if readers else set()
        for reader in reversed(readers):
            if reader.tier.name in behind:
                failed[reader.tier.name] = "it is behind with its writes or its scan, so some entries were not seen"
            try:
                below[reader] = await self._errands.run(reader, lambda tier=reader.tier: [*tier.labels(keys)])  # type: ignore[misc]
            except OSError as error:
                failed[reader.tier.name] = str(error)
        models = None
        if command.model is not None:  # once for all tiers, or the start of a fingerprint could mean two models
            stored = {one.header.model for one in self._store.index.entries.values()}
            stored |= await asyncio.to_thread(lambda: {one.model for labels in below.values() for _, one in labels})
            models = self._targets.fingerprints(command.model, stored)
            if keys is None and not (failed or models & stored or self._targets.knows(models)):
                raise ValueError(
                    f"no engine with the model {command.model!r} has joined this daemon since its start, and no "
                    "entry has that fingerprint; `kvloom list` shows those that are cached"
                )

        def fitting(labels: Labels) -> Labels:
            return [
                (key, label)
                for key, label in labels
                if (keys is None or key in keys)
                and (models is None or label.model in models)
                and tenant in (None, label.tenant)
            ]

        for reader, labels in below.items():
            yield reader.tier.name, reader, await asyncio.to_thread(fitting, labels)
        if command.tier in (None, wire.MEMORY):
            entries = [*self._store.index.entries.values()]
            labelled = ((one.header.key, Label.of(one.header, one.header.size)) for one in entries)
            yield wire.MEMORY, None, await asyncio.to_thread(lambda: fitting([*labelled]))

    async def _keys(self, command: commands.Selection) -> set[bytes] | None:
        if command.names_a_prompt:
            if command.keys is not None:
                raise ValueError("give a prompt or keys, not both")
            return {key for sought in await self._targets.resolve(command, blended=True) for key in sought.keys}
        if command.adapter is not None or command.tags or command.media or command.card:
            raise ValueError("an adapter, tags, media and a card select entries only together with a prompt's tokens")
        try:
            return None if command.keys is None else {bytes.fromhex(key) for key in command.keys} - {b""}
        except ValueError:
            raise ValueError("a key is written in hex, as `kvloom list --limit N` shows it") from None

    def _totals(self, tier: str, labels: Labels) -> dict[tuple[str, str], Counter[str]]:
        totals = defaultdict[tuple[str, str], Counter[str]](Counter)
        for key, label in labels:
            counts = totals[label.model, label.tenant]
            counts["entries"] += 1
            counts["tokens"] += label.tokens * (len(key) <= 32)  # a chunk's other entries have longer keys
            counts["bytes"] += label.size
            counts["pinned_entries"] += self._holds.keeps(key, tier)
        return totals

    def _about(self, tier: str, model: str, tenant: str) -> dict[str, Any]:
        name = self._targets.name_of(model)
        return {"tier": tier, "model": model, "model_name": name, "tenant": tenant or commands.UNSALTED}
