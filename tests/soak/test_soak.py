"""A short soak, and the planted bugs that show that it can fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import services
from soak.bugs import BUGS
from soak.faults import OF_CLIENTS, OF_SERVERS


def soak(*flags):
    services.program("valkey-server", "redis-server")
    command = [sys.executable, "-m", "soak", "--requests=0", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["complaints"])
    return report


def test_every_kind_of_fault_leaves_no_wrong_byte_no_late_call_and_no_leak():
    report = soak(f"--faults={len(OF_CLIENTS + OF_SERVERS)}", "--calm=4000")
    assert not report["complaints"]
    assert len(report["faults_by_kind"]) == len(OF_CLIENTS + OF_SERVERS) and report["storm"]["loaded"]
    assert report["felt_by_daemon0"] and report["deletions"]["cleared"] and report["deletions"]["expired"]


@pytest.mark.parametrize("name", BUGS)
def test_it_catches_a_planted_bug(name):
    bug = BUGS[name]
    report = soak(f"--plant={name}", f"--only={bug.fault}", f"--faults={bug.tries}", "--calm=200")
    assert any(complaint.startswith(bug.complaint) for complaint in report["complaints"]), report
