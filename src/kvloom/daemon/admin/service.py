"""The entry point of the package: it runs admin commands, and engines' requests to retain entries."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from kvloom.config.settings import list_directories
from kvloom.core import protocol
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.audit import log_change, log_invalidation
from kvloom.daemon.admin.clear.coordinator import ClearCoordinator
from kvloom.daemon.admin.clear.sweeper import ClearSweep
from kvloom.daemon.admin.commands import CommandResult
from kvloom.daemon.admin.entry_commands import EntryCommands
from kvloom.daemon.admin.explain_commands import ExplainCommands
from kvloom.daemon.admin.move_commands import MoveCommands
from kvloom.daemon.admin.pin_commands import PinCommands
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.probe import probe_tiers
from kvloom.daemon.admin.quota_commands import QuotaCommands
from kvloom.daemon.admin.state import PinsAndQuotas, StateFile, StateWatcher
from kvloom.daemon.admin.targets import TargetResolver
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.daemon.requests import ModelRegistry, RequestLog
from kvloom.store.selection import Selection, short_key
from kvloom.store.store import Store

log = logging.getLogger("kvloom")

MAX_RUNNING_COMMANDS = 16  # each may be waiting for a tier; more are refused
COMMAND_SECONDS = 600.0


class TooManyCommands(OSError):
    """The daemon is running as many commands as it allows. HTTP answers with status 429."""


class AdminService:
    """Builds the handlers of all commands, and calls them for the socket and for HTTP."""

    def __init__(
        self,
        store: Store,
        request_log: RequestLog,
        models: ModelRegistry,
        state_file: StateFile,
        daemon_stats: Callable[[], dict[str, Any]],
    ) -> None:
        """`daemon_stats` returns the statistics that only the daemon knows, including its settings."""
        self._store = store
        self._request_log = request_log
        self._models = models
        self._daemon_stats = daemon_stats
        self._command_slots = asyncio.Semaphore(MAX_RUNNING_COMMANDS)
        self._invalidations: set[asyncio.Task[None]] = set()
        store.counters["refused_retains"] = 0

        tier_ops = TierOps(store)
        self._tier_ops = tier_ops
        self._pin_table = PinTable(store.index)
        self._state = StateWatcher(state_file, self._apply_state)
        targets = TargetResolver(models, request_log, tier_ops)
        self._pin_commands = PinCommands(store, tier_ops, targets, self._pin_table, self._state)
        self._quota_commands = QuotaCommands(store, tier_ops, self._state)
        self._state.start()  # pins must be in force now, as the disk is about to be brought within its size

        settings = daemon_stats()["settings"]
        directories = ", ".join(list_directories(settings.get("disk")))
        self._clears = ClearCoordinator(store, tier_ops, self._pin_table, request_log, directories)
        entry_commands = EntryCommands(store, tier_ops, targets, self._pin_table, self._clears, settings["chunk_size"])
        explain_commands = ExplainCommands(store, tier_ops, targets, request_log)
        move_commands = MoveCommands(store, tier_ops, targets, self._pin_table)
        self._handlers: dict[type[commands.AdminCommand], Callable[[Any], Awaitable[CommandResult]]] = {
            commands.RequestsCommand: explain_commands.list_requests,
            commands.ExplainCommand: explain_commands.explain,
            commands.ListCommand: entry_commands.list_entries,
            commands.ClearCommand: entry_commands.clear,
            commands.PrefetchCommand: move_commands.prefetch,
            commands.MoveCommand: move_commands.move,
            commands.PinCommand: self._pin_commands.pin,
            commands.UnpinCommand: self._pin_commands.unpin,
            commands.PinsCommand: self._pin_commands.list_pins,
            commands.QuotaCommand: self._quota_commands.set_quota,
            commands.QuotasCommand: self._quota_commands.list_quotas,
            commands.ProbeCommand: lambda _: probe_tiers(store, tier_ops),
        }

    async def run_command(self, name: str, body: bytes | dict[str, Any], *, caller: str) -> CommandResult:
        """Run a command for `caller`. Raise ValueError for a bad one, and OSError if it could not be done."""
        command = commands.parse_command(name, body)
        if isinstance(command, commands.StatusCommand):  # it never waits, so it needs no slot
            return self.stats()
        if self._command_slots.locked():
            raise TooManyCommands(f"{MAX_RUNNING_COMMANDS} commands are running already")
        log_change(command, caller)
        try:
            async with self._command_slots, asyncio.timeout(COMMAND_SECONDS):
                return await self._handlers[type(command)](command)
        except TimeoutError:
            raise OSError(f"it was not done in {COMMAND_SECONDS:g} s") from None

    def retain(self, request: protocol.Retain) -> None:
        """Pin entries for an engine, or end such a pin. With `invalidate`, also clear the entries that it had."""
        old_pin = self._pin_table.retained.get(request.name)
        if not self._pin_table.retain(request):
            self._store.counters["refused_retains"] += 1
        if old_pin and request.invalidate:
            task = asyncio.create_task(self._invalidate(old_pin.keys, request.tenant))
            self._invalidations.add(task)
            task.add_done_callback(self._invalidations.discard)

    def stats(self) -> dict[str, Any]:
        """Return all of the daemon's statistics."""
        stats = self._store.stats()
        if self._state.last_error:
            stats["trouble"]["state"] = self._state.last_error
        for tier, size in self._pin_table.pinned_bytes.items():
            stats[f"pinned_{tier}_bytes"] = size
        stats["models"] = self._models.to_json()
        stats["traffic"] = self._request_log.stats()
        return {"healthy": not stats["trouble"], **self._daemon_stats(), **stats}

    def close(self) -> None:
        """Stop all background work."""
        self._clears.close()
        self._pin_commands.close()
        self._quota_commands.close()
        self._state.close()
        self._pin_table.close()
        self._tier_ops.close()

    def _apply_state(self, state: PinsAndQuotas) -> None:
        """Put the state file's pins and quotas in force. The pins are first, so that no quota evicts their entries."""
        self._pin_table.set_pins(state.unexpired_pins())
        self._quota_commands.apply_quotas(state.quotas)

    async def _invalidate(self, keys: list[bytes], tenant: str) -> None:
        """Clear a tenant's entries among `keys` from this daemon's tiers, unless another pin keeps them."""
        log_invalidation(len(keys), tenant)
        selection = Selection(tenants=frozenset([tenant]), keys=frozenset(map(short_key, keys)))
        sweep = ClearSweep(selection, force=False, known_keys=set(keys))
        async with self._command_slots:
            await self._clears.clear_own_tiers(sweep)
        if sweep.failed:
            log.warning("an engine's cpu.invalidate did not reach every tier: %s", sweep.failed)
