"""The URLs of remote tiers and of the fleet's directory.

Invariant: no error from here, and no `str` or `repr` of a `Url`, holds a credential.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from kvloom.core.parsing import did_you_mean, parse_seconds

T = TypeVar("T")

MAX_URLS, MAX_LENGTH = 8, 4096
DEFAULT_TIMEOUT = 5.0
HIDDEN = "***"
REDIS_SCHEMES = [
    name + mode for name in ("redis", "rediss", "valkey", "valkeys") for mode in ("", "+cluster", "+sentinel")
]
_SECRET = re.compile(r"key(?!file)|secret|token|pass|sas|credential", re.IGNORECASE)
_CLOUDS = ("AWS_", "AZURE_", "GOOGLE_")


@dataclass(frozen=True, slots=True, repr=False)
class Url:
    """Its parts are decoded. It may name several hosts, with commas between."""

    scheme: str
    place: str  # the hosts and ports, or the bucket
    path: str
    username: str
    password: str
    options: Mapping[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        if len(text) > MAX_LENGTH or not re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text):
            raise ValueError(f"write a URL of up to {MAX_LENGTH} characters, such as redis://127.0.0.1:6379")
        scheme, _, rest = text.partition("://")
        authority = re.split("[/?#]", rest, maxsplit=1)[0]
        parts = urlsplit(f"//host{rest[len(authority) :]}")
        if parts.fragment or (authority and "@" in parts.path + parts.query):
            raise ValueError("percent-encode the characters @ / ? and # in a password or an option")
        user, _, place = authority.rpartition("@")
        username, _, password = map(unquote, user.partition(":"))
        pairs = parse_qsl(parts.query.replace("+", "%2B"), keep_blank_values=True)  # a key may hold a plus
        options = {name.lower(): value for name, value in pairs}
        url = cls(scheme.lower(), place, unquote(parts.path), username, password, options)
        url.option("timeout", parse_seconds)
        return url

    @property
    def timeout(self) -> float:
        """Seconds after which a silent connection is given up."""
        return self.option("timeout", parse_seconds) or DEFAULT_TIMEOUT

    def option(self, name: str, parse: Callable[[object], T]) -> T | None:
        try:
            return parse(self.options[name]) if name in self.options else None
        except ValueError as error:
            raise ValueError(f"bad option {name!r} in {self}: {error}") from None

    def allow_only(self, names: Collection[str]) -> None:
        for name in sorted(self.options.keys() - {"timeout", *names}):
            raise ValueError(f"unknown option {name[:40]!r} in {self}; {did_you_mean(name, ['timeout', *names])}")

    def hosts(self, default_port: int) -> list[tuple[str, int]]:
        try:
            found = [urlsplit(f"//{one}") for one in self.place.split(",")]
            return [(one.hostname or "127.0.0.1", one.port or default_port) for one in found]
        except ValueError:
            raise ValueError(f"write the hosts of a {self.scheme} URL as HOST:PORT, after any :PASSWORD@") from None

    def scrub(self, text: str) -> str:
        """`text` without this URL's credentials, or those of a cloud in the environment."""
        named = [*self.options.items(), *(pair for pair in os.environ.items() if pair[0].startswith(_CLOUDS))]
        secrets = {self.password, self.username, *(value for name, value in named if _SECRET.search(name))} - {""}
        for secret in sorted({*secrets, *(quote(one, safe="") for one in secrets)}, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return _without_users(text)

    def shown(self) -> str:
        """With its options."""
        options = {name: HIDDEN if _SECRET.search(name) else _without_users(v) for name, v in self.options.items()}
        user = f"{HIDDEN}@" if self.username or self.password else ""
        query = f"?{urlencode(options, safe='*:/', quote_via=quote)}" if options else ""
        return f"{self.scheme}://{user}{self._shown_place}{quote(self.path)}{query}"

    def __repr__(self) -> str:
        return f"{self.scheme}://{self._shown_place}{self.path}"

    @property
    def _shown_place(self) -> str:
        # Where the @ and the host were forgotten, what stands as a port is a password.
        return re.sub(r":(?!\d*(,|$))[^\]]*$", f":{HIDDEN}", self.place)


def parse_urls(value: object) -> str:
    """A list, or a text with blanks or commas between. The result has one blank between."""
    items: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("write a URL, or several")
    urls = [url for item in items for url in re.split(r",?\s+|,(?=[\w+.-]+://)", item.strip())]
    if len(urls) > MAX_URLS:
        raise ValueError(f"write at most {MAX_URLS} URLs")
    for url in urls:
        Url.parse(url)
    return " ".join(dict.fromkeys(urls))


def _without_users(text: str) -> str:
    return re.sub(r"://[^/\s]*@", f"://{HIDDEN}@", text)
