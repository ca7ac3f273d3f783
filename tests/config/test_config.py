"""kvloom's own settings: their precedence, their values, and the file."""

import json
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import kvloom
from kvloom.config import SETTING_SPECS, load_settings
from kvloom.core import host

from support import MODEL, kvloom_command, prompt


def from_file(tmp_path, content, **keywords):
    """Return the settings from a file with this text or these bytes."""
    file = tmp_path / "cache.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(keywords, file)


def test_a_keyword_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KVLOOM_MEMORY", "2GiB")
    monkeypatch.setenv("KVLOOM_TIMEOUT", "2")
    settings = from_file(tmp_path, "memory: 1GiB\ntimeout: 1\nchunk_size: 64\n", memory="3GiB")
    assert (settings.memory, settings.timeout, settings.chunk_size) == (3 << 30, 2, 64)


def test_a_variable_can_name_the_file(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text('{"tail": true}')
    monkeypatch.setenv("KVLOOM_CONFIG", str(tmp_path / "a.json"))
    assert load_settings({}).tail


@pytest.mark.parametrize(
    ("written", "size"), [("4GiB", 4 << 30), ("1.5 gb", 1_500_000_000), ("512Mi", 512 << 20), (65536, 65536)]
)
def test_sizes_read_as_people_write_them(written, size):
    assert load_settings({"memory": written}).memory == size


@pytest.mark.parametrize("written", ["lots", "-1GiB", "4 GiBs", "4G", 4, "", True, "1e400", float("nan")])
def test_a_bad_size_names_its_setting(written):
    with pytest.raises(ValueError, match="for 'disk_size'"):
        load_settings({"disk_size": written})


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffmemory: 1GiB\r\n\r\ntail: true\r\n",
        "# a comment\n---\nMEMORY:\t1gib \nTail: Yes",
        "memory: 1GiB\ntail: on\ndisk:\n".encode("utf-16"),
        '{"memory": "1GiB",\t"tail": true}'.encode("utf-16"),
        "memory: 1GiB\t# a comment\ntail: true\xa0\ndisk: ~\t\n---\n",
        "---\xa0\nmemory:\xa0'1GiB'\xa0\n\xa0\n\t\n\t# a comment\ntail:\xa0true\n\t",
        "memory: 1GiB\ntail: true\ndisk: null\u202f",
        "{memory:\xa01GiB,\t\n\ttail:\xa0true}\xa0",
        '\ufeff{\r\n\t"memory": "1GiB",\r\n\t"tail": true\r\n}',
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, content):
    assert from_file(tmp_path, content) == load_settings({"memory": 1 << 30, "tail": True})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("memory: 1GiB\nmemory: 2GiB", "given twice"),
        ("- memory", "line 1"),
        ("tail: true\nmemory: [1, 2]", "line 2"),
        ("memory: 'open", "cannot read settings"),
        ("#" * 70_000, "larger than 64 KiB"),
        ("[" * 60_000, "line 1"),
        (b"\xff\x00\x01", "cannot read settings"),
        ("tail: true\n---\nmemory: 1GiB", "expected one list"),
        ("tail: true\n[a]: b", "line 2: expected one list"),
        ("remote:\n  - [redis://a]", "line 2: 'remote' takes one plain value"),
        ("disk: &path /a\nstate: *path", "line 2.*alias"),
        ("disk: /a\n  disk_size:\xa01GiB", "line 2"),
        ("remote:\n\t- redis://a", "line 2.*indent with blanks"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        from_file(tmp_path, content)


def test_a_no_break_space_after_a_colon_loses_neither_tls_nor_a_password(tmp_path):
    content = "extra_config: {valkey_password:\xa0hunter2, tls_enable:\xa0true}\nremote_url: redis://h"
    assert from_file(tmp_path, content).remote == "rediss://:hunter2@h"


def test_a_no_break_space_within_a_value_is_kept(tmp_path):
    assert from_file(tmp_path, "disk: /a\xa0b").disk == "/a\xa0b"


def test_a_value_may_nest_eight_deep_and_no_deeper(tmp_path):
    def nested(depth):
        return "gds_path: " + "[" * depth + "a" + "]" * depth

    from_file(tmp_path, nested(8))
    with pytest.raises(ValueError, match="line 1: a value may nest only 8 deep"):
        from_file(tmp_path, nested(9))


def test_a_tag_is_never_expanded(tmp_path):
    assert from_file(tmp_path, "fleet_name: !!python/name:os.getcwd node").fleet_name == "node"


def test_a_typo_is_an_error_with_the_nearest_name_wherever_it_stands(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"unknown setting 'dsik' in .*cache.yaml; did you mean 'disk'\?"):
        from_file(tmp_path, "dsik: /tmp/kv")
    with pytest.raises(ValueError, match="did you mean 'memory'"):
        kvloom.Cache(MODEL, memroy="1GiB")
    monkeypatch.setenv("KVLOOM_DISK_SZIE", "1GiB")
    with pytest.raises(ValueError, match="did you mean 'KVLOOM_DISK_SIZE'"):
        kvloom.Cache(MODEL)


def test_variables_that_kubernetes_sets_are_no_typos(monkeypatch):
    without_variables = load_settings({"memory": "1GiB"})
    for name in ("KVLOOM_SERVICE_HOST", "KVLOOM_PORT", "KVLOOM_PORT_8080_TCP_ADDR"):
        monkeypatch.setenv(name, "1")
    assert load_settings({"memory": "1GiB"}) == without_variables


def test_a_daemons_settings_beside_an_address_are_an_error():
    with pytest.raises(ValueError, match=r"'address'.*'memory'"):
        kvloom.Cache(MODEL, address="/tmp/none.sock", memory="1GiB")


def test_an_engine_may_start_in_the_shell_that_has_its_daemons_secrets(monkeypatch):
    monkeypatch.setenv("KVLOOM_FLEET_TOKEN", "t" * 16)
    assert load_settings({"address": "/tmp/none.sock"}).fleet_token is None
    assert load_settings({"address": "/tmp/none.sock"}, serving=True).fleet_token == "t" * 16
    with pytest.raises(ValueError, match=r"'address'.*'http_key'"):
        load_settings({"address": "/tmp/none.sock", "http_key": "k" * 16})


def test_http_listens_beyond_loopback_only_with_a_key():
    assert load_settings({"http": "localhost:81"}).http == "127.0.0.1:81"
    with pytest.raises(ValueError, match="loopback"):
        load_settings({"http": "0.0.0.0:81"})
    assert load_settings({"http": "0.0.0.0:81", "http_key": "k" * 16}).http == "0.0.0.0:81"


def test_memory_defaults_to_a_bounded_share_of_what_is_free(monkeypatch):
    for free, share in ((8 << 30, 2 << 30), (1 << 40, 16 << 30)):
        monkeypatch.setattr(host, "available_memory", lambda free=free: free)
        assert load_settings({}).memory == share


def test_blend_implies_tails_and_its_separator_keeps_its_blanks(monkeypatch):
    monkeypatch.setenv("KVLOOM_BLEND_SEPARATOR", " # # ")
    settings = load_settings({"blend": "on", "blend_ratio": "5%"})
    assert (settings.tail, settings.blend_ratio, settings.blend_separator) == (True, 0.05, " # # ")


@pytest.mark.parametrize(
    "content",
    [
        "remote: redis://a:1, file:///b\n",
        "Remote:\r\n  - redis://a:1\r\n  - file:///b\r\n",
        '{"remote": ["redis://a:1", "file:///b"]}',
    ],
)
def test_several_urls_are_a_list_or_one_text(tmp_path, content):
    assert from_file(tmp_path, content).remote == "redis://a:1 file:///b"


@pytest.mark.parametrize("line", ["fleet: 'redis://:s3cr3t@a", "fleet_token: s3cr3t", "disk: redis://:s3cr3t@a"])
def test_an_error_does_not_quote_a_credential(tmp_path, line):
    with pytest.raises(ValueError) as error:
        from_file(tmp_path, line)
    assert "s3cr3t" not in str(error.value)


@pytest.mark.parametrize("name", ["timeout", "pin_timeout", "ttl"])
@pytest.mark.parametrize(
    ("written", "seconds"),
    [("2m", 120), ("1500ms", 1.5), ("1.1h", 3960), (" 1 D ", 86_400), ("90s", 90), (1e3, 1000), (4 / 3, 4 / 3)],
)
def test_every_time_takes_every_unit(name, written, seconds):
    assert getattr(load_settings({name: written}), name) == seconds


@pytest.mark.parametrize("written", [0, -1, True, "soon", "1,5h", "1h30m", "1e999", "nan", "inf", "999999999d"])
def test_a_bad_time_is_refused(written):
    for name in ("timeout", "ttl"):
        with pytest.raises(ValueError, match=f"for '{name}'.*write a"):
            load_settings({name: written})


@given(st.floats(0, 1e6) | st.integers(0, 1 << 40), st.sampled_from(["", "ms", "m", "h", "d", "%", "GB", "MiB"]))
@example(1.1, "h")
def test_every_parser_accepts_its_own_result(number, unit):
    """A request's options are parsed by an engine's scheduler, and again by its workers."""
    for spec in SETTING_SPECS.values():
        try:
            parsed = spec["parse"](f"{number}{unit}")
        except ValueError:
            continue
        assert spec["parse"](parsed) == parsed


def test_a_ttl_that_was_parsed_once_still_stores(cache, engine):
    ttl = cache.with_settings(ttl="1.1h").settings.ttl
    assert engine.store(cache.with_settings(ttl=ttl), prompt(64)) == 64


def approximation_warnings(caplog):
    """Return the warnings that say that answers may differ from the model's own."""
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    return [warning for warning in warnings if "answers may differ" in warning]


@pytest.mark.parametrize(
    ("variable", "value", "exact"),
    [
        ("LMCACHE_ENABLE_BLENDING", "true", {"blend": False}),
        ("KVLOOM_BLEND", "true", {"blend": False}),
        ("KVLOOM_CODEC", "int8", {"codec": "none"}),
    ],
)
def test_a_client_names_the_variable_that_makes_it_approximate(open_cache, monkeypatch, caplog, variable, value, exact):
    monkeypatch.setenv(variable, value)
    open_cache(**exact)
    assert not approximation_warnings(caplog)
    open_cache()
    (warning,) = approximation_warnings(caplog)
    assert f"{variable!r} in the environment" in warning


def test_a_client_names_the_file_that_makes_it_approximate(open_cache, monkeypatch, caplog, tmp_path):
    file = tmp_path / "lmcache.yaml"
    file.write_text("enable_blending: true")
    monkeypatch.setenv("LMCACHE_CONFIG_FILE", str(file))
    open_cache()
    (warning,) = approximation_warnings(caplog)
    assert f"'enable_blending' in {file}" in warning


def test_a_client_names_the_daemon_that_makes_it_approximate(open_cache, caplog):
    address = open_cache(blend_clients=True, blend=False).address
    open_cache(address=address, blend=True, codec="int8")  # its own choice
    assert not approximation_warnings(caplog)
    open_cache(address=address)
    (warning,) = approximation_warnings(caplog)
    assert f"'blend_clients' of the daemon at {address}" in warning


def test_several_directories_read_the_same_from_every_source(tmp_path, monkeypatch):
    both = ("/kv/a", "/kv/b")
    for content in ("disk: [/kv/a, /kv/b]", "disk:\n  - /kv/a\n  - /kv/b/\n  - /kv/a", "disk: /kv/a, /kv/b,"):
        assert from_file(tmp_path, content).disk == both
    assert load_settings({"disk": [Path("/kv/a"), "/kv/b"]}).disk == load_settings({"disk": both}).disk == both
    flags = ["--disk", "/kv/a", "--disk", "/kv/b,/kv/c"]
    assert json.loads(kvloom_command("config", "--json", *flags).stdout)["disk"] == [*both, "/kv/c"]
    assert from_file(tmp_path, kvloom_command("config", *flags).stdout).disk == (*both, "/kv/c")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVLOOM_DISK", "a,b")
    assert load_settings({}).disk_directories == (f"{tmp_path}/a", f"{tmp_path}/b")


def test_a_comma_may_be_a_part_of_one_directorys_name(tmp_path, monkeypatch):
    assert load_settings({"disk": "/kv/8b,fp8"}).disk == "/kv/8b,fp8"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a,b").mkdir()
    assert load_settings({"disk": "a,b"}).disk_directories == (f"{tmp_path}/a,b",)


@pytest.mark.parametrize("value", [",", '["/a", "/b"]', ["/a", 7], "/a,s3://b", [f"/{number}" for number in range(33)]])
def test_a_bad_list_of_directories_is_refused(value):
    with pytest.raises(ValueError, match=r"for 'disk'.*write"):
        load_settings({"disk": value})
