"""HTTP: the guards that every route has."""

import contextlib
import hmac
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from kvloom.values import split_endpoint

MAX_BODY_BYTES = 16 << 20
OPEN_PATHS = ("/", "/healthcheck")  # for liveness probes, which have no key


def refusal(status: int, why: str) -> web.Response:
    return web.json_response({"error": why}, status=status)


@contextlib.asynccontextmanager
async def serve_routes(endpoint: str, key: str | None, routes: list[web.RouteDef]) -> AsyncIterator[None]:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
            return refusal(403, "requests from web pages are refused")
        if not key and not _names_this_machine(request.headers.get("Host", "localhost")):
            return refusal(403, "without 'http_key', the Host header must be localhost or an IP address")
        if request.path in OPEN_PATHS:
            return await handler(request)
        scheme, _, given = request.headers.get("Authorization", "").encode(errors="replace").partition(b" ")
        if key and not (scheme.lower() == b"bearer" and hmac.compare_digest(given, key.encode())):
            return refusal(401, "send 'http_key' in the header Authorization: Bearer KEY")
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return refusal(413, f"a body may have at most {MAX_BODY_BYTES} bytes")

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *split_endpoint(endpoint)).start()
        except OSError as error:
            raise ValueError(f"cannot serve HTTP on {endpoint} ({error.strerror}); set 'http' or turn it off") from None
        yield
    finally:
        await runner.cleanup()


def _names_this_machine(host: str) -> bool:
    """A page whose own name was pointed at loopback sends that name, and no Origin with a GET."""
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower().rstrip(".")
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return name in ("localhost", socket.gethostname().lower())


def serve_http(
    endpoint: str, stats: Callable[[], dict[str, Any]], key: str | None = None
) -> contextlib.AbstractAsyncContextManager[None]:
    """Health and status alone, for programs that run a daemon of their own."""
    return serve_routes(endpoint, key, status_routes(stats))


def status_routes(stats: Callable[[], dict[str, Any]]) -> list[web.RouteDef]:
    async def health(_: web.Request) -> web.Response:
        now = stats()
        body = {"healthy": now["healthy"], "trouble": now["trouble"]}
        return web.json_response(body, status=200 if now["healthy"] else 503)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(stats())

    return [web.get("/health", health), web.get("/status", status)]
