#!/usr/bin/env python3
"""Run the GPU path's tests and benchmarks, and write one JSON report. It uses no network.

With --rehearse, the same code runs at a small size on CPU tensors, under a stand-in for CUDA's streams.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
TESTS = ["tests/test_cache.py", "tests/kv/test_pages.py", "tests/kv/test_staged.py", "tests/transfer"]
TESTS += ["tests/test_match.py", "tests/engines/transformers/test_blend.py"]
TEST_SECONDS = 270  # on a GPU; the benchmarks have the rest of 8 minutes
LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
SMALL = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1000}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def run_tests(device: str) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".xml") as results:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-k", "not on_cpu", "--timeout=90"]
        command += [f"--device={device}", f"--session-timeout={TEST_SECONDS if device != 'cpu' else 3600}"]
        code = subprocess.run([*command, f"--junitxml={results.name}", *TESTS], cwd=ROOT).returncode
        cases = list(ElementTree.parse(results.name).iter("testcase"))
    failed = [case.get("name") for case in cases if any(part.tag in ("failure", "error") for part in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return {"ok": code == 0, "passed": len(cases) - len(failed) - skipped, "skipped": skipped, "failed": failed}


class Benchmarks:
    """A model of random weights, and pages of its shape. A rehearsal judges no speed."""

    def __init__(self, real: bool) -> None:
        import torch
        import transformers

        import kvloom

        self.real, self.device = real, torch.device("cuda:0" if real else "cpu")
        self.pool_tokens, self.prompt_tokens, self.repeats = (32_768, 32_768, 5) if real else (512, 1024, 1)
        config = transformers.LlamaConfig(**LLAMA_8B if real else SMALL, max_position_embeddings=65_536)
        shape = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
        self.shape = kvloom.Model("gpu-check", *shape, torch.bfloat16)
        torch.manual_seed(0)
        with self.device:
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            self.ids = torch.randint(3, config.vocab_size, (1, self.prompt_tokens + 12))

    def copies(self) -> dict[str, Any]:
        from kvloom.bench import layouts, transfers

        runs = {}
        for mode, layout in [*(("engine", layout) for layout in layouts.LAYOUTS), ("server", "packed")]:
            pool = transfers.Pool(self.shape, self.pool_tokens, layout, self.device)
            runs[f"{mode}, {layout}"] = transfers.copies(pool, mode, self.repeats)
        worst = min(run[way]["of_limit"] for run in runs.values() for way in ("load", "store"))
        return {"ok": not self.real or worst >= 0.9, "target": "0.9 of a pinned copy", "worst": worst, **runs}

    def first_token(self) -> dict[str, Any]:
        from kvloom.engines.transformers import CachedModel

        ask = functools.partial(self._first_logits, ids=self.ids)
        with CachedModel(self.model, memory="6GiB" if self.real else "8MiB") as cached:
            ask(cached), ask(cached)
            turns = [(ask(self.model), ask(cached)) for _ in range(self.repeats)]
            loaded = cached.last.exact_tokens
        cold, warm = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
        (_, wanted), (_, got) = turns[-1]
        error = float((got - wanted).norm() / wanted.norm())  # bfloat16 kernels differ by shape; wrong KV gives about 1
        ok = loaded == self.prompt_tokens and error < 0.2 and (not self.real or cold >= 10 * warm)
        figures = {"cold_s": cold, "hit_s": warm, "times_sooner": cold / warm, "loaded": loaded, "logit_error": error}
        return {"ok": ok, "target": "10 times sooner", **figures}

    def blend(self) -> dict[str, Any]:
        """Eight passages in another order than they were seen in. Random weights say nothing of quality."""
        import torch

        from kvloom.engines.transformers import CachedModel

        passages = self.ids[:, : max(self.prompt_tokens // 4, 1024)].chunk(8, 1)
        prompt = torch.cat([self.ids[:, -5:], *reversed(passages), self.ids[:, -12:]], 1)
        cold, wanted = [self._first_logits(self.model, prompt) for _ in range(2)][-1]
        figures = {}
        for ratio in (1, 0.15):
            with CachedModel(
                self.model, memory="2GiB" if self.real else "8MiB", blend=True, blend_ratio=ratio
            ) as cached:
                for passage in passages:
                    cached.warm(passage)
                cached.flush()
                seconds, got = [self._first_logits(cached, prompt, skip_save=True) for _ in range(2)][-1]
                error = float((got - wanted).norm() / wanted.norm())
                figures[ratio] = {
                    "times_sooner": cold / seconds,
                    "logit_error": error,
                    "blended": cached.last.blended_tokens,
                }
        ok = figures[1]["logit_error"] < 0.2 and all(one["blended"] == prompt.shape[1] - 17 for one in figures.values())
        ok = ok and (not self.real or figures[0.15]["times_sooner"] >= 2.5)
        return {"ok": ok, "target": "a full prefill at ratio 1, and 2.5 times sooner at 0.15", "ratios": figures}

    @staticmethod
    def _first_logits(model: Any, ids: Any, **options: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        output = model.generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True, **options)
        logits = output.logits[0].cpu()
        return time.perf_counter() - start, logits

    def decode(self) -> dict[str, Any]:
        from kvloom.bench import transfers

        def work() -> None:
            self.model.generate(self.ids[:, :16], min_new_tokens=32, max_new_tokens=32).cpu()

        pool = transfers.Pool(self.shape, self.pool_tokens, "packed", self.device)
        slower = {mode: transfers.slowdown(pool, mode, work, self.repeats) for mode in transfers.MODES}
        return {"ok": not self.real or slower["engine"] < 0.03, "target": "under 0.03 slower during saves", **slower}


def attempt(check: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    start = time.monotonic()
    try:
        result = check()
    except Exception:  # noqa: BLE001 (it goes into the report, and the other checks still run)
        result = {"ok": False, "error": traceback.format_exc()}
    return result | {"seconds": round(time.monotonic() - start, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    args = parser.parse_args()
    if not args.rehearse and not (find_spec("torch") and __import__("torch").cuda.is_available()):
        print(f"Skipped: {sys.executable} has no torch that sees a CUDA device. `make gpu-rehearsal` needs none.")
        return 0
    paths = [str(ROOT / "src"), str(ROOT / "tests")]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch

    from kvloom.config import ignore_users_settings
    from kvloom.kv import streams

    from stand_in import StandIn

    ignore_users_settings()
    if args.rehearse:
        streams.RUNTIMES["cpu"] = StandIn()
    checks = {"tests": attempt(lambda: run_tests("cpu" if args.rehearse else "cuda:0"))}
    benchmarks = functools.cache(lambda: Benchmarks(real=not args.rehearse))
    for check in (Benchmarks.copies, Benchmarks.first_token, Benchmarks.blend, Benchmarks.decode):
        checks[check.__name__] = attempt(lambda check=check: check(benchmarks()))
    device = "none: a rehearsal" if args.rehearse else torch.cuda.get_device_name()
    report = {"ok": all(check["ok"] for check in checks.values()), "device": device, "torch": torch.__version__}
    args.report.write_text(text := json.dumps(report | checks, indent=2) + "\n")
    print(text, f"The report is in {args.report}.", sep="")
    return not report["ok"]


if __name__ == "__main__":
    sys.exit(main())
