"""Object stores as they are deployed: under a bound and a heavy load, behind a proxy, and with a profile's keys."""

import contextlib
import http.client
import http.server
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from kvloom.core import record
from kvloom.core.record import Header
from kvloom.store.tiers import size_limit
from kvloom.store.tiers.schemes import open_tiers

from services import PASSWORD, backend_of, free_port
from support import CHUNK, Engine, prompt, wait_until

PAYLOAD = [memoryview(b"some KV.")]
RECORD_BYTES = 4096 + 8


def make_header(number):
    return Header(number.to_bytes(32, "little"), bytes(32), 0, 1, "model", "", 1, 1, 8)


class Proxy(http.server.ThreadingHTTPServer):
    """An HTTP proxy to one server on loopback. It records requests, and delays deletes while `deleting` is clear."""

    request_queue_size = 512

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), ForwardingHandler)
        self.target = target
        self.requests = []
        self.deleting = threading.Event()
        self.deleting.set()
        self.option = f"proxy_url=http://127.0.0.1:{self.server_port}"

    def deletes(self):
        return [request for request in self.requests if request.is_delete]


class ForwardingHandler(http.server.BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.is_delete = self.command == "DELETE" or url.query.startswith("delete")
        self.server.requests.append(self)
        if self.is_delete:
            self.server.deleting.wait()
        with contextlib.closing(http.client.HTTPConnection(self.server.target)) as server:
            server.request(self.command, f"{url.path}?{url.query}", body, dict(self.headers))
            reply = server.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(reply.read())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@pytest.fixture(autouse=True)
def hide_users_aws_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))


@pytest.fixture
def proxy(service, cleanup):
    server = cleanup.enter_context(Proxy(service("s3").address))
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    cleanup.callback(server.shutdown)
    cleanup.callback(server.deleting.set)
    return server


@pytest.fixture
def open_tier(cleanup):
    return lambda url: cleanup.enter_context(contextlib.closing(next(open_tiers(url))))


def count_records(url):
    return len(list(backend_of(url).listing()))


def without_keys(url):
    return "s3://" + url.partition("@")[2]


def round_trip(cache):
    request = prompt(CHUNK)
    Engine().store(cache, request, tiers=["remote"])
    return cache.flush() and Engine().load(cache, request) == CHUNK


def test_what_other_nodes_wrote_is_counted_in_full_and_deleted_in_one_request(service, proxy, open_tier):
    url = service("s3").fresh_url()
    backend = backend_of(url)
    with ThreadPoolExecutor(4) as pool:
        headers = map(make_header, range(60))
        list(pool.map(lambda header: backend.put(header.key, record.build_record(header, PAYLOAD)), headers))
    proxy.deleting.clear()
    tier = open_tier(f"{url}&size={10 * RECORD_BYTES}&timeout=60&{proxy.option}")
    wait_until(proxy.deletes)
    assert tier.used == 60 * RECORD_BYTES
    proxy.deleting.set()
    wait_until(lambda: tier.used == 10 * RECORD_BYTES)
    assert (count_records(url), len(proxy.deletes())) == (10, 1)


def test_a_bucket_stays_near_its_size_under_writes_without_a_pause(service, open_tier):
    url = service("s3").fresh_url()
    tier = open_tier(f"{url}&size={40 * RECORD_BYTES}&timeout=60")
    wait_until(lambda: tier.used == 0)
    sizes = []

    def write(number):
        assert tier.write(make_header(number), PAYLOAD, ())
        if number % 25 == 0:
            sizes.append(count_records(url))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(300)))
    assert 40 <= max(sizes) <= 60
    wait_until(lambda: tier.used == 40 * RECORD_BYTES and count_records(url) == 40)


def test_writes_stop_while_deletes_hang_and_the_figure_is_true(service, proxy, open_tier, monkeypatch):
    monkeypatch.setattr(size_limit, "MAX_BLOCK_SECONDS", 0.1)
    proxy.deleting.clear()
    url = service("s3").fresh_url()
    tier = open_tier(f"{url}&size={5 * RECORD_BYTES}&timeout=60&{proxy.option}")
    wait_until(lambda: tier.used == 0)
    with pytest.raises(OSError, match="over its size"):
        for number in range(30):
            tier.write(make_header(number), PAYLOAD, ())
    assert tier.used == count_records(url) * RECORD_BYTES == 6 * RECORD_BYTES
    proxy.deleting.set()
    wait_until(lambda: tier.used == 5 * RECORD_BYTES)
    assert tier.write(make_header(99), PAYLOAD, ())


@pytest.mark.parametrize("prefix", ["", "aws_"])
def test_options_of_the_http_client_take_effect(prefix, service, proxy, open_cache):
    options = f"{prefix}allow_http=true&{prefix}{proxy.option}&user_agent=tests&connect_timeout=9s"
    assert round_trip(open_cache(remote=f"{service('s3').fresh_url()}&{options}"))
    assert {request.headers["User-Agent"] for request in proxy.requests} == {"tests"}


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("allow_http=perhaps", "allow_http.*boolean"),
        ("allow_http=false", "allow_http=false forbids"),
        ("proxy_url=::", "proxy_url"),
        ("proxy_ulr=http://127.0.0.1:1", "proxy_ulr"),
        ("root_certificate=/missing.crt", "cannot read /missing.crt"),
        ("endpoint=127.0.0.1:1", "http://HOST:PORT"),
        ("session_token=copied%0A", "'session_token'.*line break"),
        ("profile=missing", "profile .missing. could not be found"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(option, cause):
    with pytest.raises(ValueError, match=cause):
        backend_of(f"s3://key:dummy@bucket?endpoint=http://127.0.0.1:1&region=us-east-1&{option}")


def test_a_proxy_that_is_down_is_named_without_its_password(service, open_tier):
    tier = open_tier(f"{service('s3').fresh_url()}&proxy_url=http://user:hunter2%40127.0.0.1:{free_port()}")
    with pytest.raises(OSError, match="through its proxy_url: Connection refused") as caught:
        tier.check()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("source", ["variable", "option", "default", "process"])
def test_a_profiles_keys_sign_every_request(source, service, proxy, open_cache, tmp_path, monkeypatch):
    url = f"{without_keys(service('s3').fresh_url())}&{proxy.option}"
    if source == "process":
        keys = {"Version": 1, "AccessKeyId": "dummy-key", "SecretAccessKey": PASSWORD}
        (tmp_path / "keys.py").write_text(f"import json; print(json.dumps({keys}))")
        (tmp_path / "config").write_text(f"[profile team]\ncredential_process = {sys.executable} {tmp_path}/keys.py\n")
    else:
        section = "default" if source == "default" else "team"
        lines = f"[{section}]\naws_access_key_id = dummy-key\naws_secret_access_key = {PASSWORD}\n"
        (tmp_path / "credentials").write_text(lines)
    if source in ("variable", "process"):
        monkeypatch.setenv("AWS_PROFILE", "team")
    assert round_trip(open_cache(remote=f"{url}&profile=team" if source == "option" else url))
    assert all("Credential=dummy-key/" in request.headers.get("Authorization", "") for request in proxy.requests)


def test_a_profile_without_keys_sends_nothing_and_says_so(service, proxy, open_cache, tmp_path, monkeypatch):
    url = f"{without_keys(service('s3').fresh_url())}&{proxy.option}"
    (tmp_path / "config").write_text("[profile team]\nregion = us-east-1\n")
    monkeypatch.setenv("AWS_PROFILE", "team")
    with open_cache(remote=url) as cache:
        assert not round_trip(cache)
        wait_until(lambda: "profile 'team' has no credentials" in cache.stats()["trouble"].get("remote", ""))
    assert not proxy.requests
    monkeypatch.delenv("AWS_PROFILE")  # with no keys anywhere, a store that is open to all can still be used
    open_cache(remote=url)
    wait_until(lambda: proxy.requests)
    assert "Authorization" not in proxy.requests[0].headers
