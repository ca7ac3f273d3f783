"""An operator's commands. Each is one JSON object, the same on the socket, over HTTP and behind the command line."""

from typing import Annotated, Any, Literal

import msgspec

from kvloom.core.keys import tenant_digest
from kvloom.core.parsing import brief, did_you_mean, read_object
from kvloom.core.prompt import Media, Prompt
from kvloom.core.protocol import ModelSpec
from kvloom.core.record import Name

MAX_TOKENS = 1 << 20
UNSALTED = "unsalted"  # the tenant of prompts without a salt
Tier = Literal["memory", "disk", "remote"]
Tenant = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{32}|unsalted|default|unknown)\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, le=100_000)]


class AdminCommand(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class MediaItem(msgspec.Struct, forbid_unknown_fields=True):
    id: str | int
    offset: int
    length: int
    hex: bool = False  # the id is bytes, in hex

    def media(self) -> Media:
        return Media(bytes.fromhex(str(self.id)) if self.hex else self.id, self.offset, self.length)


class PromptFields(AdminCommand, kw_only=True):
    """A prompt, by its `tokens` and all else that is in its keys."""

    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_TOKENS)] | None = None
    salt: str | None = None
    adapter: str | None = None
    tags: dict[str, str] = {}
    media: Annotated[list[MediaItem], msgspec.Meta(max_length=1024)] = []

    def prompt(self) -> Prompt:
        return Prompt(self.tokens or [], [item.media() for item in self.media], self.adapter, self.salt, self.tags)


class Target(PromptFields, kw_only=True):
    """That, or a recent `request`."""

    request: Name | None = None
    model: Name | None = None  # a name, or the start of a fingerprint; by default, each that the daemon knows
    card: ModelSpec | None = None  # a model that it need not know

    @property
    def names_a_prompt(self) -> bool:
        return self.tokens is not None or self.request is not None


class EntryFilter(Target, kw_only=True):
    """The entries that fit all that is given."""

    tier: Tier | None = None
    tenant: Tenant | None = None
    keys: list[str] | None = None  # in hex


class StatusCommand(AdminCommand):
    pass


class RequestsCommand(AdminCommand, kw_only=True):
    limit: Count = 20


class ExplainCommand(Target):
    pass


class ListCommand(EntryFilter, kw_only=True):
    limit: Count = 0  # entries to name one by one


class ClearCommand(EntryFilter, kw_only=True):
    all: bool = False  # needed if nothing else is given
    force: bool = False  # pinned entries too
    forget_stopped: bool = False  # silent daemons, and the disks of stopped ones, are gone for good


class PrefetchCommand(Target):
    pass


class MoveCommand(Target, kw_only=True):
    to: Tier
    source: Tier | None = None  # by default, memory
    keep: bool = False  # the source's copy


class PinCommand(Target, kw_only=True):
    tier: Literal["memory", "disk"] = "memory"
    name: Name | None = None
    ttl: str | float | None = None


class UnpinCommand(Target, kw_only=True):
    name: Name | None = None


class PinsCommand(AdminCommand):
    pass


class QuotaCommand(AdminCommand, kw_only=True):
    """A size replaces that tier's quota, and "none" removes it."""

    salt: str | None = None
    tenant: Tenant | None = None
    memory: str | int | None = None
    disk: str | int | None = None


class QuotasCommand(AdminCommand):
    pass


class ProbeCommand(AdminCommand):
    pass


READING: tuple[type[AdminCommand], ...] = StatusCommand, RequestsCommand, ListCommand, PinsCommand, QuotasCommand
_OTHERS: tuple[type[AdminCommand], ...] = (
    ExplainCommand,
    ClearCommand,
    PrefetchCommand,
    MoveCommand,
    PinCommand,
    UnpinCommand,
    QuotaCommand,
    ProbeCommand,
)
COMMANDS = {kind.__name__.removesuffix("Command").lower(): kind for kind in READING + _OTHERS}


def read_command(name: str, body: bytes | dict[str, Any]) -> AdminCommand:
    """From JSON, or from plain values. A number or a truth may come as text, as it does in a query string."""
    if name not in COMMANDS:
        raise ValueError(f"unknown command {name[:40]!r}; {did_you_mean(name, COMMANDS)}")
    fields, kind = body if isinstance(body, dict) else read_object(body), COMMANDS[name]
    for field in fields.keys() - set(kind.__struct_fields__):
        hint = did_you_mean(field, kind.__struct_fields__) if kind.__struct_fields__ else "it takes none"
        raise ValueError(f"unknown field {field[:40]!r} for {name}; {hint}")
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad {name} command: {brief(error)}") from None


def tenant_of(command: EntryFilter | QuotaCommand) -> str | None:
    """As records name it, if the command names one."""
    if command.salt is not None and command.tenant is not None:
        raise ValueError("give a salt or a tenant, not both")
    if command.salt is not None:
        return tenant_digest(command.salt)
    return "" if command.tenant == UNSALTED else command.tenant
