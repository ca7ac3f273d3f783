"""LMCache's files, variables and connector keys."""

import json
import os

import pytest

import kvloom
from kvloom.config import has_credentials, load_settings, resolve_settings, unset_settings_variables
from kvloom.core import host

from support import MODEL, prompt

GB = 1 << 30
FILE = """
chunk_size: 128
local_cpu: true
max_local_cpu_size: 4
local_disk: "file:///kv/a,/kv/b"
max_local_disk_size: 0.5
remote_url: "valkey://cache:6379"
enable_blending: true
use_layerwise: true
blend_special_str: " # # "
blend_recompute_ratios:
  - 0.2
blend_check_layers: [2]
extra_config:
  valkey_password: s3cr3t
  enable_sparse: true
  gpu_to_numa_mapping: {0: 0, 1: 1}
"""
EQUIVALENT = {
    "chunk_size": 128,
    "memory": 4 * GB,
    "disk": ("/kv/a", "/kv/b"),
    "disk_size": GB // 2,
    "remote": "valkey://:s3cr3t@cache:6379",
    "blend": True,
    "blend_separator": " # # ",
    "blend_ratio": 0.2,
    "blend_check_layer": 2,
}


@pytest.fixture
def write_file(tmp_path):
    """Give a function that writes a config file, and returns its path."""

    def write_file(content):
        file = tmp_path / "lmcache.yaml"
        file.write_bytes(content.encode())
        return str(file)

    return write_file


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n\r\n"),
        FILE.replace("true", "yes").replace(": 4", ": 4 gb").replace("128", "'128'"),
        FILE.replace("true", "True").replace(": 4", ': "4.0"').replace("\n  - 0.2", " 0.2") + "gds_path: None\n",
    ],
    ids=range(4),
)
def test_a_file_gives_our_equivalent_however_it_was_typed(write_file, content):
    assert load_settings({}, write_file(content)) == load_settings(EQUIVALENT)


def test_json_variables_and_connector_keys_read_as_the_file_does(write_file, export):
    keys = {
        "chunk_size": 128.0,
        "max_local_cpu_size": 4.0,
        "local_disk": "/kv/a,/kv/b",
        "max_local_disk_size": 0.5,
        "remote_url": "valkey://cache:6379",
        "extra_config": {"valkey_password": "s3cr3t"},
        "enable_blending": True,
        "blend_special_str": " # # ",
        "blend_recompute_ratios": [0.2],
        "blend_check_layers": [2],
    }
    expected = load_settings(EQUIVALENT)
    assert load_settings({}, write_file(json.dumps(keys, indent="\t"))) == expected
    assert load_settings({f"lmcache.{name}": value for name, value in keys.items()}) == expected
    export(**{name.upper(): value if isinstance(value, str) else json.dumps(value) for name, value in keys.items()})
    assert load_settings({}) == expected


def test_what_is_not_followed_to_the_letter_is_noted_once_and_without_credentials(write_file, caplog):
    file = write_file(FILE)
    load_settings({}, file)
    load_settings({}, file)
    noted = sorted(message.split("'")[2] for message in caplog.messages)
    extras = ["extra_config.enable_sparse", "extra_config.gpu_to_numa_mapping"]
    assert noted == [*extras, "local_cpu", "max_local_cpu_size", "use_layerwise"]
    assert "not multiplied by the ranks" in caplog.text
    assert "s3cr3t" not in caplog.text


def test_a_connector_key_beats_a_variable_which_beats_the_file(write_file, export):
    file = write_file("chunk_size: 16\nlookup_timeout_ms: 1\nsave_unfull_chunk: true\nremote_url: redis://a")
    export(CONFIG_FILE=file, CHUNK_SIZE="32", LOOKUP_TIMEOUT_MS="2", EXTRA_CONFIG='{"password": "p"}')
    settings = load_settings({"lmcache.lookup_timeout_ms": 3000})
    assert (settings.timeout, settings.chunk_size, settings.tail, settings.remote) == (3, 32, True, "redis://:p@a")


def test_our_names_beat_lmcaches_at_the_same_level(write_file, export, monkeypatch):
    settings, notes = resolve_settings({}, write_file("memory: 1GiB\nmax_local_cpu_size: 2"))
    assert settings.memory == GB
    assert "'memory' is set" in notes[-1]
    assert load_settings({"lmcache.chunk_size": 16, "chunk_size": 32}).chunk_size == 32
    export(CHUNK_SIZE="16")
    monkeypatch.setenv("KVLOOM_CHUNK_SIZE", "32")
    assert (load_settings({}).chunk_size, load_settings({"lmcache.chunk_size": 64}).chunk_size) == (32, 64)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("max_local_cpu_sise: 4", "did you mean 'max_local_cpu_size'"),
        ("local_cpu: true\nchunk_sise: 4", "did you mean 'chunk_size'"),
        ("extra_config: {s3_regoin: x}", "did you mean 's3_region'"),
        ("max_local_cpu_size: 1,5", "'1,5' for LMCache's 'max_local_cpu_size'.*no comma"),
        ("blend_recompute_ratios: 0,15", "ambiguous"),
        ("blend_recompute_ratios: [0.1]\nblend_recompute_ratio: 0.2", "contradict each other on 'blend_ratio'"),
        ("local_disk: /a\nlocal_disk: /b", "given twice"),
        ("extra_config:\n  tls_enable: yes\n  tls_enable: no", "given twice"),
        ("enable_blending: maybe", "write true or false"),
        ("enable_pd: true", "unsupported: use kv_role"),
        ("local_disk: &a /a\ngds_path: *a", "line 2.*alias"),
        ("extra_config: " + "[" * 5000, "line 1"),
        ("extra_config: 5", "as in a JSON object"),
        ("local_disk: {a: b}", "write a value"),
        ("extra_config:\n\tuse_odirect: true", "line 2.*not tabs"),
    ],
    ids=range(15),
)
def test_a_bad_or_ambiguous_file_is_refused_with_its_cause(write_file, content, cause):
    with pytest.raises(ValueError, match=cause):
        load_settings({}, write_file(content))


def test_a_typo_in_a_key_or_a_variable_is_an_error_and_a_strangers_variable_a_note(export):
    with pytest.raises(ValueError, match=r"did you mean 'lmcache\.mp\.port'"):
        load_settings({"lmcache.mp.prot": 1})
    with pytest.raises(ValueError, match=r"write 'lmcache\.local_disk'"):
        load_settings({"local_disk": "/a"})
    export(IMAGE_TAG="1")
    assert resolve_settings({}).notes == ["LMCache's 'LMCACHE_IMAGE_TAG' in the environment is unknown, and not used"]
    export(CHUNK_SZIE="1")
    with pytest.raises(ValueError, match="did you mean 'LMCACHE_CHUNK_SIZE'"):
        load_settings({})


@pytest.mark.parametrize(
    "key",
    ["lookup_url", "distributed_url", "max_local_cache_size", "enable_nixl", "remote_server", "local_disk_type", "x"],
)
def test_a_key_of_an_older_release_or_a_fork_is_a_note(write_file, key):
    settings, notes = resolve_settings({}, write_file(f"chunk_size: 64\nsave_unfull_chunk: true\n{key}: 5"))
    assert settings == load_settings({"chunk_size": 64, "tail": True, "memory": settings.memory})
    assert len(notes) == 1
    assert f"'{key}' in " in notes[0]


def test_an_older_key_alone_shows_a_file_to_be_lmcaches_but_one_of_ours_takes_no_unknown_key(write_file):
    assert load_settings({}, write_file("chunk_size: 64\npipelined_backend: false")).chunk_size == 64
    with pytest.raises(ValueError, match="unknown setting 'colour'"):
        load_settings({}, write_file("chunk_size: 64\ncolour: red"))


@pytest.mark.parametrize(
    "name",
    [
        *("COORDINATOR_PORT", "COORDINATOR_HEALTH_INTERVAL", "HTTP_PORT", "P2P_PORT", "API_PORT", "API_URL"),
        *("REDIS_HOST", "CONFIG_DIR", "LOG_FILE", "MAX_LOCAL_CPU_SIZE_GB", "LOCAL_DISK_PATH", "EC_CHUNK_SIZE"),
        *("JUDGE_API_KEY", "AEROSPIKE_PASSWORD", "SERVER_URL", "ENABLED", "MP_PORT_1"),
    ],
)
def test_a_vendors_variable_that_shares_words_with_a_real_one_is_a_note(export, name):
    export(**{name: "1"})
    (note,) = resolve_settings({}).notes
    assert f"'LMCACHE_{name}' in the environment is unknown, and not used" in note


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("chunksize", "chunk_size"),
        ("chunk_siez", "chunk_size"),
        ("remote_uri", "remote_url"),
        ("max_locl_cpu_sise", "max_local_cpu_size"),
        ("local_max_cpu_size", "max_local_cpu_size"),
        ("enable_blend", "enable_blending"),
        ("enable_blneidng", "enable_blending"),
    ],
)
def test_a_near_typo_is_an_error_in_a_file_and_in_a_variable(write_file, export, typo, meant):
    with pytest.raises(ValueError, match=f"did you mean '{meant}'"):
        load_settings({}, write_file(f"local_cpu: true\n{typo}: 1"))
    export(**{typo.upper(): "1"})
    with pytest.raises(ValueError, match=f"did you mean 'LMCACHE_{meant.upper()}'"):
        load_settings({})


def test_a_disk_of_size_0_is_off_and_the_lookups_timeout_is_the_one_that_counts(write_file):
    content = (
        "local_disk: /a\nmax_local_disk_size: 0\nlookup_timeout_ms: 3000\nblocking_timeout_secs: 10\nenable_pd: no"
    )
    settings, notes = resolve_settings({}, write_file(content))
    assert (settings.disk, settings.timeout, len(notes)) == (None, 3, 3)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"port": 5555, "host": "tcp://localhost"}, "server.sock"),
        ({"mq_timeout": 10}, "server.sock"),
        ({"port": "6000", "host": "tcp://10.0.0.7"}, "server-6000.sock"),
        ({"port": 1, "server_urls": "tcp://a:6000,tcp://b:6000"}, "server-6000.sock"),
    ],
)
def test_a_servers_port_is_a_local_socket_and_that_daemon_has_its_own_settings(export, keys, name):
    export(MAX_LOCAL_CPU_SIZE="5")
    settings = load_settings({f"lmcache.mp.{key}": value for key, value in keys.items()})
    assert (settings.address, settings.memory) == (str(host.runtime_directory() / name), None)


def test_our_address_beats_a_port_at_any_level(monkeypatch):
    monkeypatch.setenv("KVLOOM_ADDRESS", "/run/kv.sock")
    assert load_settings({"lmcache.mp.port": 6000}).address == "/run/kv.sock"


def test_autostart_is_a_private_daemon_on_the_ports_socket_with_the_servers_flags():
    flags = "--l1-size-gb=2 --no-l1-use-lazy --chunk-size 64"
    keys = {"lmcache.mp.autostart": True, "lmcache.mp.port": 6000, "lmcache.mp.autostart.server_args": flags}
    listen = host.runtime_directory() / "server-6000.sock"
    assert load_settings(keys) == load_settings({"listen": listen, "memory": 2 * GB, "chunk_size": 64})


def test_variables_that_kubernetes_sets_beside_a_service_named_lmcache_mean_nothing(export):
    export(PORT="tcp://10.0.0.1:80", MP_PORT="tcp://10.0.0.1:5555", MP_SERVICE_HOST="10.0.0.1")
    export(SERVICE_PORT_HTTP="80", MP_PORT_5555_TCP_ADDR="10.0.0.1")
    settings, notes = resolve_settings({})
    assert not (settings.address or notes)
    export(MP_PORT="5555")
    assert load_settings({}).address


@pytest.mark.parametrize(
    "variables",
    [
        {"CHUNK_SZIE": "1", "ENABLE_PD": "true", "MP_PORT": "x"},
        {"REMOTE_URL": "lm://a:1", "EXTRA_CONFIG": '{"s3_regoin": "r"}'},
        {"MAX_LOCAL_CPU_SIZE": "999999", "LOCAL_DISK": "/dev/null/kv", "MP_HOST": "localhost"},
    ],
)
def test_variables_that_protect_nothing_fail_no_program_that_has_settings_of_ours(export, cleanup, engine, variables):
    export(**variables)
    own = cleanup.enter_context(kvloom.Cache(MODEL, memory="8MiB"))
    joined = cleanup.enter_context(kvloom.Cache(MODEL, address=own.address))
    assert engine.store(own, prompt(256)) == engine.load(joined, prompt(256)) == 256
    settings, notes = resolve_settings({"tail": True})
    assert (settings.memory or 0) <= host.available_memory()
    assert len(notes) >= 2


def test_a_separator_in_a_variable_makes_no_program_with_settings_of_ours_load_a_tokenizer(export):
    export(BLEND_SPECIAL_STR=" # # ")
    assert (load_settings({}).blend_separator, load_settings({"tail": True}).blend_separator) == (" # # ", None)


def test_a_command_with_a_cache_of_its_own_ignores_lmcaches_variables_too(export):
    export(LOCAL_DISK="/kv")
    unset_settings_variables()
    assert "LMCACHE_LOCAL_DISK" not in os.environ


@pytest.mark.parametrize(
    "keys",
    [
        {"remote_url": "lm://:s3cr3t@a:1"},
        {"remote_url": "redis://:s3cr3t/@a"},
        {"extra_config": '{"valkey_password": "s3cr3t"'},
        {"chunk_size": "redis://:s3cr3t@a"},
        {"remote_url": "redis://a", "extra_config": {"valkey_password": "s3cr3t", "tls_enable": "perhaps"}},
    ],
)
def test_credentials_in_connector_keys_are_noticed_and_reach_no_error(keys):
    given = {f"lmcache.{name}": value for name, value in keys.items()}
    with pytest.raises(ValueError) as error:
        load_settings(given)
    assert "s3cr3t" not in str(error.value)
    assert has_credentials(given)
    assert not has_credentials({"lmcache.mp.host": "tcp://localhost", "lmcache.max_tokens_per_load": 1})
