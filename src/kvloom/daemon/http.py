"""Serves HTTP routes, and decides who may call them.

Invariant: a route that is not open answers only a caller that sends `http_key` or, if none is set, a caller that the
kernel shows to be this process's user or root.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import resource
import socket
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler

from kvloom.core import users
from kvloom.core.host import Unavailable
from kvloom.core.parsing import split_endpoint

MAX_BODY_BYTES = 16 << 20
MAX_UNIDENTIFIED = 4096  # connections; past that the oldest is closed
LIVENESS_PATHS = ("/", "/healthcheck")  # always open, as probes have no key
MONITORING_PATHS = ("/health", "/healthz", "/metrics")  # open unless there is a key
_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Real-IP")
_SEND_THE_KEY = "send 'http_key' in the header Authorization: Bearer KEY"

# Who sent the request that is being answered. It is None for a stranger, who reaches only the open routes.
caller: ContextVar[str | None] = ContextVar("caller")


def refusal(status: int, why: str) -> web.Response:
    return web.json_response({"error": why}, status=status)


@contextlib.asynccontextmanager
async def serve_routes(endpoint: str, key: str | None, routes: list[web.RouteDef]) -> AsyncIterator[None]:
    """Serve `routes` on `endpoint` until the block ends."""
    open_paths = LIVENESS_PATHS if key else LIVENESS_PATHS + MONITORING_PATHS
    unidentified: dict[web.RequestHandler, None] = {}  # connections, oldest first
    # A router may open hundreds before its first request, but a stranger must not use up the descriptors.
    max_unidentified = min(MAX_UNIDENTIFIED, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
            return refusal(403, "requests from web pages are refused")
        if not key and not _names_this_machine(request.headers.get("Host", "localhost")):
            return refusal(403, "without 'http_key', the Host header must be localhost or an IP address")
        try:
            caller.set(_identify_by_key(request, key) if key else _identify_by_user(request))
            unidentified.pop(request.protocol, None)
        except users.Untrusted as error:
            if request.path not in open_paths:
                how = _SEND_THE_KEY if key else f"call as the server's user or root, or set a key and {_SEND_THE_KEY}"
                return refusal(401, f"{error}; {how}")
            caller.set(None)
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return refusal(413, f"a body may have at most {MAX_BODY_BYTES} bytes")

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()

    def new_connection() -> web.RequestHandler:
        if len(unidentified) >= max_unidentified:
            oldest = next(iter(unidentified))
            del unidentified[oldest]
            if oldest.transport:
                oldest.transport.abort()
        assert runner.server
        connection = runner.server()
        unidentified[connection] = None
        return connection

    try:
        with contextlib.closing(await _listen(endpoint, new_connection)):
            yield
    finally:
        await runner.cleanup()


async def _listen(endpoint: str, new_connection: Callable[[], web.RequestHandler]) -> asyncio.Server:
    try:
        return await asyncio.get_running_loop().create_server(new_connection, *split_endpoint(endpoint))
    except OSError as error:
        cause = error.strerror or error
        raise Unavailable(f"cannot serve HTTP on {endpoint} ({cause}); set 'http' or turn it off") from None


def _identify_by_key(request: web.Request, key: str) -> str:
    scheme, _, given = request.headers.get("Authorization", "").encode(errors="replace").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given, key.encode()):
        raise users.Untrusted("the key is missing or wrong")
    return f"{request.remote} with http_key over HTTP"


def _identify_by_user(request: web.Request) -> str:
    if any(name in request.headers for name in _PROXY_HEADERS):
        raise users.Untrusted("the request came through a proxy, so its user is unknown")
    if request.transport is None:
        raise users.Untrusted("the caller has gone")
    return f"uid {users.check_tcp_peer(request.transport.get_extra_info('socket'))} over HTTP"


def _names_this_machine(host: str) -> bool:
    """A page whose own name was pointed at loopback sends that name, and no Origin with a GET."""
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower().rstrip(".")
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return name in ("localhost", socket.gethostname().lower())
