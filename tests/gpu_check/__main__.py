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


def parse_arguments():
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"all by default: {', '.join(CHECKS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    without_gpu = parser.add_mutually_exclusive_group()
    without_gpu.add_argument(
        "--rehearse", dest="mode", action="store_const", const="rehearsal", help="run at a small size on CPU tensors"
    )
    without_gpu.add_argument(
        "--no-gpu",
        dest="mode",
        action="store_const",
        const="counting",
        help="run host_cost on a driver that only counts",
    )
    parser.set_defaults(mode="gpu")
    args = parser.parse_args()

    if not args.checks:
        args.checks = ["host_cost"] if args.mode == "counting" else CHECKS
    for name in args.checks:
        if name not in CHECKS:
            parser.error(f"there is no check {name!r}; choose from {', '.join(CHECKS)}")
    if args.mode == "counting" and args.checks != ["host_cost"]:
        parser.error("--no-gpu runs host_cost alone")
    return args


def has_gpu():
    if not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def run_check(check, rig):
    """Return the check's result with its duration, or its traceback if it raises."""
    started = time.monotonic()
    try:
        result = check(rig)
    except Exception:  # noqa: BLE001 (it goes into the report, and the other checks still run)
        result = {"ok": False, "error": traceback.format_exc()}
    return result | {"seconds": round(time.monotonic() - started, 1)}


def round_floats(value):
    """Round each float in nested dictionaries to four significant digits."""
    if isinstance(value, dict):
        return {name: round_floats(item) for name, item in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main():
    args = parse_arguments()
    if args.mode == "gpu" and not has_gpu():
        print(f"Skipped: {sys.executable} has no torch that sees a CUDA device. `make gpu-rehearsal` needs none.")
        return 0

    os.environ["HF_HUB_OFFLINE"] = "1"
    # These need torch, so they are imported only now.
    from gpu_check import copies, models, tests
    from gpu_check.rig import Rig

    checks = tests.CHECKS | copies.CHECKS | models.CHECKS
    with contextlib.closing(Rig(args.mode)) as rig:
        report = {"ok": True, "unfinished": list(args.checks), "machine": rig.describe_machine()}
        for name in args.checks:
            result = round_floats(run_check(checks[name], rig))
            report[name] = result
            report["ok"] &= result["ok"]
            report["unfinished"].remove(name)
            args.report.write_text(json.dumps(report, indent=2) + "\n")
            print(name, json.dumps(result), flush=True)
    print(f"The report is in {args.report}.")
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
