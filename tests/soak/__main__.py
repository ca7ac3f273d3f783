"""`make soak`. It prints a report as JSON, and ends with 1 if that has a complaint."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from soak.bugs import BUGS
from soak.faults import OF_CLIENTS, OF_SERVERS
from soak.run import soak

KINDS = {kind.__name__: kind for kind in OF_CLIENTS + OF_SERVERS}
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]

parser = argparse.ArgumentParser(prog="soak", description=__doc__)
parser.add_argument("--requests", type=int, default=100_000, help="at least, during the faults")
parser.add_argument("--faults", type=int, default=200, help="at least")
parser.add_argument("--calm", type=int, default=5000, help="requests before the faults, and again after")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only", action="append", choices=KINDS)
parser.add_argument("--plant", choices=BUGS, help="a bug that it must catch")
parser.add_argument("--may-mount", action="store_true", help=argparse.SUPPRESS)
given = parser.parse_args()

if not given.may_mount and shutil.which("unshare"):
    trial = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "soak", tempfile.gettempdir()]
    if not subprocess.run(trial, capture_output=True).returncode:
        os.execvp("unshare", [*OWN_MOUNTS, sys.executable, "-m", "soak", "--may-mount", *sys.argv[1:]])
kinds, bug = [KINDS[name] for name in given.only or KINDS], BUGS[given.plant].code if given.plant else ""
try:
    report = soak(kinds, given.seed, given.requests, given.faults, given.calm, bug, given.may_mount)
except (pytest.skip.Exception, pytest.fail.Exception) as missing:
    sys.exit(f"soak: {missing}")
print(json.dumps(report, indent=2))
sys.exit(bool(report["complaints"]))
