"""The daemon's answers, for a terminal. Whatever users have named stays plain text."""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvloom.core.parsing import format_size
from kvloom.daemon.requests import BUCKETS

Result = Mapping[str, Any]
_TEXT_COLUMNS = ("Tier", "State", "Model", "Tenant", "Name", "Request", "Reason", "Key", "Call", "Prompt tokens", "")


def plain(value: object, style: str = "") -> Text:
    return Text("".join(one if one.isprintable() else "?" for one in str(value)), style)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> RenderableType:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        made.add_column(name, justify="left" if name in _TEXT_COLUMNS else "right", overflow="fold")
    for row in rows:
        made.add_row(*(one if isinstance(one, Text) else plain(_cell(one)) for one in row))
    return made if made.row_count else Text(empty)


def status(now: Result, before: Result | None = None) -> RenderableType:
    """With `before`, it also shows rates since then."""
    traffic, uptime = now["traffic"], timedelta(seconds=round(now["uptime"]))
    health = Text("healthy", "green") if now["healthy"] else Text("unhealthy", "bold red")
    head = f"kvloom {now['version']} on {now['settings']['listen']}, up {uptime}: "
    names = ", ".join(dict.fromkeys(one["name"] or one["fingerprint"][:12] for one in now["models"])) or "none yet"
    parts: list[RenderableType] = [plain(head) + health, plain(f"Models: {names}")]
    counts = {"Requests": traffic["requests"], "Clients": now["clients"] - 1, "Leases": now["leases"]}
    counts |= {"Evictions": now["evictions"], "Prefill saved": round(traffic["prefill_seconds_saved"])}
    parts.append(plain("   ".join(f"{what}: {count:,}" for what, count in counts.items()) + " s"))
    if before and now["pid"] == before["pid"] and now["uptime"] > before["uptime"]:
        parts.append(plain(_rates(now, before)))
    parts += [plain(f"{name}: {trouble}", "red") for name, trouble in now["trouble"].items()]
    parts += ["", table(("Tier", "State", "In use", "Capacity", "Pinned", "Read", "Written"), _tiers(now)), ""]
    parts.append(table(("Prompt tokens", "Count", "Share"), _tokens(traffic), "No engine has reported a request yet."))
    if calls := [_latency(work, one) for work, one in traffic["latency"].items() if any(one["counts"])]:
        parts += ["", table(("Call", "Count", "Mean", "99% within"), calls)]
    for name in ("bypasses", "not_blended", "faults"):
        if traffic[name]:
            parts.append(plain(f"{name}: {', '.join(f'{n:,} {why}' for why, n in traffic[name].items())}", "yellow"))
    return Group(*parts)


def requests(result: Result) -> RenderableType:
    rows = (
        (one["request"], _clock(one["time"]), one["tokens"], one["tokens"] - one["missed_tokens"], one["reason"])
        for one in result["requests"]
    )
    return table(("Request", "Time", "Tokens", "Hit", "Reason"), rows, "No engine has reported a request yet.")


def explanation(one: Result) -> RenderableType:
    whose = {"model": _model(one), "tenant": one["tenant"], "adapter": one["adapter"]}
    name = f"Request {one['request']} at {_clock(one['time'])}" if one["request"] else "The prompt"
    head = f"{name}: {one['tokens']:,} tokens; {', '.join(f'{k} {v}' for k, v in whose.items() if v)}"
    counts = [(one["engine_tokens"], "in the engine's own cache")]
    counts += [(count, f"hit in {tier}") for tier, count in one["exact_tokens"].items()]
    counts += [(count, f"blended from {tier}") for tier, count in one["blended_tokens"].items()]
    why = f"missed, {one['reason']}: {one['detail']}" if one["reason"] else "computed, as the last token always is"
    grid = Table.grid(padding=(0, 1))
    grid.add_column(justify="right", min_width=9)
    for count, what in (*counts, (one["missed_tokens"], why)):
        if count:
            grid.add_row(f"{count:,}", plain(what))
    return Group(plain(head), grid, *map(explanation, one.get("other_prompts", ())))


def contents(result: Result) -> RenderableType:
    groups = (
        (g["tier"], _model(g), g["tenant"], g["entries"], g["tokens"], _size(g["bytes"]), g["pinned_entries"])
        for g in result["groups"]
    )
    parts = [table(("Tier", "Model", "Tenant", "Entries", "Tokens", "Size", "Pinned"), groups, "Nothing is cached.")]
    if entries := [(one["tier"], one["key"], _until(one["expires"])) for one in result["entries"]]:
        parts += ["", table(("Tier", "Key", "Expires"), entries)]
    return Group(*parts)


def cleared(result: Result) -> RenderableType:
    lines = [f"{tier}: cleared {n['entries']:,} entries, {_size(n['bytes'])}" for tier, n in result["cleared"].items()]
    if result["pinned_entries"]:
        lines.append(f"{result['pinned_entries']:,} pinned entries were kept; --force clears them too")
    return Group(*map(plain, lines))


def pins(result: Result) -> RenderableType:
    rows = (
        (p["name"], p["tier"], _model(p), p["tokens"], _size(p["bytes"]), p["missing_entries"], _until(p["expires"]))
        for p in result["pins"]
    )
    made = table(("Name", "Tier", "Model", "Tokens", "Size", "Missing", "Expires"), rows, "Nothing is pinned.")
    return Group(made, plain(f"Engines retain {len(result['retained'])} more.")) if result["retained"] else made


def quotas(result: Result) -> RenderableType:
    fields = "memory_bytes", "memory_quota", "disk_bytes", "disk_quota"
    rows = ((one["tenant"], *(_size(one[field]) for field in fields)) for one in result["tenants"])
    return table(("Tenant", "In memory", "Quota", "On disk", "Quota"), rows, "There are no quotas and no entries.")


def _tiers(now: Result) -> Iterable[Sequence[object]]:
    for tier in ("memory", *now["tiers"]):
        state = Text("failing", "bold red") if tier in now["trouble"] else Text("up", "green")
        flows = (
            ("loaded_bytes", "stored_bytes") if tier == "memory" else (f"{tier}_read_bytes", f"{tier}_written_bytes")
        )
        names = f"{tier}_bytes", f"{tier}_capacity", f"pinned_{tier}_bytes", *flows
        yield tier, state, *(_size(now.get(name)) for name in names)


def _tokens(traffic: Result) -> Iterable[Sequence[object]]:
    rows = [("in the engine's own cache", traffic["engine_tokens"])]
    for kind, what in (("exact", "hit in"), ("blended", "blended from"), ("missed", "missed:")):
        by_count = sorted(traffic[f"{kind}_tokens"].items(), key=lambda pair: -pair[1])
        rows += [(f"{what} {label}", count) for label, count in by_count]
    return [(what, count, f"{count / traffic['prompt_tokens']:.1%}") for what, count in rows if count]


def _rates(now: Result, before: Result) -> str:
    def counts(stats: Result) -> tuple[int, ...]:
        traffic = stats["traffic"]
        hits = sum(traffic["exact_tokens"].values()) + sum(traffic["blended_tokens"].values())
        return traffic["requests"], traffic["prompt_tokens"], hits, stats["loaded_bytes"], stats["stored_bytes"]

    seconds = now["uptime"] - before["uptime"]
    asked, tokens, hits, loaded, stored = ((a - b) / seconds for a, b in zip(counts(now), counts(before), strict=True))
    share = f", {hits / tokens:.0%} of their tokens hit" if tokens else ""
    return f"Now: {asked:.1f} requests/s{share}; {_size(round(loaded))}/s loaded, {_size(round(stored))}/s stored"


def _latency(work: str, one: Result) -> Sequence[object]:
    total = sum(counts := one["counts"])
    within = next((bound for at, bound in enumerate(BUCKETS) if sum(counts[: at + 1]) >= 0.99 * total), None)
    return work, total, f"{1000 * one['seconds'] / total:.1f} ms", f"{1000 * within:g} ms" if within else None


def _model(one: Result) -> str:
    return str(one["model_name"] or one["model"][:12])


def _size(size: int | None) -> str | None:
    return None if size is None else format_size(size)


def _clock(when: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(when))


def _until(when: float | None) -> str | None:
    return f"in {timedelta(seconds=min(max(round(when - time.time()), 0), 10**11))}" if when else None


def _cell(value: object) -> object:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else value
