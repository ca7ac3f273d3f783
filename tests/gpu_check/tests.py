"""The check `tests`: it runs the tests that are marked `gpu`, with their pages on the device."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from kvloom.core import host

ROOT = Path(__file__).resolve().parents[2]
MAX_WORKERS = 8
TEST_PATHS = [
    "tests/blend",
    "tests/client/test_cache.py",
    "tests/client/test_match.py",
    "tests/client/test_pages.py",
    "tests/client/copy/gpu",
    "tests/client/copy_process",
    "tests/engines/test_weight_samples.py",
    "tests/engines/transformers/test_blend.py",
]


def run_gpu_tests(rig):
    """Run pytest, and return the counts of its results with the names of the tests that failed."""
    # Without a GPU, `make test` runs the same cases. So a rehearsal collects them all, and runs only a few.
    selection = "not on_cpu" if rig.full_size else "not on_cpu and test_a_closed_cache_misses"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-k", selection, f"--device={rig.device}"]
    command += ["--timeout=120", "--maxfail=20"]
    if rig.full_size and find_spec("xdist"):
        command.append(f"--numprocesses={min(host.available_cores(), MAX_WORKERS)}")
    with tempfile.NamedTemporaryFile(suffix=".xml") as results:
        process = subprocess.run([*command, f"--junitxml={results.name}", *TEST_PATHS], cwd=ROOT)
        cases = list(ElementTree.parse(results.name).iter("testcase"))

    failed = [case.get("name") for case in cases if any(child.tag in ("failure", "error") for child in case)]
    num_skipped = sum(case.find("skipped") is not None for case in cases)
    num_passed = len(cases) - len(failed) - num_skipped
    return {"ok": process.returncode == 0, "passed": num_passed, "skipped": num_skipped, "failed": failed}


CHECKS = {"tests": run_gpu_tests}
