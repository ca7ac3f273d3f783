"""The faults, and the storm that injects them.

A fault is a function of a rig and a random generator. It breaks one thing for a while, and then repairs it.
"""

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
from soak.board import MAX_CALL_SECONDS, TRAP_ARMED, TRAP_OFF, TRAP_SPRUNG
from soak.rig import MEMORY_MIB, VALKEY_MIB
from support import CHUNK, ENTRY, MODEL, Engine, prompt, records

CONCURRENT_FAULTS = 2
FAULT_SECONDS = [0.1, 0.5, MAX_CALL_SECONDS + 1]  # the last outlasts every deadline
CLIENT_START_SECONDS = 1
TRAP_TIMEOUT_SECONDS = 20
STOP_TIMEOUT_SECONDS = 30


def run_storm(rig, fault_kinds, seed, is_enough):
    """Inject overlapping faults until `is_enough(number_so_far)`, and return how many there were of each kind.

    The faults come in rounds, each of which has every kind once, in a random order.
    """
    rng = random.Random(seed)
    schedule = (fault for _ in itertools.count() for fault in rng.sample(fault_kinds, len(fault_kinds)))
    counts = Counter()
    lock = threading.Lock()

    def inject_faults():
        while True:
            with lock:
                if is_enough(counts.total()):
                    return
                fault = next(schedule)
                fault_rng = random.Random(rng.random())
                counts[fault.__name__] += 1
            fault(rig, fault_rng)
            time.sleep(fault_rng.random())

    with ThreadPoolExecutor(CONCURRENT_FAULTS) as pool:
        for injector in [pool.submit(inject_faults) for _ in range(CONCURRENT_FAULTS)]:
            injector.result()
    return dict(counts)


# Faults of clients


def kill_client(rig, rng):
    _kill_and_restart_one_of(rig.clients, rng)
    time.sleep(CLIENT_START_SECONDS)


def kill_client_with_lease(rig, rng):
    """Kill a client while it has a lease, which at a random moment few do."""
    with _lock_one_of(_killable(rig.clients), rng) as client:
        deadline = time.monotonic() + TRAP_TIMEOUT_SECONDS
        client.row["lease_trap"] = TRAP_ARMED
        while client.row["lease_trap"] != TRAP_SPRUNG and time.monotonic() < deadline:
            time.sleep(0.01)
        client.assert_running()
        client.kill()
        client.row["lease_trap"] = TRAP_OFF
        client.start()
    time.sleep(CLIENT_START_SECONDS)


def pause_client(rig, rng):
    with _lock_one_of(rig.clients, rng) as client:
        client.row["is_paused"] = True
        _pause(client.process.pid, rng)
        client.row["is_paused"] = False


def kill_copier(rig, rng):
    for process in rig.find_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "kvloom.client.copy_process" in process.cmdline():
                process.kill()
    time.sleep(1)


# Faults of daemons


def kill_daemon(rig, rng):
    _kill_and_restart_one_of(rig.daemons, rng)


def restart_daemon(rig, rng):
    (daemon,) = _killable(rig.daemons)
    with daemon.lock:
        daemon.process.terminate()
        assert daemon.process.wait(STOP_TIMEOUT_SECONDS) == 0, "a daemon failed as it stopped"
        daemon.start()


def pause_daemon(rig, rng):
    with _lock_one_of(rig.daemons, rng) as daemon:
        _pause(daemon.process.pid, rng)


def hog_ram(rig, rng):
    """Have another tenant lease all of a daemon's RAM."""
    num_chunks = (MEMORY_MIB << 20) // ENTRY
    engine = Engine()
    with _lock_one_of(rig.daemons, rng) as daemon, kvloom.Cache(MODEL, address=daemon.address, blend=False) as cache:
        huge_prompt = prompt(num_chunks * CHUNK, seed=rng.randrange(4), salt="hog")
        cache.store(huge_prompt, engine.pages, [0] * len(huge_prompt), tiers=["memory"])
        leased = cache.hold(huge_prompt, engine.pages)
        _let_fault_last(rng)
        leased.release()


def squeeze_memory(rig, rng):
    """Keep a daemon from mapping any more memory, and so from starting a thread."""
    (daemon,) = _killable(rig.daemons)
    with daemon.lock:
        _starve(daemon, resource.RLIMIT_AS, daemon.process.memory_info().vms, rng)


def squeeze_descriptors(rig, rng):
    """Keep a daemon from opening any file or socket."""
    with _lock_one_of(rig.daemons, rng) as daemon:
        _starve(daemon, resource.RLIMIT_NOFILE, 8, rng)


# Faults of Valkey


def kill_valkey(rig, rng):
    with rig.valkey_lock:
        rig.valkey.kill()
        _let_fault_last(rng)
        rig.valkey.start()


def pause_valkey(rig, rng):
    with rig.valkey_lock:
        _pause(rig.valkey.process.pid, rng)


def fill_valkey(rig, rng):
    """Have Valkey refuse every write."""
    with rig.valkey_lock:
        rig.valkey.call("CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", 1)
        _let_fault_last(rng)
        rig.valkey.call("CONFIG", "SET", "maxmemory", f"{VALKEY_MIB}mb", "maxmemory-policy", "volatile-lru")


def damage_valkey(rig, rng):
    """Corrupt one field in every third record."""
    with rig.valkey_lock, redis.Redis("127.0.0.1", rig.valkey.port, password=services.PASSWORD) as client:
        for key in client.keys("kvloom:v1:*")[::3]:
            fields = {field: data for field, data in client.hgetall(key).items() if field != b"size" and data}
            if fields:
                field = rng.choice(sorted(fields))
                client.pipeline().hset(key, field, _corrupt(fields[field], rng)).expire(key, 600).execute()
    time.sleep(0.5)


# Faults of disks


def damage_disk(rig, rng):
    """Corrupt every third record on a daemon's disk."""
    for path in [path for volume in rng.choice(rig.daemons).volumes for path in records(volume)][::3]:
        with contextlib.suppress(OSError), path.open("r+b") as file:  # the daemon may have evicted it
            corrupted = _corrupt(file.read() or b"0", rng)
            file.seek(0)
            file.write(corrupted)
            file.truncate()
    time.sleep(0.5)


def fill_disk(rig, rng):
    """Have a daemon's writes fail: on a full file system if one could be mounted, or else by a limit on file size."""
    with _lock_one_of(rig.daemons, rng) as daemon:
        volume = rng.choice(daemon.volumes)
        if os.path.ismount(volume):
            _fill_file_system(volume, rng)
        else:
            _lower_rlimit(daemon, resource.RLIMIT_FSIZE, ENTRY // 2, rng)


def fail_directory(rig, rng):
    """Have every path in one of a daemon's two directories fail. It comes back with its records, cleared or not."""
    with _lock_one_of(rig.daemons, rng) as daemon:
        _point_link(daemon.link, rig.folder / f"{daemon.name}.log")  # which is no directory
        _let_fault_last(rng)
        _point_link(daemon.link, daemon.volumes[1])


CLIENT_FAULTS = [kill_client, kill_client_with_lease, pause_client, kill_copier]
SERVER_FAULTS = [
    kill_daemon,
    restart_daemon,
    pause_daemon,
    kill_valkey,
    pause_valkey,
    fill_valkey,
    damage_valkey,
    damage_disk,
    fill_disk,
    fail_directory,
    hog_ram,
    squeeze_memory,
    squeeze_descriptors,
]


def _let_fault_last(rng):
    time.sleep(rng.choice(FAULT_SECONDS))


def _killable(members):
    return [member for member in members if not member.is_permanent]


@contextlib.contextmanager
def _lock_one_of(members, rng):
    member = rng.choice(members)
    with member.lock:
        yield member


def _kill_and_restart_one_of(members, rng):
    with _lock_one_of(_killable(members), rng) as member:
        member.assert_running()
        member.kill()
        _let_fault_last(rng)
        member.start()


def _pause(pid, rng):
    process = psutil.Process(pid)
    process.suspend()
    _let_fault_last(rng)
    process.resume()


def _lower_rlimit(daemon, rlimit, value, rng):
    """Lower one of a daemon's resource limits for a while."""
    soft, hard = daemon.process.rlimit(rlimit)
    daemon.process.rlimit(rlimit, (value, hard))
    _let_fault_last(rng)
    daemon.process.rlimit(rlimit, (soft, hard))


def _starve(daemon, rlimit, value, rng):
    """Lower a limit for a while. Then, as a supervisor would, restart a daemon that has stopped or asks for it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        _lower_rlimit(daemon, rlimit, value, rng)
    time.sleep(1)
    try:
        asks_for_restart = "matcher" in daemon.admin.status()["trouble"]
        if not asks_for_restart:
            return
        daemon.kill()
    except OSError:
        daemon.process.wait(STOP_TIMEOUT_SECONDS)
    assert not daemon.is_permanent, f"{daemon.name} needs a restart"
    daemon.start()


def _fill_file_system(folder, rng):
    """Keep a file system full for a while, by taking all the room that the daemon frees too."""
    deadline = time.monotonic() + rng.choice(FAULT_SECONDS)
    path = folder / "filler"
    with open(path, "wb", buffering=0) as filler:
        while time.monotonic() < deadline:
            try:
                filler.write(bytes(1 << 20))
            except OSError:
                time.sleep(0.002)
    path.unlink()


def _point_link(link, target):
    new_link = link.with_suffix(".new")
    new_link.symlink_to(target)
    new_link.replace(link)


def _corrupt(data, rng):
    """Return the bytes cut short, or with one bit flipped."""
    position = rng.randrange(len(data))
    if rng.random() < 0.3:
        return data[:position]
    corrupted = bytearray(data)
    corrupted[position] ^= 1 << rng.randrange(8)
    return bytes(corrupted)
