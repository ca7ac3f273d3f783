"""The daemon's HTTP API: health, statistics, metrics, the admin commands, and the routes of `lmcache server`.

Each admin command is `POST /NAME`, with its fields in a JSON body. One that only reads is also `GET /NAME`, with its
fields in the query.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from kvloom.config.lmcache.http_routes import ASYNC_PATHS, LMCacheRoutes
from kvloom.core.parsing import shorten_error
from kvloom.daemon.admin import commands
from kvloom.daemon.admin.service import AdminService, TooManyCommands
from kvloom.daemon.answers import encode_result
from kvloom.daemon.http import current_caller, error_response
from kvloom.daemon.metrics import render_metrics


def make_routes(admin: AdminService) -> list[web.RouteDef]:
    """Return all of the daemon's routes."""
    routes = [
        web.get("/health", partial(_get_health, admin)),
        web.get("/status", partial(_get_status, admin)),
        web.get("/metrics", partial(_get_metrics, admin)),
    ]
    for name, command_type in commands.COMMANDS.items():
        handler = _make_json_handler(partial(_run_requested_command, admin, name))
        routes.append(web.post(f"/{name}", handler))
        if command_type in commands.GET_COMMANDS and name != "status":  # that one has its GET above
            routes.append(web.route("GET", f"/{name}", handler))
    lmcache_routes = LMCacheRoutes(partial(_run_command, admin))
    for method, path, answer in lmcache_routes.table:
        routes.append(web.route(method, path, _make_json_handler(answer)))
    return routes


async def _get_health(admin: AdminService, request: web.Request) -> web.Response:
    stats = admin.stats()
    last_errors = stats["trouble"]
    if not current_caller.get():  # a tier's error can name a bucket, a directory or a record's key
        last_errors = dict.fromkeys(last_errors, "it fails")
    status = 200 if stats["healthy"] else 503
    return web.json_response({"healthy": stats["healthy"], "trouble": last_errors}, status=status)


async def _get_status(admin: AdminService, request: web.Request) -> web.Response:
    return web.json_response(admin.stats())


async def _get_metrics(admin: AdminService, request: web.Request) -> web.Response:
    return web.Response(body=render_metrics(admin.stats()), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _run_requested_command(admin: AdminService, name: str, request: web.Request) -> dict[str, Any]:
    """Run a command with the fields in a GET's query or a POST's body."""
    if request.method != "POST":
        return await _run_command(admin, name, dict(request.query))
    if request.query:
        raise ValueError("give a command's fields in a JSON body, not in the query")
    return await _run_command(admin, name, await request.read())


async def _run_command(admin: AdminService, name: str, fields: bytes | dict[str, Any]) -> dict[str, Any]:
    caller = current_caller.get()
    assert caller, "no command has an open route"
    return await admin.run_command(name, fields, caller=caller)


def _make_json_handler(answer: Callable[[web.Request], Awaitable[Any]]) -> Handler:
    """Return a handler that replies with the result of `answer` as JSON, and turns its errors into statuses."""

    async def handle(request: web.Request) -> web.Response:
        try:
            result = await answer(request)
        except ValueError as error:
            return error_response(400, shorten_error(error))
        except TooManyCommands as error:
            return error_response(429, str(error))
        except OSError as error:
            return error_response(503, str(error))
        if isinstance(result, dict) and result.get("failed"):  # the command ran, but a part of it failed
            return _result_response(result, 503)
        return _result_response(result, 202 if request.path in ASYNC_PATHS else 200)

    return handle


def _result_response(result: object, status: int) -> web.Response:
    """Return a response with a result's JSON. A long one is sent a piece in each turn of the loop."""
    pieces = encode_result(result)
    if len(pieces) == 1:
        return web.json_response(body=bytes(pieces[0]), status=status)

    async def in_turns() -> AsyncIterator[bytes]:
        for piece in pieces:
            yield bytes(piece)
            await asyncio.sleep(0)

    headers = {"Content-Length": str(sum(map(len, pieces)))}
    return web.Response(body=in_turns(), status=status, headers=headers, content_type="application/json")
