"""The admin commands and their fields.

Each is one JSON object, which is the same on the socket, over HTTP and behind the command line. So the field names are
public, and a class's name gives its command's: `PinCommand` is `pin`.
"""

from typing import Annotated, Any, Literal

import msgspec

from kvloom.core.keys import tenant_digest
from kvloom.core.parsing import did_you_mean, parse_json_body, shorten_error
from kvloom.core.prompt import Media, Prompt
from kvloom.core.protocol import ModelSpec
from kvloom.core.record import Name

MAX_TOKENS = 1 << 20
MAX_MEDIA_ITEMS = 1024
MAX_QUOTED_CHARACTERS = 40  # of an unknown name, in an error
UNSALTED = "unsalted"  # the tenant of prompts without a salt

TierKind = Literal["memory", "disk", "remote"]
Tenant = Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{32}|unsalted|default|unknown)\Z")]
Limit = Annotated[int, msgspec.Meta(ge=0, le=100_000)]
CommandResult = dict[str, Any]  # the JSON object that answers a command


# Fields that several commands share


class AdminCommand(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The base of all commands."""


class MediaItem(msgspec.Struct, forbid_unknown_fields=True):
    """The JSON form of a `Media`."""

    id: str | int
    offset: int
    length: int
    hex: bool = False  # whether the id is bytes, written in hex

    def to_media(self) -> Media:
        """Return the item as a `Prompt` takes it."""
        media_id = bytes.fromhex(str(self.id)) if self.hex else self.id
        return Media(media_id, self.offset, self.length)


class PromptFields(AdminCommand, kw_only=True):
    """The JSON form of a `Prompt`: its tokens, and all else that is hashed into its keys."""

    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_TOKENS)] | None = None
    salt: str | None = None
    adapter: str | None = None
    tags: dict[str, str] = {}
    media: Annotated[list[MediaItem], msgspec.Meta(max_length=MAX_MEDIA_ITEMS)] = []

    def to_prompt(self) -> Prompt:
        """Return the prompt that the fields describe."""
        media = [item.to_media() for item in self.media]
        return Prompt(self.tokens or [], media=media, adapter=self.adapter, salt=self.salt, tags=self.tags)


class PromptTarget(PromptFields, kw_only=True):
    """The prompt that a command acts on, given by its tokens or as a recent `request`, and its model."""

    request: Name | None = None
    model: Name | None = None  # a name, or the start of a fingerprint; by default, each model that the daemon knows
    card: ModelSpec | None = None  # a model spec, for a model that the daemon need not know

    @property
    def names_a_prompt(self) -> bool:
        """Whether tokens or a request are given."""
        return self.tokens is not None or self.request is not None

    @property
    def requested_model(self) -> str | None:
        """The model's name, its fingerprint or the start of that, if any is given."""
        return self.card.fingerprint if self.card else self.model


class EntryFilter(PromptTarget, kw_only=True):
    """Selects the entries that fit every field that is given."""

    tier: TierKind | None = None
    tenant: Tenant | None = None
    keys: list[str] | None = None  # in hex


# The commands


class StatusCommand(AdminCommand):
    """Return the daemon's statistics."""


class RequestsCommand(AdminCommand, kw_only=True):
    """Return the most recent requests."""

    limit: Limit = 20


class ExplainCommand(PromptTarget):
    """Return how much of a prompt hits, and why the rest misses."""


class ListCommand(EntryFilter, kw_only=True):
    """Return the totals of the selected entries, by tier, model and tenant."""

    limit: Limit = 0  # how many entries to name one by one


class ClearCommand(EntryFilter, kw_only=True):
    """Remove the selected entries."""

    all: bool = False  # needed if no filter is given
    force: bool = False  # remove pinned entries too
    forget_stopped: bool = False  # silent daemons, and the disks of stopped ones, are gone for good


class PrefetchCommand(PromptTarget):
    """Load a prompt into RAM."""


class MoveCommand(PromptTarget, kw_only=True):
    """Move a prompt from one kind of tier to another."""

    to: TierKind
    source: TierKind | None = None  # by default, memory
    keep: bool = False  # keep the source's copy


class PinCommand(PromptTarget, kw_only=True):
    """Keep a prompt from being evicted."""

    tier: Literal["memory", "disk"] = "memory"
    name: Name | None = None
    ttl: str | float | None = None


class UnpinCommand(PromptTarget, kw_only=True):
    """End the pin with this name, or each pin that lies within the prompt."""

    name: Name | None = None


class PinsCommand(AdminCommand):
    """Return the pins."""


class QuotaCommand(AdminCommand, kw_only=True):
    """Set a tenant's quotas. A size replaces that tier's quota, and "none" removes it."""

    salt: str | None = None
    tenant: Tenant | None = None
    memory: str | int | None = None
    disk: str | int | None = None


class QuotasCommand(AdminCommand):
    """Return each tenant's use and quotas."""


class ProbeCommand(AdminCommand):
    """Test each lower tier with a real write and read."""


def command_name(command_type: type[AdminCommand]) -> str:
    """Return the name by which users call a command."""
    return command_type.__name__.removesuffix("Command").lower()


# HTTP also serves these by GET.
GET_COMMANDS: tuple[type[AdminCommand], ...] = (StatusCommand, RequestsCommand, ListCommand, PinsCommand, QuotasCommand)
_POST_COMMANDS: tuple[type[AdminCommand], ...] = (
    ExplainCommand,
    ClearCommand,
    PrefetchCommand,
    MoveCommand,
    PinCommand,
    UnpinCommand,
    QuotaCommand,
    ProbeCommand,
)
COMMANDS = {command_name(command_type): command_type for command_type in GET_COMMANDS + _POST_COMMANDS}


def parse_command(name: str, body: bytes | dict[str, Any]) -> AdminCommand:
    """Return the command `name` with the fields in `body`, which is JSON or a dict. Raise ValueError if it is bad.

    A number or a boolean may come as text, as it does in a query string.
    """
    if name not in COMMANDS:
        raise ValueError(f"unknown command {name[:MAX_QUOTED_CHARACTERS]!r}; {did_you_mean(name, COMMANDS)}")
    command_type = COMMANDS[name]
    fields = body if isinstance(body, dict) else parse_json_body(body)
    known_fields = command_type.__struct_fields__
    if unknown_fields := fields.keys() - set(known_fields):
        field = unknown_fields.pop()
        hint = did_you_mean(field, known_fields) if known_fields else "it takes none"
        raise ValueError(f"unknown field {field[:MAX_QUOTED_CHARACTERS]!r} for {name}; {hint}")
    try:
        return msgspec.convert(fields, command_type, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad {name} command: {shorten_error(error)}") from None


def tenant_of(command: EntryFilter | QuotaCommand) -> str | None:
    """Return the command's tenant as records name it, or None if the command gives neither a salt nor a tenant."""
    if command.salt is not None and command.tenant is not None:
        raise ValueError("give a salt or a tenant, not both")
    if command.salt is not None:
        return tenant_digest(command.salt)
    return "" if command.tenant == UNSALTED else command.tenant
