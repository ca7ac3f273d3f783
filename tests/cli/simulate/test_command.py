"""`kvloom simulate`, on traces that are small enough to work out by hand."""

import json
import sys

import pytest

from kvloom.cli.main import main
from kvloom.cli.simulate import formats, json_lines, sweep

A, B, C = (list(range(start, start + 512)) for start in (1000, 2000, 3000))
MOONCAKE = [
    {"timestamp": index, "input_length": 1100, "output_length": 9, "hash_ids": ids}
    for index, ids in enumerate([[1, 2, 3], [1, 4, 5], [1, 2, 6]])
]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def simulate(tmp_path, capsys, monkeypatch):
    """Give a function that runs the command on a path or on a file's content, and returns its report or its error."""

    def simulate(trace, *flags):
        path = tmp_path / "trace.jsonl"
        if isinstance(trace, str | bytes):
            path.write_bytes(trace.encode() if isinstance(trace, str) else trace)
        else:
            path = trace
        monkeypatch.setattr(sys, "argv", ["kvloom", "simulate", str(path), "--json", *map(str, flags)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        return output.out + output.err if exit_info.value.code else json.loads(output.out)

    return simulate


@pytest.fixture
def ragpulse(tmp_path):
    """Two requests with one system prompt, and two passages in either order. Its lines are not in order of time."""
    folder = tmp_path / "ragpulse"
    folder.mkdir()
    ids = [{"sys_prompt": [1], "passages_ids": order, "user_input": [n]} for n, order in enumerate([[1, 2], [2, 1]])]
    files = {
        "0_trace": [{"timestamp": "10", "hash_ids": ids[1]}, {"timestamp": "9", "hash_ids": ids[0]}],
        "1_sys_prompt": [{"sys_prompt_id": 1, "token_length": 100}],
        "2_passages": [{"passage_id": 1, "token_length": 300}, {"passage_id": 2, "token_length": 80}],
        "4_user_input": [{"user_input_id": 0, "token_length": 10}, {"user_input_id": 1, "token_length": 30}],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text(jsonl(rows))
    return folder


@pytest.mark.parametrize(("capacity", "blocks"), [(0, 0), (512, 2), (1024, 2), (1536, 3)])
def test_mooncakes_hits_are_whole_blocks_over_all_input_tokens(simulate, capacity, blocks):
    report = simulate(jsonl(MOONCAKE), "--capacity-tokens", capacity, "--policy", "LRU")
    assert (report["hit_rate"], report["blend_hit_rate"]) == (blocks * 512 / 3300, None)
    assert report["hit_rate"] <= report["optimum_hit_rate"] <= 3 * 512 / 3300


def test_ragpulses_passages_hit_at_any_position_only_with_blend(simulate, ragpulse):
    report = simulate(ragpulse, "--capacity-tokens", 10**6)
    assert (report["hit_rate"], report["blend_hit_rate"]) == (100 / 1000, 480 / 1000)
    assert [request.num_tokens for request in formats.read_trace(ragpulse).requests] == [490, 510]


@pytest.mark.parametrize("row", [list, lambda ids: {"tokens": ids}, lambda ids: {"body": {"prompt": ids}}])
def test_token_ids_go_through_the_real_matcher(simulate, row):
    report = simulate(jsonl(map(row, [A + B, A + C, [7, *B]])), "--capacity-tokens", 10**6)
    assert (report["hit_rate"], report["blend_hit_rate"]) == (512 / 2561, 1024 / 2561)


def test_another_salt_hits_nothing(simulate):
    def rates(salt):
        trace = jsonl([{"tokens": A, "cache_salt": "a"}, {"tokens": A, "cache_salt": salt}])
        report = simulate(trace, "--capacity-tokens", 10**6)
        return report["hit_rate"], report["blend_hit_rate"]

    assert rates("a") == (0.5, 0.5)
    assert rates("b") == (0, 0)


def loop_of(num_prompts):
    """Return a trace of four rounds over so many prompts, each of one block."""
    return jsonl({"input_length": 512, "hash_ids": [n % num_prompts]} for n in range(4 * num_prompts))


@pytest.mark.parametrize(
    ("sizes", "engine", "added", "from_disk"),
    [
        (["--memory=5120tokens"], 0, 0.75, 0),
        (["--memory=5120tokens", "--engine-pool=5,120 tokens"], 0.75, 0, 0),
        (["--memory=2.5MiB", "--engine-pool=3MiB"], 0, 0.75, 0),
        (["--memory=2MiB", "--engine-pool=3MiB"], 0, 0.375, 0),  # a hit takes room in both while it is loaded
        (["--memory=1.5MiB", "--engine-pool=3MiB"], 0, 0, 0),
        (["--memory=1MiB", "--engine-pool=3MiB", "--disk-size=1.7MiB"], 0, 0.75, 0.75),
        (["--memory=1MiB", "--engine-pool=3MiB", "--disk-size=1MiB"], 0, 0, 0),  # a full disk keeps some room free
        (["--memory=512tokens", "--disk-size=5119tokens"], 0, 0, 0),  # so little RAM has only copies
        (["--memory=512tokens", "--disk-size=5120tokens"], 0, 0.75, 0.75),
    ],
)
def test_the_pool_ram_and_disk_add_up_and_the_engines_hits_are_not_kvlooms(simulate, sizes, engine, added, from_disk):
    report = simulate(loop_of(10), "--policy=lru", "--bytes-per-token=1024", *sizes)
    assert (report["engine_hit_rate"], report["hit_rate"], report["disk_hit_rate"]) == (engine, added, from_disk)
    assert added <= report["optimum_hit_rate"] <= 0.75 - engine


@pytest.mark.parametrize(
    ("pool", "memory", "engine", "added"), [(3072, 2048, 0, 0), (3072, 5120, 0, 0.75), (5120, 5120, 0.75, 0)]
)
def test_a_pool_that_kvloom_copies_does_not_add_to_its_size(simulate, pool, memory, engine, added):
    sizes = f"--engine-pool={pool}tokens", f"--memory={memory}tokens"
    report = simulate(loop_of(10), "--policy=lru", "--copies-pool", *sizes)
    assert (report["engine_hit_rate"], report["hit_rate"]) == (engine, added)


@pytest.mark.parametrize(("pool", "field"), [("0", "hit_rate"), ("9000tokens", "engine_hit_rate")])
@pytest.mark.parametrize(("output", "num_hits"), [(B, 1024), (C, 512), (None, 512)])
def test_the_next_turn_hits_an_output_that_it_repeats(simulate, pool, field, output, num_hits):
    trace = jsonl([{"input": A, "output": output}, {"input": A + B + [7] * 100}])
    report = simulate(trace, "--memory=9000tokens", "--engine-pool", pool)
    assert (report["tokens"], report[field]) == (1636, num_hits / 1636)
    assert report["optimum_hit_rate"] == report["blend_hit_rate"] == report["hit_rate"]


def test_an_output_takes_room_although_nothing_repeats_it(simulate):
    def hit_rate(output):
        trace = jsonl([{"input": A}, {"input": B, "output": output}, {"input": A}])
        return simulate(trace, "--memory=1024tokens", "--policy=lru")["hit_rate"]

    assert (hit_rate([]), hit_rate(C)) == (1 / 3, 0)


def test_blending_gets_no_credit_for_the_engines_hits(simulate):
    trace = jsonl([A + B, A + C, [7, *B]])
    report = simulate(trace, "--capacity-tokens", 10**6, "--engine-pool=1024tokens")
    assert (report["engine_hit_rate"], report["hit_rate"], report["blend_hit_rate"]) == (512 / 2561, 0, 512 / 2561)


def test_a_sweep_recommends_only_what_the_pool_lacks(simulate):
    def recommended(*flags):
        return simulate(loop_of(10), "--policy=lru", *flags)["recommended"]["capacity_tokens"]

    assert (recommended(), recommended("--engine-pool=4096tokens")) == (8192, 2048)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--engine-pool=450000"], "needs a unit; write 450000tokens"),
        (["--engine-pool=55GiB"], "--engine-pool in bytes needs --model or --bytes-per-token"),
        (["--disk-size=1,5 tokens"], "for --disk-size"),
        (["--copies-pool"], "give it with --engine-pool"),
        (["--memory=16G"], "ambiguous"),
        (["--memory=1GiB", "--capacity-tokens=1"], "not both"),
    ],
)
def test_a_bad_size_is_refused_with_its_cause(simulate, flags, cause):
    assert cause in " ".join(simulate(loop_of(2), *flags).split())


@pytest.mark.hub
def test_openai_requests_are_tokenised_with_the_chat_template_and_sized_by_the_model(simulate):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    system = {"role": "system", "content": "The loom weaves. " * 60}
    trace = jsonl({"messages": [system, {"role": "user", "content": question}]} for question in ("Why?", "How so?"))
    report = simulate(trace, "--capacity-tokens", 4096, "--tokenizer", name, "--model", name)
    assert round(report["hit_rate"] * report["tokens"]) == 256
    assert report["bytes_per_token"] == 30 * 3 * 64 * 2 * 2
    assert "line 1: a request with text needs a tokenizer" in simulate(trace)


def test_a_sweep_recommends_the_smallest_size_that_is_nearly_as_good_as_any_and_draws_it(simulate, tmp_path):
    rows = [{"input_length": 512, "hash_ids": [n % 4 if n % 2 == 0 else 100 + n]} for n in range(200)]
    report = simulate(jsonl(rows), "--bytes-per-token", 2**20, "--policy", "lru", "--plot", tmp_path / "plot.png")
    assert (report["recommended"]["capacity_bytes"], report["rule"]) == (2 << 30, sweep.RECOMMENDATION_RULE)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n \n" + text.replace("\n", "\n\n"),
        lambda text: text.replace("1100", '"1100"').replace("[1,", '["1",'),
        lambda text: text.replace("1100", "1100.0"),
        str.upper,
        str.rstrip,
        lambda text: text.replace("\n", "\n\ufeff"),  # as in files that were concatenated
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(simulate, save):
    flags = "--capacity-tokens", 1536
    assert simulate(save(jsonl(MOONCAKE)), *flags) == simulate(jsonl(MOONCAKE), *flags)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"input_length": 1100, "hash_ids": [1, 2', "not one JSON value"),
        ('{"hash_ids": [1]}', "'input_length' is missing"),
        ('{"input_length": "1,100", "hash_ids": [1, 2, 3]}', "input_length"),
        ('{"input_length": 1100, "hash_ids": [1]}', "--chunk-size"),
        ('{"input_length": 512, "Input_Length": 9, "hash_ids": [1]}', "twice"),
        ('{"input_length": -1, "hash_ids": []}', "input_length"),
        ('{"input_length": 512, "hash_ids": [true]}', "hash_ids"),
        ('{"input_length": 512, "hash_ids": [1], "timestamp": "nan"}', "timestamp"),
        ("[1, 2, 3]", "the lines before it are in 'mooncake'"),
        ("[" * 100 + "]" * 100, f"more than {json_lines.MAX_DEPTH} deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number(simulate, line, cause):
    error = " ".join(simulate(f"{jsonl(MOONCAKE)}\n{line}\n").split())
    assert "line 5:" in error
    assert cause in error


def test_a_line_that_is_not_utf_8_is_named_by_its_number(simulate):
    error = " ".join(simulate(jsonl(MOONCAKE).encode() + '{"prompt": "café"}'.encode("latin-1")).split())
    assert "line 4: it is not UTF-8 text" in error
