"""The arena is spread over the NUMA nodes that the process may use."""

import os

import pytest

from kvloom.core import host, shared_memory
from kvloom.core.shared_memory import HUGE_PAGE_BYTES, SharedMemory

CPUS = sorted(os.sched_getaffinity(0))


def test_numa_nodes_are_those_with_a_cpu_that_this_process_may_use(tmp_path):
    assert host.numa_nodes(tmp_path) == [set()]
    for name in (f"node0/cpu{CPUS[0]}", "node0/cpulist", "node0/cpu99998", "node1/cpu99999", "node2/meminfo"):
        (tmp_path / "sys/devices/system/node" / name).mkdir(parents=True)
    assert host.numa_nodes(tmp_path) == [{CPUS[0]}]


@pytest.mark.skipif(len(CPUS) < 2, reason="it needs two CPUs")
def test_numa_nodes_take_the_arenas_huge_pages_in_turn(monkeypatch, cleanup):
    nodes = [{CPUS[0]}, {CPUS[1]}]
    cpus_by_address = {}
    fault_in = shared_memory._fault_in

    def fault_in_and_record_cpus(address, length):
        cpus_by_address[address] = os.sched_getaffinity(0)
        return fault_in(address, length)

    monkeypatch.setattr(host, "numa_nodes", lambda: nodes)
    monkeypatch.setattr(shared_memory, "_fault_in", fault_in_and_record_cpus)
    fd = shared_memory.create(4 * HUGE_PAGE_BYTES + 4096)
    cleanup.callback(os.close, fd)
    arena = SharedMemory(fd)
    assert arena.prefault_done.wait(30)
    assert [cpus_by_address[arena.address + n * HUGE_PAGE_BYTES] for n in range(5)] == [*nodes, *nodes, nodes[0]]
    assert arena.prefaulted_bytes == os.fstat(fd).st_blocks * 512 == arena.size
    assert os.sched_getaffinity(0) == set(CPUS)
