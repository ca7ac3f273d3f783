"""The commands that inspect or manage a daemon, each in a process of its own."""

import dataclasses
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
import typer

from kvloom import Prompt
from kvloom.cli.main import app
from kvloom.client.rpc import Connection
from kvloom.core import protocol

from services import Valkey, free_port
from support import CHUNK, hit, kvloom_command, prompt, records
from tiny_media import tokenizer

PROMPT = prompt(4 * CHUNK, salt="a")


@pytest.fixture
def cache(open_cache, engine, tmp_path, monkeypatch):
    """Give the cache that commands find. It has missed, stored and hit one prompt. Its model's name has markup."""
    cache = open_cache(disk=tmp_path / "disk")
    cache.introduce("[red]model\x1b")
    hit(cache, PROMPT)
    engine.store(cache, PROMPT)
    engine.load(cache, PROMPT)
    cache.flush()
    monkeypatch.setenv("KVLOOM_ADDRESS", cache.address)
    monkeypatch.setenv("COLUMNS", "160")
    return cache


def output_of(*arguments, status=0, **options):
    """Run a command, check its exit status, and return all that it printed on one line."""
    done = kvloom_command(*arguments, **options)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return " ".join((done.stdout + done.stderr).split())


def test_every_command_can_print_json():
    def commands(group):
        for command in getattr(group, "commands", {}).values():
            yield from (command, *commands(command))

    found = list(commands(typer.main.get_command(app)))
    assert len(found) > 15
    for command in found:
        assert any("--json" in parameter.opts for parameter in command.params), command.name


def test_status_shows_hits_and_reasons_with_names_as_plain_text(cache):
    shown = output_of("status")
    assert all(part in shown for part in ("healthy", "[red]model?", "hit in memory 128 50.0%", "never_stored 128"))
    assert json.loads(output_of("status", "--json"))["traffic"]["requests"] == 2
    cache.close()
    assert "no answer from a daemon" in output_of("status", status=1)


def test_the_live_view_shows_rates_and_outlives_the_daemon(cache):
    our_end, terminal = pty.openpty()
    command = [sys.executable, "-m", "kvloom", "status", "--live", "--interval=0.1"]
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}) as view:
        os.close(terminal)
        for wanted in (b"requests/s", b"no answer from a daemon"):
            seen = b""
            while wanted not in seen:
                seen += os.read(our_end, 4096)
            cache.close()
        view.send_signal(signal.SIGINT)
        with pytest.raises(OSError):  # the end of a terminal
            while os.read(our_end, 4096):
                pass
    os.close(our_end)
    assert view.returncode == 0


def test_a_prompt_is_selected_by_a_file_a_pipe_or_a_request(cache, tmp_path):
    ids = tmp_path / "ids.json"
    ids.write_text(json.dumps(PROMPT.tokens, indent=1), "utf-8-sig", newline="\r\n")
    assert "never_stored" in output_of("explain")
    assert "128 hit in memory" in output_of("explain", "--request", "last")
    assert "128 missed, other_salt" in output_of("explain", ids)
    assert "128 of 128 cached tokens are in disk" in output_of("move", ids, "--salt=a", "--to=disk")
    request = json.dumps({"model": "[red]model\x1b", "prompt": PROMPT.tokens, "cache_salt": "a"})
    assert "128 of 128 cached tokens are in memory" in output_of("prefetch", "-", input=request)
    assert "system memory" in output_of("pin", "--request=last", "--name=system")
    assert "system" in output_of("pins")
    assert "4 pinned entries were kept" in output_of("clear", "--salt=a", status=1)
    assert "Unpinned system" in output_of("unpin", "--name=system")
    assert "disk [red]model?" in output_of("list")
    assert "1 GiB" in output_of("quota", "--salt=a", "--disk=1 gib")
    assert "1 GiB" in output_of("quota")
    assert "disk: cleared 4 entries" in output_of("clear", "--all")
    assert "Nothing is cached" in output_of("list")


def test_a_request_file_is_answered_for_the_model_that_it_names(cache):
    def request(model, prompts=PROMPT.tokens):
        return json.dumps({"model": model, "prompt": prompts, "cache_salt": "a"})

    cache.for_model(dataclasses.replace(cache.model, fingerprint="another")).introduce("coder")
    cache.stats()
    assert "128 hit in memory" in output_of("explain", "-", input=request("[red]model\x1b", [PROMPT.tokens]))
    assert "128 missed, other_weights" in output_of("explain", "-", input=request("coder"))
    assert "'an-adapter'" in output_of("clear", "-", input=request("an-adapter"), status=2)
    assert "has 2 prompts" in output_of("explain", "-", input=request("coder", [[1], [2]]), status=2)


def test_a_prompts_file_that_names_no_prompt_clears_nothing(cache, tmp_path):
    assert "cannot read a prompt" in output_of("clear", "", "--salt=a", status=2)
    assert "no tokens" in output_of("clear", "-", "--salt=a", input='{"tokens": null}', status=2)
    assert "'tier' is no part" in output_of("clear", "-", input='{"tokens": [1], "tier": "disk"}', status=2)
    assert len(records(tmp_path)) == 4


def test_text_is_read_with_a_tokenizer(cache, engine, tmp_path):
    word_tokenizer = tokenizer([])
    word_tokenizer.save_pretrained(tmp_path)
    text = "w5 w6 " * CHUNK
    file = tmp_path / "prompt.txt"
    file.write_text(text)
    engine.store(cache, Prompt(word_tokenizer.encode(text)))
    assert "give --tokenizer" in output_of("explain", file, status=2)
    assert "64 hit in memory" in output_of("explain", file, "--tokenizer", tmp_path)


def findings(*flags, status=0):
    """Run the doctor, and return its findings by check."""
    done = kvloom_command("doctor", "--json", *flags)
    assert done.returncode == status
    assert "hunter2" not in done.stderr
    return {finding["check"]: finding for finding in json.loads(done.stdout)["findings"]}


def test_the_doctor_makes_a_round_trip_on_each_tier_and_leaves_nothing(cache, tmp_path):
    found = findings()
    assert cache.address in found["daemon"]["found"]
    assert all("round trip" in found[tier]["found"] for tier in ("arena", "disk"))
    assert cache.stats()["entries"] == len(records(tmp_path)) == 4


def test_status_and_the_doctor_keep_kvlooms_hits_apart_from_the_engines(cache):
    for _ in range(19):
        cache.note_request(PROMPT, {}, skip=len(PROMPT))
    pool = Connection(cache.address, 5)
    pool.call(protocol.PoolUpdate(pool.next_id(), "model", 55 << 30, False, True, [], []), protocol.PoolStatus)
    cache.flush()

    hits = "kvloom supplied 4.8% of the prompt tokens, and the engine's own cache 90.5%"
    sizes = "kvloom has 8 MiB of RAM and 32 GiB of disk, and the engine's own pool 55 GiB"
    found = findings()
    assert (found["hits"]["found"], found["sizes"]["found"], found["sizes"]["level"]) == (hits, sizes, "ok")
    assert all(part in output_of("status") for part in (hits, sizes, "twice 64.02 GiB 4.8%"))

    # A producer's KV is for other engines, so RAM keeps what its pool has too.
    pool.call(protocol.PoolUpdate(pool.next_id(), "model", 55 << 30, True, False, [], []), protocol.PoolStatus)
    assert findings()["sizes"]["level"] == "warning"


def test_the_doctor_finds_no_fault_in_a_quota_that_bars_unsalted_prompts(cache):
    output_of("quota", "--tenant=unsalted", "--memory=0", "--disk=0")
    found = findings()
    assert found["arena"]["level"] == found["disk"]["level"] == "ok"


def test_the_doctor_tries_a_running_nodes_settings_beside_it(start_daemon, cleanup, tmp_path):
    settings = {"fleet": Valkey(cleanup, tmp_path).fresh_url(), "fleet_listen": f"127.0.0.1:{free_port()}"}
    file = tmp_path / "node.json"
    file.write_text(json.dumps(settings | {"memory": "8MiB"}))
    start_daemon("--config", file)
    assert findings("--config", file)["peer"]["level"] == "ok"


def test_the_doctor_tries_settings_without_evicting_and_says_what_to_fix(cache, tmp_path):
    remotes = "--remote", f"file://{tmp_path}/shared", "--remote", f"redis://:hunter2@127.0.0.1:{free_port()}"
    found = findings("--disk", tmp_path / "disk", "--disk-size=16KiB", "--memory=9000TiB", *remotes, status=1)
    assert [found[name]["level"] for name in ("disk", "remote", "remote2", "memory")] == ["ok", "ok", "error", "error"]
    assert "credentials" in found["remote2"]["fix"]
    assert "hunter2" not in str(found)
    assert len(records(tmp_path)) == 4
    assert findings("--disk", tmp_path, "--disk-size=9000TiB")["disk space"]["level"] == "warning"
    assert "To fix: change that setting" in output_of("doctor", "--memory=4G", status=1)
