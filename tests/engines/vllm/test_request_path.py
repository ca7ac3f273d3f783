"""A request under real vLLM stays small enough to follow. `pytest -s` prints its files."""

import pytest

from vllm_engine import connector

MAX_FILES_OF_A_REQUEST = 42
MAX_FILES_WITH_A_DISK = 58
# No request calls these, but their timer fires during each one that lasts as long as vLLM's.
DAEMON_TIMER = ("daemon/server.py", "daemon/interpreter.py")

# The daemon runs on a thread of the engine, so that the trace covers it.
START_TRACE = """
import os, call_trace
from kvloom.config import load_settings
from kvloom.daemon.launch import EmbeddedDaemon
call_trace.current = call_trace.CallTrace()
call_trace.current.install()
call_trace.daemon = EmbeddedDaemon(load_settings({settings!r}))
os.environ["KVLOOM_ADDRESS"] = call_trace.daemon.address
"""
TRACE_REQUESTS = """
import call_trace
from vllm_engine import tokens
# Requests go straight to the engine's core, as under `vllm serve`. An in-process client adds a check of the weights.
client = llm.llm_engine.engine_core
core = client.engine_core
client.add_request = lambda request, core=core: core.add_request(*core.preprocess_add_request(request))
def serve(seed, driver=driver, tokens=tokens):
    request = {"tokens": tokens(600, seed)}
    assert [driver.generate(request)[0]["kvloom"]["exact_tokens"] for _ in range(2)] == [0, 512]
result = call_trace.current.files_of(serve)
"""


@pytest.mark.parametrize("has_disk", [False, True])
def test_a_save_a_lookup_and_a_load_enter_few_files(has_disk, start_vllm, llama, tmp_path):
    settings = {"memory": "64MiB", "disk": str(tmp_path)} if has_disk else {"memory": "64MiB"}
    vllm = start_vllm(llama, connector(), first=START_TRACE.format(settings=settings))
    files, files_with_timers = vllm.run(TRACE_REQUESTS)
    files = [file for file in files if file not in DAEMON_TIMER]
    print(f"{len(files)} files: {files}\n{len(files_with_timers)} with the timers: {files_with_timers}")
    assert {"engines/vllm/connector.py", "client/transfer.py", "daemon/session.py"} <= set(files)
    assert ("store/tiers/disk/tier.py" in files) == has_disk
    assert len(files) <= (MAX_FILES_WITH_A_DISK if has_disk else MAX_FILES_OF_A_REQUEST)
