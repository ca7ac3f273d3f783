"""Try the connector on model set-ups: `cd tests && ../.venv-dry-gpu/bin/python -m dry_gpu [CASE ...]`.

Each case starts two engines, one without the connector and one with it, and sends each a prompt twice. The status is
0 only if kvloom loads the right bytes, and no less than vLLM's own hit less a chunk or a block.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from dry_gpu import fake_device
from dry_gpu.models import CASES
from dry_gpu.processes import ChildError, in_a_fork
from dry_gpu.repeat import MAX_MODEL_LEN, PROMPT_TOKENS, Repeat, least_hit, send_twice


@dataclass
class Verdict:
    passed: bool
    outcome: str  # kvloom's hit, or what went wrong
    own: Repeat | None = None  # without the connector


def run_engine(case, folder, connected, arguments):
    from dry_gpu.engine import DryEngine  # it imports vLLM, so the GPU must have been faked

    settings = {"listen": str(folder / "socket"), "memory": "1GiB"} if connected else None
    flags = {"max_model_len": MAX_MODEL_LEN} | case.flags
    flags |= {"tensor_parallel_size": arguments.tp, "decode_context_parallel_size": arguments.dcp}
    engine = DryEngine(folder / "model", case.config, settings, **flags)
    if arguments.verbose and not connected:
        for group in engine.core.scheduler.kv_cache_config.kv_cache_groups:
            print(group.layer_names, group.manager_config, *set(group.kv_cache_specs.values()), sep="\n    ")
    result = send_twice(engine, forget=connected, num_tokens=arguments.tokens)
    engine.close()
    return result


def run_engine_in_a_fork(case, connected, arguments):
    with tempfile.TemporaryDirectory() as folder:
        return in_a_fork(run_engine, case, Path(folder), connected, arguments, timeout=180, quiet=not arguments.verbose)


def judge(case, gpu, arguments):
    if gpu in case.unsupported:
        return Verdict(True, f"skipped, as {case.unsupported[gpu]}")
    try:
        own = run_engine_in_a_fork(case, False, arguments)
    except ChildError as error:
        return Verdict(False, f"fails without the connector: {error}")
    if own.wrong_layers:
        return Verdict(False, f"wrong bytes without the connector in {sorted(own.wrong_layers)}", own)
    if arguments.no_connector:
        return Verdict(own.hit == own.own_hit > 0, "not tried", own)
    try:
        got = run_engine_in_a_fork(case, True, arguments)
    except ChildError as error:
        return Verdict(False, str(error), own)
    if got.wrong_layers:
        return Verdict(False, f"{got.hit:,} with WRONG bytes in {sorted(got.wrong_layers)}", own)
    outcome = f"{got.hit:,} ({got.reason.partition(':')[0]})" if got.reason else f"{got.hit:,}"
    return Verdict(got.hit >= least_hit(own.hit, own.block_size), outcome, own)


def judge_cases(gpu, arguments):
    """Fake a GPU in this process, and return each case's verdict on it."""
    fake_device.install(gpu)
    verdicts = {}
    for name in arguments.cases:
        verdicts[name] = judge(CASES[name], gpu, arguments)
        print(format_line(name, verdicts[name]), file=sys.stderr if arguments.table else sys.stdout, flush=True)
    return verdicts


def format_line(name, verdict):
    start = f"{'ok  ' if verdict.passed else 'FAIL'} {name:17}"
    own = verdict.own
    if own is None:
        return f"{start} {verdict.outcome}"
    right = ", right bytes" if verdict.passed else ""
    return (
        f"{start} own {own.hit:,}, kvloom {verdict.outcome}{right} [{'+'.join(own.backends)}, block {own.block_size}]"
    )


def format_table(verdicts_by_gpu, names):
    """Return a Markdown table with a row for each case."""
    tests = in_a_fork(list_tests, timeout=None)
    rows = [["Family", "Set-up", "Kinds of KV", "Backends", "vLLM's hit", "kvloom's hit", "Verified by"], ["---"] * 7]
    for name in names:
        verdicts = {gpu.upper(): by_name[name] for gpu, by_name in verdicts_by_gpu.items()}
        owns = {gpu: verdict.own for gpu, verdict in verdicts.items() if verdict.own}
        kinds = merge({gpu: ", ".join(own.kinds) for gpu, own in owns.items()})
        backends = merge({gpu: ", ".join(f"`{backend}`" for backend in own.backends) for gpu, own in owns.items()})
        own_hit = merge({gpu: f"{own.hit:,}" for gpu, own in owns.items()})
        hit = merge({gpu: one.outcome if one.passed else f"**Fails:** {one.outcome}" for gpu, one in verdicts.items()})
        case = CASES[name]
        rows.append([case.family, case.setup, kinds, backends, own_hit, " ".join(hit.split()), tests[name]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def list_tests():
    """Return, for each case, the kinds of test that run it."""
    fake_device.install("h100")
    from dry_gpu import test_parallel, test_serving

    tested = {"Repeat": CASES, "serving": test_serving.KINDS, "ranks": test_parallel.SETUPS}
    setups = {kind: {(case.family, case.setup) for case in cases.values()} for kind, cases in tested.items()}
    return {
        name: ", ".join(kind for kind in tested if (case.family, case.setup) in setups[kind])
        for name, case in CASES.items()
    }


def merge(cells_by_gpu):
    """Return one cell for all GPUs. It names them if they differ."""
    cells = set(cells_by_gpu.values())
    if len(cells) == 1:
        return cells.pop()
    return "<br>".join(f"{gpu}: {cell}" for gpu, cell in cells_by_gpu.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=" ".join(CASES))
    parser.add_argument("--gpu", choices=fake_device.GPUS, default="h100")
    parser.add_argument("--tokens", type=int, default=PROMPT_TOKENS, help="the prompt's length")
    parser.add_argument("--tp", type=int, default=1, help="the tensor parallel size")
    parser.add_argument("--dcp", type=int, default=1, help="the decode context parallel size")
    parser.add_argument("--no-connector", action="store_true", help="only check vLLM's own prefix cache")
    parser.add_argument("--verbose", action="store_true", help="show vLLM's log, tracebacks and the KV cache groups")
    parser.add_argument("--table", action="store_true", help="run on every GPU, and print a Markdown table")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    gpus = list(fake_device.GPUS) if arguments.table else [arguments.gpu]
    verdicts_by_gpu = {gpu: in_a_fork(judge_cases, gpu, arguments, timeout=None) for gpu in gpus}
    if arguments.table:
        print(format_table(verdicts_by_gpu, arguments.cases))
    passed = all(verdict.passed for verdicts in verdicts_by_gpu.values() for verdict in verdicts.values())
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
