"""An LMCache option that protects KV or the API takes effect or stops the start, even beside kvloom's own settings."""

import json

import pytest

import kvloom
from kvloom.config import configured_daemon_address, load_settings
from kvloom.config.lmcache.sources import option_from_flag

from support import MODEL, kvloom_command

NATIVE = {"memory": "8MiB"}  # beside this, an error in a variable that protects nothing is only a note
KEY = "k" * 16
VALKEY = {"REMOTE_URL": "valkey://cache", "RESP_PASSWORD": "s3cr3t"}


def settings_error(arguments=NATIVE, **options):
    """Return the error with which the settings are refused, and check that it quotes no secret."""
    with pytest.raises(ValueError) as error:
        load_settings(arguments, **options)
    assert "s3cr3t" not in str(error.value)
    return str(error.value)


def test_a_server_whose_key_file_cannot_be_read_does_not_start(export, tmp_path, socket_path):
    export(API_KEY_FILE=tmp_path / "key")
    done = kvloom_command("server", "--listen", socket_path, "--http", "127.0.0.1:0", "--memory", "8MiB", timeout=120)
    assert done.returncode == 2
    assert "LMCACHE_API_KEY_FILE" in done.stderr
    (tmp_path / "key").write_text(f"{KEY}\n")
    assert load_settings(NATIVE, serving=True).http_key == KEY


def test_a_cache_that_must_not_save_does_not_start(export, cache):
    export(FORCE_SKIP_SAVE=1)
    for settings in (NATIVE, {"address": cache.address}):
        with pytest.raises(ValueError, match=r"LMCACHE_FORCE_SKIP_SAVE.*kv_consumer"):
            kvloom.Cache(MODEL, **settings)
    export(FORCE_SKIP_SAVE=0)
    assert load_settings(NATIVE).memory == 8 << 20


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"API_KEY": "short"}, "16 to 1024"),
        ({"HTTP_API_KEY": KEY, "API_KEY": KEY + "2"}, "contradict each other"),
        ({"API_KEY_FIEL": "/key"}, "did you mean 'LMCACHE_API_KEY_FILE'"),
        ({"FORCE_SKIP_SAVES": "1"}, "did you mean 'LMCACHE_FORCE_SKIP_SAVE'"),
        ({"CONFIG_FILE": "/no/such.yaml"}, "unset LMCACHE_CONFIG_FILE"),
        ({"CONFG_FILE": "/a.yaml"}, "did you mean 'LMCACHE_CONFIG_FILE'"),
        ({"REMOTE_CONFIG_URL": "http://settings"}, "never fetched"),
        ({"PRIORITY_LIMIT": "0"}, "kvloom.skip_save"),
        ({"SAVE_DECODE_CACHE": "flase"}, "write true or false"),
        ({"REMOTE_SERDE": "aesgcm"}, "does not encrypt"),
        (VALKEY | {"STORE_LOCATION": "LocalCPUBackend"}, "keeps KV out of 'remote'"),
        (VALKEY | {"EXTRA_CONFIG": "{'tls_enable': true}"}, "it is not JSON"),
        (VALKEY | {"EXTRA_CONFG": {"tls_enable": True}}, "did you mean 'LMCACHE_EXTRA_CONFIG'"),
        (VALKEY | {"EXTRA_CONFIG": {"tls_enabled": True}}, "did you mean 'tls_enable'"),
        (VALKEY | {"EXTRA_CONFIG": {"enable_tls": True}}, "did you mean 'tls_enable'"),
        (VALKEY | {"EXTRA_CONFIG": {"ssl": True}}, "seems to ask for protection"),
        (VALKEY | {"EXTRA_CONFIG": {"useSSL": True}}, "seems to ask for protection"),
        (VALKEY | {"EXTRA_CONFIG": {"enableTLS": True}}, "seems to ask for protection"),
        (VALKEY | {"EXTRA_CONFIG": {"secure": True}}, "seems to ask for protection"),
        (VALKEY | {"EXTRA_CONFIG": {"tls_enable": "ture"}}, "write true or false for 'tls_enable'"),
        (VALKEY | {"EXTRA_CONFIG": {"valkey_ttl_sec": "1 hr"}}, "bad option 'ttl'"),
        (VALKEY | {"EXTRA_CONFIG": {"valkey_mode": "cluster", "valkey_database": 3}}, "a cluster does not have"),
        (VALKEY | {"TLS_ENABLE": "true"}, "write tls_enable in LMCACHE_EXTRA_CONFIG"),
        ({"REMOTE_URL": "s3://kv", "EXTRA_CONFIG": {"aws_secret_access_key": "s3cr3t"}}, "the whole key"),
    ],
    ids=range(24),
)
def test_a_protective_variable_that_cannot_be_followed_is_an_error(export, variables, cause):
    export(**variables)
    assert cause in settings_error()


@pytest.mark.parametrize("extra", [{"valkey_ttl_sec": 0}, {"lossless": True}, {"insecure": True}])
def test_a_key_that_asks_for_no_protection_is_no_error(export, extra):
    export(**VALKEY, EXTRA_CONFIG=extra)
    assert load_settings(NATIVE).remote == "valkey://:s3cr3t@cache"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("extra_config:\ntls_enable: true", "indent it under that"),
        ("extra_config: {tls_enable: true", "cannot read settings"),
        ("encryption_key: s3cr3t", "seems to ask for protection"),
        ("extra: {valkey: {tls_enable: true}}", "seems to ask for protection"),
        ("ttl: soon", "bad value 'soon' for 'ttl'"),
        ("tll: 1h", "did you mean 'ttl'"),
    ],
    ids=range(6),
)
def test_a_protective_key_in_lmcaches_file_that_cannot_be_followed_is_an_error(export, tmp_path, content, cause):
    file = tmp_path / "lmcache.yaml"
    file.write_text(content)
    export(CONFIG_FILE=file, **VALKEY)
    assert cause in settings_error()


@pytest.mark.parametrize(
    ("extra", "weaker_url", "protected_url"),
    [
        ({"tls_enable": True}, "redis://:s3cr3t@a", "rediss://a"),
        ({"valkey_password": "s3cr3t"}, "rediss://a", "redis://:p@a"),
        ({"username": "u"}, "redis://:p@a", "redis://u:p@a"),
        ({"valkey_enable_ttl": True, "valkey_ttl_sec": 60}, "redis://a?ttl=1h", "redis://a?ttl=1m"),
        ({"valkey_database": 3}, "redis://a", "redis://a/3"),
        ({"aws_access_key_id": "k", "aws_secret_access_key": "s3cr3t"}, "s3://kv", "s3://k:s@kv"),
        ({"azure_sas_token": "s3cr3t"}, "az://kv", "az://kv?sas_key=t"),
    ],
    ids=range(7),
)
def test_our_remote_wins_only_if_it_protects_as_much(export, extra, weaker_url, protected_url):
    export(REMOTE_URL="valkey://cache", EXTRA_CONFIG=extra)
    assert "would not apply to" in settings_error({"remote": weaker_url})
    assert load_settings({"remote": protected_url}).remote == protected_url


def test_protective_variables_take_effect(export):
    export(EXTRA_CONFIG={"tls_enable": True, "valkey_ttl_sec": 60, "ssl": False}, STORE_LOCATION="RemoteBackend")
    export(SAVE_DECODE_CACHE="false", API_KEY=KEY, **VALKEY)
    settings = load_settings(NATIVE)
    assert settings.remote == "valkeys://:s3cr3t@cache?ttl=60"
    assert (settings.save_generated, settings.http_key) == (False, KEY)


def l2_adapter_flag(**fields):
    return [option_from_flag("--l2-adapter", [json.dumps(fields)])]


def test_an_l2_adapter_takes_the_environments_password(export):
    export(RESP_PASSWORD="s3cr3t")
    assert (
        load_settings(NATIVE, lmcache_flags=l2_adapter_flag(type="resp", host="a", port=1)).remote
        == "redis://:s3cr3t@a:1"
    )


@pytest.mark.parametrize(
    ("name", "asked", "harmless"),
    [("ttl_seconds", 60, 0), ("tls_enable", True, False), ("persist_enabled", False, True)],
)
def test_an_l2_adapters_protective_key_is_never_only_a_note(name, asked, harmless):
    assert name in settings_error(lmcache_flags=l2_adapter_flag(type="fs", base_path="/kv", **{name: asked}))
    assert (
        load_settings(NATIVE, lmcache_flags=l2_adapter_flag(type="fs", base_path="/kv", **{name: harmless})).disk
        == "/kv"
    )


def test_a_connector_key_that_skips_tokens_is_never_only_a_note():
    assert "max_offload_tokens" in settings_error({"skip_last_n_tokens": 5})
    assert load_settings(NATIVE | {"skip_last_n_tokens": 0}).memory == 8 << 20


def test_a_command_that_starts_nothing_still_finds_its_daemon(export, monkeypatch, cache):
    export(FORCE_SKIP_SAVE=1, API_KEY_FILE="/no/key", CONFIG_FILE="/no/such.yaml")
    monkeypatch.setenv("KVLOOM_ADDRESS", cache.address)
    assert configured_daemon_address() == kvloom.Admin().address == cache.address
