"""kvloom's settings, and how they are loaded.

A keyword or flag overrides a KVLOOM_ variable, which overrides the file, which overrides the default.

- `settings` declares each setting. Add a new one there.
- `sources` merges the file, the variables and the arguments into one `Settings`.
- `files` reads the YAML or JSON file.
- `lmcache` translates LMCache's names.
"""

from kvloom.config.settings import DAEMON_SETTINGS, DEFAULT_STAGING, EVICTIONS, FIELDS, SELECTORS, Settings, shown
from kvloom.config.sources import (
    MAX_DEFAULT_MEMORY,
    has_credentials,
    ignore_users_settings,
    load_settings,
    named_daemon,
    resolve,
    warn_of_approximate_answers,
)

__all__ = [
    "DAEMON_SETTINGS",
    "DEFAULT_STAGING",
    "EVICTIONS",
    "FIELDS",
    "MAX_DEFAULT_MEMORY",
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
