"""The client's link to its daemon."""

import pytest

import kvloom
from kvloom.core import protocol

from support import CHUNK, hit, prompt, wait_until


@pytest.mark.parametrize("difference", [1, -1], ids=["older daemon", "newer daemon"])
def test_a_daemon_of_another_protocol_is_a_counted_miss_that_says_to_restart_it(
    start_daemon, open_cache, engine, monkeypatch, caplog, difference
):
    daemon = start_daemon()
    request = prompt(CHUNK)
    engine.store(open_cache(address=daemon.address), request)

    with monkeypatch.context() as patch:
        patch.setattr(protocol, "VERSION", protocol.VERSION + difference)  # in this process only
        cache = open_cache(address=daemon.address)
        with cache.lookup(request) as miss:
            assert (miss.tokens, miss.fault) == (0, "version")
        assert engine.load(cache, request) == 0
        assert engine.store(cache, request) == 0
        stats = cache.stats()
        assert stats["faults"] == {"version": 3}
        assert not stats["healthy"]
        (warning,) = caplog.messages
        assert "restart the daemon" in warning
        with pytest.raises(OSError, match="restart the daemon"):
            kvloom.Admin(daemon.address).status()

    # Once the versions agree, the same client connects by itself.
    wait_until(lambda: hit(cache, request) == CHUNK)
