"""Compares kvloom's requirements with the pins in an installed engine's metadata.

The requirements come from pyproject.toml. That an environment has kvloom installed proves nothing, as pip moves an
engine's pin with only a warning.
"""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def kvloom_requirements():
    """Return all that kvloom requires, with every extra."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    lines = list(project["dependencies"])
    for extra_lines in project["optional-dependencies"].values():
        lines += extra_lines
    return [requirement for requirement in map(Requirement, lines) if requirement.name != "kvloom"]


def engine_requirements(engine):
    """Return (package, requirement) for all that an engine requires, directly or through its installed dependencies."""
    found = []
    visited = set()
    pending = [(engine, "")]
    while pending:
        package, extra = pending.pop()
        if (package, extra) in visited:
            continue
        visited.add((package, extra))
        for requirement in _direct_requirements(package, extra):
            found.append((package, requirement))
            pending += [(canonicalize_name(requirement.name), name) for name in ("", *requirement.extras)]
    return found


def conflicts(requirements, engine):
    """Describe each of `requirements` that no version can meet together with one of the engine's."""
    pins = engine_requirements(engine)
    return [
        f"{requirement} conflicts with {package}'s {pin}"
        for requirement in requirements
        for package, pin in pins
        if canonicalize_name(requirement.name) == canonicalize_name(pin.name)
        and (requirement.specifier & pin.specifier).is_unsatisfiable()
    ]


def assert_kvloom_fits(engine, pinned):
    """Assert that kvloom moves none of an engine's pins, and that the check sees its pin of each of `pinned`."""
    found = conflicts(kvloom_requirements(), engine)
    assert not found, "; ".join(found)

    # The negative control: a requirement of a later version than the engine allows must be found.
    for name in pinned:
        found = conflicts([Requirement(f"{name}>=1000")], engine)
        assert any(f"with {engine}'s" in conflict for conflict in found), f"{engine}'s metadata does not pin {name}"


def _direct_requirements(package, extra):
    try:
        lines = metadata.requires(package) or []
    except metadata.PackageNotFoundError:  # The test environments leave out the GPU's libraries.
        return []
    requirements = map(Requirement, lines)
    return [item for item in requirements if item.marker is None or item.marker.evaluate({"extra": extra})]
