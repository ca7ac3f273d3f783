"""The commands `quota` and `quotas`, which limit how much of RAM and of the disk each tenant may use.

A command only edits the state file. The tiers' quotas are then set from that file, as after another daemon's edit.
"""

import msgspec

from kvloom.core.parsing import parse_size
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.state import PinsAndQuotas, PinTier, StateWatcher
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.store.eviction import find_quota
from kvloom.store.store import Store

TenantBytes = dict[PinTier, dict[str, int]]  # by tier, and then by tenant


class QuotaCommands:
    """Handles `quota` and `quotas`, and puts the state file's quotas in force."""

    def __init__(self, store: Store, tier_ops: TierOps, state: StateWatcher) -> None:
        self._store = store
        self._tier_ops = tier_ops
        self._state = state
        self._quotas: TenantBytes = {}  # those in force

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
        await self._tier_ops.flush()  # the disk evicts for a lowered quota at its scan
        return self._describe(tenant, self._used_bytes())

    async def list_quotas(self, _: commands.QuotasCommand) -> CommandResult:
        """Return the use and the quotas of each tenant that has either."""
        used_bytes = self._used_bytes()
        tenants = set().union(*used_bytes.values(), *self._quotas.values())
        return {"tenants": [self._describe(tenant, used_bytes) for tenant in sorted(tenants)]}

    def apply_quotas(self, quotas: TenantBytes) -> None:
        """Put quotas in force, and evict what is over them."""
        if quotas == self._quotas:
            return
        self._quotas = quotas
        index = self._store.index
        index.ledger.quotas = quotas.get("memory", {})
        for tenant in list(index.ledger.used_by_tenant):
            index.enforce_quota(tenant)
        if self._store.disk:
            self._store.disk.set_quotas(quotas.get("disk", {}))
        self._store.start_scan()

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
