"""The trace that a daemon records: what `kvloom simulate` makes of it, what it gives away, and its bounds."""

import json
import shutil
import threading

import pytest

from kvloom.cli.simulate import formats
from kvloom.cli.simulate.replay import prefix_hit_rate
from kvloom.core.protocol import RequestReport
from kvloom.daemon import trace_recorder
from kvloom.daemon.trace_recorder import TraceRecorder

from support import CHUNK, ENTRY, hit, kvloom_command, prompt, wait_until

REPORT = RequestReport(0, "", tokens=100, keys=[bytes([n]) * 32 for n in range(100)])


def lines_in(directory):
    return [json.loads(line) for file in sorted(directory.glob("*.jsonl")) for line in file.read_text().splitlines()]


def record(recorder, count=1):
    for _ in range(count):
        recorder.record(REPORT, entry_bytes=1024, engine_pool_bytes=1 << 20)


def test_simulate_finds_the_hits_that_the_daemon_had(open_cache, engine, tmp_path):
    cache = open_cache(memory=8 * ENTRY, eviction="lru", trace=tmp_path)
    for seed, num_chunks in [(0, 2), (1, 3), (0, 4), (2, 4), (1, 4), (2, 5), (0, 5)]:
        request = prompt(num_chunks * CHUNK + 5, seed)
        hit(cache, request)
        engine.store(cache, request)
    cache.notes.report_bypass(100, None)
    traffic = cache.stats()["traffic"]
    cache.close()

    done = kvloom_command("simulate", tmp_path, "--policy=lru", f"--memory={8 * ENTRY}B", "--json")
    report = json.loads(done.stdout)
    real_rate = traffic["exact_tokens"]["memory"] / traffic["prompt_tokens"]
    assert (report["requests"], report["bytes_per_token"], report["hit_rate"]) == (8, ENTRY // CHUNK, real_rate)
    assert prefix_hit_rate(formats.read_trace(tmp_path), 100 * CHUNK, "lru") > real_rate > 0


@pytest.mark.parametrize(("saves_answers", "num_hit_chunks"), [(True, 8), (False, 4)])
def test_simulate_finds_the_hits_on_answers(open_cache, engine, tmp_path, saves_answers, num_hit_chunks):
    cache = open_cache(trace=tmp_path)
    chat = prompt(8 * CHUNK)
    for num_chunks in (1, 3, 6):
        hit(cache, chat.head(num_chunks * CHUNK))
        answer_chunks = 2 if saves_answers else 0
        engine.store(cache, chat.head((num_chunks + answer_chunks) * CHUNK))
    assert cache.stats()["traffic"]["exact_tokens"]["memory"] == num_hit_chunks * CHUNK
    cache.close()
    assert prefix_hit_rate(formats.read_trace(tmp_path), 100 * CHUNK, "lru") == num_hit_chunks / 10


def test_a_right_guess_of_the_prompt_and_the_salt_matches_nothing_in_a_trace(open_cache, tmp_path):
    secret = prompt(4 * CHUNK, salt="tenant A")

    def trace_of(name, *prompts):
        cache = open_cache(trace=tmp_path / name)
        for each in prompts:
            cache.note_request(each, {}, name="request-1")
        cache.close()
        return lines_in(tmp_path / name)

    first, again, other_salt = trace_of("real", secret, secret, prompt(4 * CHUNK, salt="tenant B"))
    (guess,) = trace_of("guess", secret)
    assert first["hash_ids"] == again["hash_ids"]
    assert len({*first["hash_ids"], *guess["hash_ids"], *other_salt["hash_ids"]}) == 12
    sizes = {"input_length", "hit_length", "block_size", "bytes_per_token", "engine_pool_bytes", "copied_pool_bytes"}
    assert first.keys() == {"kvloom_trace", "timestamp", "hash_ids", *sizes}
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("*/*")} == {0o600}


def test_the_directory_keeps_the_latest_requests_within_its_bound_across_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_recorder, "MAX_FILE_BYTES", 5000)
    monkeypatch.setattr(trace_recorder, "MAX_DIRECTORY_BYTES", 20_000)
    (tmp_path / "notes.txt").write_text("x" * 30_000)
    for _ in range(3):
        recorder = TraceRecorder(str(tmp_path))
        record(recorder, 40)
        recorder.close()
        assert recorder.stats() == {"requests": 40, "left_out": 0, "error": None}
        assert 10_000 < sum(file.stat().st_size for file in tmp_path.glob("*.jsonl")) <= 20_000
    assert (tmp_path / "notes.txt").exists()

    trace = formats.read_trace(tmp_path)
    assert (trace.bytes_per_token, trace.engine_pool_tokens) == (1024, 1024)
    assert trace.working_set_tokens == 100  # the ids carry over from file to file, and are all of the last run


def test_a_stuck_disk_keeps_nobody_waiting_and_the_queue_is_bounded(tmp_path, monkeypatch):
    is_freed = threading.Event()
    append = TraceRecorder._append
    monkeypatch.setattr(TraceRecorder, "_append", lambda *arguments: is_freed.wait(30) and append(*arguments))
    recorder = TraceRecorder(str(tmp_path))
    record(recorder, 1000)
    assert not lines_in(tmp_path)
    is_freed.set()
    recorder.close()
    stats = recorder.stats()
    assert 0 < len(lines_in(tmp_path)) == stats["requests"] == 1000 - stats["left_out"]
    assert stats["requests"] * len(REPORT.keys) <= trace_recorder.MAX_QUEUED_KEYS


def test_a_failing_trace_is_reported_and_does_not_harm_the_cache(open_cache, engine, tmp_path):
    directory = tmp_path / "trace"
    cache = open_cache(trace=directory)
    shutil.rmtree(directory)
    engine.store(cache, prompt(CHUNK))
    assert hit(cache, prompt(CHUNK)) == CHUNK
    wait_until(lambda: cache.stats()["traffic"]["trace"]["left_out"] == 1)
    assert cache.stats()["healthy"]
    assert "No such file" in cache.stats()["traffic"]["trace"]["error"]

    directory.mkdir()
    hit(cache, prompt(CHUNK))
    wait_until(lambda: cache.stats()["traffic"]["trace"] == {"requests": 1, "left_out": 1, "error": None})
    assert len(lines_in(directory)) == 1


def test_a_trace_that_is_no_directory_is_refused_at_the_start(open_cache, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="for 'trace': File exists"):
        open_cache(trace=tmp_path / "file")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kvloom_trace": 2}, "version 2 of the format"),
        ({"block_size": 0}, "block_size"),
        ({"input_length": 511}, "exceed an input_length of 511"),
        ({"bytes_per_token": -1}, "bytes_per_token"),
    ],
)
def test_a_bad_line_is_refused_with_its_cause(tmp_path, change, cause):
    line = {"kvloom_trace": 1, "input_length": 512, "block_size": 256, "hash_ids": [1, 2]}
    (tmp_path / "trace.jsonl").write_text(f"{json.dumps(line)}\n{json.dumps(line | change)}\n")
    with pytest.raises(ValueError, match=f"line 2: .*{cause}"):
        formats.read_trace(tmp_path)
