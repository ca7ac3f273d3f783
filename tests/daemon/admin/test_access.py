"""Who may call the HTTP API, and what is logged of a change."""

import http.client
import os
import resource
import select
import socket
import sys
import uuid

import pytest

import kvloom
from kvloom.config.lmcache.http_routes import LMCacheRoutes
from kvloom.core.keys import tenant_digest
from kvloom.daemon.admin import commands
from kvloom.daemon.server import is_listening

import services
from other_users import OWNER, STRANGER, as_user, directory_of, send_as
from support import CHUNK, MODEL, Api, hit, prompt, record_of

SALT = "the salt of a tenant"
KEY = "0123456789abcdef"
FOUR = prompt(4 * CHUNK, salt=SALT)
TARGET = {"tokens": FOUR.tokens, "salt": SALT}
OPEN_ROUTES = [("GET", path, None) for path in ("/", "/healthcheck", "/health", "/metrics")]


def closed_routes():
    """Return a request for each route that only a trusted caller may use."""
    bodies = {"clear": {"all": True}, "quota": {"tenant": "default", "memory": 0}}
    ours = [(method, f"/{name}", bodies.get(name, TARGET)) for name in commands.COMMANDS for method in ("GET", "POST")]
    lmcaches = [(method, path.format(name="a", salt="a"), None) for method, path, _ in LMCacheRoutes(None).table]
    return [request for request in ours + lmcaches if request not in OPEN_ROUTES]


def test_another_user_gets_only_health_and_metrics_which_name_no_tenant_or_key(open_cache, engine, tmp_path):
    api = Api()
    cache = open_cache(http=api.endpoint, disk=tmp_path)
    record_of(tmp_path, FOUR, 0).parent.parent.mkdir(exist_ok=True)
    record_of(tmp_path, FOUR, 0).parent.touch()  # a file in the place of a folder, so that the disk fails
    engine.store(cache, FOUR)
    hit(cache, FOUR)
    cache.flush()

    for status, text in send_as(STRANGER, api.endpoint, closed_routes()):
        assert status == 401
        assert f"uid {STRANGER}" in text
        assert "http_key" in text
    assert hit(cache, FOUR) == 4 * CHUNK
    assert all(row["memory_quota"] is None for row in api.send("GET", "/quotas")[1]["tenants"])

    statuses, texts = zip(*send_as(STRANGER, api.endpoint, OPEN_ROUTES), strict=True)
    assert statuses == (200, 200, 503, 200)
    assert "disk" in texts[2]
    assert "kvloom_requests_total" in texts[3]
    keys = [key.hex() for key in kvloom.chunk_keys(FOUR, MODEL, CHUNK)]
    assert not [secret for secret in (SALT, tenant_digest(SALT), str(tmp_path), *keys) if secret in "".join(texts)]
    assert "Errno" in api.send("GET", "/health")[1]["trouble"]["disk"]
    assert "Errno" not in texts[2]


def test_a_daemon_answers_its_own_user_and_root(cleanup):
    folder = directory_of(cleanup, OWNER)
    api = Api()
    flags = [f"--listen={folder}/kv.sock", f"--state={folder}/state", f"--http={api.endpoint}", "--memory=1MiB"]
    command = [*as_user(OWNER), sys.executable, "-m", "kvloom", "server", *flags]
    services.ServerProcess(
        cleanup, command, lambda: is_listening(f"{folder}/kv.sock") and services.is_port_listening(port_of(api))
    )
    clear = [("POST", "/clear", {"all": True})]
    assert [send_as(uid, api.endpoint, clear)[0][0] for uid in (OWNER, 0, STRANGER)] == [200, 200, 401]
    assert kvloom.Admin(folder / "kv.sock").status()["healthy"]  # root, to the owner of the socket's directory


def test_a_key_lets_another_user_in(open_cache, caplog):
    api = Api()
    open_cache(http=api.endpoint, http_key=KEY)
    clear = [("POST", "/clear", {"all": True})]
    assert send_as(STRANGER, api.endpoint, clear)[0][0] == 401
    assert "clear" not in caplog.text
    assert send_as(STRANGER, api.endpoint, clear, {"Authorization": f"Bearer {KEY}"})[0][0] == 200
    assert "127.0.0.1 with http_key over HTTP asked for clear" in caplog.text
    assert KEY not in caplog.text


def test_a_proxy_of_the_daemons_user_does_not_lend_its_rights(open_cache):
    api = Api()
    open_cache(http=api.endpoint)
    assert api.send("GET", "/status", headers={"X-Forwarded-For": "192.0.2.1"})[0] == 401
    assert api.send("GET", "/status")[0] == 200


def test_idle_connections_cannot_use_up_the_descriptors_or_push_a_known_caller_out(open_cache, cleanup, monkeypatch):
    max_unidentified = 256
    monkeypatch.setattr("kvloom.daemon.http.MAX_UNIDENTIFIED_CONNECTIONS", max_unidentified)
    api = Api()
    open_cache(http=api.endpoint)
    known = http.client.HTTPConnection(api.endpoint, timeout=30)
    cleanup.callback(known.close)

    def status():
        known.request("GET", "/status")
        with known.getresponse() as reply:
            assert reply.read()
            return reply.status

    assert status() == 200
    address = "127.0.0.1", port_of(api)
    idle = [cleanup.enter_context(socket.create_connection(address, 30)) for _ in range(max_unidentified + 1)]
    closed = select.poll()
    for connection in idle:
        closed.register(connection, select.POLLIN)
    assert len(closed.poll(30_000)) == 1
    assert status() == 200


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1024, reason="needs more descriptors")
def test_a_caller_may_open_hundreds_of_connections_before_its_first_request(open_cache, cleanup):
    api = Api()
    open_cache(http=api.endpoint)
    pool = [cleanup.enter_context(socket.create_connection(("127.0.0.1", port_of(api)), 30)) for _ in range(300)]
    for connection in reversed(pool):  # the last one's answer shows that all have been accepted
        connection.sendall(b"GET /healthcheck HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def test_a_coordinator_answers_another_user_only_about_its_health(cleanup, tmp_path):
    valkey = services.Valkey(cleanup, tmp_path)
    api = Api()
    command = [sys.executable, "-m", "kvloom", "coordinator", "--fleet", valkey.url, "--http", api.endpoint]
    services.ServerProcess(cleanup, command, lambda: services.is_port_listening(port_of(api)))
    requests = [("GET", "/health", None), ("GET", "/healthz", None), ("GET", "/instances", None)]
    requests += [("POST", f"/directory/{route}", TARGET) for route in ("lookup", "blend-lookup")]
    assert [status for status, _ in send_as(STRANGER, api.endpoint, requests)] == [200, 200, 401, 401, 401]
    assert api.send("POST", "/directory/lookup", TARGET)[0] == 200
    valkey.kill()
    ((status, text),) = send_as(STRANGER, api.endpoint, requests[:1])
    assert status == 503
    assert str(valkey.port) not in text
    assert str(valkey.port) in api.send("GET", "/health")[1]["error"]


def port_of(api):
    return int(api.endpoint.partition(":")[2])


@pytest.mark.parametrize("transport", ["HTTP", "the socket"])
def test_each_change_is_logged_with_its_caller_and_no_secret(transport, open_cache, engine, tmp_path, caplog):
    api = Api()
    cache = open_cache(http=api.endpoint, disk=tmp_path)
    engine.store(cache, FOUR)

    def run(name, fields):
        if transport == "HTTP":
            assert api.send("POST", f"/{name}", fields)[0] == 200
        else:
            kvloom.Admin(cache.address).call(name, **fields)

    for name in ("explain", "list"):
        run(name, TARGET)
    assert not caplog.messages

    key = kvloom.chunk_keys(FOUR, MODEL, CHUNK)[0].hex()
    first_tokens = f"{FOUR.tokens[0]}, {FOUR.tokens[1]}"
    changes = dict.fromkeys(("pin", "unpin", "prefetch"), TARGET) | {"move": TARGET | {"to": "disk"}}
    changes |= {"quota": {"salt": SALT, "memory": 0}, "clear": {"salt": SALT, "keys": [key]}}
    for name, fields in changes.items():
        caplog.clear()
        run(name, fields)
        (line,) = caplog.messages
        assert line.startswith(f"uid {os.geteuid()} ")
        assert f"over {transport} asked for {name} " in line
        assert tenant_digest(SALT) in line
        assert not [secret for secret in (SALT, key, first_tokens) if secret in line]


def test_a_private_daemon_logs_changes_through_lmcaches_routes(open_cache, capfd):
    api = Api()
    open_cache(engine_id=str(uuid.uuid4()), http=api.endpoint)
    assert api.send("PUT", "/quota/a-secret-salt", {"limit_gb": 0})[0] == api.send("POST", "/cache/clear")[0] == 200
    log = capfd.readouterr().err
    assert "over HTTP asked for quota" in log
    assert "over HTTP asked for clear" in log
    assert "a-secret-salt" not in log
