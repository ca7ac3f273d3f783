"""Parsing and redaction of the URLs of remote tiers and of the fleet's directory.

Invariant: no error from this module, and no `str` or `repr` of a `Url`, contains a credential.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Self, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from kvloom.core.parsing import did_you_mean, parse_timeout

T = TypeVar("T")

MAX_URLS = 8
MAX_URL_CHARACTERS = 4096
DEFAULT_TIMEOUT_SECONDS = 5.0
REDACTED = "***"  # is shown in the place of a secret
REDIS_SCHEMES = [
    name + mode for name in ("redis", "rediss", "valkey", "valkeys") for mode in ("", "+cluster", "+sentinel")
]
BUILT_IN_SCHEMES = [*REDIS_SCHEMES, "s3", "gs", "az", "file"]  # store/tiers/schemes.py gives each its backend

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# A comma alone separates URLs only before a scheme, as it also separates the hosts of one URL.
_URL_SEPARATOR = re.compile(r",?\s+|,(?=[\w+.-]+://)")
_SECRET_NAME = re.compile(r"key(?!file)|secret|token|pass|sas|credential", re.IGNORECASE)
_CLOUD_VARIABLE_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_")


@dataclass(frozen=True, slots=True, repr=False)
class Url:
    """A parsed URL, with percent-encoding undone. Unlike a standard URL, it may list several hosts, with commas."""

    scheme: str
    place: str  # the hosts and their ports, or the bucket
    path: str
    username: str
    password: str
    options: Mapping[str, str]  # the query, with its names in lower case

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a URL. Of its options, only `timeout` is validated here, as the others depend on the scheme."""
        if len(text) > MAX_URL_CHARACTERS or not _SCHEME.match(text):
            raise ValueError(f"write a URL of up to {MAX_URL_CHARACTERS} characters, such as redis://127.0.0.1:6379")
        scheme, _, after_scheme = text.partition("://")

        # `urlsplit` gets a dummy host: it cannot parse several, and its errors would quote the password.
        authority = re.split("[/?#]", after_scheme, maxsplit=1)[0]
        parts = urlsplit(f"//host{after_scheme.removeprefix(authority)}")
        if parts.fragment or (authority and "@" in parts.path + parts.query):
            raise ValueError("percent-encode the characters @ / ? and # in a password or an option")

        login, _, hosts = authority.rpartition("@")
        username, _, password = login.partition(":")
        query = parts.query.replace("+", "%2B")  # A plus in a secret key is not a space.
        url = cls(
            scheme=scheme.lower(),
            place=hosts,
            path=unquote(parts.path),
            username=unquote(username),
            password=unquote(password),
            options={name.lower(): value for name, value in parse_qsl(query, keep_blank_values=True)},
        )
        url.option("timeout", parse_timeout)  # raises for a bad one
        return url

    @property
    def timeout(self) -> float:
        """The seconds after which a silent connection is given up."""
        return self.option("timeout", parse_timeout) or DEFAULT_TIMEOUT_SECONDS

    def option(self, name: str, parse: Callable[[object], T]) -> T | None:
        """Return an option's value as `parse` converts it, or None if the URL does not have the option."""
        if name not in self.options:
            return None
        try:
            return parse(self.options[name])
        except ValueError as error:
            raise ValueError(f"bad option {name!r} in {self}: {error}") from None

    def allow_only(self, names: Collection[str]) -> None:
        """Raise ValueError if the URL has any option other than `timeout` and `names`."""
        known = ["timeout", *names]
        unknown = self.options.keys() - known
        if unknown:
            name = min(unknown)
            raise ValueError(f"unknown option {name[:40]!r} in {self}; {did_you_mean(name, known)}")

    def hosts(self, default_port: int) -> list[tuple[str, int]]:
        """Return each host with its port. A missing host is 127.0.0.1."""
        try:
            endpoints = [urlsplit(f"//{endpoint}") for endpoint in self.place.split(",")]
            return [(endpoint.hostname or "127.0.0.1", endpoint.port or default_port) for endpoint in endpoints]
        except ValueError:
            raise ValueError(f"write the hosts of a {self.scheme} URL as HOST:PORT, after any :PASSWORD@") from None

    def scrub(self, text: str) -> str:
        """Return `text` without this URL's credentials, or any cloud credentials that are in the environment."""
        # The longest goes first, as one secret may contain another.
        for secret in sorted(self._secrets(), key=len, reverse=True):
            text = text.replace(secret, REDACTED)
        return _redact_logins(text)

    def shown(self) -> str:
        """Return the whole URL, with its options, and with `***` for each credential."""
        login = f"{REDACTED}@" if self.username or self.password else ""
        without_options = f"{self.scheme}://{login}{self._redacted_hosts()}{quote(self.path)}"
        if not self.options:
            return without_options
        options = {
            name: REDACTED if _SECRET_NAME.search(name) else _redact_logins(value)
            for name, value in self.options.items()
        }
        return f"{without_options}?{urlencode(options, safe='*:/', quote_via=quote)}"

    def __repr__(self) -> str:
        return f"{self.scheme}://{self._redacted_hosts()}{self.path}"

    def _secrets(self) -> set[str]:
        """Return every credential that a library's error might quote, both plain and percent-encoded."""
        variables = [(name, value) for name, value in os.environ.items() if name.startswith(_CLOUD_VARIABLE_PREFIXES)]
        secrets = {value for name, value in [*self.options.items(), *variables] if _SECRET_NAME.search(name)}
        secrets |= {self.username, self.password}
        secrets.discard("")
        return secrets | {quote(secret, safe="") for secret in secrets}

    def _redacted_hosts(self) -> str:
        """Return the hosts without any port that is not a number: if "@HOST" was forgotten, that is the password."""
        return re.sub(r":(?!\d*(,|$))[^\]]*$", f":{REDACTED}", self.place)


def parse_urls(value: object) -> str:
    """Validate a setting's URLs, given as a list or as text with spaces or commas between.

    Return them without repeats, and with one space between.
    """
    items = value if isinstance(value, list | tuple) else [value]
    urls: list[str] = []
    for item in items:
        if not isinstance(item, str):
            raise ValueError("write a URL, or several")
        urls += _URL_SEPARATOR.split(item.strip())
    if len(urls) > MAX_URLS:
        raise ValueError(f"write at most {MAX_URLS} URLs")
    for url in urls:
        Url.parse(url)
    return " ".join(dict.fromkeys(urls))


def _redact_logins(text: str) -> str:
    """Hide the "USER:PASSWORD" of every URL in `text`."""
    return re.sub(r"://[^/\s]*@", f"://{REDACTED}@", text)
