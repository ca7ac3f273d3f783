"""The wheel that users install. Each engine's `test_pins.py` checks its requirements against that engine's pins."""

import json
import os
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from engine_pins import kvloom_requirements


def python(*arguments, **options):
    """Run this Python, and return its output."""
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=Path(__file__).parents[1])
    return next(folder.iterdir())


@pytest.fixture(scope="module")
def wheel_requirements(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        metadata = message_from_bytes(archive.read(name))
    return [Requirement(line) for line in metadata.get_all("Requires-Dist")]


def test_the_wheel_is_pure_python(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")


def test_without_extras_the_wheel_has_only_lower_bounds_and_needs_no_torch(wheel_requirements):
    required = [requirement for requirement in wheel_requirements if not requirement.marker]
    assert "torch" not in {requirement.name for requirement in required}
    assert {bound.operator for requirement in required for bound in requirement.specifier} == {">="}


def test_the_wheel_has_the_requirements_that_are_checked_against_the_engines_pins(wheel_requirements):
    def bounds(requirements):
        return {(canonicalize_name(requirement.name), requirement.specifier) for requirement in requirements}

    assert bounds(wheel_requirements) == bounds(kvloom_requirements())


def test_keys_and_settings_work_without_torch():
    code = """
import sys
sys.modules["torch"] = sys.modules["numba"] = None
import kvloom, kvloom.cli.main, kvloom.daemon.launch
print(len(kvloom.chunk_keys(kvloom.Prompt(range(600)), kvloom.Model("m", 1, 1, 1, "float16"))))
"""
    assert python("-c", code) == b"2\n"


@pytest.mark.hub
def test_installed_outside_the_checkout_it_runs_the_demo_on_a_users_text(wheel, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--quiet", "--target", site, wheel)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert python("-c", "import kvloom; print(kvloom.__file__)", **outside).startswith(bytes(site))

    (tmp_path / "text.txt").write_text(topics["objects"][:2000], encoding="utf-8")
    report = python(site / "bin/kvloom", "demo", "text.txt", "--question", "What is an object?", "--json", **outside)
    (question,) = json.loads(report)["questions"]
    cold, memory, disk = question["runs"].values()
    assert question["answer"]
    assert cold["tokens"] == memory["tokens"] == disk["tokens"]
    assert memory["reused"]["memory"] > 0.9 * question["prompt_tokens"]
    assert disk["reused"]["disk"] > 0.9 * question["prompt_tokens"]
