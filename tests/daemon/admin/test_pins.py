"""The commands that manage what is cached: list, clear, pin, quota, move and prefetch."""

import dataclasses
import signal
import threading
import time

import pytest

import kvloom
from kvloom.daemon.admin import state, tier_ops
from kvloom.store.tiers.disk import DiskTier

from services import free_port
from support import CHUNK, ENTRY, MODEL, RECORD, Engine, hit, prompt, records, wait_until

TWO = prompt(2 * CHUNK, seed=100)
FOUR = prompt(4 * CHUNK)
SECOND = dataclasses.replace(MODEL, fingerprint="second model")


def flood(cache, count=12, **identity):
    """Store other prompts, to force eviction. Each is also hit, so that no eviction policy ranks it low."""
    for seed in range(1, count + 1):
        asked = prompt(2 * CHUNK, seed, **identity)
        Engine().store(cache, asked)
        hit(cache, asked)
        cache.flush()


def tiers(cache, asked):
    """Return how many tokens of a prompt's hit are on each tier."""
    with cache.lookup(asked) as found:
        return found.tiers


def group_rows(listed):
    """Return the tier, the start of the tenant, the tokens and the bytes of each group that `list` gave."""
    return [(group["tier"], group["tenant"][:8], group["tokens"], group["bytes"]) for group in listed["groups"]]


@pytest.fixture
def cache(open_cache, tmp_path):
    return open_cache(memory=8 * ENTRY, disk=tmp_path / "disk", disk_size=12 * RECORD)


def test_list_gives_each_tiers_models_and_tenants_also_after_a_restart(open_cache, engine, tmp_path, admin_of):
    cache = open_cache(disk=tmp_path)
    engine.store(cache, FOUR)
    engine.store(cache, prompt(CHUNK, salt="secret"))
    rows = group_rows(admin_of(cache).list())
    tenant = kvloom.core.keys.tenant_digest("secret")[:8]
    on_disk = [("disk", "unsalted", 4 * CHUNK, 4 * RECORD), ("disk", tenant, CHUNK, RECORD)]
    assert rows == [*on_disk, ("memory", "unsalted", 4 * CHUNK, 4 * ENTRY), ("memory", tenant, CHUNK, ENTRY)]
    cache.close()
    listed = admin_of(open_cache(disk=tmp_path)).list(limit=2)
    assert group_rows(listed) == on_disk
    assert len(listed["entries"]) == 2
    assert "secret" not in str(listed)


@pytest.mark.parametrize(
    ("filters", "left"),
    [
        ({"salt": "a"}, [0, 1, 1, 0]),
        ({"tenant": "unsalted"}, [1, 1, 0, 1]),
        ({"model": "seco"}, [1, 1, 1, 0]),
        ({"model": MODEL, "salt": "a"}, [0, 1, 1, 1]),
        ({"tokens": TWO.tokens, "salt": "b"}, [1, 0, 1, 1]),
        ({"tier": "memory"}, [1, 1, 1, 1]),
        ({"all": True}, [0, 0, 0, 0]),
    ],
)
def test_clear_removes_what_is_named_from_every_tier_and_nothing_else(cache, admin_of, filters, left):
    second = cache.for_model(SECOND)
    stored = [  # in the order of `left`
        (cache, prompt(2 * CHUNK, 100, salt="a")),
        (cache, prompt(2 * CHUNK, 100, salt="b")),
        (cache, prompt(2 * CHUNK, 100)),
        (second, prompt(2 * CHUNK, 100, salt="a")),
    ]
    for view, each in stored:
        Engine(view.model).store(view, each)
    assert not admin_of(cache).clear(**filters)["failed"]
    assert [Engine(view.model).load(view, each) // (2 * CHUNK) for view, each in stored] == left


def test_clearing_a_model_takes_its_lossy_and_blended_kv_too(open_cache, engine, admin_of):
    cache = open_cache(blend=True)
    engine.store(cache, FOUR, approximate_from=CHUNK)
    engine.store(cache.with_settings(codec="int8"), TWO)
    cache.flush()
    assert len(admin_of(cache).list()["groups"]) == 3
    admin_of(cache).clear(model=MODEL)
    assert cache.stats()["entries"] == 0
    assert not cache.match(FOUR)


def test_clearing_a_prompt_takes_its_blended_kv_too(open_cache, engine, admin_of):
    cache = open_cache(blend=True)
    asked = prompt(4 * CHUNK + 20)
    engine.store(cache, asked, approximate_from=CHUNK)
    admin_of(cache).clear(asked)
    assert cache.stats()["entries"] == 0


def test_a_model_that_nothing_answers_to_is_an_error_and_no_empty_clear(open_cache, engine, tmp_path, admin_of):
    cache = open_cache(disk=tmp_path)
    cache.introduce("org/model")
    engine.store(cache, TWO)
    cache.close()
    admin = admin_of(open_cache(SECOND, disk=tmp_path))
    with pytest.raises(ValueError, match="no engine with the model 'org/model' has joined"):
        admin.clear(model="org/model")
    assert admin.clear(model=MODEL.fingerprint[:4])["cleared"]["disk"]["entries"] == 2


def test_the_start_of_a_fingerprint_means_one_model_on_all_tiers(open_cache, tmp_path, admin_of):
    tiers = {"disk": tmp_path / "disk", "remote": f"file://{tmp_path}/shared"}
    for tier in tiers:
        model = dataclasses.replace(MODEL, fingerprint=f"model on {tier}")
        with open_cache(model, **tiers) as cache:
            Engine(model).store(cache, TWO, tiers=[tier])
    with pytest.raises(ValueError, match="2 fingerprints start with"):
        admin_of(open_cache(**tiers)).clear(model="model on")
    assert len(records(tmp_path)) == 4


@pytest.fixture
def slow_disk(monkeypatch):
    write = DiskTier.write

    def slow_write(*arguments):
        time.sleep(0.1)
        return write(*arguments)

    monkeypatch.setattr(DiskTier, "write", slow_write)


def test_clearing_ram_loses_no_write_that_is_queued(cache, engine, admin_of, slow_disk):
    whole = prompt(8 * CHUNK)
    engine.store(cache, whole)
    admin_of(cache).clear(tier="memory")
    assert cache.flush()
    assert tiers(cache, whole) == {"disk": 8 * CHUNK}


def test_a_clear_says_if_a_tier_was_too_far_behind(cache, engine, admin_of, monkeypatch):
    writing = threading.Event()
    may_write = threading.Event()

    def stuck(*arguments, write=DiskTier.write):
        writing.set()
        may_write.wait()
        return write(*arguments)

    monkeypatch.setattr(DiskTier, "write", stuck)
    monkeypatch.setattr(tier_ops, "TIER_TIMEOUT_SECONDS", 0.01)
    engine.store(cache, prompt(8 * CHUNK))
    assert writing.wait(30)
    failed = admin_of(cache).clear(all=True)["failed"]
    may_write.set()
    assert "behind" in failed["disk"]


def test_a_load_that_is_under_way_outlives_a_clear(cache, engine, admin_of):
    engine.store(cache, FOUR)
    engine.wipe()
    layers = cache.retrieve_layers(FOUR, engine.pages, engine.blocks)
    next(layers)
    admin_of(cache).clear(all=True)
    flood(cache, 3)
    assert engine.check(FOUR, list(layers)[-1].mask) == 4 * CHUNK


@pytest.mark.parametrize(("tier", "after"), [("memory", {"memory": 2 * CHUNK}), ("disk", {"disk": 2 * CHUNK})])
def test_a_pin_outlasts_a_flood_and_an_unpinned_prompt_does_not(cache, engine, admin_of, tier, after):
    engine.store(cache, TWO)
    admin = admin_of(cache)
    assert admin.pin(TWO, tier=tier)["tokens"] == 2 * CHUNK
    flood(cache, 30)
    assert admin.explain(TWO)["exact_tokens"] == after
    assert admin.unpin(TWO)["unpinned"]
    assert not admin.pins()["pins"]
    flood(cache, 30, salt="more")
    assert hit(cache, TWO) == 0


def test_a_pin_takes_the_prompts_media_adapter_salt_and_tail(open_cache, engine, admin_of):
    identity = {"media": [kvloom.Media(b"\xff", 3, 4)], "adapter": "lora", "salt": "a", "tags": {"b": "c"}}
    cache = open_cache(tail=True)
    asked = prompt(CHUNK + 20, **identity)
    engine.store(cache, asked)
    for name in identity:
        with pytest.raises(ValueError, match="none of this prompt is cached"):
            admin_of(cache).pin(
                prompt(CHUNK + 20, **{field: value for field, value in identity.items() if field != name})
            )
    assert admin_of(cache).pin(asked)["tokens"] == CHUNK + 16


def test_pins_cannot_take_all_of_a_tier(cache, engine, admin_of):
    whole = prompt(8 * CHUNK)
    engine.store(cache, whole)
    with pytest.raises(ValueError, match="does not fit"):
        admin_of(cache).pin(whole)
    assert admin_of(cache).pin(FOUR)["bytes"] == admin_of(cache).pin(FOUR, name="again")["bytes"] == 4 * ENTRY
    assert cache.stats()["pinned_memory_bytes"] == 4 * ENTRY
    assert not cache.stats()["leases"]


def test_a_pin_ends_at_its_ttl(cache, engine, admin_of):
    engine.store(cache, TWO)
    assert admin_of(cache).pin(TWO, ttl="1s")["expires"] > time.time()
    wait_until(lambda: not cache.stats()["pinned_memory_bytes"])


def test_clear_spares_a_pin_unless_it_is_forced(cache, engine, admin_of):
    engine.store(cache, TWO)
    admin = admin_of(cache)
    admin.pin(TWO)
    assert admin.clear(all=True)["pinned_entries"] == 2
    assert tiers(cache, TWO) == {"memory": 2 * CHUNK}
    admin.clear(all=True, force=True)
    assert hit(cache, TWO) == 0
    assert admin.pins()["pins"][0]["missing_entries"] == 2


def test_a_pin_on_disk_neither_ends_one_in_ram_nor_keeps_ram_from_a_clear(cache, engine, admin_of):
    engine.store(cache, TWO)
    admin = admin_of(cache)
    name = admin.pin(TWO)["name"]
    admin.pin(TWO, tier="disk")
    assert cache.stats()["pinned_memory_bytes"] == 2 * ENTRY
    admin.unpin(name=name)
    admin.clear(all=True)
    assert tiers(cache, TWO) == {"disk": 2 * CHUNK}


@pytest.mark.parametrize("disk", [True, False])
def test_pins_and_quotas_survive_a_kill(start_daemon, open_cache, engine, tmp_path, admin_of, disk):
    flags = ["--disk", tmp_path] if disk else []
    daemon = start_daemon(*flags)
    cache = open_cache(address=daemon.address)
    engine.store(cache, TWO)
    admin = admin_of(cache)
    admin.pin(TWO, name="system")
    admin.quota("a", memory=ENTRY)
    cache.flush()
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert [pin["name"] for pin in admin.pins()["pins"]] == ["system"]
    num_entries = 2 if disk else 0  # the daemon loads them back into RAM by itself
    wait_until(lambda: cache.stats().get("entries") == num_entries)
    assert engine.store(cache, prompt(4 * CHUNK, salt="a")) == CHUNK


def test_a_smaller_disk_at_a_restart_keeps_what_is_pinned(open_cache, engine, tmp_path, admin_of):
    cache = open_cache(disk=tmp_path)
    engine.store(cache, TWO)
    admin_of(cache).pin(TWO, tier="disk")
    flood(cache, 3)
    cache.close()
    cache = open_cache(disk=tmp_path, disk_size=2 * RECORD)
    cache.flush()
    assert len(records(tmp_path)) == 2
    assert engine.load(cache, TWO) == 2 * CHUNK


def test_daemons_that_share_a_disk_honour_each_others_pins(open_cache, engine, tmp_path, admin_of):
    first, second = (open_cache(disk=tmp_path, disk_size=6 * RECORD) for _ in range(2))
    engine.store(first, TWO)
    admin_of(first).pin(TWO, tier="disk")
    admin_of(second).quota("a", disk="1MiB")
    flood(second)
    assert hit(second, TWO, tiers=["disk"]) == 2 * CHUNK
    wait_until(lambda: len(admin_of(first).quotas()["tenants"]) == 2)


def test_a_damaged_state_file_is_reported_and_never_overwritten(open_cache, engine, tmp_path, admin_of, monkeypatch):
    monkeypatch.setattr(state, "POLL_SECONDS", 0.05)
    file = tmp_path / "state.json"
    file.write_text('{"pins": ')
    cache = open_cache(disk=tmp_path)
    assert engine.store(cache, TWO) == 2 * CHUNK
    assert "mend or remove" in cache.stats()["trouble"]["state"]
    with pytest.raises(OSError, match="mend or remove"):
        admin_of(cache).pin(TWO)
    assert file.read_text() == '{"pins": '
    file.unlink()
    wait_until(lambda: cache.stats()["healthy"])
    admin_of(cache).pin(TWO)
    file.unlink()
    wait_until(file.exists)


@pytest.mark.parametrize("quota", [{"salt": "loud"}, {"tenant": "default"}, {"salt": "someone else"}])
def test_a_tenant_at_its_quota_evicts_only_itself(cache, engine, admin_of, quota):
    engine.store(cache, TWO)
    admin_of(cache).quota(**quota, memory=4 * ENTRY, disk=6 * RECORD)
    flood(cache, 30, salt="loud")
    is_limited = quota.get("salt") != "someone else"  # that case is the control
    kept_tokens = 2 * CHUNK if is_limited else 0
    assert [hit(cache, TWO, tiers=[tier]) for tier in ("memory", "disk")] == [kept_tokens, kept_tokens]
    assert engine.load(cache, prompt(2 * CHUNK, 30, salt="loud")) == 2 * CHUNK


def test_a_lowered_quota_applies_at_once_and_none_lifts_it(cache, engine, admin_of):
    salted = prompt(4 * CHUNK, salt="a")
    engine.store(cache, salted)
    cache.flush()
    usage = admin_of(cache).quota("a", memory=ENTRY, disk=2 * RECORD)
    assert (usage["memory_bytes"], usage["disk_bytes"]) == (ENTRY, 2 * RECORD)
    assert engine.load(cache, salted) == 2 * CHUNK  # it streams through the one entry that it may have
    assert admin_of(cache).quota("a", memory="none")["disk_quota"] == 2 * RECORD
    assert engine.store(cache, salted) == 4 * CHUNK


def test_move_and_prefetch_take_a_prompt_down_and_up_again(open_cache, engine, tmp_path, admin_of):
    cache = open_cache(memory=20 * ENTRY, disk=tmp_path / "disk", remote=f"file://{tmp_path}/shared")
    long = prompt(20 * CHUNK)
    engine.store(cache, long, tiers=["memory"])
    admin = admin_of(cache)
    for source, to in (("memory", "disk"), ("disk", "remote"), ("memory", "remote")):
        assert admin.move(long, source=source, to=to) == {
            "tokens": len(long),
            "cached_tokens": len(long),
            "entries_left": 0,
        }
    assert tiers(cache, long) == {"remote": len(long)}
    assert not records(tmp_path / "disk")
    assert admin.prefetch(long)["tokens"] == len(long)
    assert tiers(cache, long) == {"memory": len(long)}
    assert engine.load(cache, long) == len(long)


def test_a_move_keeps_what_its_destination_has_no_room_for(open_cache, engine, tmp_path, admin_of):
    cache = open_cache(disk=tmp_path, disk_size=RECORD)
    engine.store(cache, FOUR, tiers=["memory"])
    assert admin_of(cache).move(FOUR, to="disk") == {"tokens": CHUNK, "cached_tokens": 4 * CHUNK, "entries_left": 3}
    assert engine.load(cache, FOUR) == 4 * CHUNK


def test_a_move_or_a_prefetch_that_falls_short_names_the_failing_tier(open_cache, engine, admin_of):
    cache = open_cache(remote=f"redis://127.0.0.1:{free_port()}")
    engine.store(cache, TWO)
    wait_until(lambda: not cache.stats()["healthy"])
    admin = admin_of(cache)
    assert [*admin.move(TWO, to="remote")["failed"]] == [*admin.prefetch(FOUR)["failed"]] == ["remote"]
    assert "failed" not in admin.prefetch(TWO)
    assert engine.load(cache, TWO) == 2 * CHUNK


@pytest.mark.parametrize("restart", [False, True])
def test_kv_with_a_ttl_leaves_ram_and_disk_by_itself_even_if_pinned(open_cache, engine, tmp_path, admin_of, restart):
    cache = open_cache(disk=tmp_path)
    engine.store(cache, prompt(2 * CHUNK))
    engine.store(cache.with_settings(ttl="3s"), FOUR)
    admin_of(cache).pin(FOUR)
    if restart:
        cache.close()
        cache = open_cache(disk=tmp_path)
    wait_until(lambda: cache.flush() and len(records(tmp_path)) == 2 and cache.stats()["entries"] == 2)
    assert engine.load(cache, FOUR) == 2 * CHUNK  # what was stored without one stays


def test_an_engine_retains_a_prompt_until_it_lets_go_and_within_half_of_ram(open_cache, engine, admin_of):
    cache = open_cache(memory=6 * ENTRY)
    engine.store(cache, TWO)
    cache.retain("chat", TWO, 300)
    cache.retain("greedy", FOUR, 300)
    flood(cache, 30)
    assert admin_of(cache).explain(TWO)["missed_tokens"] == 0
    assert cache.stats()["refused_retains"] == 1
    cache.retain("chat", TWO, 0)
    flood(cache, 30, salt="more")
    assert hit(cache, TWO) == 0


@pytest.mark.parametrize(
    ("command", "fields", "cause"),
    [
        ("clear", {}, "ask for all"),
        ("clear", {"slat": "a"}, "did you mean 'salt'"),
        ("clear", {"adapter": "a", "all": True}, "only together with a prompt"),
        ("clear", {"tier": "remote"}, "has no remote tier"),
        ("clear", {"tenant": "acme"}, "tenant"),
        ("pin", {"tokens": [-1]}, "token id at position 0"),
        ("pin", {"tokens": [1], "ttl": "soon"}, "bad value for 'ttl'"),
        ("unpin", {"name": "nobody"}, "no pin is called"),
        ("move", {"tokens": [1], "to": "memory"}, "another source"),
        ("quota", {"salt": "a", "memory": "4G"}, "ambiguous"),
        ("quota", {"memory": "4GiB"}, "give a salt"),
        ("explain", {"request": "nobody"}, "none of the last"),
        ("prefetch", {}, "give either"),
        ("pni", {}, "did you mean 'pin'"),
    ],
)
def test_a_bad_command_names_its_cause_and_changes_nothing(cache, engine, admin_of, command, fields, cause):
    engine.store(cache, TWO)
    with pytest.raises(ValueError, match=cause):
        admin_of(cache).call(command, **fields)
    assert tiers(cache, TWO) == {"memory": 2 * CHUNK}
