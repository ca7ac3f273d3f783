"""The commands `quota` and `quotas`, which limit how much of RAM and of the disk each tenant may use.

A command only edits the state file. The tiers' quotas are then set from that file, as after another daemon's edit.
"""

import asyncio
import math

import msgspec

from kvloom.core import threads
from kvloom.core.parsing import parse_size
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.state import PinsAndQuotas, PinTier, StateWatcher
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.store.eviction import find_quota
from kvloom.store.store import Store

QUOTA_STEPS = 256  # in which a tenant is brought down to a lower quota in RAM, one in each turn of the event loop

TenantBytes = dict[PinTier, dict[str, int]]  # by tier, and then by tenant


class QuotaCommands:
    """Handles `quota` and `quotas`, and puts the state file's quotas in force."""

    def __init__(self, store: Store, tier_ops: TierOps, state: StateWatcher) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._state = state
        self._quotas: TenantBytes = {}  # those in force
        self._lowering: asyncio.Task[None] | None = None  # evicts from RAM what is over them

    async def set_quota(self, command: commands.QuotaCommand) -> CommandResult:
        """Set or remove a tenant's quotas, and return its use once they are enforced."""
        given: dict[PinTier, str | int | None] = {"memory": command.memory, "disk": command.disk}
        new_quotas = {tier: _parse_quota(tier, value) for tier, value in given.items() if value is not None}
        tenant = commands.tenant_of(command)
        if tenant is None or not new_quotas:
            raise ValueError("give a salt or a tenant, and a size for memory, disk or both")

        def edit_quotas(state: PinsAndQuotas) -> PinsAndQuotas:
            quotas = {tier: dict(state.quotas.get(tier, {})) for tier in given}
            for tier, quota in new_quotas.items():
                quotas[tier].pop(tenant, None)
                if quota is not None:
                    quotas[tier][tenant] = quota
            return msgspec.structs.replace(state, quotas=quotas)

        await self._state.change(edit_quotas)
        while self._lowering and not self._lowering.done():  # a later change replaces the task
            await asyncio.wait([self._lowering])
        await self._tier_ops.flush()  # the disk evicts for a lowered quota at its scan
        return self._describe(tenant, self._used_bytes())

    async def list_quotas(self, _: commands.QuotasCommand) -> CommandResult:
        """Return the use and the quotas of each tenant that has either."""
        used_bytes = self._used_bytes()
        tenants = set().union(*used_bytes.values(), *self._quotas.values())
        return {"tenants": [self._describe(tenant, used_bytes) for tenant in sorted(tenants)]}

    def apply_quotas(self, quotas: TenantBytes) -> None:
        """Put quotas in force, and start to evict what is over them."""
        if quotas == self._quotas:
            return
        self._quotas = quotas
        ledger = self._store.index.ledger
        wanted = quotas.get("memory", {})
        ledger.quotas = wanted
        # A store evicts all that its tenant has over its quota, at once. So that quota starts at what the tenant uses.
        over_quota = {tenant: used for tenant, used in ledger.used_by_tenant.items() if used > ledger.quota(tenant)}
        in_force = wanted | over_quota
        ledger.quotas = in_force
        self.close()
        self._lowering = threads.critical_task(self._lower_quotas(in_force, wanted, list(over_quota)))
        if self._store.disk:
            self._store.disk.set_quotas(quotas.get("disk", {}))
        self._store.start_scan()

    def close(self) -> None:
        """Stop evicting for a lowered quota."""
        if self._lowering:
            self._lowering.cancel()

    async def _lower_quotas(self, in_force: dict[str, int], wanted: dict[str, int], tenants: list[str]) -> None:
        """Bring the quotas in RAM of these tenants down to the wanted ones, and evict at each step."""
        index = self._store.index
        for tenant in tenants:
            quota = find_quota(wanted, tenant) or 0
            step = math.ceil((in_force[tenant] - quota) / QUOTA_STEPS)
            while in_force[tenant] > quota:
                in_force[tenant] = max(index.ledger.used_by_tenant.get(tenant, 0) - step, quota)
                if not index.enforce_quota(tenant):  # the rest is pinned or in use
                    in_force[tenant] = quota
                await asyncio.sleep(0)
        index.ledger.quotas = wanted

    def _used_bytes(self) -> TenantBytes:
        disk = self._store.disk
        return {
            "memory": self._store.index.ledger.used_by_tenant,
            "disk": dict(disk.used_by_tenant()) if disk else {},
        }

    def _describe(self, tenant: str, used_bytes: TenantBytes) -> CommandResult:
        row: CommandResult = {"tenant": tenant or commands.UNSALTED}
        for tier, used_by_tenant in used_bytes.items():
            row[f"{tier}_bytes"] = used_by_tenant.get(tenant, 0)
            row[f"{tier}_quota"] = find_quota(self._quotas.get(tier, {}), tenant)
        return row


def _parse_quota(tier: PinTier, value: str | int) -> int | None:
    """Return a quota in bytes, or None for "none". Unlike other sizes, it may be 0."""
    word = str(value).strip().lower()
    if word == "none":
        return None
    if word == "0":
        return 0
    try:
        return parse_size(value)
    except ValueError as error:
        raise ValueError(f"bad value for {tier!r}: {error}") from None
