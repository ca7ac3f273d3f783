"""The versions of each engine that kvloom is tested with. Importing this module imports no engine."""

_TRANSFORMERS_MAJOR = 5
_MIN_TRANSFORMERS_MINOR = 19

# By package name, as messages show them.
TESTED_VERSIONS = {
    "vllm": ("0.32.0", "0.35.0", "0.36.0"),
    "sglang": ("1.0.1",),
    "transformers": (f"{_TRANSFORMERS_MAJOR}.{_MIN_TRANSFORMERS_MINOR} to {_TRANSFORMERS_MAJOR}.x",),
}


def is_tested(package: str, version: str) -> bool:
    """Return whether kvloom is tested with this version of an engine. A build label such as "+cpu" is ignored."""
    if package == "transformers":
        return _is_tested_transformers(version)
    release, _, _build = version.partition("+")
    return release in TESTED_VERSIONS[package]


def _is_tested_transformers(version: str) -> bool:
    major, _, rest = version.partition(".")
    minor, _, _patch = rest.partition(".")
    return major == str(_TRANSFORMERS_MAJOR) and minor.isdecimal() and int(minor) >= _MIN_TRANSFORMERS_MINOR
