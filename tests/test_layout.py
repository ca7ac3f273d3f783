"""The source stays small enough to follow. `make lint` checks the layers; `pytest -s` prints a request's files."""

import graphlib
from pathlib import Path

import grimp
import pytest

import kvloom

from call_trace import CallTrace
from support import CHUNK, hit, prompt, record_of, wait_until

MAX_FILES_OF_A_REQUEST = 30
MAX_FILES_WITH_A_DISK = 44


def test_few_modules_lie_loose_at_the_top():
    assert len(list(Path(kvloom.__file__).parent.glob("*.py"))) <= 5


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("kvloom", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()

    imports["kvloom.core.keys"].add("kvloom.client.cache")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize("has_disk", [False, True])
def test_a_store_a_lookup_and_a_load_enter_few_files(has_disk, cleanup, open_cache, engine, tmp_path):
    trace = CallTrace()
    trace.install()
    cleanup.callback(trace.uninstall)
    cache = open_cache(disk=tmp_path) if has_disk else open_cache()

    def serve(seed):
        request = prompt(3 * CHUNK, seed)
        assert engine.store(cache, request) == 3 * CHUNK
        if has_disk:
            wait_until(record_of(tmp_path, request, 2).exists)
        assert hit(cache, request) == engine.load(cache, request) == 3 * CHUNK

    files, files_with_timers = trace.files_of(serve)
    print(f"{len(files)} files: {files}\n{len(files_with_timers)} with the timers: {files_with_timers}")
    assert {"client/cache.py", "daemon/session.py"} <= set(files)
    assert ("store/tiers/disk/tier.py" in files) == has_disk
    assert len(files) <= (MAX_FILES_WITH_A_DISK if has_disk else MAX_FILES_OF_A_REQUEST)
