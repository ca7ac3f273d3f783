"""The faults. Each takes a rig and dice, breaks one part for a while, and mends it."""

import contextlib
import itertools
import os
import random
import resource
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import redis

import kvloom

import services
from soak.board import DEADLINE, LAID, TAKEN
from soak.rig import MEMORY_MIB, VALKEY_MIB
from support import CHUNK, ENTRY, MODEL, Engine, prompt, records

AT_ONCE = 2


def _a_while(dice):
    """Some outlast every deadline."""
    time.sleep(dice.choice([0.1, 0.5, DEADLINE + 1]))


@contextlib.contextmanager
def _one_of(parts, dice):
    with (part := dice.choice(parts)).lock:
        yield part


def _kill(parts, dice):
    with _one_of([part for part in parts if not part.lasting], dice) as part:
        assert part.process.poll() is None, f"{part.name} ended by itself"
        part.kill()
        _a_while(dice)
        part.start()


def _suspend(part, dice):
    (process := psutil.Process(part.process.pid)).suspend()
    _a_while(dice)
    process.resume()


def _pause(parts, dice):
    with _one_of(parts, dice) as part:
        _suspend(part, dice)


def _limit(daemon, kind, most, dice):
    before = daemon.process.rlimit(kind)
    daemon.process.rlimit(kind, (most, before[1]))
    _a_while(dice)
    daemon.process.rlimit(kind, before)


def _damaged(data, dice):
    at = dice.randrange(len(data))
    return data[:at] if dice.random() < 0.3 else data[:at] + bytes([data[at] ^ 1 << dice.randrange(8)]) + data[at + 1 :]


def kill_client(rig, dice):
    _kill(rig.clients, dice)
    time.sleep(3)  # its successor imports torch


def kill_holder(rig, dice):
    """A client that holds a lease, which at a random moment few do."""
    with _one_of([part for part in rig.clients if not part.lasting], dice) as client:
        row, deadline = rig.board.rows[rig.clients.index(client)], time.monotonic() + 20
        row["bait"] = LAID
        while row["bait"] != TAKEN and time.monotonic() < deadline:
            time.sleep(0.01)
        assert client.process.poll() is None, f"{client.name} ended by itself"
        client.kill()
        row["bait"] = 0
        client.start()
    time.sleep(3)


def pause_client(rig, dice):
    row = rig.board.rows[number := dice.randrange(len(rig.clients))]
    with (client := rig.clients[number]).lock:
        row["paused"] = 1
        _suspend(client, dice)
        row["paused"] = 0


def kill_copier(rig, dice):
    for process in rig.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "kvloom.client.copy_process" in process.cmdline():
                process.kill()
    time.sleep(1)


def kill_daemon(rig, dice):
    _kill(rig.daemons, dice)


def restart_daemon(rig, dice):
    with (daemon := rig.daemons[1]).lock:
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0, "a daemon failed as it stopped"
        daemon.start()


def pause_daemon(rig, dice):
    _pause(rig.daemons, dice)


def kill_valkey(rig, dice):
    with rig.valkey.lock:
        rig.valkey.kill()
        _a_while(dice)
        rig.valkey.start()


def pause_valkey(rig, dice):
    _pause([rig.valkey], dice)


def fill_valkey(rig, dice):
    with rig.valkey.lock:
        rig.valkey.call("CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", 1)
        _a_while(dice)
        rig.valkey.call("CONFIG", "SET", "maxmemory", f"{VALKEY_MIB}mb", "maxmemory-policy", "volatile-lru")


def damage_valkey(rig, dice):
    """A flipped bit or a cut, in a third of its records."""
    with rig.valkey.lock, redis.Redis("127.0.0.1", rig.valkey.port, password=services.PASSWORD) as server:
        for name in server.keys("kvloom:v1:*")[::3]:
            if fields := {field: data for field, data in server.hgetall(name).items() if field != b"size" and data}:
                field = dice.choice(sorted(fields))
                server.pipeline().hset(name, field, _damaged(fields[field], dice)).expire(name, 600).execute()
    time.sleep(0.5)


def damage_disk(rig, dice):
    for path in records(dice.choice(rig.daemons).disk)[::3]:
        with contextlib.suppress(OSError), path.open("r+b") as file:
            data = _damaged(file.read() or b"0", dice)
            file.seek(0)
            file.truncate(file.write(data))
    time.sleep(0.5)


def fill_disk(rig, dice):
    """Where no small file system could be mounted, writes fail by a limit on file size instead."""
    with _one_of(rig.daemons, dice) as daemon:
        if not os.path.ismount(daemon.disk):
            return _limit(daemon, resource.RLIMIT_FSIZE, ENTRY // 2, dice)
        done = threading.Thread(target=_a_while, args=(dice,))
        done.start()
        with open(daemon.disk / "filler", "wb", buffering=0) as filler:
            while done.is_alive():  # it also takes what the daemon frees
                try:
                    filler.write(bytes(1 << 20))
                except OSError:
                    time.sleep(0.002)
        return os.unlink(filler.name)


def hog_ram(rig, dice):
    """Another tenant holds all of a daemon's RAM."""
    chunks, engine = (MEMORY_MIB << 20) // ENTRY, Engine()
    with _one_of(rig.daemons, dice) as daemon, kvloom.Cache(MODEL, address=daemon.address, blend=False) as cache:
        hog = prompt(chunks * CHUNK, dice.randrange(4), salt="hog")
        cache.store(hog, engine.pages, [0] * len(hog), tiers=["memory"])
        held = cache.hold(hog, engine.pages)
        _a_while(dice)
        held.release()


def _squeeze(daemon, kind, most, dice):
    """A daemon that stops, or asks for a restart, gets one, as from a supervisor. The lasting one may do neither."""
    with contextlib.suppress(psutil.NoSuchProcess):
        _limit(daemon, kind, most, dice)
    time.sleep(1)
    try:
        if "matcher" not in daemon.admin.status()["trouble"]:
            return
        daemon.kill()
    except OSError:
        daemon.process.wait(30)
    assert not daemon.lasting
    daemon.start()


def squeeze_memory(rig, dice):
    """A daemon can map no more memory, nor start a thread."""
    with (daemon := rig.daemons[1]).lock:
        _squeeze(daemon, resource.RLIMIT_AS, daemon.process.memory_info().vms, dice)


def squeeze_descriptors(rig, dice):
    with _one_of(rig.daemons, dice) as daemon:
        _squeeze(daemon, resource.RLIMIT_NOFILE, 8, dice)


OF_CLIENTS = [kill_client, kill_holder, pause_client, kill_copier]
OF_SERVERS = [kill_daemon, restart_daemon, pause_daemon, kill_valkey, pause_valkey, fill_valkey, damage_valkey]
OF_SERVERS += [damage_disk, fill_disk, hog_ram, squeeze_memory, squeeze_descriptors]


def storm(rig, kinds, seed, enough):
    """Faults that overlap, in shuffled rounds of every kind, until `enough(count)`. It returns their counts."""
    dice, done, lock = random.Random(seed), Counter(), threading.Lock()
    schedule = (kind for _ in itertools.count() for kind in dice.sample(kinds, len(kinds)))

    def strike(_):
        while True:
            with lock:
                if enough(done.total()):
                    return
                kind, own = next(schedule), random.Random(dice.random())
                done[kind.__name__] += 1
            kind(rig, own)
            time.sleep(own.random())

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(strike, range(AT_ONCE)))
    return dict(done)
