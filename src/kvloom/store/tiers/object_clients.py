"""Builds obstore's clients for a bucket, from its URL's options, the environment and AWS's profiles."""

import os
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from kvloom.core.urls import Url
from kvloom.store.tiers.tier import is_rust_panic

if TYPE_CHECKING:
    from botocore.session import Session
    from obstore.store import S3Credential

TRANSFER_SECONDS = 300  # for a whole request, however well it is getting on
UPLOAD_SECONDS = 60  # for the answer to an upload, which comes only after all the bytes have gone
RETRY_SECONDS = 1  # after which a failed request does not get its one retry
# obstore asks for keys again 5 minutes before they expire. So a change of a profile's keys is noticed within a minute.
CREDENTIAL_SECONDS = 360

_KVLOOM_OPTIONS = ("size", "ttl", "timeout", "profile")
# obstore takes the HTTP client's options in an argument of their own, and panics if it finds one among the store's.
_HTTP_OPTION = re.compile(
    r"allow_http|allow_invalid_certificates|(connect|read)_timeout|default_content_type|http[12]_\w+|pool_\w+"
    r"|proxy_\w+|randomize_addresses|root_certificate|user_agent"
)
_CLOUD_PREFIX = re.compile(r"^(aws|azure|google)_")
_VARIABLE_PREFIX_BY_SCHEME = {"s3": "AWS_", "az": "AZURE_", "gs": "GOOGLE_"}
_ENDPOINT_SETTINGS = ("endpoint", "endpoint_url", "endpoint_url_s3")
# Any of these settings means that obstore gets a role's keys by itself.
_ROLE_SETTINGS = ("web_identity_token_file", "container_credentials_relative_uri", "container_credentials_full_uri")
# Any of these fields means that a profile can give keys.
_PROFILE_KEY_FIELDS = ("aws_access_key_id", "credential_process", "role_arn", "sso_session", "sso_start_url")

CredentialProvider = Callable[[], "S3Credential"]


class BucketClients(NamedTuple):
    """Two clients of one bucket, which differ in how long they wait for an answer."""

    default: ObjectStore
    uploads: ObjectStore


def open_clients(url: Url) -> BucketClients:
    """Return a bucket's clients, which have not connected yet. Raise ValueError for a bad option."""
    if not url.place:
        raise ValueError(f"name a bucket, as in {url.scheme}://BUCKET/PREFIX")
    store_options, http_options = _split_options(url)
    credential_provider = _choose_s3_credentials(url, store_options) if url.scheme == "s3" else None
    settings = _effective_settings(url, store_options)
    _check_settings(url, settings)
    is_plain_http = any("endpoint" in name and value.startswith("http://") for name, value in settings.items())
    if is_plain_http and http_options.get("allow_http", "").lower() == "false":
        raise ValueError(f"the endpoint of {url} starts with http://, which its allow_http=false forbids")

    def open_client(answer_seconds: float) -> ObjectStore:
        http_defaults = {
            "connect_timeout": timedelta(seconds=url.timeout),
            "read_timeout": timedelta(seconds=answer_seconds),
            "timeout": timedelta(seconds=TRANSFER_SECONDS),
            "allow_http": is_plain_http,
        }
        arguments: dict[str, Any] = {  # obstore checks the names and types of the user's options
            "config": store_options,
            "client_options": {**http_defaults, **http_options},
            "credential_provider": credential_provider,
            "retry_config": {"max_retries": 1, "retry_timeout": timedelta(seconds=RETRY_SECONDS)},
        }
        client: ObjectStore = from_url(str(url), **arguments)
        return client

    try:
        return BucketClients(default=open_client(url.timeout), uploads=open_client(max(url.timeout, UPLOAD_SECONDS)))
    except BaseException as error:
        if not (isinstance(error, BaseError | ValueError | TypeError) or is_rust_panic(error)):
            raise
        cause = url.scrub(str(error)).partition("\n")[0]
        raise ValueError(f"cannot use {url} with the options {sorted(url.options)}: {cause}") from None


def _split_options(url: Url) -> tuple[dict[str, str], dict[str, str]]:
    """Return the URL's options for obstore's store, and those for its HTTP client."""
    store_options = {}
    http_options = {}
    for name, value in url.options.items():
        unprefixed_name = _CLOUD_PREFIX.sub("", name)
        if _HTTP_OPTION.fullmatch(unprefixed_name):
            http_options[unprefixed_name] = value
        elif name not in _KVLOOM_OPTIONS:
            store_options[name] = value
    if url.username:
        store_options["access_key_id"] = url.username
        store_options["secret_access_key"] = url.password

    # obstore wants the certificate's PEM text, and the user may give its path.
    certificate = http_options.get("root_certificate")
    if certificate and not certificate.startswith("-----"):
        try:
            http_options["root_certificate"] = Path(certificate).read_text()
        except (OSError, ValueError):
            raise ValueError(f"cannot read {certificate}, the 'root_certificate' of {url}") from None
    return store_options, http_options


def _effective_settings(url: Url, store_options: Mapping[str, str]) -> dict[str, str]:
    """Return what obstore will see: its cloud's variables, overridden by the options. Names have no cloud's prefix."""
    prefix = _VARIABLE_PREFIX_BY_SCHEME[url.scheme]
    variables = [(name.lower(), value) for name, value in os.environ.items() if name.startswith(prefix) and value]
    return {_CLOUD_PREFIX.sub("", name): value for name, value in [*variables, *store_options.items()]}


def _check_settings(url: Url, settings: Mapping[str, str]) -> None:
    """Raise ValueError for the values at which obstore would panic in each request."""
    for name in _ENDPOINT_SETTINGS:
        if name in settings and not re.fullmatch(r"https?://[!-~]+", settings[name]):
            raise ValueError(f"write the {name!r} of {url} as http://HOST:PORT or https://HOST")
    for name in ("access_key_id", "session_token", "region"):
        if not re.fullmatch(r"[ -~]*", settings.get(name, "")):  # printable ASCII
            raise ValueError(f"the {name!r} of {url} has a line break, or another character that HTTP cannot carry")


def _choose_s3_credentials(url: Url, store_options: dict[str, str]) -> CredentialProvider | None:
    """Return a provider of keys if they are to come from an AWS profile, as obstore reads no profiles.

    None leaves the keys to obstore. The profile's region and endpoint, or `skip_signature` if there are no keys at all,
    are added to `store_options`.
    """
    settings = _effective_settings(url, store_options)
    if "skip_signature" in store_options:
        return None
    profile = url.options.get("profile")
    if not profile and "access_key_id" in settings:
        return None
    profile = profile or settings.get("profile") or settings.get("default_profile")
    if not profile and any(name in settings for name in _ROLE_SETTINGS):
        return None

    # Only a profile needs this package.
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session(profile=profile)
    try:
        profile_fields = session.get_scoped_config()
    except botocore.exceptions.BotoCoreError as error:
        raise ValueError(f"cannot use {url}: {error}") from None

    if not profile and not any(name in profile_fields for name in _PROFILE_KEY_FIELDS):
        # Only the instance's metadata service is left. obstore would ask it even if the user has turned it off.
        if settings.get("ec2_metadata_disabled", "").lower() == "true":
            store_options["skip_signature"] = "true"
        return None
    if "region" in profile_fields and settings.keys().isdisjoint(("region", "default_region")):
        store_options["region"] = profile_fields["region"]
    if "endpoint_url" in profile_fields and settings.keys().isdisjoint(_ENDPOINT_SETTINGS):
        store_options["endpoint"] = profile_fields["endpoint_url"]
    return lambda: _fetch_profile_keys(session, profile or "default")


def _fetch_profile_keys(session: "Session", profile: str) -> "S3Credential":
    """Return a profile's current keys, in obstore's form."""
    credentials = session.get_credentials()
    if credentials is None:
        raise OSError(f"the AWS profile {profile!r} has no credentials")
    keys = credentials.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + timedelta(seconds=CREDENTIAL_SECONDS),
    }
