"""HTTP: the guards that every route has, and the daemon's `GET /health` and `GET /status`."""

import contextlib
import hmac
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from kvloom.values import split_endpoint

MAX_BODY_BYTES = 16 << 20


def refusal(status: int, why: str) -> web.Response:
    return web.json_response({"error": why}, status=status)


@contextlib.asynccontextmanager
async def serve_routes(endpoint: str, key: str | None, routes: list[web.RouteDef]) -> AsyncIterator[None]:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if "Origin" in request.headers:
            return refusal(403, "requests from web pages are refused")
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


def serve_http(
    endpoint: str, stats: Callable[[], dict[str, Any]], key: str | None = None
) -> contextlib.AbstractAsyncContextManager[None]:
    async def health(_: web.Request) -> web.Response:
        now = stats()
        body = {"healthy": now["healthy"], "trouble": now["trouble"]}
        return web.json_response(body, status=200 if now["healthy"] else 503)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(stats())

    return serve_routes(endpoint, key, [web.get("/health", health), web.get("/status", status)])
