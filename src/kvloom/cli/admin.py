"""The commands that look at a running daemon, and those that steer it."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.live import Live

from kvloom.cli import views
from kvloom.cli.options import Json
from kvloom.cli.prompts import target_of, with_prompt
from kvloom.client.admin import Admin

Address = Annotated[str | None, typer.Option(help="The daemon's socket, if there are several.", show_default=False)]
Tier = Annotated[str | None, typer.Option(help="memory, disk or remote; by default, all.", show_default=False)]
Tenant = Annotated[str | None, typer.Option(help="In the place of a salt: its digest, or unsalted.")]


def status(
    live: Annotated[bool, typer.Option("--live", help="Keep it up to date, with rates.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between updates.")] = 2.0,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Show health, tiers, hits and the reasons for misses. It ends with 1 if the daemon is unhealthy."""
    admin = Admin(address)
    if not live:
        _show(now := admin.status(), views.status, as_json)
        raise typer.Exit(0 if now["healthy"] else 1)
    screen, before = Live(auto_refresh=False), None
    with contextlib.suppress(KeyboardInterrupt), contextlib.nullcontext() if as_json else screen:
        while True:
            try:
                view, before = views.status(now := admin.status(), before), now
            except OSError as error:
                now, view = {"healthy": False, "trouble": {"daemon": str(error)}}, views.plain(error, "bold red")
            if as_json:
                print(json.dumps(now), flush=True)
            elif screen.console.is_terminal:
                screen.update(view, refresh=True)
            else:
                screen.console.print(view, "")
            time.sleep(interval)


@with_prompt
def explain(
    limit: Annotated[int, typer.Option(help="Recent requests to list.")] = 20,
    address: Address = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Say how much of a prompt or a request hit, and why the rest did not. With neither, list recent requests."""
    if target := target_of(**flags):
        _show(Admin(address).explain(**target), views.explanation, as_json)
    else:
        _show(Admin(address).requests(limit), views.requests, as_json)


@with_prompt
def list_(
    tier: Tier = None,
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(help="Entries to name one by one.")] = 0,
    address: Address = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """List what is cached, by tier, model and tenant."""
    _show(Admin(address).list(**target_of(**flags), tier=tier, tenant=tenant, limit=limit), views.contents, as_json)


@with_prompt
def clear(
    tier: Tier = None,
    tenant: Tenant = None,
    everything: Annotated[bool, typer.Option("--all", help="All, also on tiers that other nodes share.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Pinned entries too.")] = False,
    forget_stopped: Annotated[
        bool, typer.Option("--forget-stopped", help="Silent daemons and the disks of stopped ones are gone for good.")
    ] = False,
    address: Address = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Remove a tier's, a model's, a tenant's or a prompt's KV. It exits with status 1 if any is left."""
    result = Admin(address).clear(
        **target_of(**flags), tier=tier, tenant=tenant, all=everything, force=force, forget_stopped=forget_stopped
    )
    _show(result, views.cleared, as_json)


@with_prompt
def prefetch(address: Address = None, as_json: Json = False, **flags: Any) -> None:
    """Bring a prompt's KV into RAM."""
    _show(Admin(address).prefetch(**target_of(**flags)), _arrived("memory"), as_json)


@with_prompt
def move(
    to: Annotated[str, typer.Option(help="memory, disk or remote.", show_default=False)],
    source: Annotated[str, typer.Option("--from", help="The tier that it leaves.")] = "memory",
    keep: Annotated[bool, typer.Option("--keep", help="Copy it instead.")] = False,
    address: Address = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Move a prompt's KV to another tier."""
    _show(Admin(address).move(**target_of(**flags), to=to, source=source, keep=keep), _arrived(to), as_json)


@with_prompt
def pin(
    tier: Annotated[str, typer.Option(help="memory or disk.")] = "memory",
    name: Annotated[str | None, typer.Option(help="For `unpin`. It replaces a pin of that name.")] = None,
    ttl: Annotated[str | None, typer.Option(help="When the pin ends, such as 12h.")] = None,
    address: Address = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Keep a cached prompt from eviction, also over restarts."""
    result = Admin(address).pin(**target_of(**flags), tier=tier, name=name, ttl=ttl)
    _show(result, lambda one: views.pins({"pins": [one], "retained": []}), as_json)


@with_prompt
def unpin(
    name: Annotated[str | None, typer.Option(help="The pin's name, in the place of its prompt.")] = None,
    address: Address = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """End a pin."""
    result = Admin(address).unpin(**target_of(**flags), name=name)
    _show(result, lambda one: views.plain(f"Unpinned {', '.join(one['unpinned']) or 'nothing'}."), as_json)


def pins(address: Address = None, as_json: Json = False) -> None:
    """List the pins."""
    _show(Admin(address).pins(), views.pins, as_json)


def quota(
    salt: Annotated[str | None, typer.Option(help="The tenant's salt.")] = None,
    tenant: Annotated[
        str | None, typer.Option(help="Or its digest; unsalted; or default, for each other salt.")
    ] = None,
    memory: Annotated[str | None, typer.Option(help="Most RAM that it may take, or none.")] = None,
    disk: Annotated[str | None, typer.Option(help="Most disk that it may take, or none.")] = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Set a tenant's quota. With no flags, list each tenant's use and quota."""
    if (salt, tenant, memory, disk) == (None,) * 4:
        _show(Admin(address).quotas(), views.quotas, as_json)
    else:
        result = Admin(address).quota(salt, tenant=tenant, memory=memory, disk=disk)
        _show(result, lambda one: views.quotas({"tenants": [one]}), as_json)


def _arrived(tier: str) -> Callable[[views.Result], RenderableType]:
    def view(result: views.Result) -> RenderableType:
        left = f"; {result['entries_left']:,} entries are still where they were" if result.get("entries_left") else ""
        return views.plain(f"{result['tokens']:,} of {result['cached_tokens']:,} cached tokens are in {tier}{left}.")

    return view


def _show(result: views.Result, view: Callable[[views.Result], RenderableType], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        Console(highlight=False).print(view(result))
    if failed := result.get("failed"):
        raise OSError("; ".join(f"{tier} failed: {why}" for tier, why in failed.items()))
