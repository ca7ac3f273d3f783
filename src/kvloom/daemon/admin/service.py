"""Runs the commands of `kvloom`, `Admin` and HTTP, and the requests of engines to retain entries."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from kvloom.core import protocol
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.audit import log_change, log_invalidation
from kvloom.daemon.admin.clear_coordinator import ClearCoordinator
from kvloom.daemon.admin.entry_commands import EntryCommands
from kvloom.daemon.admin.pin_commands import PinCommands
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.probe import probe
from kvloom.daemon.admin.state import StateFile
from kvloom.daemon.admin.sweeper import ClearSweep
from kvloom.daemon.admin.targets import TargetResolver
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.daemon.requests import ModelRegistry, RequestLog, RequestOutcome, miss_reason
from kvloom.store.selection import Selection, short_key
from kvloom.store.store import Store

log = logging.getLogger("kvloom")

MAX_RUNNING = 16  # commands that may wait on a tier; more are refused
COMMAND_SECONDS = 600.0
Result = dict[str, Any]


class TooManyCommands(OSError):
    pass


class AdminService:
    def __init__(
        self,
        store: Store,
        request_log: RequestLog,
        models: ModelRegistry,
        state: StateFile,
        about: Callable[[], Result],
    ) -> None:
        """`about` gives the statistics that only the daemon knows."""
        self._store = store
        self._request_log = request_log
        self._models = models
        self._about = about
        self._pin_table = PinTable(store.index)
        self._tier_ops = TierOps(store)
        self._targets = TargetResolver(models, self._request_log, self._tier_ops)
        parts = store, self._tier_ops, self._targets, self._pin_table
        self._pin_commands = PinCommands(*parts, state)
        settings = about()["settings"]
        self._clearing = ClearCoordinator(
            store, self._tier_ops, self._pin_table, self._request_log, settings.get("disk")
        )
        contents = EntryCommands(*parts, self._clearing, settings["chunk_size"])
        self._turns = asyncio.Semaphore(MAX_RUNNING)
        self._clearings: set[asyncio.Task[None]] = set()
        self._handlers: dict[type[commands.AdminCommand], Callable[[Any], Awaitable[Result]]] = {
            commands.RequestsCommand: self._requests,
            commands.ExplainCommand: self._explain,
            commands.ListCommand: contents.list,
            commands.ClearCommand: contents.clear,
            commands.PrefetchCommand: self._pin_commands.prefetch,
            commands.MoveCommand: self._pin_commands.move,
            commands.PinCommand: self._pin_commands.pin,
            commands.UnpinCommand: self._pin_commands.unpin,
            commands.PinsCommand: self._pin_commands.pins,
            commands.QuotaCommand: self._pin_commands.quota,
            commands.QuotasCommand: self._pin_commands.quotas,
            commands.ProbeCommand: lambda _: probe(store, self._tier_ops),
        }
        store.counters["refused_retains"] = 0

    def retain(self, request: protocol.Retain) -> None:
        """Pin entries for an engine, or end such a pin and perhaps clear its entries."""
        retained = self._pin_table.retained.get(request.name)
        if not self._pin_table.retain(request):
            self._store.counters["refused_retains"] += 1
        if retained and request.invalidate:
            clearing = asyncio.create_task(self._invalidate(retained.keys, request.tenant))
            self._clearings.add(clearing)
            clearing.add_done_callback(self._clearings.discard)

    async def run_command(self, name: str, body: bytes | Result, *, caller: str) -> Result:
        """Run a command for `caller`. Raises ValueError for a bad one, and OSError if it could not be done."""
        if isinstance(command := commands.read_command(name, body), commands.StatusCommand):
            return self.stats()
        if self._turns.locked():
            raise TooManyCommands(f"{MAX_RUNNING} commands are running already")
        log_change(command, caller)
        try:
            async with self._turns, asyncio.timeout(COMMAND_SECONDS):
                return await self._handlers[type(command)](command)
        except TimeoutError:
            raise OSError(f"it was not done in {COMMAND_SECONDS:g} s") from None

    def stats(self) -> Result:
        stats = self._store.stats()
        stats["trouble"] |= (
            {"state": self._pin_commands.state.last_error} if self._pin_commands.state.last_error else {}
        )
        stats |= {f"pinned_{tier}_bytes": size for tier, size in self._pin_table.bytes.items()}
        own = {"models": self._models.to_json(), "traffic": self._request_log.stats()}
        return {"healthy": not stats["trouble"], **self._about(), **stats, **own}

    def close(self) -> None:
        self._clearing.close()
        self._pin_commands.close()
        self._pin_table.close()
        self._tier_ops.close()

    async def _invalidate(self, keys: list[bytes], tenant: str) -> None:
        """Clear a tenant's entries among `keys` from every tier, unless another pin keeps them."""
        log_invalidation(len(keys), tenant)
        selection = Selection(tenants=frozenset([tenant]), keys=frozenset(map(short_key, keys)))
        sweep = ClearSweep(selection, force=False, keys=set(keys))
        async with self._turns:
            await self._clearing.clear_own_tiers(sweep)
        if sweep.failed:
            log.warning("an engine's cpu.invalidate did not reach every tier: %s", sweep.failed)

    async def _requests(self, command: commands.RequestsCommand) -> Result:
        return {"requests": [self._shown(one) for one in list(reversed(self._request_log.recent))[: command.limit]]}

    async def _explain(self, command: commands.ExplainCommand) -> Result:
        """A recent request as it was served, or a prompt as it would be now. It is no use of the prompt."""
        outcomes = []
        for resolved in await self._targets.resolve(command):
            if command.request is not None:
                first, *others = map(self._shown, self._request_log.find(command.request))
                return first | {"other_prompts": others}
            places, request = await self._tier_ops.locate(resolved.keys), resolved.request
            run, tiers = resolved.leading_tokens({*places}), Counter[str]()
            for start in range(0, run, request.chunk_size):
                at = start // request.chunk_size * request.width
                keys = request.keys[at : at + request.width] or places.keys() & resolved.tails.keys()
                tiers[max((places[key] for key in keys), key=protocol.TIERS.index)] += min(
                    request.chunk_size, run - start
                )
            request = msgspec.structs.replace(request, exact=dict(tiers))
            outcomes.append(RequestOutcome(request, miss_reason(self._store, request)))
        return self._shown(min(outcomes, key=_vagueness))

    def _shown(self, outcome: RequestOutcome) -> Result:
        return outcome.to_json() | {"model_name": self._models.name_of(outcome.request.model)}


def _vagueness(outcome: RequestOutcome) -> tuple[int, bool]:
    """Of several models, the one that had the prompt says more than those that did not."""
    name = outcome.reason.name if outcome.reason else ""
    return outcome.missed_tokens, name in ("never_stored", "other_weights", "other_dtype", "other_chunk_size")
