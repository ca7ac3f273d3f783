"""Opens the remote tier of each URL, with the backend that is built in or installed for its scheme."""

import contextlib
from collections.abc import Iterator
from importlib import metadata

from kvloom.core.parsing import did_you_mean
from kvloom.core.protocol import REMOTE
from kvloom.core.urls import REDIS_SCHEMES, Url
from kvloom.store.tiers.backend import Backend
from kvloom.store.tiers.remote import RemoteTier

ENTRY_POINT_GROUP = "kvloom.tiers"

# Backends are named as entry points are, so that each one's library is imported only if a URL needs it.
_BUILT_IN_BACKENDS = {
    **dict.fromkeys(REDIS_SCHEMES, "kvloom.store.tiers.redis:RedisBackend"),
    **dict.fromkeys(("s3", "gs", "az"), "kvloom.store.tiers.object_store:ObjectBackend"),
    "file": "kvloom.store.tiers.shared_directory:SharedDirectory",
}
_EXTRA_BY_PACKAGE = {"redis": "redis", "obstore": "s3", "botocore": "s3", "zstandard": "zstd"}


def open_tiers(urls: str | None) -> Iterator[RemoteTier]:
    """Yield a tier for each of the URLs, which have spaces between. They are named remote, remote2 and so on."""
    for number, url in enumerate((urls or "").split(), start=1):
        name = REMOTE if number == 1 else f"{REMOTE}{number}"
        yield RemoteTier(name, REMOTE, open_backend(Url.parse(url)))


def open_backend(url: Url) -> Backend:
    """Return the backend of a URL, not yet connected. Raise ValueError if the URL is bad or a package is missing."""
    plugins = {entry_point.name: entry_point.value for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    backends = plugins | _BUILT_IN_BACKENDS  # a plugin cannot take over a built-in scheme
    if url.scheme not in backends:
        raise ValueError(f"no tier is known for {url.scheme}:// in 'remote'; {did_you_mean(url.scheme, backends)}")
    with explain_missing_package(str(url)):
        backend_class: type[Backend] = metadata.EntryPoint(url.scheme, backends[url.scheme], ENTRY_POINT_GROUP).load()
        return backend_class(url)


@contextlib.contextmanager
def explain_missing_package(feature: str) -> Iterator[None]:
    """Turn the failed import of an optional package into a ValueError that says what to install for `feature`."""
    try:
        yield
    except ModuleNotFoundError as error:
        extra = _EXTRA_BY_PACKAGE.get(error.name or "")
        requirement = f"kvloom[{extra}]" if extra else error.name
        raise ValueError(f"{feature} needs the package {error.name}; run `pip install '{requirement}'`") from None
