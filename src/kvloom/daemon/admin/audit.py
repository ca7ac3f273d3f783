"""Logs each command that changes the cache, and who asked for it.

Invariant: no salt, token, key or tag reaches the log.
"""

import json
import logging
from typing import Any

import msgspec

from kvloom.core.keys import tenant_digest
from kvloom.daemon.admin import commands

log = logging.getLogger("kvloom.changes")

_CHANGES = (
    commands.ClearCommand,
    commands.PrefetchCommand,
    commands.MoveCommand,
    commands.PinCommand,
    commands.UnpinCommand,
    commands.QuotaCommand,
)
_SHOWN = {
    *("all", "disk", "force", "forget_stopped", "keep", "memory", "model", "name", "request", "source", "tenant"),
    *("tier", "to", "ttl"),
}
_MAX_CHARACTERS = 256  # of one value


def log_change(command: commands.AdminCommand, caller: str) -> None:
    """Log `command` if it changes the cache. Call it first, so that one which fails half way is logged too."""
    if isinstance(command, _CHANGES):
        # As a warning, since an engine or a private daemon shows nothing below that by default.
        log.warning(
            "%s asked for %s %s",
            caller,
            type(command).__name__.removesuffix("Command").lower(),
            json.dumps(_summary(command)),
        )


def log_invalidation(entries: int, tenant: str) -> None:
    shown = tenant[:_MAX_CHARACTERS] or commands.UNSALTED
    log.warning("an engine's cpu.invalidate asked to clear %d entries of the tenant %r", entries, shown)


def _summary(command: commands.AdminCommand) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(command).items():
        if value is None or value is False or value in ([], {}):
            continue
        if name == "salt":
            summary["tenant"] = tenant_digest(value)
        elif name in _SHOWN:
            summary[name] = value[:_MAX_CHARACTERS] if isinstance(value, str) else value
        else:
            summary[name] = f"<{len(value)} items>" if isinstance(value, list) else "<hidden>"
    return summary
