"""Two daemons and their Redis, each in a network namespace that the test makes, with requests throughout."""

import itertools
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvloom.daemon.server import is_listening

import services
from support import CHUNK, Engine, prompt, wait_until

HUB = "10.77.0.1"


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def spaces(cleanup):
    """The names of a hub, with a bridge, and of two nodes on it. None has a way out."""
    hub, *nodes = names = [f"kvloom-{uuid.uuid4().hex[:8]}" for _ in range(3)]
    try:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
    except (OSError, subprocess.CalledProcessError):
        services.missing("needs iproute2, and the right to make network namespaces")
    for line in ("link add hub type bridge", f"address add {HUB}/24 dev hub", "link set hub up"):
        ip(f"-n {hub} {line}")
    for number, node in enumerate(nodes):
        ip(f"-n {hub} link add to{number} type veth peer name eth0 netns {node}")
        ip(f"-n {hub} link set to{number} master hub up")
        ip(f"-n {node} address add 10.77.0.{2 + number}/24 dev eth0")
        ip(f"-n {node} link set eth0 up")
    return names


def test_faults_fail_no_request_give_no_wrong_byte_and_heal_unaided(spaces, cleanup, open_cache, socket_path, tmp_path):
    def start(space, command, ready):
        return services.Process(cleanup, ["ip", "netns", "exec", space, *command], lambda: is_listening(ready))

    def start_redis(port):
        flags = "--bind", HUB, "--port", port, "--requirepass", "tests", "--save", "", "--dir", tmp_path
        command = [services.program("valkey-server", "redis-server"), *flags, "--unixsocket", f"{socket_path}{port}"]
        return start(spaces[0], command, f"{socket_path}{port}")

    def start_node(number):
        flags = [
            "--listen",
            address := f"{socket_path}{number}",
            "--http=off",
            "--memory=2MiB",
            f"--chunk-size={CHUNK}",
        ]
        flags += [f"--fleet=redis://:tests@{HUB}:7000?ttl=3s", f"--remote=redis://:tests@{HUB}:7001"]
        flags += ["--fleet-listen=0.0.0.0:7100", f"--fleet-token={services.TOKEN}", f"--disk={tmp_path}/{number}"]
        daemon = start(spaces[1 + number], [sys.executable, "-m", "kvloom", "server", *flags], address)
        return daemon, open_cache(address=address)

    directory, store, (peer, writer), (_, reader) = start_redis(7000), start_redis(7001), *map(start_node, range(2))
    seeds, done = itertools.count(100), threading.Event()

    def stored(tier):
        Engine().store(writer, one := prompt(4 * CHUNK, next(seeds)), tiers=[tier])
        writer.flush()
        return one

    def loads(one):
        return Engine().load(reader, one) == len(one)  # which checks every byte

    def healed(*kept):
        wait_until(lambda: writer.stats()["healthy"] and reader.stats()["healthy"], 60)
        wait_until(lambda: loads(stored("disk")) and loads(stored("remote")) and all(map(loads, kept)), 60)

    def traffic(prompts):
        """More than the reader's RAM holds, so that fetches are under way when a fault comes."""
        engine, counts = Engine(), []
        for one in itertools.takewhile(lambda _: not done.wait(0.01), itertools.cycle(prompts)):
            counts.append(engine.load(reader, one))
        return counts

    healed()
    with ThreadPoolExecutor(1) as pool:
        requests = pool.submit(traffic, [stored(tier) for tier in ("disk", "remote") * 15])
        try:
            on_peer, in_redis = stored("disk"), stored("remote")
            ip(f"-n {spaces[0]} link set to0 nomaster")  # a partition: the writer's packets vanish
            assert not loads(on_peer) and loads(in_redis)
            wait_until(lambda: {"fleet", "remote"} <= set(writer.stats()["trouble"]))
            meanwhile = stored("disk")
            ip(f"-n {spaces[0]} link set to0 master hub")
            healed(on_peer, meanwhile)

            on_peer = stored("disk")
            peer.kill()
            assert not loads(on_peer)
            peer.start()
            healed(on_peer)

            on_peer, in_redis = stored("disk"), stored("remote")
            store.pause()
            assert not loads(in_redis) and loads(on_peer)
            wait_until(lambda: "remote" in reader.stats()["trouble"])
            store.resume()
            healed(in_redis)

            on_peer, in_redis = stored("disk"), stored("remote")
            directory.kill()
            assert not loads(on_peer) and loads(in_redis)
            directory.start()  # empty
            healed(on_peer)
        finally:
            done.set()
        assert 4 * CHUNK in requests.result() and 0 in requests.result()
    assert reader.stats()["corrupt_records"] == 0 and "error" not in reader.faults
