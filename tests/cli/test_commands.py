"""`kvloom config`, `kvloom demo` and `kvloom bench`, and what any command does with bad input."""

import json

import pytest

from kvloom.cli.demo import read_text

import services
from support import kvloom_command
from tiny import ids, tiny
from tiny_media import tokenizer


def test_config_prints_the_effective_settings_with_sizes_in_bytes(tmp_path, monkeypatch):
    file = tmp_path / "cache.yaml"
    file.write_text("memory: 1GiB\ndisk_size: 2GiB\ntimeout: 1\n")
    monkeypatch.setenv("KVLOOM_DISK_SIZE", "3GiB")
    settings = json.loads(kvloom_command("config", file, "--timeout", "250ms", "--tail", "--json").stdout)
    assert settings == settings | {"memory": 1 << 30, "disk_size": 3 << 30, "timeout": 0.25, "tail": True}


def test_what_config_prints_reads_back_the_same(tmp_path):
    flags = ["--memory", "1GiB", "--disk", tmp_path / "a: #b", "--http", "off"]
    printed = kvloom_command("config", *flags).stdout
    file = tmp_path / "cache.yaml"
    file.write_text(printed)
    assert "1 GiB" in printed
    assert kvloom_command("config", file).stdout == printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["config", "missing.yaml"], "missing.yaml: No such file"),
        (["server", "--memory", "lots"], "bad value 'lots' for 'memory'"),
        (["server", "--dsik", "x"], "--disk"),
        (["demo", "missing.txt"], "missing.txt: No such file"),
        (["bench", "--url", "localhost"], "must start with http://"),
        (["bench", "blend", "missing.json"], "missing.json as SQuAD's JSON: No such file"),
        (["bench", "blend", "x.json", "--setting", "question:2"], "from 0 to 1"),
        (["coordinator"], "the directory's URL in 'fleet'"),
        (["bench", "--layout", "paked"], "did you mean 'packed'"),
    ],
)
def test_bad_input_ends_a_command_with_its_cause_and_no_traceback(arguments, cause):
    done = kvloom_command(*arguments)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_bench_reports_every_figure_beside_its_limit(tmp_path):
    results = json.loads(kvloom_command("bench", "--tokens", 256, "--repeats", 1, "--dir", tmp_path, "--json").stdout)
    for name in ("ram_to_pages", "pages_to_ram", "disk_to_pages", "pages_to_disk"):
        assert results[name]["of_limit"] == pytest.approx(results[name]["gb_per_s"] / results[name]["limit_gb_per_s"])
    assert results["lookup"]["ms"] > 0
    assert results["keys_32k"]["ms"] > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    file = tmp_path / "text"
    file.write_bytes("\r\nCafé \r\n\r\nau lait\r\n".encode(encoding))
    assert read_text(file) == "Café\n\nau lait"


@pytest.mark.parametrize(("content", "cause"), [(b" \n", "no plain text"), (b"%PDF\xe2\xe3", "save it as UTF-8")])
def test_a_file_without_text_is_refused(tmp_path, content, cause):
    file = tmp_path / "text"
    file.write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_text(file)


@pytest.fixture
def squad_file(tmp_path):
    """Give a file of questions in SQuAD's format. Its folder also has a tiny chat model, and a file "text"."""
    word_tokenizer = tokenizer([])
    word_tokenizer.chat_template = "w3 w4 {{ messages[0].content }} w5"
    tiny(head_dim=64, max_position_embeddings=2048).save_pretrained(tmp_path)
    word_tokenizer.save_pretrained(tmp_path)
    texts = [" ".join(f"w{token}" for token in ids(100, seed)[0].tolist()) for seed in range(9)]
    paragraphs = [{"context": text, "qas": [{"question": "w9", "answers": [{"text": "w8"}]}]} for text in texts]
    squad_file = tmp_path / "qa.json"
    squad_file.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}), "utf-8-sig")
    (tmp_path / "text").write_text(" ".join(texts))
    return squad_file


def test_the_blend_demo_reuses_most_of_a_shuffled_text(tmp_path, squad_file):
    done = kvloom_command("demo", tmp_path / "text", "--blend", "--model", tmp_path, "--question=w9", "--json")
    cold, blended = json.loads(done.stdout)
    assert cold["blended_tokens"] == 0
    assert blended["blended_tokens"] > 0.9 * blended["prompt_tokens"]


def test_bench_codecs_finds_no_error_without_loss_and_more_with_fewer_bits(tmp_path, squad_file):
    rows = json.loads(
        kvloom_command("bench", "codecs", squad_file, "--model", tmp_path, "--prompts=1", "--json").stdout
    )
    assert rows["lossless"]["kl"] == 0 < rows["int8"]["kl"] < rows["int4"]["kl"]
    assert rows["none"]["smaller"] == 1 < rows["int8"]["smaller"] < rows["int4"]["smaller"]


def test_bench_blend_compares_each_setting_with_a_full_prefill_and_draws_them(tmp_path, squad_file):
    flags = ["--prompts=2", "--passages=3", "--setting=first:0", "--setting=question:1", "--plot", tmp_path / "a.png"]
    done = kvloom_command("bench", "blend", squad_file, "--model", tmp_path, *flags, "--json")
    cold, rotated, whole = json.loads(done.stdout)["results"]
    assert cold["kl"]["value"] == 0
    assert whole["kl"]["value"] < 1e-8 < 1e-3 < rotated["kl"]["value"]
    assert whole["blended"]["value"] > 0.8
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_bench_matcher_finds_all_of_its_query():
    assert json.loads(kvloom_command("bench", "matcher", "--chunks", 256, "--json").stdout)["recall"] == 1


def test_the_fleets_benchmarks_check_what_they_move_and_report_it(tmp_path, monkeypatch):
    services.find_program("valkey-server", "redis-server")
    monkeypatch.setenv("PATH", services.PATH)
    results = json.loads(kvloom_command("bench", "fleet", "--tokens=256", "--repeats=1", "--json").stdout)
    assert set(results) == {"pages_to_redis", "redis_to_pages", "peer_to_pages"}
    results = json.loads(kvloom_command("bench", "directory", "--nodes=3", "--entries=1000", "--json").stdout)
    assert results["entries"] == 3000
    assert 30 < results["bytes_an_entry"] < 1000


def test_bench_clients_checks_each_clients_loads_and_reports_them_beside_memcpy():
    flags = "--clients=2", "--tokens=256", "--held=2", "--repeats=2", "--json"
    results = json.loads(kvloom_command("bench", "clients", *flags).stdout)
    assert results["load_of_limit"] == pytest.approx(results["load_gb_per_s"] / results["load_limit_gb_per_s"])
    assert 0 < results["lookup_ms"] <= results["lookup_p99_ms"]


def test_bench_transfers_compares_the_two_transfer_modes():
    results = json.loads(kvloom_command("bench", "--transfers", "--tokens=256", "--repeats=1", "--json").stdout)
    assert list(results) == ["engine", "server"]
    assert list(results["server"]) == ["store", "load", "store_one_chunk_ms", "interpreter_slowdown"]


def test_bench_eviction_times_each_policy_at_two_sizes():
    results = json.loads(kvloom_command("bench", "eviction", "--entries=10000", "--json").stdout)
    assert list(results) == [f"{name}, {size} entries" for name in ("adaptive", "lru") for size in ("100", "10,000")]
