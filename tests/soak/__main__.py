"""Run the soak test. It prints a report as JSON, and exits with status 1 if the report has a complaint."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from soak.bugs import BUGS
from soak.faults import CLIENT_FAULTS, SERVER_FAULTS
from soak.run import SoakPlan, run_soak

FAULTS_BY_NAME = {fault.__name__: fault for fault in CLIENT_FAULTS + SERVER_FAULTS}
IN_MOUNT_NAMESPACE = ["unshare", "--map-root-user", "--mount"]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000, help="the least number of requests in the storm")
    parser.add_argument("--faults", type=int, default=200, help="the least number of faults in the storm")
    parser.add_argument("--calm", type=int, default=5000, help="requests before the storm, and again after it")
    parser.add_argument("--no-fill", action="store_true", help="leave the daemon's histories empty, for a short run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", choices=FAULTS_BY_NAME, help="a fault to inject; may be repeated")
    parser.add_argument("--plant", choices=BUGS, help="a bug that the soak test must catch")
    parser.add_argument("--may-mount", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def can_mount_in_namespace():
    """Return whether a tmpfs can be mounted in a private namespace, which gives a disk that can really fill up."""
    if not shutil.which("unshare"):
        return False
    trial = [*IN_MOUNT_NAMESPACE, "mount", "-t", "tmpfs", "soak", tempfile.gettempdir()]
    return subprocess.run(trial, capture_output=True).returncode == 0


def main():
    args = parse_arguments()
    if not args.may_mount and can_mount_in_namespace():
        os.execvp("unshare", [*IN_MOUNT_NAMESPACE, sys.executable, "-m", "soak", "--may-mount", *sys.argv[1:]])
    plan = SoakPlan(
        fault_kinds=[FAULTS_BY_NAME[name] for name in args.only or FAULTS_BY_NAME],
        seed=args.seed,
        min_storm_requests=args.requests,
        min_faults=args.faults,
        calm_requests=args.calm,
        fills_histories=not args.no_fill,
    )
    try:
        report = run_soak(plan, bug_code=BUGS[args.plant].code if args.plant else "", may_mount=args.may_mount)
    except (pytest.skip.Exception, pytest.fail.Exception) as missing_program:
        sys.exit(f"soak: {missing_program}")
    print(json.dumps(report, indent=2))
    sys.exit(1 if report["complaints"] else 0)


if __name__ == "__main__":
    main()
