"""Logs each command that changes the cache, and who asked for it.

The lines are warnings, since an engine or a private daemon shows nothing below that level by default.

Invariant: no salt, token, key or tag reaches the log.
"""

import json
import logging
from typing import Any

import msgspec

from kvloom.core.keys import tenant_digest
from kvloom.daemon.admin import commands

log = logging.getLogger("kvloom.changes")

_CHANGING_COMMANDS = (
    commands.ClearCommand,
    commands.PrefetchCommand,
    commands.MoveCommand,
    commands.PinCommand,
    commands.UnpinCommand,
    commands.QuotaCommand,
)
# Every other field's value is hidden, so that a new field is safe by default.
_LOGGED_FIELDS = {
    "all",
    "disk",
    "force",
    "forget_stopped",
    "keep",
    "memory",
    "model",
    "name",
    "request",
    "source",
    "tenant",
    "tier",
    "to",
    "ttl",
}
_MAX_VALUE_CHARACTERS = 256


def log_change(command: commands.AdminCommand, caller: str) -> None:
    """Log `command` if it changes the cache. Call this first, so that a command which fails half way is logged too."""
    if isinstance(command, _CHANGING_COMMANDS):
        name = commands.command_name(type(command))
        log.warning("%s asked for %s %s", caller, name, json.dumps(_redact(command)))


def log_invalidation(num_entries: int, tenant: str) -> None:
    """Log that an engine has asked to clear entries that it had retained."""
    shown_tenant = tenant[:_MAX_VALUE_CHARACTERS] or commands.UNSALTED
    log.warning("an engine's cpu.invalidate asked to clear %d entries of the tenant %r", num_entries, shown_tenant)


def _redact(command: commands.AdminCommand) -> dict[str, Any]:
    """Return the fields that a command sets, without their secrets."""
    fields: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(command).items():
        if value is None or value is False or value in ([], {}):
            continue
        if name == "salt":
            fields["tenant"] = tenant_digest(value)
        elif name in _LOGGED_FIELDS:
            fields[name] = value[:_MAX_VALUE_CHARACTERS] if isinstance(value, str) else value
        elif isinstance(value, list):
            fields[name] = f"<{len(value)} items>"
        else:
            fields[name] = "<hidden>"
    return fields
