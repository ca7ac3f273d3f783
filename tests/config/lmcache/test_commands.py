"""LMCache's flags, and `kvloom config` on its files."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import kvloom
from kvloom.cli.main import app
from kvloom.config import load_settings
from kvloom.config.lmcache.rules import Support
from kvloom.config.lmcache.sources import as_flag
from kvloom.config.lmcache.tables import BOOLEAN_FLAGS, COORDINATOR_FLAGS, SERVER_FLAGS
from kvloom.daemon.server import is_listening

import services
from support import MODEL, kvloom_command, prompt, wait_until


def run_cli(*arguments):
    """Run a command in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def flags_that_get_a_note(table):
    """Return an argument for every flag of the table that only gets a note."""
    names = [name for name, rule in table.items() if rule.support in (Support.NOT_NEEDED, Support.UNSUPPORTED)]
    return [as_flag(name) if name in BOOLEAN_FLAGS else f"{as_flag(name)}=1" for name in names]


@pytest.fixture
def start(cleanup):
    """Give a function that starts a command, and returns its log up to the line that says that it serves."""

    def start(*arguments):
        command = [sys.executable, "-m", "kvloom", *map(str, arguments), "--json"]
        process = cleanup.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
        cleanup.callback(process.terminate)
        log = []
        while not (log and log[-1]["message"].startswith("serving")):
            log.append(json.loads(process.stderr.readline()))
        return log

    return start


def test_a_server_started_with_lmcaches_flags_serves_the_engines_that_name_its_port(start, cleanup, engine, tmp_path):
    port = services.free_port()
    http = services.free_port()
    noted_flags = flags_that_get_a_note(SERVER_FLAGS)
    flags = [f"--port={port}", f"--http-port={http}", "--l1-size-gb=0.01", "--eviction-policy=LRU", "--chunk-size=64"]
    flags += ["--l2-adapter", json.dumps({"type": "fs_native", "base_path": str(tmp_path), "max_capacity_gb": 1})]
    log = start("server", *flags, "--coordinator-url=http://127.0.0.1:1", *noted_flags)
    assert [line["level"] for line in log].count("WARNING") == len(noted_flags) + 1
    assert f"10.24 MiB of RAM, and 1 GiB in {tmp_path}" in log[-1]["message"]
    assert services.is_port_listening(http)
    cache = cleanup.enter_context(kvloom.Cache(MODEL, **{"lmcache.mp.port": port}))
    assert engine.store(cache, prompt(100)) == engine.load(cache, prompt(100)) == 64
    assert not cache.settings.blend


def test_a_coordinator_takes_lmcaches_flags(start, cleanup, tmp_path):
    port = services.free_port()
    directory = services.Valkey(cleanup, tmp_path)
    noted_flags = flags_that_get_a_note(COORDINATOR_FLAGS)
    flags = ["--host=localhost", f"--port={port}", "--blend-probe-stride=2", f"--fleet={directory.fresh_url()}"]
    assert len(start("coordinator", *flags, *noted_flags)) == len(noted_flags) + 1
    assert services.is_port_listening(port)


def test_a_blend_server_turns_blending_on_in_the_clients_that_do_not_say(start_daemon, open_cache, engine):
    address = start_daemon("--engine-type", "blend").address
    cache = open_cache(address=address, timeout=60)
    passage = prompt(208)
    engine.store(cache, passage)
    cache.flush()
    assert [(span.start, span.end) for span in cache.match(kvloom.Prompt([1, 2, 3, *passage.tokens]))] == [(3, 211)]
    for settings in ({"blend": False}, {"lmcache.enable_blending": False}, {"layerwise": True}):
        assert not open_cache(address=address, **settings).settings.blend


def test_a_client_that_started_before_a_blend_server_is_told_so(start_daemon, open_cache, socket_path, caplog):
    cache = open_cache(address=socket_path)
    start_daemon("--blend-clients")
    wait_until(lambda: is_listening(socket_path) and "'blend_clients'" in caplog.text)
    assert not cache.settings.blend


def test_a_clients_own_blend_does_not_spread_to_those_that_join_its_daemon(open_cache):
    assert not open_cache(address=open_cache(blend=True).address).settings.blend


def test_config_prints_our_equivalent_with_the_notes_and_it_reads_back(tmp_path):
    lmcache_file = tmp_path / "lmcache.yaml"
    lmcache_file.write_text("max_local_cpu_size: 2\nlocal_disk: /kv\nnuma_mode: auto\n")
    text = run_cli("config", lmcache_file).stdout
    kvloom_file = tmp_path / "cache.yaml"
    kvloom_file.write_text(text)
    assert f"# LMCache's 'numa_mode' in {lmcache_file} is unsupported" in text
    assert load_settings({}, kvloom_file) == load_settings({"memory": "2GiB", "disk": "/kv"})
    as_json = run_cli("config", lmcache_file, "--json")
    assert json.loads(as_json.stdout)["memory"] == 2 << 30
    assert "numa_mode" in as_json.stderr


def test_http_beyond_loopback_needs_a_key_which_lmcaches_file_may_hold(tmp_path):
    with pytest.raises(ValueError, match="needs 'http_key'"):
        run_cli("config", "--http-host=0.0.0.0")
    keys = tmp_path / "keys"
    keys.write_text(f"{'s3cr3t' * 4}\r\n{'b' * 16}\r\n")
    done = run_cli("config", "--http-host=0.0.0.0", "--api-key-file", keys)
    assert "http: 0.0.0.0:8080" in done.stdout
    assert "only the first" in done.stdout
    assert "s3cr3t" not in done.output


def test_help_leaves_lmcaches_flags_out_but_a_typo_finds_them():
    assert "--l1" not in run_cli("server", "--help").output
    assert "--l1-size-gb" in run_cli("server", "--l1-size-bg=1").output


def test_config_says_that_its_output_lacks_the_credentials(tmp_path):
    file = tmp_path / "lmcache.yaml"
    file.write_text("remote_url: redis://:hunter2@127.0.0.1:6379")
    printed = kvloom_command("config", file).stdout
    assert "or give KVLOOM_REMOTE.\nremote: redis://***@" in printed
    assert "hunter2" not in printed
