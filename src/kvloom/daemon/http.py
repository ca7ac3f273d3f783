"""The daemon's HTTP face: `GET /health` and `GET /status`."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web


@contextlib.asynccontextmanager
async def serve_http(endpoint: str, stats: Callable[[], dict[str, Any]]) -> AsyncIterator[None]:
    async def health(_: web.Request) -> web.Response:
        now = stats()
        body = {"healthy": now["healthy"], "trouble": now["trouble"]}
        return web.json_response(body, status=200 if now["healthy"] else 503)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(stats())

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/status", status)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        name, _, port = endpoint.rpartition(":")
        try:
            await web.TCPSite(runner, name.strip("[]"), int(port)).start()
        except OSError as error:
            raise ValueError(f"cannot serve HTTP on {endpoint} ({error.strerror}); set 'http' or turn it off") from None
        yield
    finally:
        await runner.cleanup()
