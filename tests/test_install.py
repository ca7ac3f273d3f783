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


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=Path(__file__).parents[1])
    return next(folder.iterdir())


def test_the_wheel_is_pure_python_and_can_move_none_of_an_engines_pins(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        metadata = message_from_bytes(archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA"))))
    needs = [need for need in map(Requirement, metadata.get_all("Requires-Dist")) if not need.marker]
    assert "torch" not in {need.name for need in needs}
    assert {bound.operator for need in needs for bound in need.specifier} == {">="}


def test_installing_it_beside_torch_changes_no_other_package(wheel):
    report = python("-m", "pip", "install", "--dry-run", "--no-index", "--quiet", "--report", "-", wheel)
    assert {item["metadata"]["name"] for item in json.loads(report)["install"]} <= {"kvloom"}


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
    python("-m", "pip", "install", "--no-deps", "--no-index", "--quiet", "--target", site := tmp_path / "site", wheel)
    (tmp_path / "text.txt").write_text(topics["objects"][:2000], encoding="utf-8")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert python("-c", "import kvloom; print(kvloom.__file__)", **outside).startswith(bytes(site))
    report = python(site / "bin/kvloom", "demo", "text.txt", "--question", "What is an object?", "--json", **outside)
    (question,) = json.loads(report)["questions"]
    cold, memory, disk = question["runs"].values()
    assert question["answer"] and cold["tokens"] == memory["tokens"] == disk["tokens"]
    assert min(memory["reused"]["memory"], disk["reused"]["disk"]) > 0.9 * question["prompt_tokens"]
