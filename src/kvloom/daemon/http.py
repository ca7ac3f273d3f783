"""The HTTP server of a daemon or a coordinator, and the rules for who may call it.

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
from kvloom.core.host import ResourceUnavailable
from kvloom.core.parsing import split_endpoint

MAX_BODY_BYTES = 16 << 20
MAX_UNIDENTIFIED_CONNECTIONS = 4096  # connections; past that the oldest is closed
SHUTDOWN_SECONDS = 1.0  # for the requests that are still being answered
LIVENESS_PATHS = ("/", "/healthcheck")  # always open, as probes have no key
MONITORING_PATHS = ("/health", "/healthz", "/metrics")  # open unless there is a key
_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Real-IP")
_SEND_THE_KEY = "send 'http_key' in the header Authorization: Bearer KEY"
_BE_THE_USER_OR_SET_A_KEY = f"call as the server's user or root, or set a key and {_SEND_THE_KEY}"

# Who sent the request that is being answered. It is None for an unidentified caller, who reaches only the open routes.
current_caller: ContextVar[str | None] = ContextVar("current_caller")


def error_response(status: int, message: str) -> web.Response:
    """Return the JSON reply of a request that failed."""
    return web.json_response({"error": message}, status=status)


@contextlib.asynccontextmanager
async def serve_routes(endpoint: str, key: str | None, routes: list[web.RouteDef]) -> AsyncIterator[None]:
    """Serve `routes` on `endpoint` until the block ends. `key` is the setting `http_key`."""
    access = _AccessControl(key)
    app = web.Application(middlewares=[access.check_request, _explain_large_body], client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)
    await runner.setup()

    def new_connection() -> web.RequestHandler:
        assert runner.server
        connection = runner.server()
        access.add_connection(connection)
        return connection

    try:
        with contextlib.closing(await _listen(endpoint, new_connection)):
            yield
    finally:
        await runner.cleanup()


async def _listen(endpoint: str, new_connection: Callable[[], web.RequestHandler]) -> asyncio.Server:
    host, port = split_endpoint(endpoint)
    try:
        return await asyncio.get_running_loop().create_server(new_connection, host, port)
    except OSError as error:
        cause = error.strerror or error
        raise ResourceUnavailable(f"cannot serve HTTP on {endpoint} ({cause}); set 'http' or turn it off") from None


@web.middleware
async def _explain_large_body(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Replace aiohttp's plain-text refusal of a large body by a JSON one that names the limit."""
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        return error_response(413, f"a body may have at most {MAX_BODY_BYTES} bytes")


class _AccessControl:
    """Identifies the caller of each request, and bounds the connections on which nobody has been identified."""

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._open_paths = LIVENESS_PATHS if key else LIVENESS_PATHS + MONITORING_PATHS
        self._unidentified: dict[web.RequestHandler, None] = {}  # oldest first
        # A router may open hundreds before its first request, but a stranger must not use up the descriptors.
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_unidentified = min(MAX_UNIDENTIFIED_CONNECTIONS, max_descriptors // 2)

    def add_connection(self, connection: web.RequestHandler) -> None:
        """Count a new connection as unidentified. At the limit, close the oldest of those."""
        if len(self._unidentified) >= self._max_unidentified:
            oldest = next(iter(self._unidentified))
            del self._unidentified[oldest]
            if oldest.transport:
                oldest.transport.abort()
        self._unidentified[connection] = None

    @web.middleware
    async def check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse the request, or set `current_caller` and pass it to its handler."""
        if _is_from_web_page(request):
            return error_response(403, "requests from web pages are refused")
        # DNS rebinding: a page whose own name was pointed at loopback sends that name, and no Origin with a GET.
        if not self._key and not _is_ip_or_own_name(request.headers.get("Host", "localhost")):
            return error_response(403, "without 'http_key', the Host header must be localhost or an IP address")
        try:
            caller = _identify_by_key(request, self._key) if self._key else _identify_by_user(request)
        except users.UntrustedPeer as error:
            if request.path not in self._open_paths:
                fix = _SEND_THE_KEY if self._key else _BE_THE_USER_OR_SET_A_KEY
                return error_response(401, f"{error}; {fix}")
            current_caller.set(None)
        else:
            current_caller.set(caller)
            self._unidentified.pop(request.protocol, None)
        return await handler(request)


def _identify_by_key(request: web.Request, key: str) -> str:
    """Return the caller's description for the log, or raise if the request lacks the bearer token `key`."""
    authorization = request.headers.get("Authorization", "").encode(errors="replace")
    scheme, _, token = authorization.partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(token, key.encode()):
        raise users.UntrustedPeer("the key is missing or wrong")
    return f"{request.remote} with http_key over HTTP"


def _identify_by_user(request: web.Request) -> str:
    """Return the caller's description for the log, or raise unless its socket belongs to this user or root."""
    if any(name in request.headers for name in _PROXY_HEADERS):
        raise users.UntrustedPeer("the request came through a proxy, so its user is unknown")
    if request.transport is None:
        raise users.UntrustedPeer("the caller has gone")
    uid = users.check_tcp_peer(request.transport.get_extra_info("socket"))
    return f"uid {uid} over HTTP"


def _is_from_web_page(request: web.Request) -> bool:
    """Return whether a browser sent the request for a page, and not because its user typed the address."""
    return "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none"


def _is_ip_or_own_name(host_header: str) -> bool:
    """Return whether a Host header has an IP address, `localhost` or this machine's name."""
    if host_header.startswith("["):  # IPv6
        name, _, _ = host_header[1:].partition("]")
    else:
        name, _, _ = host_header.partition(":")
    name = name.lower().rstrip(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", socket.gethostname().lower())
    return True
