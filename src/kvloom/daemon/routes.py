"""The daemon's HTTP API: `POST /NAME` for each command, `GET /NAME` for those that only read, and the metrics."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from kvloom.config.lmcache.routes import ACCEPTED, Routes
from kvloom.core.parsing import brief
from kvloom.daemon import metrics
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.service import AdminService, TooManyCommands
from kvloom.daemon.http import caller, refusal


def make_routes(admin: AdminService) -> list[web.RouteDef]:
    async def run(name: str, body: bytes | dict[str, Any]) -> dict[str, Any]:
        who = caller.get()
        assert who, "no command has an open route"
        return await admin.run_command(name, body, caller=who)

    async def run_requested(name: str, request: web.Request) -> dict[str, Any]:
        if request.method == "POST" and request.query:
            raise ValueError("give a command's fields in a JSON body, not in the query")
        return await run(name, await request.read() if request.method == "POST" else dict(request.query))

    async def health(_: web.Request) -> web.Response:
        stats = admin.stats()
        # A tier's error can name a bucket, a directory or a record's key.
        trouble = stats["trouble"] if caller.get() else dict.fromkeys(stats["trouble"], "it fails")
        body = {"healthy": stats["healthy"], "trouble": trouble}
        return web.json_response(body, status=200 if stats["healthy"] else 503)

    async def status(_: web.Request) -> web.Response:
        return web.json_response(admin.stats())

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=metrics.exposition(admin.stats()), headers={"Content-Type": metrics.CONTENT_TYPE})

    reading = [name for name, kind in commands.COMMANDS.items() if kind in commands.READING and name != "status"]
    table = [("POST", f"/{name}", functools.partial(run_requested, name)) for name in commands.COMMANDS]
    table += [("GET", f"/{name}", functools.partial(run_requested, name)) for name in reading]
    answering = [web.route(method, path, _as_json(answer)) for method, path, answer in table]
    answering += [web.route(method, path, _as_json(answer)) for method, path, answer in Routes(run).table]
    return [web.get("/health", health), web.get("/status", status), web.get("/metrics", scrape), *answering]


def _as_json(answer: Callable[[web.Request], Awaitable[Any]]) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            result = await answer(request)
        except ValueError as error:
            return refusal(400, brief(error))
        except OSError as error:
            return refusal(429 if isinstance(error, TooManyCommands) else 503, str(error))
        failed = isinstance(result, dict) and result.get("failed")
        return web.json_response(result, status=503 if failed else 202 if request.path in ACCEPTED else 200)

    return handle
