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
DIRECTORY_PORT = 7000
REMOTE_TIER_PORT = 7001
RECOVERY_SECONDS = 60


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@pytest.fixture
def namespaces(cleanup):
    """The names of a hub with a bridge, and of two nodes on that bridge. None has a way out."""
    names = [f"kvloom-{uuid.uuid4().hex[:8]}" for _ in range(3)]
    try:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
    except (OSError, subprocess.CalledProcessError):
        services.skip_or_fail("needs iproute2, and the right to make network namespaces")
    hub, *nodes = names
    ip(f"-n {hub} link add hub type bridge")
    ip(f"-n {hub} address add {HUB}/24 dev hub")
    ip(f"-n {hub} link set hub up")
    for number, node in enumerate(nodes):
        ip(f"-n {hub} link add to{number} type veth peer name eth0 netns {node}")
        ip(f"-n {hub} link set to{number} master hub up")
        ip(f"-n {node} address add 10.77.0.{2 + number}/24 dev eth0")
        ip(f"-n {node} link set eth0 up")
    return names


def test_faults_fail_no_request_give_no_wrong_byte_and_heal_unaided(
    namespaces, cleanup, open_cache, socket_path, tmp_path
):
    hub, *nodes = namespaces
    seeds = itertools.count(100)
    stop_traffic = threading.Event()

    def start_in(namespace, command, unix_socket):
        return services.ServerProcess(
            cleanup, ["ip", "netns", "exec", namespace, *command], lambda: is_listening(unix_socket)
        )

    def start_redis(port):
        unix_socket = f"{socket_path}{port}"
        command = [services.find_program("valkey-server", "redis-server"), "--bind", HUB, "--port", port]
        command += ["--requirepass", "tests", "--save", "", "--dir", tmp_path, "--unixsocket", unix_socket]
        return start_in(hub, command, unix_socket)

    def start_node(number):
        """Return the node's daemon, and a cache that uses it."""
        address = f"{socket_path}{number}"
        flags = [
            f"--listen={address}",
            "--http=off",
            "--memory=2MiB",
            f"--chunk-size={CHUNK}",
            f"--disk={tmp_path}/{number}",
            f"--remote=redis://:tests@{HUB}:{REMOTE_TIER_PORT}",
            f"--fleet=redis://:tests@{HUB}:{DIRECTORY_PORT}?ttl=3s",
            "--fleet-listen=0.0.0.0:7100",
            f"--fleet-token={services.TOKEN}",
        ]
        daemon = start_in(nodes[number], [sys.executable, "-m", "kvloom", "server", *flags], address)
        return daemon, open_cache(address=address)

    directory = start_redis(DIRECTORY_PORT)
    remote_tier = start_redis(REMOTE_TIER_PORT)
    writers_daemon, writer = start_node(0)
    _, reader = start_node(1)

    def store_new_prompt(tier):
        new_prompt = prompt(4 * CHUNK, next(seeds))
        Engine().store(writer, new_prompt, tiers=[tier])
        writer.flush()
        return new_prompt

    def can_load(stored_prompt):
        return Engine().load(reader, stored_prompt) == len(stored_prompt)  # which checks every byte

    def wait_for_recovery(*earlier_prompts):
        def all_tiers_work():
            new_prompts_load = can_load(store_new_prompt("disk")) and can_load(store_new_prompt("remote"))
            return new_prompts_load and all(map(can_load, earlier_prompts))

        wait_until(lambda: writer.stats()["healthy"] and reader.stats()["healthy"], RECOVERY_SECONDS)
        wait_until(all_tiers_work, RECOVERY_SECONDS)

    def load_until_stopped(prompts):
        """Load the prompts in turn, and return the tokens of each load."""
        engine = Engine()
        loaded_tokens = []
        turns = itertools.cycle(prompts)
        while not stop_traffic.wait(0.01):
            loaded_tokens.append(engine.load(reader, next(turns)))
        return loaded_tokens

    wait_for_recovery()
    # These do not all fit in the reader's RAM, so fetches are under way when a fault comes.
    background_prompts = [store_new_prompt(tier) for tier in ("disk", "remote") * 15]
    with ThreadPoolExecutor(1) as pool:
        traffic = pool.submit(load_until_stopped, background_prompts)
        try:
            # A partition: the writer's packets vanish.
            on_peer = store_new_prompt("disk")
            in_redis = store_new_prompt("remote")
            ip(f"-n {hub} link set to0 nomaster")
            assert not can_load(on_peer)
            assert can_load(in_redis)
            wait_until(lambda: {"fleet", "remote"} <= set(writer.stats()["trouble"]))
            stored_meanwhile = store_new_prompt("disk")
            ip(f"-n {hub} link set to0 master hub")
            wait_for_recovery(on_peer, stored_meanwhile)

            # The peer is killed.
            on_peer = store_new_prompt("disk")
            writers_daemon.kill()
            assert not can_load(on_peer)
            writers_daemon.start()
            wait_for_recovery(on_peer)

            # The remote tier hangs.
            on_peer = store_new_prompt("disk")
            in_redis = store_new_prompt("remote")
            remote_tier.pause()
            assert not can_load(in_redis)
            assert can_load(on_peer)
            wait_until(lambda: "remote" in reader.stats()["trouble"])
            remote_tier.resume()
            wait_for_recovery(in_redis)

            # The directory is killed, and comes back empty.
            on_peer = store_new_prompt("disk")
            in_redis = store_new_prompt("remote")
            directory.kill()
            assert not can_load(on_peer)
            assert can_load(in_redis)
            directory.start()
            wait_for_recovery(on_peer)
        finally:
            stop_traffic.set()
        assert {0, 4 * CHUNK} <= set(traffic.result())
    assert reader.stats()["corrupt_records"] == 0
    assert "error" not in reader.faults
