"""Builds the settings that several of LMCache's options make up together, such as 'http' from a host and a port."""

from collections.abc import Mapping

from kvloom.config.lmcache import tiers, values
from kvloom.config.lmcache.rules import LMCacheOption, Translated, errors_naming
from kvloom.config.lmcache.tables import COORDINATOR_PREFIX, MP_PREFIX
from kvloom.core.parsing import parse_bool

_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "")
_SERVER_HTTP_PORT = 8080
_COORDINATOR_HTTP_PORT = 9300


class OptionReader:
    """Gives the builders their options, and records which they read, so that each unused one gets a note."""

    def __init__(self, options: Mapping[str, LMCacheOption]) -> None:
        self.options = options
        self.used: list[LMCacheOption] = []

    def read(self, *names: str) -> LMCacheOption | None:
        """Return the option of highest precedence among these names, or None. The earlier name wins a tie."""
        candidates = [self.options[name] for name in names if name in self.options]
        if not candidates:
            return None
        option = max(candidates, key=lambda candidate: candidate.precedence)
        self.used.append(option)
        return option

    def read_tier_option(self, *names: str) -> object:
        """Return the value of one of these variables or keys of `extra_config`, or None. See `tiers.GetOption`."""
        option = self.read(*map(tiers.table_name, names))
        return option.value if option else None


def build_disk(reader: OptionReader) -> list[Translated]:
    """Build 'disk' and 'disk_size' from `local_disk` and `max_local_disk_size`."""
    disk = reader.read("local_disk")
    if not disk:
        return []

    results = []
    size_limit = reader.read("max_local_disk_size")
    if size_limit:
        with errors_naming(size_limit):
            size = values.parse_gb(size_limit.value)
        if size == 0:
            return [Translated(disk, note="is not used, as max_local_disk_size is 0")]
        results.append(Translated(size_limit, "disk_size", size))

    with errors_naming(disk):
        paths = [path.removeprefix("file://") for path in values.parse_list(disk.value)]
        results.append(Translated(disk, "disk", paths))
    return results


def build_remote(reader: OptionReader) -> list[Translated]:
    """Build 'remote' from `remote_url` and the keys of `extra_config` that go with it."""
    remote_url = reader.read("remote_url")
    if not remote_url:
        return []
    with errors_naming(remote_url):
        url = tiers.convert_remote_url(remote_url.value, reader.read_tier_option)
    return [Translated.from_converted(remote_url, "remote", url)]


def build_l2_tiers(reader: OptionReader) -> list[Translated]:
    """Build the tiers of the `--l2-adapter` flags: the first private directory is 'disk', and the rest are 'remote'."""
    flag = reader.read("--l2-adapter")
    if not flag:
        return []
    specs = flag.value if isinstance(flag.value, list) else [flag.value]
    with errors_naming(flag):
        l2_tiers = [tiers.convert_l2_adapter(spec, reader.read_tier_option) for spec in specs]

    results = [Translated(flag, note=note) for tier in l2_tiers for note in tier.notes]
    disk = next((tier for tier in l2_tiers if tier.private_directory), None)
    if disk:
        l2_tiers.remove(disk)
        results.append(Translated(flag, "disk", disk.private_directory))
        if disk.size:
            results.append(Translated(flag, "disk_size", disk.size))
        else:
            results.append(Translated(flag, note="has no max_capacity_gb, so 'disk_size' bounds it"))
    if l2_tiers:
        results.append(Translated(flag, "remote", [tier.url for tier in l2_tiers]))
    return results


def build_layerwise(reader: OptionReader) -> list[Translated]:
    """Build 'layerwise' from `use_layerwise`, unless that is only there because LMCache's blending requires it."""
    layerwise = reader.read("use_layerwise")
    if not layerwise:
        return []
    blending = reader.options.get("enable_blending")
    if blending and not values.is_off(blending.value):
        return [Translated(layerwise, note="is not needed: blending loads layers in its own way")]
    return [Translated(layerwise, "layerwise", layerwise.value)]


def build_http(reader: OptionReader) -> list[Translated]:
    """Build 'http' from the flags for a host and a port, which the server and the coordinator name differently."""
    results = []
    for prefix, default_port in (("--http-", _SERVER_HTTP_PORT), (f"{COORDINATOR_PREFIX}--", _COORDINATOR_HTTP_PORT)):
        host = reader.read(f"{prefix}host")
        port = reader.read(f"{prefix}port")
        source = host or port
        if not source:
            continue
        with errors_naming(port or source):
            port_number = values.parse_port(port.value if port else default_port)
        host_name = str(host.value).strip().strip("[]") if host else ""
        if ":" in host_name:
            host_name = f"[{host_name}]"  # IPv6
        results.append(Translated(source, "http", f"{host_name}:{port_number}"))
    return results


def build_socket(reader: OptionReader) -> list[Translated]:
    """Build 'address' from the host and port of an LMCache server, or 'listen' if the engine is to start it.

    Any key of the multi-process connector implies that there is a server, at the default port if none is given.
    """
    any_mp_key = next((option for name, option in reader.options.items() if name.startswith(MP_PREFIX)), None)
    urls = reader.read(f"{MP_PREFIX}server_urls")
    host = port = None
    if not urls:
        host = reader.read(f"{MP_PREFIX}host", "mp_host")
        port = reader.read(f"{MP_PREFIX}port", "mp_port")
    source = urls or port or host or any_mp_key
    if not source:
        return []
    if any_mp_key and any_mp_key.precedence > source.precedence:
        source = any_mp_key

    with errors_naming(urls or port or source):
        servers = _list_servers(urls, host, port)
        sockets = {values.socket_for_port(number or values.DEFAULT_PORT) for _, number in servers}
        if len(sockets) > 1:
            raise ValueError("one daemon serves all ranks on a machine, so name one port")

    results = []
    if any(name.strip("[]").lower() not in _LOCAL_HOSTS for name, _ in servers):
        note = "names a host, but an engine uses the daemon on its own machine; 'fleet' joins several"
        results.append(Translated(urls or host or source, note=note))
    setting = "listen" if is_autostart_on(reader) else "address"
    results.append(Translated(source, setting, sockets.pop()))
    return results


def _list_servers(
    urls: LMCacheOption | None, host: LMCacheOption | None, port: LMCacheOption | None
) -> list[tuple[str, str]]:
    """Return the host and the port of each server. A part that was not given is empty."""
    servers = []
    if urls:
        for url in values.parse_list(urls.value):
            host_name, _, port_text = values.strip_scheme(url).rpartition(":")
            servers.append((host_name, port_text))
    if not servers:
        host_name = values.strip_scheme(host.value) if host else ""
        port_text = str(port.value) if port else ""
        servers.append((host_name, port_text))
    return servers


def is_autostart_on(reader: OptionReader) -> bool:
    """Return whether the engine is to start the server itself."""
    autostart = reader.read(f"{MP_PREFIX}autostart")
    if not autostart:
        return False
    with errors_naming(autostart):
        return parse_bool(autostart.value)
