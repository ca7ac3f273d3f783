"""LMCache's HTTP API: its server's routes, served by kvloom's admin commands, and its coordinator's request bodies."""

import asyncio
import base64
import math
import struct
import uuid
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from kvloom.core.keys import tenant_digest
from kvloom.core.parsing import did_you_mean, parse_json_body

if TYPE_CHECKING:
    from aiohttp.web import Request

JsonObject = dict[str, Any]

ASYNC_PATHS = ("/cache/prefetches",)  # paths whose success is answered with status 202
MAX_PREFETCHES = 1024  # the results of only this many of the latest are kept
_BYTES_PER_GB = 1 << 30
_MAX_QUOTA_GB = 1 << 32
_NO_SALT = "_default"  # LMCache's name for the tenant of requests without a `cache_salt`
_UNSALTED_TENANT = "unsalted"  # kvloom's name for it
_DEFAULT_TENANT = "default"  # its quota applies to each salt that has none of its own
_CLEARABLE_TIERS = {"l1": "memory", "all": None}


class _PrefetchJob(NamedTuple):
    num_chunks: int
    outcome: asyncio.Future[JsonObject]


class LMCacheRoutes:
    """The routes of `lmcache server`. `table` lists the method, the path and the handler of each.

    A handler returns the reply's JSON value, or raises ValueError for a bad request.
    """

    def __init__(self, run_command: Callable[[str, JsonObject], Awaitable[JsonObject]]) -> None:
        """`run_command` takes the name of an admin command and its fields."""
        self._run_command = run_command
        self._prefetches: dict[str, _PrefetchJob] = {}  # by request id, oldest first
        self.table: list[tuple[str, str, Callable[[Request], Awaitable[Any]]]] = [
            ("GET", "/", self._get_liveness),
            ("GET", "/healthcheck", self._get_liveness),
            ("GET", "/version", self._get_version),
            ("GET", "/config", self._get_config),
            ("POST", "/cache/clear", self._clear),
            ("DELETE", "/cache/clear", self._clear),
            ("POST", "/cache/prefetches", self._start_prefetch),
            ("GET", "/cache/prefetches/{name}", self._get_prefetch),
            ("GET", "/quota", self._list_quotas),
            ("GET", "/quota/{salt}", self._get_quota),
            ("PUT", "/quota/{salt}", self._set_quota),
            ("DELETE", "/quota/{salt}", self._remove_quota),
        ]

    async def _get_liveness(self, request: "Request") -> JsonObject:
        """Answer a liveness probe. A restart would not mend a failing tier, so only `/health` reports one."""
        return {"status": "ok" if request.path == "/" else "healthy"}

    async def _get_version(self, request: "Request") -> Any:
        status = await self._run_command("status", {})
        return status["version"]

    async def _get_config(self, request: "Request") -> Any:
        status = await self._run_command("status", {})
        return status["settings"]

    async def _clear(self, request: "Request") -> JsonObject:
        body = await _read_body(request, "tier", "force")
        tier = str(body.get("tier", "l1")).lower()
        if tier not in _CLEARABLE_TIERS:
            raise ValueError("'tier' is l1 or all; POST /clear takes a lower tier by its name")
        fields = {"all": True, "tier": _CLEARABLE_TIERS[tier], "force": body.get("force", False)}
        result = await self._run_command("clear", fields)
        reply = {"status": "ok", "cleared": {"tier": tier}}
        if result["failed"]:
            reply["failed"] = result["failed"]
        return reply

    async def _start_prefetch(self, request: "Request") -> JsonObject:
        body = await _read_body(
            request, "token_ids", "model_name", "cache_salt", "world_size", "source_tier", "target_tier"
        )
        if str(body.get("target_tier", "l1")).lower() != "l1":
            raise ValueError("'target_tier' is l1; POST /move goes to other tiers")
        prompt = {
            "tokens": body.get("token_ids"),
            "model": body.get("model_name") or None,
            "salt": body.get("cache_salt") or None,
        }
        # This also makes a bad request fail now, and not in the background.
        explanation = await self._run_command("explain", prompt)
        chunk_size = explanation["chunk_size"]
        num_chunks = explanation["tokens"] // chunk_size

        request_id = uuid.uuid4().hex
        self._prefetches[request_id] = _PrefetchJob(num_chunks, asyncio.create_task(self._prefetch(prompt, chunk_size)))
        if len(self._prefetches) > MAX_PREFETCHES:
            oldest_id = next(iter(self._prefetches))
            self._prefetches.pop(oldest_id).outcome.cancel()
        return {"request_id": request_id, "chunks": num_chunks, "status": "submitted"}

    async def _prefetch(self, prompt: JsonObject, chunk_size: int) -> JsonObject:
        try:
            result = await self._run_command("prefetch", prompt)
        except (ValueError, OSError) as error:
            return {"status": "failed", "error": str(error)}
        return {"status": "completed", "found_keys": result["tokens"] // chunk_size}

    async def _get_prefetch(self, request: "Request") -> JsonObject:
        request_id = request.match_info["name"]
        job = self._prefetches.get(request_id)
        if job is None:
            raise ValueError(f"none of the last {MAX_PREFETCHES} prefetches is {request_id[:64]!r}")
        if not job.outcome.done():
            return {"request_id": request_id, "status": "pending"}
        return {"request_id": request_id, **job.outcome.result(), "total_keys": job.num_chunks}

    async def _list_quotas(self, request: "Request") -> JsonObject:
        users = {}
        for tenant, usage in (await self._usage_by_tenant()).items():
            quota = _describe_quota(usage)
            if quota.pop("exists"):
                users[_NO_SALT if tenant == _UNSALTED_TENANT else tenant] = quota
        return {"users": users}

    async def _get_quota(self, request: "Request") -> JsonObject:
        salt = request.match_info["salt"]
        usage_by_tenant = await self._usage_by_tenant()
        usage = usage_by_tenant.get(_tenant_of(salt))
        if usage is None and salt != _NO_SALT:
            usage = usage_by_tenant.get(_DEFAULT_TENANT)
        return {"cache_salt": salt, **_describe_quota(usage or {})}

    async def _set_quota(self, request: "Request") -> JsonObject:
        salt = request.match_info["salt"]
        body = await _read_body(request, "limit_gb", "tier")
        try:
            limit_gb = float(body.get("limit_gb", math.nan))
        except (TypeError, ValueError, OverflowError):
            limit_gb = math.nan
        if not 0 <= limit_gb < _MAX_QUOTA_GB:  # NaN fails this too
            raise ValueError("'limit_gb' is a number from 0 up")
        limit_bytes = int(limit_gb * _BYTES_PER_GB)
        await self._run_command("quota", {"tenant": _tenant_of(salt), "memory": limit_bytes, "disk": limit_bytes})
        return {"cache_salt": salt, "limit_gb": limit_gb, "status": "ok"}

    async def _remove_quota(self, request: "Request") -> JsonObject:
        salt = request.match_info["salt"]
        before = await self._get_quota(request)
        await self._run_command("quota", {"tenant": _tenant_of(salt), "memory": "none", "disk": "none"})
        return {"cache_salt": salt, "status": "removed" if before["exists"] else "not_found"}

    async def _usage_by_tenant(self) -> dict[str, JsonObject]:
        """Return each tenant's bytes and quotas, as the command `quotas` gives them."""
        result = await self._run_command("quotas", {})
        return {usage["tenant"]: usage for usage in result["tenants"]}


async def _read_body(request: "Request", *known_fields: str) -> JsonObject:
    """Return the request's JSON body. Refuse an unknown field, and any parameter in the query string."""
    body = parse_json_body(await request.read())
    unknown_fields = [name for name in body if name not in known_fields] + list(request.query)
    if unknown_fields:
        name = unknown_fields[0]
        raise ValueError(f"unknown field {name[:40]!r}; in the body, {did_you_mean(name, known_fields)}")
    return body


def _tenant_of(salt: str) -> str:
    return _UNSALTED_TENANT if salt == _NO_SALT else tenant_digest(salt)


def _describe_quota(usage: JsonObject) -> JsonObject:
    """Return a tenant's quota and use in LMCache's form. Each is the larger of the figures for RAM and for disk."""
    quotas = [usage[name] for name in ("memory_quota", "disk_quota") if usage.get(name) is not None]
    used_bytes = max(usage.get("memory_bytes", 0), usage.get("disk_bytes", 0))
    return {
        "limit_gb": max(quotas, default=0) / _BYTES_PER_GB,
        "current_usage_gb": used_bytes / _BYTES_PER_GB,
        "exists": bool(quotas),
    }


def translate_coordinator_lookup(body: JsonObject) -> JsonObject:
    """Return the body of a lookup at the coordinator, with kvloom's field names in place of LMCache's.

    The model's name is dropped: a coordinator knows models only by fingerprint, so it answers for all of them.
    """
    if "keys" in body:
        raise ValueError("LMCache's keys mean nothing here; send 'token_ids'")
    translated = {name: value for name, value in body.items() if name not in ("model_name", "world_size")}
    if "token_ids" in translated:
        translated["tokens"] = translated.pop("token_ids")
    if "tokens_b64" in translated:
        translated["tokens"] = _decode_tokens(translated.pop("tokens_b64"))
    if salt := translated.pop("cache_salt", None):
        translated["salt"] = salt
    return translated


def _decode_tokens(tokens_b64: Any) -> list[int]:
    try:
        packed = base64.b64decode(tokens_b64, validate=True)
        return [token for (token,) in struct.iter_unpack("<I", packed)]
    except (ValueError, TypeError, struct.error):
        raise ValueError("'tokens_b64' is the base64 of token ids, each as 4 little-endian bytes") from None
