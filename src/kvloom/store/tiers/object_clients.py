"""From an object store's URL and the environment to obstore's clients."""

import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from kvloom.core.urls import Url

TRANSFER_SECONDS = 300
UPLOAD_SECONDS = 60  # the wait for an answer includes the upload
CREDENTIAL_SECONDS = 360  # obstore asks again 5 minutes before the end, so a profile's keys are followed each minute

_OWN_OPTIONS = ("size", "ttl", "timeout", "profile")
# obstore takes these apart from the store's own, and panics if it finds one among those.
_HTTP_OPTIONS = re.compile(
    r"allow_http|allow_invalid_certificates|(connect|read)_timeout|default_content_type|http[12]_\w+|pool_\w+"
    r"|proxy_\w+|randomize_addresses|root_certificate|user_agent"
)
_CLOUD_PREFIX = re.compile(r"^(aws|azure|google)_")
_ROLE_SOURCES = ("web_identity_token_file", "container_credentials_relative_uri", "container_credentials_full_uri")
_PROFILE_SOURCES = ("aws_access_key_id", "credential_process", "role_arn", "sso_session", "sso_start_url")
_ENDPOINTS = ("endpoint", "endpoint_url", "endpoint_url_s3")


def open_clients(url: Url) -> tuple[ObjectStore, ObjectStore]:
    """Return a client for reads, and a more patient one for uploads. Raises ValueError for a bad option."""
    if not url.place:
        raise ValueError(f"name a bucket, as in {url.scheme}://BUCKET/PREFIX")
    config, http = _split_options(url)
    provider = _choose_credentials(url, config) if url.scheme == "s3" else None
    given = _settings(url, config)
    _check_settings(url, given)
    plain = any("endpoint" in name and value.startswith("http://") for name, value in given.items())
    if plain and http.get("allow_http", "").lower() == "false":
        raise ValueError(f"the endpoint of {url} starts with http://, which its allow_http=false forbids")
    wait = timedelta(seconds=url.timeout)
    reads: Any = {
        "connect_timeout": wait,
        "read_timeout": wait,
        "timeout": timedelta(seconds=TRANSFER_SECONDS),
        "allow_http": plain,
    }
    uploads = reads | {"read_timeout": max(wait, timedelta(seconds=UPLOAD_SECONDS))}
    common: Any = {
        "config": config,
        "credential_provider": provider,
        "retry_config": {"max_retries": 1, "retry_timeout": timedelta(seconds=1)},
    }
    try:
        reader = from_url(str(url), client_options=reads | http, **common)
        return reader, from_url(str(url), client_options=uploads | http, **common)
    except BaseException as error:
        if not isinstance(error, BaseError | ValueError | TypeError) and type(error).__name__ != "PanicException":
            raise
        cause = url.scrub(str(error)).partition("\n")[0]
        raise ValueError(f"cannot use {url} with the options {sorted(url.options)}: {cause}") from None


def _split_options(url: Url) -> tuple[dict[str, str], dict[str, str]]:
    """Return the options of the store, and those of its HTTP client."""
    config = {}
    http = {}
    for name, value in url.options.items():
        bare = _CLOUD_PREFIX.sub("", name)
        if _HTTP_OPTIONS.fullmatch(bare):
            http[bare] = value
        elif name not in _OWN_OPTIONS:
            config[name] = value
    if url.username:
        config |= {"access_key_id": url.username, "secret_access_key": url.password}
    if path := http.get("root_certificate"):
        try:
            http["root_certificate"] = path if path.startswith("-----") else Path(path).read_text()
        except (OSError, ValueError):
            raise ValueError(f"cannot read {path}, the 'root_certificate' of {url}") from None
    return config, http


def _settings(url: Url, config: dict[str, str]) -> dict[str, str]:
    """Return what obstore will see: its cloud's variables and then `config`, by their names without a prefix."""
    cloud = {"s3": "AWS_", "az": "AZURE_", "gs": "GOOGLE_"}[url.scheme]
    variables = [(name.lower(), value) for name, value in os.environ.items() if name.startswith(cloud) and value]
    return {_CLOUD_PREFIX.sub("", name): value for name, value in (*variables, *config.items())}


def _check_settings(url: Url, given: dict[str, str]) -> None:
    """Refuse the values at which obstore would panic in each request."""
    for name in _ENDPOINTS:
        if name in given and not re.fullmatch(r"https?://[!-~]+", given[name]):
            raise ValueError(f"write the {name!r} of {url} as http://HOST:PORT or https://HOST")
    for name in ("access_key_id", "session_token", "region"):
        if not re.fullmatch(r"[ -~]*", given.get(name, "")):
            raise ValueError(f"the {name!r} of {url} has a line break, or another character that HTTP cannot carry")


def _choose_credentials(url: Url, config: dict[str, str]) -> Callable[[], Any] | None:
    """Return a source of S3 keys if a profile has them; obstore reads no profile. It may add to `config`."""
    given = _settings(url, config)
    profile = url.options.get("profile")
    if "skip_signature" in config or (not profile and "access_key_id" in given):
        return None
    profile = profile or given.get("profile") or given.get("default_profile")
    if not profile and any(name in given for name in _ROLE_SOURCES):
        return None

    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session(profile=profile)
    try:
        entries = session.get_scoped_config()
    except botocore.exceptions.BotoCoreError as error:
        raise ValueError(f"cannot use {url}: {error}") from None
    if not profile and not any(name in entries for name in _PROFILE_SOURCES):
        if given.get("ec2_metadata_disabled", "").lower() == "true":
            config["skip_signature"] = "true"  # there are no keys, and obstore would ask the metadata all the same
        return None
    if "region" in entries and not given.keys() & {"region", "default_region"}:
        config["region"] = entries["region"]
    if "endpoint_url" in entries and not given.keys() & set(_ENDPOINTS):
        config["endpoint"] = entries["endpoint_url"]

    def current_keys() -> dict[str, Any]:
        credentials = session.get_credentials()
        if credentials is None:
            raise OSError(f"the AWS profile {profile or 'default'!r} has no credentials")
        keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + timedelta(seconds=CREDENTIAL_SECONDS),
        }

    return current_keys
