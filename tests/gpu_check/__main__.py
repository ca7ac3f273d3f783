"""Run the GPU path's checks, and write a JSON report after each. It uses no network."""

import argparse
import contextlib
import json
import os
import sys
import time
import traceback
from importlib.util import find_spec
from pathlib import Path

CHECKS = ["start", "host_cost", "copies", "first_token", "decode", "copier", "transformers", "blend", "tests"]


def attempt(check, rig):
    started = time.monotonic()
    try:
        result = check(rig)
    except Exception:  # noqa: BLE001 (it goes into the report, and the other checks still run)
        result = {"ok": False, "error": traceback.format_exc()}
    return result | {"seconds": round(time.monotonic() - started, 1)}


def rounded(value):
    if isinstance(value, dict):
        return {name: rounded(item) for name, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main():
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"all by default: {', '.join(CHECKS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    without_gpu = parser.add_mutually_exclusive_group()
    without_gpu.add_argument("--rehearse", action="store_true", help="run at a small size on CPU tensors")
    without_gpu.add_argument("--no-gpu", action="store_true", help="run host_cost on a driver that only counts")
    args = parser.parse_args()
    names = args.checks or (["host_cost"] if args.no_gpu else CHECKS)
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    if args.no_gpu and names != ["host_cost"]:
        parser.error("--no-gpu runs host_cost alone")
    mode = "rehearsal" if args.rehearse else "counting" if args.no_gpu else "gpu"
    if mode == "gpu" and not (find_spec("torch") and __import__("torch").cuda.is_available()):
        print(f"Skipped: {sys.executable} has no torch that sees a CUDA device. `make gpu-rehearsal` needs none.")
        return 0
    os.environ["HF_HUB_OFFLINE"] = "1"
    from gpu_check import copies, models, tests
    from gpu_check.rig import Rig

    checks = tests.CHECKS | copies.CHECKS | models.CHECKS
    with contextlib.closing(Rig(mode)) as rig:
        report = {"ok": True, "unfinished": list(names), "machine": rig.describe()}
        for name in names:
            report[name] = rounded(attempt(checks[name], rig))
            report["ok"] &= report[name]["ok"]
            report["unfinished"].remove(name)
            args.report.write_text(json.dumps(report, indent=2) + "\n")
            print(name, json.dumps(report[name]), flush=True)
    print(f"The report is in {args.report}.")
    return int(not report["ok"])


if __name__ == "__main__":
    sys.exit(main())
