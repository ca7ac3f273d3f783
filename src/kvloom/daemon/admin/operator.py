"""A daemon's face to its operator: engines' reports come in here, and so does every command."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from kvloom.core import protocol
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.audit import log_change, log_invalidation
from kvloom.daemon.admin.clearing import Clearing
from kvloom.daemon.admin.contents import Contents
from kvloom.daemon.admin.pin_commands import PinCommands
from kvloom.daemon.admin.pins import PinTable
from kvloom.daemon.admin.probe import probe
from kvloom.daemon.admin.state import StateFile
from kvloom.daemon.admin.sweeper import Sweep
from kvloom.daemon.admin.targets import Targets
from kvloom.daemon.admin.tier_ops import TierOps
from kvloom.daemon.requests import Outcome, Traffic, judge
from kvloom.store.selection import Selection, short_key
from kvloom.store.store import Store

log = logging.getLogger("kvloom")

MAX_RUNNING = 16  # commands that may wait on a tier; more are refused
COMMAND_SECONDS = 600.0
Result = dict[str, Any]


class Busy(OSError):
    pass


class Operator:
    def __init__(self, store: Store, state: StateFile, about: Callable[[], Result]) -> None:
        """`about` gives what only the server knows of itself."""
        self._store, self._about = store, about
        self._traffic, self._holds, self._errands = Traffic(), PinTable(store.index), TierOps(store)
        self._targets = Targets(store, self._traffic, self._errands)
        parts = store, self._errands, self._targets, self._holds
        self._steering = PinCommands(*parts, state)
        settings = about()["settings"]
        self._clearing = Clearing(store, self._errands, self._holds, self._traffic, settings.get("disk"))
        contents = Contents(*parts, self._clearing, settings["chunk_size"])
        self._turns = asyncio.Semaphore(MAX_RUNNING)
        self._clearings: set[asyncio.Task[None]] = set()
        self._handlers: dict[type[commands.Command], Callable[[Any], Awaitable[Result]]] = {
            commands.Requests: self._requests,
            commands.Explain: self._explain,
            commands.List: contents.list,
            commands.Clear: contents.clear,
            commands.Prefetch: self._steering.prefetch,
            commands.Move: self._steering.move,
            commands.Pin: self._steering.pin,
            commands.Unpin: self._steering.unpin,
            commands.Pins: self._steering.pins,
            commands.Quota: self._steering.quota,
            commands.Quotas: self._steering.quotas,
            commands.Probe: lambda _: probe(store, self._errands),
        }
        store.counters["refused_retains"] = 0

    def hear(self, report: protocol.RequestReport | protocol.ClientMetrics | protocol.Retain) -> None:
        match report:
            case protocol.RequestReport():
                self._traffic.note(Outcome(report, judge(self._store, report)))
            case protocol.ClientMetrics():
                self._traffic.tally(report)
                for card, name in report.models:
                    self._targets.introduce(card, name)
            case protocol.Retain():
                retained = self._holds.retained.get(report.name)
                self._store.counters["refused_retains"] += not self._holds.retain(report)
                if retained and report.invalidate:
                    clearing = asyncio.create_task(self._invalidate(retained.keys, report.tenant))
                    self._clearings.add(clearing)
                    clearing.add_done_callback(self._clearings.discard)

    async def run(self, name: str, body: bytes | Result, *, caller: str) -> Result:
        """Run a command for `caller`. Raises ValueError for a bad one, and OSError if it could not be done."""
        if isinstance(command := commands.read_command(name, body), commands.Status):
            return self.stats()
        if self._turns.locked():
            raise Busy(f"{MAX_RUNNING} commands are running already")
        log_change(command, caller)
        try:
            async with self._turns, asyncio.timeout(COMMAND_SECONDS):
                return await self._handlers[type(command)](command)
        except TimeoutError:
            raise OSError(f"it was not done in {COMMAND_SECONDS:g} s") from None

    def stats(self) -> Result:
        stats = self._store.stats()
        stats["trouble"] |= {"state": self._steering.trouble} if self._steering.trouble else {}
        stats |= {f"pinned_{tier}_bytes": size for tier, size in self._holds.bytes.items()}
        own = {"models": self._targets.models(), "traffic": self._traffic.stats()}
        return {"healthy": not stats["trouble"], **self._about(), **stats, **own}

    def keep_house(self) -> None:
        self._holds.expire()

    def close(self) -> None:
        self._clearing.close()
        self._steering.close()
        self._errands.close()

    async def _invalidate(self, keys: list[bytes], tenant: str) -> None:
        """Clear a tenant's entries among `keys` from every tier, unless another pin keeps them."""
        log_invalidation(len(keys), tenant)
        selection = Selection(tenants=frozenset([tenant]), keys=frozenset(map(short_key, keys)))
        sweep = Sweep(selection, force=False, keys=set(keys))
        async with self._turns:
            await self._clearing.clear_own_tiers(sweep)
        if sweep.failed:
            log.warning("an engine's cpu.invalidate did not reach every tier: %s", sweep.failed)

    async def _requests(self, command: commands.Requests) -> Result:
        return {"requests": [self._shown(one) for one in list(reversed(self._traffic.recent))[: command.limit]]}

    async def _explain(self, command: commands.Explain) -> Result:
        """A recent request as it was served, or a prompt as it would be now. It is no use of the prompt."""
        outcomes = []
        for sought in await self._targets.resolve(command):
            if command.request is not None:
                first, *others = map(self._shown, self._traffic.find(command.request))
                return first | {"other_prompts": others}
            places, request = await self._errands.locate(sought.keys), sought.request
            run, tiers = sought.run({*places}), Counter[str]()
            for start in range(0, run, request.chunk_size):
                at = start // request.chunk_size * request.width
                keys = request.keys[at : at + request.width] or places.keys() & sought.tails.keys()
                tiers[max((places[key] for key in keys), key=protocol.TIERS.index)] += min(
                    request.chunk_size, run - start
                )
            request = msgspec.structs.replace(request, exact=dict(tiers))
            outcomes.append(Outcome(request, judge(self._store, request)))
        return self._shown(min(outcomes, key=_vagueness))

    def _shown(self, outcome: Outcome) -> Result:
        return outcome.shown() | {"model_name": self._targets.name_of(outcome.request.model)}


def _vagueness(outcome: Outcome) -> tuple[int, bool]:
    """Of several models, the one that had the prompt says more than those that did not."""
    name = outcome.reason.name if outcome.reason else ""
    return outcome.missed, name in ("never_stored", "other_weights", "other_dtype", "other_chunk_size")
