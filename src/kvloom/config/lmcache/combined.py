"""The settings that several of LMCache's names make up together."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kvloom.config.lmcache import convert, stores
from kvloom.config.lmcache.flags import COORDINATOR
from kvloom.config.lmcache.keys import EXTRA
from kvloom.config.lmcache.rules import Given, Noted
from kvloom.core.parsing import brief, parse_switch

MP = "lmcache.mp."
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "")


class Result(NamedTuple):
    setting: str
    value: object  # it may be `Noted`
    source: Given


class BadValue(ValueError):
    """Its message names the source."""


class Parts:
    """The names that were given. It remembers those that were read, so that the rest get a note."""

    def __init__(self, given: Mapping[str, Given]) -> None:
        self.given = given
        self.read: list[Given] = []

    def take(self, *names: str) -> Given | None:
        """Of those that are given, the first at the highest level."""
        if found := max(filter(None, map(self.given.get, names)), key=lambda one: one.level, default=None):
            self.read.append(found)
        return found

    def option(self, *names: str) -> object:
        found = self.take(*(name if name.isupper() else EXTRA + name for name in names))
        return found and found.value


@contextlib.contextmanager
def blaming(source: Given, quoted: str = "") -> Iterator[None]:
    try:
        yield
    except BadValue:
        raise
    except ValueError as error:
        raise BadValue(f"bad value{quoted} for {source}: {brief(error)}") from None


def _disk(parts: Parts) -> Iterator[Result]:
    if not (disk := parts.take("local_disk")):
        return
    if limit := parts.take("max_local_disk_size"):
        with blaming(limit):
            size = convert.size(limit.value)
        if not size:
            yield Result("disk", Noted(None, "is not used, as max_local_disk_size is 0"), disk)
            return
        yield Result("disk_size", size, limit)
    with blaming(disk):
        yield Result("disk", convert.first([path.removeprefix("file://") for path in convert.items(disk.value)]), disk)


def _remote(parts: Parts) -> Iterator[Result]:
    if url := parts.take("remote_url"):
        with blaming(url):
            yield Result("remote", stores.remote_url(url.value, parts.option), url)


def _adapters(parts: Parts) -> Iterator[Result]:
    if not (given := parts.take("--l2-adapter")):
        return
    with blaming(given):
        values = given.value if isinstance(given.value, list) else [given.value]
        adapters = [stores.adapter(value, parts.option) for value in values]
    yield from (Result("", Noted(None, note), given) for adapter in adapters for note in adapter.notes)
    if disk := next((adapter for adapter in adapters if adapter.directory), None):
        adapters.remove(disk)
        yield Result("disk", disk.directory, given)
        yield Result("disk_size", disk.size or Noted(None, "has no max_capacity_gb, so 'disk_size' bounds it"), given)
    if adapters:
        yield Result("remote", [adapter.url for adapter in adapters], given)


def _layerwise(parts: Parts) -> Iterator[Result]:
    if layerwise := parts.take("use_layerwise"):
        blends = "enable_blending" in parts.given and not convert.is_off(parts.given["enable_blending"].value)
        value = Noted(None, "is not needed: blending loads layers in its own way") if blends else layerwise.value
        yield Result("layerwise", value, layerwise)


def _http(parts: Parts) -> Iterator[Result]:
    for prefix, default in (("--http-", 8080), (f"{COORDINATOR}--", 9300)):
        host, port = parts.take(f"{prefix}host"), parts.take(f"{prefix}port")
        if source := host or port:
            with blaming(port or source):
                number = convert.port(port.value if port else default)
            name = str(host.value if host else "").strip().strip("[]")
            yield Result("http", f"[{name}]:{number}" if ":" in name else f"{name}:{number}", source)


def address(parts: Parts) -> Iterator[Result]:
    """Any key of the multi-process connector says that there is a server, be it at the default port."""
    any_key = next((one for name, one in parts.given.items() if name.startswith(MP)), None)
    urls = parts.take(f"{MP}server_urls")
    host, port = (None if urls else parts.take(MP + name, f"mp_{name}") for name in ("host", "port"))
    if not (source := urls or port or host or any_key):
        return
    if any_key and source.level < any_key.level:
        source = any_key
    with blaming(urls or port or source):
        places = [convert.endpoint(url).rpartition(":") for url in convert.items(urls.value)] if urls else []
        places = places or [(convert.endpoint(host.value) if host else "", "", str(port.value if port else ""))]
        sockets = {convert.socket_of(number or convert.DEFAULT_PORT) for _, _, number in places}
        if len(sockets) > 1:
            raise ValueError("one daemon serves all ranks on a machine, so name one port")
    if any(name.strip("[]").lower() not in _THIS_MACHINE for name, _, _ in places):
        note = "names a host, but an engine uses the daemon on its own machine; 'fleet' joins several"
        yield Result("", Noted(None, note), urls or host or source)
    yield Result("listen" if autostarts(parts) else "address", sockets.pop(), source)


def autostarts(parts: Parts) -> bool:
    if not (autostart := parts.take(f"{MP}autostart")):
        return False
    with blaming(autostart):
        return parse_switch(autostart.value)


COMBINERS = (_disk, _remote, _adapters, _layerwise, _http)
