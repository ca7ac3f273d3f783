#!/usr/bin/env python3
"""Make a virtual environment with vLLM's CUDA wheel on a CPU build of torch, for `tests/dry_gpu`.

It leaves out the wheel's GPU libraries, which are several gigabytes and could not run.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

TORCH = "torch==2.13.0"
WITHOUT_DEPENDENCIES = ["vllm==0.36.0", "torchvision==0.28.0", "triton==3.9.0"]
GPU_ONLY = re.compile(
    r"torch|PyNvVideoCodec|flashinfer|apache-tvm|tilelang|nvidia-|nvtx|fastsafetensors|instanttensor|quack|tokenspeed"
    r"|humming"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dir", type=Path)
    venv = parser.parse_args().dir
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = [venv / "bin/python", "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, TORCH], check=True)
    subprocess.run([*install, "--no-deps", *WITHOUT_DEPENDENCIES], check=True)
    (metadata,) = venv.glob("lib/python*/site-packages/vllm-*.dist-info")
    requirements = importlib.metadata.Distribution.at(metadata).requires or []
    wanted = [one for one in requirements if "extra ==" not in one and not GPU_ONLY.match(one)]
    subprocess.run([*install, "--no-warn-conflicts", TORCH, *wanted], check=True)


if __name__ == "__main__":
    main()
