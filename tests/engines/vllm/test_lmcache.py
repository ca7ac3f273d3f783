"""A user of LMCache who changes only `kv_connector`, and `lmcache server` to `kvloom server`."""

import subprocess
import sys

from services import free_port, is_port_listening
from support import wait_until
from vllm_engine import connector, tokens


def test_a_server_with_lmcaches_flags_serves_a_blended_hit(cleanup, start_vllm, saved, capfd):
    port = free_port()
    http = free_port()
    flags = f"--l1-size-gb 2 --eviction-policy LRU --engine-type blend --port {port} --http-port {http}".split()
    server = cleanup.enter_context(subprocess.Popen([sys.executable, "-m", "kvloom", "server", *flags]))
    cleanup.callback(server.terminate)
    wait_until(lambda: is_port_listening(http))
    theirs = {"lmcache.mp.host": "tcp://localhost", "lmcache.mp.port": port}
    vllm = start_vllm(saved(num_hidden_layers=4), connector(**theirs))
    assert "blending is on (from 'blend_clients' of the daemon at" in "".join(capfd.readouterr())

    first = tokens(208, 1)
    second = tokens(288, 2)
    vllm.generate({"tokens": first}, {"tokens": second, "params": {"kvloom.ttl": "1.1h"}})
    (answer,) = vllm.generate({"tokens": [*tokens(20, 3), *second, *first, *tokens(20, 4)]})
    assert answer["kvloom"]["blended_tokens"] == len(first + second)
