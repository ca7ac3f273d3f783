"""What a container offers: memory, CPUs, writable directories and system calls."""

import json
import os
import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvloom
from kvloom.config import load_settings
from kvloom.core import host, shared_memory

from support import MODEL, prompt

V1 = {"limit": "memory.limit_in_bytes", "used": "memory.usage_in_bytes", "unlimited": 2**63 - 4096}
V2 = {"limit": "memory.max", "used": "memory.current", "unlimited": "max"}
MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}  # the system call's number


def write_cgroup_files(root, line, files):
    """Write a process's line in /proc/self/cgroup, and files under /sys/fs/cgroup."""
    named = {"proc/self/cgroup": line} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in named.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def memory_stat(**figures):
    return "\n".join(f"{name} {size}" for name, size in figures.items())


@pytest.mark.parametrize(
    ("names", "figures", "free"),
    [
        (V2, memory_stat(anon=900), 100),
        (V2, memory_stat(anon=100, file=800, inactive_file=100, active_file=700), 900),
        (V2, memory_stat(file=800, inactive_file=100, active_file=700, file_dirty=300, file_writeback=100), 500),
        (V2, memory_stat(file=800, shmem=700, inactive_anon=700, active_file=100), 200),
        (V2, memory_stat(slab_reclaimable=200, slab_unreclaimable=100), 300),
        (V1, memory_stat(total_rss=900), 100),
        (V1, memory_stat(active_file=1, total_cache=800, total_inactive_file=100, total_active_file=700), 900),
        (V1, memory_stat(total_inactive_file=100, total_active_file=700, total_dirty=300, total_writeback=100), 500),
        (V1, memory_stat(total_cache=800, total_shmem=700, total_active_file=100), 200),
    ],
    ids=range(9),
)
def test_free_memory_is_what_the_tightest_cgroup_has_left_and_its_clean_page_cache(tmp_path, names, figures, free):
    line = "5:memory:/pod/app" if names is V1 else "0::/pod/app"
    pod = "memory/pod" if names is V1 else "pod"
    files = {}
    for group, limit in ((pod, 1000), (f"{pod}/app", names["unlimited"])):
        files[f"{group}/{names['limit']}"] = limit
        files[f"{group}/{names['used']}"] = 900
        files[f"{group}/memory.stat"] = figures
    assert host.available_memory(write_cgroup_files(tmp_path, line, files)) == free


@pytest.mark.parametrize(("maximum", "high", "free"), [("max", 600, 500), (1000, 600, 500), (1000, "max", 900)])
def test_memory_high_is_a_limit_too(tmp_path, maximum, high, free):
    files = {"memory.max": maximum, "memory.high": high, "memory.current": 100}
    assert host.available_memory(write_cgroup_files(tmp_path, "0::/", files)) == free


def test_the_memory_limit_of_a_parent_that_the_container_cannot_see_counts(tmp_path):
    files = {"memory/memory.limit_in_bytes": V1["unlimited"], "memory/memory.usage_in_bytes": 100}
    files["memory/memory.stat"] = memory_stat(hierarchical_memory_limit=600)
    assert host.available_memory(write_cgroup_files(tmp_path, "5:memory:/docker/abc", files)) == 500


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000"}, 64),
        ("0::/pod/app", {"pod/app/cpu.max": "250000 100000"}, 3),
        ("0::/pod/app", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "10000 100000"}, 1),
        ("3:cpu,cpuacct:/app", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, 64),
        ("3:cpu,cpuacct:/app", {"cpu/cpu.cfs_quota_us": 400_000, "cpu/cpu.cfs_period_us": 100_000}, 4),
    ],
)
def test_cores_are_no_more_than_the_cpu_quota(tmp_path, monkeypatch, line, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(host.available_cores, "__defaults__", (write_cgroup_files(tmp_path, line, files),))
    assert host.available_cores() == cores
    assert load_settings({}).threads == min(cores, 8)


def test_more_ram_than_the_container_allows_is_refused_before_any_allocation(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 30)
    monkeypatch.setattr(shared_memory, "create", lambda size: pytest.fail("it allocated"))
    with pytest.raises(ValueError, match=r"'memory' is 4 GiB .* only 1 GiB"):
        kvloom.Cache(MODEL, memory="4GiB")


def test_the_arena_is_a_memfd_even_if_python_lacks_the_call(monkeypatch, open_cache, engine):
    monkeypatch.delattr(os, "memfd_create")
    cache = open_cache()
    assert engine.store(cache, prompt(64)) == engine.load(cache, prompt(64)) == 64
    with open(shared_memory.create(4096), "rb") as arena:
        assert os.readlink(f"/proc/self/fd/{arena.fileno()}").startswith("/memfd:")


def in_container(code, *mounts, **variables):
    """Run code where /tmp is read-only, /mnt is a volume and /dev/shm has 64 MiB. Returns the JSON that it prints."""
    namespace = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("it needs Linux namespaces")
    if any(Path(path).resolve().parts[1] in ("tmp", "mnt") for path in (kvloom.__file__, sys.prefix)):
        pytest.skip("its mounts would hide the project")
    default_mounts = ["-t tmpfs -o ro none /tmp", "-t tmpfs none /mnt", "-t tmpfs -o size=64m none /dev/shm"]
    setup = " && ".join(f"mount {mount}" for mount in (*default_mounts, *mounts))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "TMP", "NUMBA_"))}
    done = subprocess.run(
        [*namespace, "sh", "-c", f'{setup} && exec "$@"', "sh", sys.executable, "-c", textwrap.dedent(code)],
        env=environment | {"HOME": "/tmp"} | variables,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize(("tmpdir", "folder"), [("/mnt", "/mnt"), ("/mnt/" + "long" * 20, "/dev/shm")])
def test_a_server_starts_where_tmp_and_home_are_read_only_and_commands_find_it(tmpdir, folder):
    code = """
        import json, os, subprocess, sys, time
        from kvloom import Admin
        from kvloom.daemon.server import is_listening

        os.makedirs(os.environ["TMPDIR"], exist_ok=True)
        server = subprocess.Popen([sys.executable, "-m", "kvloom", "server", "--http", "off", "--memory", "1MiB"])
        try:
            while server.poll() is None and not is_listening(os.environ["SOCKET"]):
                time.sleep(0.02)
            os.environ["TMPDIR"] = "/mnt"  # which the second server did not have
            print(json.dumps([Admin().address, Admin().status()["healthy"]]))
        finally:
            server.kill()
    """
    socket = f"{folder}/kvloom-0/server.sock"
    assert in_container(code, TMPDIR=tmpdir, SOCKET=socket) == [socket, True]


@pytest.mark.skipif(os.getuid() != 0, reason="it needs root, to make another user's directory")
def test_a_directory_that_another_user_made_first_is_passed_over(tmp_path, monkeypatch):
    first = tmp_path / "first"
    second = tmp_path / "second"
    monkeypatch.setattr(host, "_candidate_directories", lambda: [first, second])
    assert host.runtime_directory() == first
    os.chown(first, 12345, 12345)
    assert [host.runtime_directory()] == host.runtime_directories() == [second]


def test_a_client_with_an_address_needs_no_writable_directory_and_others_are_told_the_cause():
    code = """
        import json
        from kvloom.core import host
        from kvloom.config import load_settings

        try:
            host.runtime_directory()
        except ValueError as error:
            address = load_settings({"address": "/run/kv.sock", "lmcache.mp.port": 5555}).address
            print(json.dumps([str(error), address, host.node_id() == host.node_id()]))
    """
    error, address, node_is_stable = in_container(code, "-t tmpfs -o ro none /dev/shm")
    assert "/tmp, /dev/shm; set TMPDIR" in error
    assert address == "/run/kv.sock"
    assert node_is_stable


def test_compiled_code_is_kept_where_the_package_and_home_are_read_only(tmp_path):
    code = """
        import json, subprocess, sys
        from pathlib import Path

        Path("/mnt/site").mkdir()
        Path("/mnt/site/kernel.py").write_text("from kvloom.core.jit import compiled\\nf = compiled(lambda: 7)\\n")
        subprocess.run("mount --bind /mnt/site /mnt/site && mount -o remount,bind,ro /mnt/site", shell=True, check=True)
        run = "import kernel, numba; print(kernel.f(), len(kernel.f.stats.cache_hits), repr(numba.config.CACHE_DIR))"
        runs = [subprocess.check_output([sys.executable, "-c", run], cwd="/mnt/site", text=True) for _ in range(2)]
        print(json.dumps(runs))
    """
    assert in_container(code) == ["7 0 ''\n", "7 1 ''\n"]


@pytest.mark.skipif(platform.machine() not in MEMFD_CREATE, reason="the system call's number is unknown")
def test_where_the_kernel_refuses_a_memfd_the_arena_is_in_dev_shm_and_fits_there():
    code = """
        import ctypes, errno, json, os, struct
        from kvloom.config import load_settings
        from kvloom.client.rpc import Connection
        from kvloom.daemon.launch import EmbeddedDaemon

        # A seccomp filter, as a container's runtime sets: load the call's number, and fail that one call.
        steps = [(0x20, 0, 0, 0), (0x15, 0, 1, int(os.environ["CALL"])), (6, 0, 0, 0x50000 | errno.ENOSYS)]
        steps.append((6, 0, 0, 0x7FFF0000))
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        assert ctypes.CDLL(None).prctl(22, ctypes.c_long(2), struct.pack("HP", 4, ctypes.addressof(program))) == 0

        daemon = EmbeddedDaemon(load_settings({}))
        size = Connection(daemon.address, 30).arena.size
        try:
            EmbeddedDaemon(load_settings({"memory": "128MiB"}))
        except ValueError as error:
            print(json.dumps([size, "/dev/shm/" in open("/proc/self/maps").read(), str(error)]))
    """
    size, in_dev_shm, error = in_container(code, TMPDIR="/mnt", CALL=str(MEMFD_CREATE[platform.machine()]))
    assert size == 32 << 20
    assert in_dev_shm
    assert "refuses memfd_create, so 'memory' (128 MiB) must fit in /dev/shm, which has 32 MiB left" in error


@pytest.mark.parametrize(
    ("installed", "visible", "limit", "num_gpus", "share"),
    [
        (8, 8, None, 1, 400),
        (8, 8, None, 4, 1600),
        (8, 1, None, 1, 400),  # a container with no limit: seven more may start
        (8, 1, 500, 1, 200),
        (8, 2, 500, 1, 100),
        (1, 1, None, 0.5, 1600),
        (0, 0, None, 1, 1000),
        (8, 8, None, 0, 1000),
    ],
)
def test_an_engines_share_of_memory_is_that_of_its_gpus(
    tmp_path, monkeypatch, installed, visible, limit, num_gpus, share
):
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=8000))
    write_cgroup_files(tmp_path, "0::/", {"memory.max": limit or "max", "memory.current": 0})
    # A switch between the GPUs, and the board's own display, are no GPUs.
    devices = [("0x10de", "0x030200")] * installed + [("0x10de", "0x068000"), ("0x1a03", "0x030000")]
    for number, (vendor, device_class) in enumerate(devices):
        folder = tmp_path / f"sys/bus/pci/devices/{number}"
        folder.mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "class").write_text(f"{device_class}\n")
    (tmp_path / "dev").mkdir()
    for name in [*range(visible), "ctl"]:
        (tmp_path / f"dev/nvidia{name}").touch()
    assert host.memory_share(num_gpus, tmp_path) == share
