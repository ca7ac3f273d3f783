"""Settings. A keyword or flag beats a KVLOOM_ variable, which beats the file, which beats the default."""

from kvloom.config.files import MAX_FILE_BYTES
from kvloom.config.settings import DEFAULT_STAGING, EVICTIONS, FIELDS, SELECTORS, Settings, shown
from kvloom.config.sources import (
    MAX_DEFAULT_MEMORY,
    PREFIX,
    has_credentials,
    ignore_users_settings,
    load_settings,
    named_daemon,
    resolve,
    warn_of_approximate_answers,
)

__all__ = [
    "DEFAULT_STAGING",
    "EVICTIONS",
    "FIELDS",
    "MAX_DEFAULT_MEMORY",
    "MAX_FILE_BYTES",
    "PREFIX",
    "SELECTORS",
    "Settings",
    "has_credentials",
    "ignore_users_settings",
    "load_settings",
    "named_daemon",
    "resolve",
    "shown",
    "warn_of_approximate_answers",
]
