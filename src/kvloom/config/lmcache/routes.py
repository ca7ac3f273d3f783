"""LMCache's HTTP routes, as kvloom's commands; and the bodies that its coordinator takes."""

import asyncio
import base64
import math
import struct
import uuid
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from kvloom.core.keys import tenant_digest
from kvloom.core.parsing import did_you_mean, read_object

if TYPE_CHECKING:
    from aiohttp.web import Request

Result = dict[str, Any]
GB = 1 << 30
NO_SALT = "_default"
ACCEPTED = ("/cache/prefetches",)  # answered with 202
MAX_PREFETCHES = 1024  # whose results are kept
_TIERS = {"l1": "memory", "all": None}


class Routes:
    def __init__(self, run: Callable[[str, Result], Awaitable[Result]]) -> None:
        self._run = run
        self._prefetches: dict[str, tuple[int, asyncio.Future[Result]]] = {}  # with the chunk size
        self.table: list[tuple[str, str, Callable[[Request], Awaitable[Any]]]] = [
            ("GET", "/", self._alive),
            ("GET", "/healthcheck", self._alive),
            ("GET", "/version", self._version),
            ("GET", "/config", self._config),
            ("POST", "/cache/clear", self._clear),
            ("DELETE", "/cache/clear", self._clear),
            ("POST", "/cache/prefetches", self._prefetch),
            ("GET", "/cache/prefetches/{name}", self._prefetched),
            ("GET", "/quota", self._quotas),
            ("GET", "/quota/{salt}", self._quota),
            ("PUT", "/quota/{salt}", self._set_quota),
            ("DELETE", "/quota/{salt}", self._remove_quota),
        ]

    async def _alive(self, request: "Request") -> Result:
        """It is for liveness probes, and a restart would not mend a failing tier. `/health` tells of those."""
        return {"status": "ok" if request.path == "/" else "healthy"}

    async def _version(self, _: "Request") -> Any:
        return (await self._run("status", {}))["version"]

    async def _config(self, _: "Request") -> Any:
        return (await self._run("status", {}))["settings"]

    async def _clear(self, request: "Request") -> Result:
        body = await _body(request, "tier", "force")
        if (tier := str(body.get("tier", "l1")).lower()) not in _TIERS:
            raise ValueError("'tier' is l1 or all; POST /clear takes a lower tier by its name")
        done = await self._run("clear", {"all": True, "tier": _TIERS[tier], "force": body.get("force", False)})
        return {"status": "ok", "cleared": {"tier": tier}} | ({"failed": done["failed"]} if done["failed"] else {})

    async def _prefetch(self, request: "Request") -> Result:
        known = "token_ids", "model_name", "cache_salt", "world_size", "source_tier", "target_tier"
        if str((body := await _body(request, *known)).get("target_tier", "l1")).lower() != "l1":
            raise ValueError("'target_tier' is l1; POST /move goes to other tiers")
        target = {"tokens": body.get("token_ids"), "model": body.get("model_name") or None}
        target["salt"] = body.get("cache_salt") or None
        found = await self._run("explain", target)  # a bad request fails now
        name, size = uuid.uuid4().hex, found["chunk_size"]
        self._prefetches[name] = found["tokens"] // size, asyncio.ensure_future(self._count_prefetched(target, size))
        if len(self._prefetches) > MAX_PREFETCHES:
            self._prefetches.pop(next(iter(self._prefetches)))[1].cancel()
        return {"request_id": name, "chunks": found["tokens"] // size, "status": "submitted"}

    async def _count_prefetched(self, target: Result, chunk_size: int) -> Result:
        try:
            return {"status": "completed", "found_keys": (await self._run("prefetch", target))["tokens"] // chunk_size}
        except (ValueError, OSError) as error:
            return {"status": "failed", "error": str(error)}

    async def _prefetched(self, request: "Request") -> Result:
        if (name := request.match_info["name"]) not in self._prefetches:
            raise ValueError(f"none of the last {MAX_PREFETCHES} prefetches is {name[:64]!r}")
        chunks, work = self._prefetches[name]
        return {"request_id": name} | (work.result() | {"total_keys": chunks} if work.done() else {"status": "pending"})

    async def _quotas(self, _: "Request") -> Result:
        shares = (await self._run("quotas", {}))["tenants"]
        named = {NO_SALT if one["tenant"] == "unsalted" else one["tenant"]: _in_gb(one) for one in shares}
        return {"users": {tenant: share for tenant, share in named.items() if share.pop("exists")}}

    async def _quota(self, request: "Request") -> Result:
        shares = {one["tenant"]: one for one in (await self._run("quotas", {}))["tenants"]}
        tenant = _tenant(salt := request.match_info["salt"])
        return {"cache_salt": salt} | _in_gb(shares.get(tenant) or shares.get("default" * (salt != NO_SALT), {}))

    async def _set_quota(self, request: "Request") -> Result:
        body = await _body(request, "limit_gb", "tier")
        try:
            limit = float(body.get("limit_gb", math.nan))
        except (TypeError, ValueError, OverflowError):
            limit = math.nan
        if not 0 <= limit < 1 << 32:
            raise ValueError("'limit_gb' is a number from 0 up")
        salt, size = request.match_info["salt"], int(limit * GB)
        await self._run("quota", {"tenant": _tenant(salt), "memory": size, "disk": size})
        return {"cache_salt": salt, "limit_gb": limit, "status": "ok"}

    async def _remove_quota(self, request: "Request") -> Result:
        before = await self._quota(request)
        await self._run("quota", {"tenant": _tenant(before["cache_salt"]), "memory": "none", "disk": "none"})
        return {"cache_salt": before["cache_salt"], "status": "removed" if before["exists"] else "not_found"}


def directory_question(body: Result) -> Result:
    """A coordinator knows models by fingerprint alone, so it answers for each."""
    if "keys" in body:
        raise ValueError("LMCache's keys mean nothing here; send 'token_ids'")
    ours = {name: value for name, value in body.items() if name not in ("model_name", "world_size")}
    if "token_ids" in ours:
        ours["tokens"] = ours.pop("token_ids")
    if "tokens_b64" in ours:
        try:
            raw = base64.b64decode(ours.pop("tokens_b64"), validate=True)
            ours["tokens"] = [token for (token,) in struct.iter_unpack("<I", raw)]
        except (ValueError, TypeError, struct.error):
            raise ValueError("'tokens_b64' is the base64 of token ids, each as 4 little-endian bytes") from None
    if salt := ours.pop("cache_salt", None):
        ours["salt"] = salt
    return ours


async def _body(request: "Request", *known: str) -> Result:
    body = read_object(await request.read())
    for name in (body.keys() - set(known)) | request.query.keys():
        raise ValueError(f"unknown field {name[:40]!r}; in the body, {did_you_mean(name, known)}")
    return body


def _tenant(salt: str) -> str:
    return "unsalted" if salt == NO_SALT else tenant_digest(salt)


def _in_gb(share: Result) -> Result:
    """Of the tier on which it has more."""
    quotas = [quota for tier in ("memory", "disk") if (quota := share.get(f"{tier}_quota")) is not None]
    used = max(share.get("memory_bytes", 0), share.get("disk_bytes", 0))
    return {"limit_gb": max(quotas, default=0) / GB, "current_usage_gb": used / GB, "exists": bool(quotas)}
