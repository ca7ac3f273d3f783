"""`kvloom coordinator`: the fleet's directory over HTTP. Any number can run, as none keeps anything."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from kvloom.config import Settings
from kvloom.config.lmcache.routes import directory_question
from kvloom.core.parsing import brief, read_object
from kvloom.core.threads import ThreadPool
from kvloom.core.urls import Url
from kvloom.daemon.fleet.directory import FleetDirectory
from kvloom.daemon.fleet.routing import RoutingQuery, RoutingService
from kvloom.daemon.http import caller, refusal, serve_routes

log = logging.getLogger("kvloom")

THREADS = 8
MAX_WAITING = 256  # requests; more are refused


async def coordinate(settings: Settings, endpoint: str) -> None:
    """Until SIGTERM or SIGINT."""
    directory, threads = FleetDirectory(Url.parse(settings.fleet or "")), ThreadPool("coordinator", THREADS)
    routing, turns = RoutingService(directory, settings.blend_probe_stride), asyncio.Semaphore(MAX_WAITING)

    def route(answer: Callable[[bytes], dict[str, Any]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            if turns.locked():
                return refusal(429, f"{MAX_WAITING} requests are waiting already")
            try:
                async with turns:
                    body = await request.read() if request.method == "POST" else b""
                    async with asyncio.timeout(directory.url.timeout):
                        return web.json_response(await asyncio.wrap_future(threads.submit(answer, body)))
            except (ValueError, msgspec.MsgspecError) as error:
                return refusal(400, brief(error))
            except OSError as error:
                if not caller.get():
                    return refusal(503, "the directory fails")
                return refusal(503, f"the directory {directory.url} fails: {str(error) or 'it gave no answer in time'}")

        return handle

    def health(_: bytes) -> dict[str, Any]:
        directory.ping()
        return {"healthy": True}

    routes = [
        web.get("/health", route(health)),
        web.get("/healthz", route(lambda body: health(body) | {"status": "healthy"})),
        web.get("/instances", route(lambda _: {"instances": routing.instances()})),
        web.post("/directory/lookup", route(lambda body: {"instances": routing.lookup(_read(body))})),
        web.post("/directory/blend-lookup", route(lambda body: {"instances": routing.blend_lookup(_read(body))})),
    ]
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    with contextlib.closing(directory):
        async with serve_routes(endpoint, settings.http_key, routes):
            log.info("serving the directory %s on %s", directory.url, endpoint)
            await stopping.wait()


def _read(body: bytes) -> RoutingQuery:
    return msgspec.convert(directory_question(read_object(body)), RoutingQuery)
