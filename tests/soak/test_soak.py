"""A short soak, and the planted bugs that show that it can fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import services
from soak.bugs import BUGS
from soak.faults import CLIENT_FAULTS, SERVER_FAULTS


def run_short_soak(*flags):
    """Return the report of a soak whose storm ends after its faults, however few requests it saw."""
    services.find_program("valkey-server", "redis-server")
    command = [sys.executable, "-m", "soak", "--requests=0", "--no-fill", *flags]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)
    report = json.loads(process.stdout)
    assert process.returncode == (1 if report["complaints"] else 0)
    return report


def test_every_kind_of_fault_leaves_no_wrong_byte_no_late_call_and_no_leak():
    num_kinds = len(CLIENT_FAULTS + SERVER_FAULTS)
    report = run_short_soak(f"--faults={num_kinds}", "--calm=4000")
    assert not report["complaints"]
    assert len(report["faults_by_kind"]) == num_kinds
    assert report["storm"]["loaded"]
    assert report["felt_by_daemon0"]
    assert report["long_prompts"]["prompts"]
    assert report["deletions"]["cleared"]
    assert report["deletions"]["expired"]


@pytest.mark.parametrize("name", BUGS)
def test_it_catches_a_planted_bug(name):
    bug = BUGS[name]
    report = run_short_soak(f"--plant={name}", f"--only={bug.fault}", f"--faults={bug.max_faults}", "--calm=200")
    assert any(complaint.startswith(bug.complaint) for complaint in report["complaints"]), report
