"""Renders the daemon's replies to admin commands for a terminal.

Invariant: text from a reply goes through `plain_text`. Users choose the names of models, requests and pins, so a name
must not be able to inject Rich markup or a terminal's escape sequences.
"""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvloom.core.parsing import format_size
from kvloom.daemon.requests import LATENCY_BUCKETS

AdminReply = Mapping[str, Any]  # a command's JSON reply, or an object within it
Row = Sequence[object]

# The other columns are numbers, which are aligned to the right.
_TEXT_COLUMNS = (
    "Tier",
    "State",
    "Model",
    "Tenant",
    "Name",
    "Request",
    "Reason",
    "Key",
    "Call",
    "Prompt tokens",
    "Size of the cache",
)
_SCALE_NAMES = {0.5: "half", 1: "as it is", 2: "twice", 4: "four times"}
_NO_REQUESTS = "No engine has reported a request yet."
_ENGINE_HIT = "in the engine's own cache"
_FINGERPRINT_CHARACTERS = 12
_MAX_SHOWN_SECONDS = 10**11  # `timedelta` overflows on an expiry that is very far away


def plain_text(value: object, style: str = "") -> Text:
    """Return the value as literal text, with "?" for each character that is not printable."""
    return Text("".join(character if character.isprintable() else "?" for character in str(value)), style)


def describe_hits(traffic: AdminReply) -> str:
    """Return the shares of the prompt tokens that kvloom supplied, and that the engine had anyway."""
    totals = _token_totals(traffic)
    num_prompt_tokens = max(totals["prompt_tokens"], 1)
    return (
        f"kvloom supplied {totals['hit_tokens'] / num_prompt_tokens:.1%} of the prompt tokens, "
        f"and the engine's own cache {totals['engine_tokens'] / num_prompt_tokens:.1%}"
    )


def describe_sizes(status: AdminReply) -> str:
    """Return the sizes of kvloom's RAM and disk, and of the engines' pools if they have told it."""
    text = f"kvloom has {format_size(status['memory_capacity'])} of RAM"
    if status.get("disk_capacity"):
        text += f" and {format_size(status['disk_capacity'])} of disk"
    if pool_bytes := status["traffic"]["engine_pool_bytes"]:
        text += f", and the engine's own pool {format_size(pool_bytes)}"
    return text


# kvloom status


def render_status(status: AdminReply, previous: AdminReply | None = None) -> RenderableType:
    """Render the daemon's status. With `previous`, also show the rates since then."""
    traffic = status["traffic"]
    parts: list[RenderableType] = [*_status_summary(status)]
    if previous and status["pid"] == previous["pid"] and status["uptime"] > previous["uptime"]:
        parts.append(plain_text(_format_rates(status, previous)))
    for name, last_error in status["trouble"].items():
        parts.append(plain_text(f"{name}: {last_error}", "red"))

    tier_rows = [_tier_row(status, tier) for tier in ("memory", *status["tiers"])]
    parts += ["", _table(("Tier", "State", "In use", "Capacity", "Pinned", "Read", "Written"), tier_rows)]
    parts += ["", _table(("Prompt tokens", "Count", "Share"), _token_rows(traffic), if_empty=_NO_REQUESTS)]
    if traffic["prompt_tokens"]:
        parts += ["", _table(("Size of the cache", "RAM and disk", "Would supply"), _size_curve_rows(traffic))]

    latencies = traffic["latency"].items()
    latency_rows = [_latency_row(call, histogram) for call, histogram in latencies if any(histogram["counts"])]
    if latency_rows:
        parts += ["", _table(("Call", "Count", "Mean", "99% within"), latency_rows)]

    for name in ("bypasses", "not_blended", "faults"):
        if traffic[name]:
            counts = ", ".join(f"{count:,} {reason}" for reason, count in traffic[name].items())
            parts.append(plain_text(f"{name}: {counts}", "yellow"))
    if trace := traffic["trace"]:
        line = f"Trace: {trace['requests']:,} requests in {status['settings']['trace']}, {trace['left_out']:,} left out"
        parts.append(plain_text(f"{line}; {trace['error']}", "red") if trace["error"] else plain_text(line))
    return Group(*parts)


def _status_summary(status: AdminReply) -> list[Text]:
    """Return the lines at the top: the daemon's health, its models, its counters, the sizes and the hits."""
    uptime = timedelta(seconds=round(status["uptime"]))
    headline = plain_text(f"kvloom {status['version']} on {status['settings']['listen']}, up {uptime}: ")
    health = Text("healthy", "green") if status["healthy"] else Text("unhealthy", "bold red")

    model_names = [model["name"] or model["fingerprint"][:_FINGERPRINT_CHARACTERS] for model in status["models"]]
    models = ", ".join(dict.fromkeys(model_names)) or "none yet"

    traffic = status["traffic"]
    counters = [
        f"Requests: {traffic['requests']:,}",
        f"Clients: {status['clients'] - 1:,}",  # this command is a client too
        f"Leases: {status['leases']:,}",
        f"Evictions: {status['evictions']:,}",
        f"Prefill saved: {round(traffic['prefill_seconds_saved']):,} s",
    ]
    lines = [f"Models: {models}", "   ".join(counters), f"Sizes: {describe_sizes(status)}"]
    if traffic["prompt_tokens"]:
        lines.append(f"Hits: {describe_hits(traffic)}")
    return [headline + health, *map(plain_text, lines)]


def _format_rates(status: AdminReply, previous: AdminReply) -> str:
    seconds = status["uptime"] - previous["uptime"]
    earlier_totals = _running_totals(previous)
    rates = {name: (total - earlier_totals[name]) / seconds for name, total in _running_totals(status).items()}

    line = f"Now: {rates['requests']:.1f} requests/s"
    if rates["prompt_tokens"]:
        line += f", {rates['hit_tokens'] / rates['prompt_tokens']:.0%} of their tokens from kvloom"
        line += f" and {rates['engine_tokens'] / rates['prompt_tokens']:.0%} from the engine"
    loaded = format_size(round(rates["loaded_bytes"]))
    stored = format_size(round(rates["stored_bytes"]))
    return f"{line}; {loaded}/s loaded, {stored}/s stored"


def _running_totals(status: AdminReply) -> dict[str, int]:
    return _token_totals(status["traffic"]) | {
        "requests": status["traffic"]["requests"],
        "loaded_bytes": status["loaded_bytes"],
        "stored_bytes": status["stored_bytes"],
    }


def _token_totals(traffic: AdminReply) -> dict[str, int]:
    return {
        "prompt_tokens": traffic["prompt_tokens"],
        "engine_tokens": traffic["engine_tokens"],
        "hit_tokens": sum(traffic["exact_tokens"].values()) + sum(traffic["blended_tokens"].values()),
    }


def _tier_row(status: AdminReply, tier: str) -> Row:
    state = Text("failing", "bold red") if tier in status["trouble"] else Text("up", "green")
    size_fields = [f"{tier}_bytes", f"{tier}_capacity", f"pinned_{tier}_bytes"]
    if tier == "memory":
        size_fields += ["loaded_bytes", "stored_bytes"]
    else:
        size_fields += [f"{tier}_read_bytes", f"{tier}_written_bytes"]
    return tier, state, *(_format_optional_size(status.get(field)) for field in size_fields)


def _token_rows(traffic: AdminReply) -> list[Row]:
    """Return what became of the prompt tokens: hits by tier, and then misses by reason, each with the largest first."""
    counts = [(_ENGINE_HIT, traffic["engine_tokens"])]
    for field, label in (("exact_tokens", "hit in"), ("blended_tokens", "blended from"), ("missed_tokens", "missed:")):
        largest_first = sorted(traffic[field].items(), key=lambda item: item[1], reverse=True)
        counts += [(f"{label} {name}", count) for name, count in largest_first]
    return [(label, count, f"{count / traffic['prompt_tokens']:.1%}") for label, count in counts if count]


def _size_curve_rows(traffic: AdminReply) -> list[Row]:
    rows: list[Row] = []
    for point in traffic["size_curve"]:
        share = point["hit_tokens"] / traffic["prompt_tokens"]
        rows.append((_SCALE_NAMES[point["scale"]], format_size(point["bytes"]), f"{share:.1%}"))
    return rows


def _latency_row(call: str, histogram: AdminReply) -> Row:
    num_calls = sum(histogram["counts"])
    mean = f"{1000 * histogram['seconds'] / num_calls:.1f} ms"
    # The last count is of the calls beyond every bound. If the 99th percentile is among them, it has no bound.
    for bound_seconds, num_within in zip(LATENCY_BUCKETS, itertools.accumulate(histogram["counts"]), strict=False):
        if num_within >= 0.99 * num_calls:
            return call, num_calls, mean, f"{1000 * bound_seconds:g} ms"
    return call, num_calls, mean, None


# kvloom explain


def render_requests(reply: AdminReply) -> RenderableType:
    """Render the list of recent requests."""
    rows = []
    for request in reply["requests"]:
        num_hit_tokens = sum(request["exact_tokens"].values()) + sum(request["blended_tokens"].values())
        counts = (request["tokens"], request["engine_tokens"], num_hit_tokens)
        clock = _format_clock(request["time"])
        rows.append((request["request"], clock, *counts, request["reason"]))
    return _table(("Request", "Time", "Tokens", "Engine", "kvloom", "Reason"), rows, if_empty=_NO_REQUESTS)


def render_explanation(reply: AdminReply) -> RenderableType:
    """Render where the tokens of a prompt or a request hit, and why the rest missed."""
    subject = f"Request {reply['request']} at {_format_clock(reply['time'])}" if reply["request"] else "The prompt"
    identity = {"model": _model_name(reply), "tenant": reply["tenant"], "adapter": reply["adapter"]}
    identity_text = ", ".join(f"{name} {value}" for name, value in identity.items() if value)
    headline = plain_text(f"{subject}: {reply['tokens']:,} tokens; {identity_text}")

    counts = [(reply["engine_tokens"], _ENGINE_HIT)]
    counts += [(count, f"hit in {tier}") for tier, count in reply["exact_tokens"].items()]
    counts += [(count, f"blended from {tier}") for tier, count in reply["blended_tokens"].items()]
    if reply["reason"]:
        counts.append((reply["missed_tokens"], f"missed, {reply['reason']}: {reply['detail']}"))
    else:
        counts.append((reply["missed_tokens"], "computed, as the last token always is"))

    grid = Table.grid(padding=(0, 1))
    grid.add_column(justify="right", min_width=9)
    for count, label in counts:
        if count:
            grid.add_row(f"{count:,}", plain_text(label))
    other_prompts = [render_explanation(other) for other in reply.get("other_prompts", ())]
    return Group(headline, grid, *other_prompts)


# The other commands


def render_contents(reply: AdminReply) -> RenderableType:
    """Render the totals by tier, model and tenant, and then any entries that are listed individually."""
    group_rows = [
        (
            group["tier"],
            _model_name(group),
            group["tenant"],
            group["entries"],
            group["tokens"],
            _format_optional_size(group["bytes"]),
            group["pinned_entries"],
        )
        for group in reply["groups"]
    ]
    columns = ("Tier", "Model", "Tenant", "Entries", "Tokens", "Size", "Pinned")
    parts = [_table(columns, group_rows, if_empty="Nothing is cached.")]
    if reply["entries"]:
        entry_rows = [(entry["tier"], entry["key"], _format_expiry(entry["expires"])) for entry in reply["entries"]]
        parts += ["", _table(("Tier", "Key", "Expires"), entry_rows)]
    return Group(*parts)


def render_cleared(reply: AdminReply) -> RenderableType:
    """Render what a clear removed from each tier."""
    lines = [
        f"{tier}: cleared {removed['entries']:,} entries, {_format_optional_size(removed['bytes'])}"
        for tier, removed in reply["cleared"].items()
    ]
    if reply["pinned_entries"]:
        lines.append(f"{reply['pinned_entries']:,} pinned entries were kept; --force clears them too")
    return Group(*map(plain_text, lines))


def render_moved(reply: AdminReply, tier: str) -> RenderableType:
    """Render how much of a prompt a move or a prefetch brought to `tier`."""
    line = f"{reply['tokens']:,} of {reply['cached_tokens']:,} cached tokens are in {tier}"
    if reply.get("entries_left"):
        line += f"; {reply['entries_left']:,} entries are still where they were"
    return plain_text(f"{line}.")


def render_pins(reply: AdminReply) -> RenderableType:
    """Render the list of pins, and the number of prompts that engines retain."""
    pins = _pins_table(reply["pins"])
    if not reply["retained"]:
        return pins
    return Group(pins, plain_text(f"Engines retain {len(reply['retained'])} more."))


def render_pin(pin: AdminReply) -> RenderableType:
    """Render the pin that was just made."""
    return _pins_table([pin])


def _pins_table(pins: Iterable[AdminReply]) -> RenderableType:
    rows = [
        (
            pin["name"],
            pin["tier"],
            _model_name(pin),
            pin["tokens"],
            _format_optional_size(pin["bytes"]),
            pin["missing_entries"],
            _format_expiry(pin["expires"]),
        )
        for pin in pins
    ]
    columns = ("Name", "Tier", "Model", "Tokens", "Size", "Missing", "Expires")
    return _table(columns, rows, if_empty="Nothing is pinned.")


def render_unpinned(reply: AdminReply) -> RenderableType:
    """Render the names of the pins that were removed."""
    names = ", ".join(reply["unpinned"]) or "nothing"
    return plain_text(f"Unpinned {names}.")


def render_quotas(reply: AdminReply) -> RenderableType:
    """Render each tenant's usage and quotas."""
    size_fields = ("memory_bytes", "memory_quota", "disk_bytes", "disk_quota")
    rows = [
        (usage["tenant"], *(_format_optional_size(usage[field]) for field in size_fields)) for usage in reply["tenants"]
    ]
    columns = ("Tenant", "In memory", "Quota", "On disk", "Quota")
    return _table(columns, rows, if_empty="There are no quotas and no entries.")


def render_quota(usage: AdminReply) -> RenderableType:
    """Render the usage and quotas of the tenant whose quota was just set."""
    return render_quotas({"tenants": [usage]})


# Tables and cells


def _table(columns: Sequence[str], rows: Sequence[Row], if_empty: str = "") -> RenderableType:
    if not rows:
        return Text(if_empty)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="left" if name in _TEXT_COLUMNS else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_render_cell, row))
    return table


def _render_cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    if value is None:
        return Text("-")
    if isinstance(value, int):
        return Text(f"{value:,}")
    return plain_text(value)


def _model_name(reply: AdminReply) -> str:
    """Return the served model name, or else the start of the model's fingerprint."""
    return str(reply["model_name"] or reply["model"][:_FINGERPRINT_CHARACTERS])


def _format_optional_size(num_bytes: int | None) -> str | None:
    return None if num_bytes is None else format_size(num_bytes)


def _format_clock(timestamp: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(timestamp))


def _format_expiry(timestamp: float | None) -> str | None:
    """Return the time that is left, such as "in 1:30:00", or None if there is no expiry."""
    if not timestamp:
        return None
    seconds_left = max(round(timestamp - time.time()), 0)
    return f"in {timedelta(seconds=min(seconds_left, _MAX_SHOWN_SECONDS))}"
