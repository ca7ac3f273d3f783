"""The commands that inspect or manage a running daemon. Each calls `Admin`, and prints the reply through `views`."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.live import Live

from kvloom.cli import views
from kvloom.cli.options import JsonFlag
from kvloom.cli.prompts import read_target, with_prompt_flags
from kvloom.cli.views import AdminReply
from kvloom.client.admin import Admin

AddressFlag = Annotated[
    str | None, typer.Option(help="The daemon's socket. Needed only if several are running.", show_default=False)
]
TierFlag = Annotated[str | None, typer.Option(help="memory, disk or remote. By default, all.", show_default=False)]
TenantFlag = Annotated[str | None, typer.Option(help="Instead of --salt: the salt's digest, or unsalted.")]


def status(
    live: Annotated[bool, typer.Option("--live", help="Keep refreshing, and show rates.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between refreshes.")] = 2.0,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show health, tier usage, the hit rate and miss reasons. Exits with status 1 if the daemon is unhealthy."""
    admin = Admin(address)
    if live:
        with contextlib.suppress(KeyboardInterrupt):
            _print_live_status(admin, interval, as_json=as_json)
        return
    reply = admin.status()
    _print_reply(reply, views.render_status, as_json=as_json)
    raise typer.Exit(0 if reply["healthy"] else 1)


def _print_live_status(admin: Admin, interval_seconds: float, *, as_json: bool) -> None:
    if as_json:
        for reply, _ in _poll_status(admin, interval_seconds):
            print(json.dumps(reply), flush=True)
        return
    with Live(auto_refresh=False) as screen:
        for _, view in _poll_status(admin, interval_seconds):
            if screen.console.is_terminal:
                screen.update(view, refresh=True)
            else:
                screen.console.print(view, "")


def _poll_status(admin: Admin, interval_seconds: float) -> Iterator[tuple[AdminReply, RenderableType]]:
    """Yield the daemon's status and its view, forever. While the daemon does not answer, both show the error."""
    previous = None
    while True:
        try:
            current = admin.status()
        except OSError as error:
            yield {"healthy": False, "trouble": {"daemon": str(error)}}, views.plain_text(error, "bold red")
        else:
            yield current, views.render_status(current, previous)
            previous = current
        time.sleep(interval_seconds)


@with_prompt_flags
def explain(
    limit: Annotated[int, typer.Option(help="Number of recent requests to list.")] = 20,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Show how much of a prompt or a request hit, and why the rest missed. With neither, list recent requests."""
    target = read_target(**flags)
    admin = Admin(address)
    if target:
        _print_reply(admin.explain(**target), views.render_explanation, as_json=as_json)
    else:
        _print_reply(admin.requests(limit), views.render_requests, as_json=as_json)


@with_prompt_flags
def list_contents(
    tier: TierFlag = None,
    tenant: TenantFlag = None,
    limit: Annotated[int, typer.Option(help="Number of entries to list individually.")] = 0,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """List the contents of the KV cache, by tier, model and tenant."""
    reply = Admin(address).list(**read_target(**flags), tier=tier, tenant=tenant, limit=limit)
    _print_reply(reply, views.render_contents, as_json=as_json)


@with_prompt_flags
def clear(
    tier: TierFlag = None,
    tenant: TenantFlag = None,
    everything: Annotated[bool, typer.Option("--all", help="Clear all KV, even on tiers that nodes share.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Clear pinned entries too.")] = False,
    forget_stopped: Annotated[
        bool,
        typer.Option("--forget-stopped", help="Assume that silent daemons, and stopped ones' disks, never come back."),
    ] = False,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Remove the cached KV of a tier, a model, a tenant or a prompt. Exits with status 1 if any is left."""
    reply = Admin(address).clear(
        **read_target(**flags), tier=tier, tenant=tenant, all=everything, force=force, forget_stopped=forget_stopped
    )
    _print_reply(reply, views.render_cleared, as_json=as_json)


@with_prompt_flags
def prefetch(address: AddressFlag = None, as_json: JsonFlag = False, **flags: Any) -> None:
    """Bring a prompt's KV from the lower tiers into RAM."""
    reply = Admin(address).prefetch(**read_target(**flags))
    _print_reply(reply, functools.partial(views.render_moved, tier="memory"), as_json=as_json)


@with_prompt_flags
def move(
    to: Annotated[str, typer.Option(help="The destination tier: memory, disk or remote.", show_default=False)],
    source: Annotated[str, typer.Option("--from", help="The source tier.")] = "memory",
    keep: Annotated[bool, typer.Option("--keep", help="Copy: keep the KV on the source tier too.")] = False,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Move a prompt's KV to another tier."""
    reply = Admin(address).move(**read_target(**flags), to=to, source=source, keep=keep)
    _print_reply(reply, functools.partial(views.render_moved, tier=to), as_json=as_json)


@with_prompt_flags
def pin(
    tier: Annotated[str, typer.Option(help="memory or disk.")] = "memory",
    name: Annotated[str | None, typer.Option(help="A name for `unpin`. Replaces any pin of that name.")] = None,
    ttl: Annotated[str | None, typer.Option(help="Time after which the pin expires, such as 12h.")] = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Protect a cached prompt from eviction, also across restarts."""
    reply = Admin(address).pin(**read_target(**flags), tier=tier, name=name, ttl=ttl)
    _print_reply(reply, views.render_pin, as_json=as_json)


@with_prompt_flags
def unpin(
    name: Annotated[str | None, typer.Option(help="The pin's name, instead of its prompt.")] = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Remove a pin, so that its KV can be evicted again."""
    reply = Admin(address).unpin(**read_target(**flags), name=name)
    _print_reply(reply, views.render_unpinned, as_json=as_json)


def list_pins(address: AddressFlag = None, as_json: JsonFlag = False) -> None:
    """List the pins."""
    _print_reply(Admin(address).pins(), views.render_pins, as_json=as_json)


def quota(
    salt: Annotated[str | None, typer.Option(help="The tenant's cache_salt.")] = None,
    tenant: Annotated[
        str | None, typer.Option(help="Instead of --salt: its digest, unsalted, or default for every other salt.")
    ] = None,
    memory: Annotated[str | None, typer.Option(help="The most RAM that the tenant may use, or none.")] = None,
    disk: Annotated[str | None, typer.Option(help="The most disk space that the tenant may use, or none.")] = None,
    address: AddressFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Set a tenant's quota. With no flags, list each tenant's usage and quota."""
    admin = Admin(address)
    if all(flag is None for flag in (salt, tenant, memory, disk)):
        _print_reply(admin.quotas(), views.render_quotas, as_json=as_json)
        return
    reply = admin.quota(salt, tenant=tenant, memory=memory, disk=disk)
    _print_reply(reply, views.render_quota, as_json=as_json)


def _print_reply(reply: AdminReply, render: Callable[[AdminReply], RenderableType], *, as_json: bool) -> None:
    """Print the daemon's reply. Then raise OSError if it says that the command failed on any tier."""
    if as_json:
        print(json.dumps(reply, indent=2))
    else:
        Console(highlight=False).print(render(reply))
    if failures := reply.get("failed"):
        raise OSError("; ".join(f"{tier} failed: {reason}" for tier, reason in failures.items()))
