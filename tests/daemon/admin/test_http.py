"""The daemon's HTTP API: its metrics, and the commands that it takes and refuses."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import CHUNK, ENTRY, RECORD, Api, hit, prompt, wait_until

ROOT = Path(__file__).parents[3]
FOUR = prompt(4 * CHUNK, salt="a")
KEY = "0123456789abcdef"


def samples(api):
    families = text_string_to_metric_families(api.send("GET", "/metrics")[1])
    return [sample for family in families for sample in family.samples]


@pytest.fixture
def busy_api(open_cache, engine, tmp_path):
    """Return the API of a daemon that has seen a miss, a hit from each tier, a blend, a bypass and a fault."""
    api = Api()
    cache = open_cache(http=api.endpoint, disk=tmp_path)
    cache.note_prefill(100, 1.0)
    hit(cache, FOUR)
    engine.store(cache, FOUR, tiers=["disk"])
    cache.flush()
    engine.load(cache, FOUR)
    engine.load(cache, FOUR)
    cache.note_request(prompt(CHUNK + 1), {}, blended={"memory": CHUNK})
    cache.notes.leave_to_adapter(bypasses={'odd "one"\n': 1}, not_blended={"cost": 1})
    cache.faults["timeout"] += 1
    # The client sends its metrics in the background.
    wait_until(lambda: any(sample.name == "kvloom_faults_total" for sample in samples(api)))
    return api


def test_the_metrics_count_what_happened(busy_api):
    found = {}
    for sample in samples(busy_api):
        found[sample.name.removeprefix("kvloom_"), *sample.labels.values()] = sample.value
    wanted = {
        ("requests_total",): 4,
        ("prompt_tokens_total",): 13 * CHUNK + 1,
        ("hit_tokens_total", "exact", "disk"): 4 * CHUNK,
        ("hit_tokens_total", "exact", "memory"): 4 * CHUNK,
        ("hit_tokens_total", "blended", "memory"): CHUNK,
        ("bypasses_total", 'odd "one"\n'): 1,
        ("loaded_bytes_total",): 8 * ENTRY,
        ("stored_bytes_total",): 4 * ENTRY,
        ("tier_read_bytes_total", "disk"): 4 * RECORD,
        ("tier_bytes", "disk"): 4 * RECORD,
        ("latency_seconds_count", "load"): 2,
        ("prefill_seconds_saved_total",): pytest.approx(8 * CHUNK / 100),
        ("estimated_hit_tokens_total", "1"): 8 * CHUNK,
        ("engine_pool_bytes",): 0,
        ("leases",): 0,
        ("healthy",): 1,
    }
    assert {name: found.get(name) for name in wanted} == wanted
    assert sum(value for name, value in found.items() if name[0] == "missed_tokens_total") == 4 * CHUNK + 1


def unknown_in(query, known):
    """Return a query's metrics and labels that no sample has. It knows as much PromQL as the dashboard uses."""
    names = re.findall(r"kvloom_\w+", query)
    labels = {label for name in names for sample in known if sample.name == name for label in sample.labels.items()}
    asked = {label for group in re.findall(r"by \((.*?)\)", query) for label in group.split(", ")}
    asked |= set(re.findall(r"{{(\w+)}}", query))
    unknown_metrics = set(names) - {sample.name for sample in known}
    unknown_labels = asked - {"instance", *dict(labels)}
    unknown_values = set(re.findall(r'(\w+)="(\w+)"', query)) - labels
    return unknown_metrics | unknown_labels | unknown_values


def test_each_query_of_the_dashboard_finds_its_metrics_and_labels(busy_api):
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    known = samples(busy_api)
    queries = [f"{target['expr']} {target['legendFormat']}" for panel in panels for target in panel["targets"]]
    assert len(queries) > 10
    assert all("kvloom_" in query and not unknown_in(query, known) for query in queries)
    assert len(unknown_in('sum by (tire) (kvloom_hit_tokens_total{kind="exakt"}) / kvloom_tokens_total', known)) == 3


def test_the_manual_names_each_metric_and_no_other(busy_api):
    named = {name for page in ROOT.glob("docs/**/*.md") for name in re.findall(r"`(kvloom_\w+)", page.read_text())}
    assert named == {re.sub("_(bucket|count|sum)$", "", sample.name) for sample in samples(busy_api)}


def test_commands_come_as_json_bodies_and_queries(open_cache, engine):
    api = Api()
    cache = open_cache(http=api.endpoint)
    engine.store(cache, FOUR)
    target = {"tokens": FOUR.tokens, "salt": "a"}
    assert api.send("POST", "/pin", b"\xef\xbb\xbf" + json.dumps(target).encode())[1]["tokens"] == 4 * CHUNK
    assert len(api.send("GET", "/list?salt=a&limit=3")[1]["entries"]) == 3
    assert api.send("POST", "/clear", {"salt": "a", "force": True})[0] == 200
    assert hit(cache, FOUR) == 0
    assert api.send("POST", "/explain", target)[1]["reason"] == "cleared"


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"headers": {"Origin": "http://page.example"}}, 403),
        ({"headers": {"Sec-Fetch-Site": "cross-site"}}, 403),
        ({"headers": {"Host": "rebound.example:8080"}}, 403),
        ({"method": "GET"}, 405),
        ({"path": "/clear?tier=disk"}, 400),
        ({"body": b"[" * 100_000}, 400),
        ({"body": b'{"all": true, "salt": "\xff"}'}, 400),
        ({"body": b" " * ((16 << 20) + 1)}, 413),
        ({}, 200),
    ],
)
def test_only_a_well_formed_request_of_a_program_changes_the_cache(open_cache, engine, request_, status):
    api = Api()
    cache = open_cache(http=api.endpoint)
    engine.store(cache, FOUR)
    assert api.send(**{"method": "POST", "path": "/clear", "body": {"all": True}} | request_)[0] == status
    assert bool(hit(cache, FOUR)) == (status != 200)


def test_a_key_guards_all_but_the_liveness_probe(open_cache, engine):
    api = Api()
    cache = open_cache(http=api.endpoint, http_key=KEY)
    engine.store(cache, FOUR)
    asked = [("POST", "/clear", {"all": True}), ("POST", "/cache/clear"), ("GET", "/metrics"), ("GET", "/config")]
    for headers in ({}, {"Authorization": f"Bearer {KEY}x"}):
        assert {api.send(*request, headers=headers)[0] for request in asked} == {401}
    assert api.send("GET", "/healthcheck")[0] == 200
    assert hit(cache, FOUR)
    answers = [
        api.send(*request, headers={"Authorization": f"Bearer {KEY}", "Host": "node.example"}) for request in asked
    ]
    assert {status for status, _ in answers} == {200}
    assert KEY not in str(answers)
