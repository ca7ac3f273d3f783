"""`kvloom coordinator`: an HTTP server that tells routers which nodes of a fleet have a prompt cached.

It only asks the fleet's directory and keeps no state, so any number of coordinators can run.
"""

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
from kvloom.config.lmcache.http_routes import translate_coordinator_lookup
from kvloom.core.parsing import parse_json_body, shorten_error
from kvloom.core.threads import ThreadPool
from kvloom.core.urls import Url
from kvloom.daemon.fleet.directory import FleetDirectory
from kvloom.daemon.fleet.routing import RoutingQuery, RoutingService
from kvloom.daemon.http import current_caller, error_response, serve_routes

log = logging.getLogger("kvloom")

NUM_THREADS = 8
MAX_WAITING_REQUESTS = 256  # any more are refused


async def run_coordinator(settings: Settings, endpoint: str) -> None:
    """Run a coordinator on `endpoint` until SIGTERM or SIGINT."""
    stopping = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stopping.set)
    with contextlib.closing(FleetDirectory(Url.parse(settings.fleet or ""))) as directory:
        api = _CoordinatorApi(directory, settings.blend_probe_stride)
        async with serve_routes(endpoint, settings.http_key, api.make_routes()):
            log.info("serving the directory %s on %s", directory.url, endpoint)
            await stopping.wait()


class _CoordinatorApi:
    """The coordinator's routes. Each answer takes a request's body and blocks, so it runs on a worker thread."""

    def __init__(self, directory: FleetDirectory, probe_stride: int) -> None:
        self._directory = directory
        self._routing = RoutingService(directory, probe_stride)
        self._threads = ThreadPool("coordinator", NUM_THREADS)
        self._admission = asyncio.Semaphore(MAX_WAITING_REQUESTS)

    def make_routes(self) -> list[web.RouteDef]:
        """Return the routes to serve."""
        return [
            web.get("/health", self._make_handler(self._health)),
            web.get("/healthz", self._make_handler(self._lmcache_health)),
            web.get("/instances", self._make_handler(self._instances)),
            web.post("/directory/lookup", self._make_handler(self._lookup)),
            web.post("/directory/blend-lookup", self._make_handler(self._blend_lookup)),
        ]

    def _health(self, body: bytes) -> dict[str, Any]:
        self._directory.ping()
        return {"healthy": True}

    def _lmcache_health(self, body: bytes) -> dict[str, Any]:
        return self._health(body) | {"status": "healthy"}

    def _instances(self, body: bytes) -> dict[str, Any]:
        return {"instances": self._routing.list_instances()}

    def _lookup(self, body: bytes) -> dict[str, Any]:
        return {"instances": self._routing.look_up_prefix(_parse_query(body))}

    def _blend_lookup(self, body: bytes) -> dict[str, Any]:
        return {"instances": self._routing.look_up_segments(_parse_query(body))}

    def _make_handler(self, answer: Callable[[bytes], dict[str, Any]]) -> Handler:
        """Return a handler that runs `answer` within the directory's timeout, and turns its errors into statuses."""
        url = self._directory.url

        async def handle(request: web.Request) -> web.Response:
            if self._admission.locked():
                return error_response(429, f"{MAX_WAITING_REQUESTS} requests are waiting already")
            try:
                async with self._admission:
                    body = await request.read() if request.method == "POST" else b""
                    async with asyncio.timeout(url.timeout):
                        result = await asyncio.wrap_future(self._threads.submit(answer, body))
                    return web.json_response(result)
            except (ValueError, msgspec.MsgspecError) as error:
                return error_response(400, shorten_error(error))
            except OSError as error:
                if not current_caller.get():  # an unidentified caller must not learn where the directory is
                    return error_response(503, "the directory fails")
                cause = str(error) or "it gave no answer in time"
                return error_response(503, f"the directory {url} fails: {cause}")

        return handle


def _parse_query(body: bytes) -> RoutingQuery:
    """Parse a lookup's JSON body, whose fields may have kvloom's names or LMCache's."""
    fields = translate_coordinator_lookup(parse_json_body(body))
    return msgspec.convert(fields, RoutingQuery)
