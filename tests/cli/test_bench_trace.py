"""`kvloom bench trace`, against a small HTTP server that caches prefixes of words."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvloom.cli.bench.trace_replay import ReplayOptions, ShortenedPrompts, make_table, measure
from kvloom.cli.simulate.trace import PrefixKeyTable, Trace, TraceRequest

from support import kvloom_command


class Endpoint(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps(self.server.listing))

    def do_POST(self):
        server = self.server
        words = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"].split()
        if len(words) > 1000:
            return self.reply(400, "the context has 1000 tokens")
        usage = {"prompt_tokens": len(words)}
        if server.reports_hits:
            hit = max((shared_words(words, earlier) for earlier in server.prompts), default=0)
            usage["prompt_tokens_details"] = {"cached_tokens": hit // 20 * 20}
        time.sleep(server.delay)
        server.prompts.append(words)
        return self.reply(200, f"data: {json.dumps({'choices': [{'text': 'a'}], 'usage': usage})}\n\ndata: [DONE]\n\n")

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.listing = {"data": [{"id": "tiny"}]}
        server.prompts = []
        server.reports_hits = True
        server.delay = 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def shared_words(first, second):
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def make_trace(*prompts, sessions=None, pause=None):
    """Return a trace with a request for each text, in which each letter is an entry of 1,000 tokens."""
    table = PrefixKeyTable()
    requests = [
        TraceRequest(
            1000 * len(ids),
            table.keys_for(ids),
            [1000] * len(ids),
            session=sessions and sessions[index],
            time=pause and index * pause,
        )
        for index, ids in enumerate(prompts)
    ]
    return Trace("test", requests)


def replay(endpoint, trace, max_tokens=400, **options):
    return measure(endpoint.url, None, trace, ReplayOptions(max_tokens, **options), lambda _: None)


@pytest.mark.parametrize(("max_tokens", "lengths"), [(333, [333, 249, 166]), (10**6, [4000, 3000, 2000])])
def test_shortened_prompts_keep_their_proportions_and_share_what_they_shared(max_tokens, lengths):
    requests = make_trace("abcd", "abx", "xb").requests
    whole, branch, other = (ShortenedPrompts(requests, max_tokens, 0).text(index).split() for index in range(3))
    assert [len(whole), len(branch), len(other)] == lengths
    assert 0 <= shared_words(whole, branch) - lengths[2] < 4  # random words may agree by chance
    assert shared_words(whole, other) < 4
    assert shared_words(whole, ShortenedPrompts(requests, max_tokens, 1).text(0).split()) < 4


def test_the_command_reports_the_tokens_that_the_endpoint_computed(endpoint, tmp_path):
    turns = [{"t": time, "in": 256 * length, "hash_ids": list(range(4 * length))} for time, length in [(0, 2), (1, 4)]]
    for name in "abc":
        (tmp_path / f"{name}.json").write_text(json.dumps({"requests": turns}))
    flags = ["--url", endpoint.url, "--tokens", 400, "--sessions", 1, "--requests", 4, "--json"]
    results = json.loads(kvloom_command("bench", "trace", tmp_path, *flags).stdout)
    assert [len(words) for words in endpoint.prompts[1:]] == [200, 400, 200, 400]
    assert (results["model"], results["prompt_tokens"], results["computed_tokens"]) == ("tiny", 1200, 800)
    assert results["hit_rate"] == results["best_hit_rate"] == 1 / 3


@pytest.mark.parametrize(("sessions", "num_computed"), [("aa", 400), ("ab", 600)])
def test_a_turn_waits_for_the_one_before_it_in_its_session(endpoint, sessions, num_computed):
    endpoint.delay = 0.3
    results = replay(endpoint, make_trace("ab", "abcd", sessions=sessions), concurrency=2)
    assert results["computed_tokens"] == num_computed


def test_pauses_are_kept_only_if_asked_for(endpoint):
    trace = make_trace("a", "ab", pause=3000)
    assert replay(endpoint, trace, speedup=10_000)["seconds"] > 0.29
    assert replay(endpoint, trace)["seconds"] < 3000
    with pytest.raises(ValueError, match="timestamp"):
        replay(endpoint, make_trace("a"), speedup=2)


def test_hits_that_the_endpoint_does_not_report_are_not_called_misses(endpoint):
    endpoint.reports_hits = False
    results = replay(endpoint, make_trace("a", "ab"))
    assert (results["computed_tokens"], results["hit_rate"]) == (None, None)
    assert "not reported" in make_table(results).columns[1].cells
    assert "--enable-prompt-tokens-details" in make_table(results).caption


@pytest.mark.parametrize(("listing", "cause"), [({"data": []}, "lists no model"), ({"models": []}, "field `data`")])
def test_an_endpoint_that_names_no_model_is_refused_with_the_cause(endpoint, listing, cause):
    endpoint.listing = listing
    with pytest.raises(ValueError, match=cause):
        replay(endpoint, make_trace("a"))


def test_a_logged_answer_is_no_part_of_the_best_hit_rate(endpoint):
    trace = make_trace("a", "abc")
    trace.requests[0].answer_entries[b"not repeated"] = 1000
    assert replay(endpoint, trace)["best_hit_rate"] == 1 / 4


def test_a_prompt_that_the_endpoint_refuses_ends_the_replay_with_its_reason(endpoint):
    with pytest.raises(ValueError, match="400: the context has 1000 tokens"):
        replay(endpoint, make_trace("a", "ab", "a"), max_tokens=2000, concurrency=2)
