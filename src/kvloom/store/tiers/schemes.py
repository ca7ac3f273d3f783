"""From a URL to its tier."""

import contextlib
from collections.abc import Iterator
from importlib import metadata

from kvloom.core.parsing import did_you_mean
from kvloom.core.protocol import REMOTE
from kvloom.core.urls import REDIS_SCHEMES, Url
from kvloom.store.tiers.backend import Backend
from kvloom.store.tiers.remote import RemoteTier

GROUP = "kvloom.tiers"
_BUILT_IN = {
    **dict.fromkeys(REDIS_SCHEMES, "kvloom.store.tiers.redis:RedisBackend"),
    **dict.fromkeys(("s3", "gs", "az"), "kvloom.store.tiers.object_store:ObjectBackend"),
    "file": "kvloom.store.tiers.shared:SharedDirectory",
}
_EXTRAS = {"redis": "redis", "obstore": "s3", "botocore": "s3", "zstandard": "zstd"}


def open_tiers(urls: str | None) -> Iterator[RemoteTier]:
    """They are called remote, remote2 and so on."""
    for number, url in enumerate(map(Url.parse, (urls or "").split()), 1):
        yield RemoteTier(f"{REMOTE}{number if number > 1 else ''}", REMOTE, open_backend(url))


def open_backend(url: Url) -> Backend:
    known = {point.name: point.value for point in metadata.entry_points(group=GROUP)} | _BUILT_IN
    if url.scheme not in known:
        raise ValueError(f"no tier is known for {url.scheme}:// in 'remote'; {did_you_mean(url.scheme, known)}")
    with needing(str(url)):
        backend: Backend = metadata.EntryPoint(url.scheme, known[url.scheme], GROUP).load()(url)
    return backend


@contextlib.contextmanager
def needing(who: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = f"kvloom[{_EXTRAS[error.name]}]" if error.name in _EXTRAS else error.name
        raise ValueError(f"{who} needs the package {error.name}; run `pip install '{package}'`") from None
