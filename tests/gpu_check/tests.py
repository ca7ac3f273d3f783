"""The tests that are marked `gpu`, with their pages on the device."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from kvloom.core import host

ROOT = Path(__file__).resolve().parents[2]
FILES = [
    "tests/client/test_cache.py",
    "tests/client/test_match.py",
    "tests/client/test_pages.py",
    "tests/client/copy/gpu",
    "tests/client/copy_process",
    "tests/engines/test_weight_samples.py",
    "tests/engines/transformers/test_blend.py",
]


def tests(rig):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-k", "not on_cpu", f"--device={rig.device}"]
    if find_spec("xdist"):
        command.append(f"--numprocesses={min(host.cores(), 8)}")
    with tempfile.NamedTemporaryFile(suffix=".xml") as results:
        status = subprocess.run(
            [*command, "--timeout=120", "--maxfail=20", f"--junitxml={results.name}", *FILES], cwd=ROOT
        ).returncode
        cases = list(ElementTree.parse(results.name).iter("testcase"))
    failed = [case.get("name") for case in cases if any(part.tag in ("failure", "error") for part in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {"ok": status == 0, "passed": len(cases) - len(failed) - skipped, "skipped": skipped, "failed": failed}


CHECKS = {"tests": tests}
