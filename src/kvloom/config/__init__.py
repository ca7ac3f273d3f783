"""kvloom's settings, and how they are loaded.

A keyword or flag overrides a KVLOOM_ variable, which overrides the file, which overrides the default.

- `settings` declares each setting. Add a new one there.
- `sources` merges the file, the variables and the arguments into one `Settings`.
- `files` reads the YAML or JSON file.
- `lmcache` translates LMCache's names.
"""

from kvloom.config.settings import (
    BLEND_SELECTORS,
    DAEMON_SETTINGS,
    DEFAULT_STAGING_BYTES,
    EVICTION_POLICIES,
    SETTING_SPECS,
    Settings,
    redacted_settings,
)
from kvloom.config.sources import (
    MAX_DEFAULT_MEMORY_BYTES,
    configured_daemon_address,
    has_credentials,
    load_settings,
    resolve_settings,
    unset_settings_variables,
    warn_of_approximate_answers,
)

__all__ = [
    "BLEND_SELECTORS",
    "DAEMON_SETTINGS",
    "DEFAULT_STAGING_BYTES",
    "EVICTION_POLICIES",
    "MAX_DEFAULT_MEMORY_BYTES",
    "SETTING_SPECS",
    "Settings",
    "configured_daemon_address",
    "has_credentials",
    "load_settings",
    "redacted_settings",
    "resolve_settings",
    "unset_settings_variables",
    "warn_of_approximate_answers",
]
