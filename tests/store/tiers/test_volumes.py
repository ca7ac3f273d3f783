"""Real volumes under the disk tier and a shared directory: other users, absent mounts, stale handles, little room."""

import builtins
import errno
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kvloom
from kvloom.core.host import ResourceUnavailable
from kvloom.daemon.server import is_listening
from kvloom.store.tiers import mounts
from kvloom.store.tiers.folder import Folder

import services
from support import CHUNK, RECORD, hit, prompt, record_of, records, wait_until

FOUR_CHUNKS = prompt(4 * CHUNK)
GROUP = 3000
BOTH_TIERS = pytest.mark.parametrize("tier", ["disk", "remote"])

# Forks a child for each user, after the imports, as other users may not be able to read this Python.
THREE_USERS_PROGRAM = """
import encodings.idna, os, sys, time
from kvloom.core.record import Header
from kvloom.store.tiers.schemes import open_tiers
import kvloom.store.tiers.shared_directory

directory, group = sys.argv[1], int(sys.argv[2])
expires = int(time.time()) + 3600
headers = [Header(bytes([7, n]) * 16, bytes(32), 0, 1, "model", "", 1, 1, 8, expires=expires) for n in range(2)]
next(open_tiers(f"file://{directory}-unused")).close()  # imports the rest

def first(tier):
    tier.write(headers[0], [memoryview(b"by first")], ())
    tier.write_note("log", b"first")
    os.utime(f"{directory}/v1/07/{headers[0].key.hex()}.safetensors", (0, 0))

def second(tier):
    data = bytearray(8)
    assert tier.read(headers[0], [memoryview(data)])
    assert data == b"by first"
    tier.touch([headers[0].key])
    assert os.stat(f"{directory}/v1/07/{headers[0].key.hex()}.safetensors").st_mtime > 0
    tier.write(headers[1], [memoryview(b"by other")], ())
    assert tier.read_note("log") == b"first"
    tier.write_note("log", b"second")
    tier.delete([headers[0].key], None)

def stranger(tier):
    assert tier.read(headers[1], [memoryview(bytearray(8))])

for user, groups, work in ((10001, [group], first), (10002, [group], second), (10003, [], stranger)):
    child = os.fork()
    if not child:
        try:
            tier = next(open_tiers(f"file://{directory}"))
            os.setgroups(groups)
            os.setgid(user)
            os.setuid(user)
            os.umask(0o077)
            work(tier)
            os._exit(0)
        except BaseException as error:
            print(user, repr(error), file=sys.stderr, flush=True)
            os._exit(1)
    print(os.waitpid(child, 0)[1] == 0, flush=True)
"""


def settings(tier, directory):
    return {"disk": directory} if tier == "disk" else {"remote": f"file://{directory}"}


def write(cache, engine, tier, request=FOUR_CHUNKS):
    """Store a prompt on one tier, and return whether every write succeeded."""
    engine.store(cache, request, tiers=[tier])
    return cache.flush()


@pytest.fixture
def namespace(cleanup):
    return services.Mounts(cleanup)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
@pytest.mark.parametrize("mode", [0o2775, 0o775], ids=["setgid", "plain"])
def test_two_users_of_a_group_share_a_directory_under_any_umask_and_a_stranger_reads_nothing(mode, cleanup):
    volume = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))  # other users cannot reach pytest's
    os.chown(volume, 0, GROUP)
    volume.chmod(mode)
    run = subprocess.run(
        [sys.executable, "-c", THREE_USERS_PROGRAM, volume / "kv", str(GROUP)], capture_output=True, text=True
    )
    assert run.stdout.split() == ["True", "True", "False"], run.stderr
    assert [path.stat().st_uid for path in records(volume)] == [10002]
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in volume.rglob("*"))


def test_a_directory_that_its_group_may_not_write_follows_the_umask(tmp_path, open_cache, engine, cleanup):
    cleanup.callback(os.umask, os.umask(0o077))
    assert write(open_cache(remote=f"file://{tmp_path}/kv"), engine, "remote")
    assert records(tmp_path)
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_a_disk_is_created_with_its_parents_but_not_behind_a_dangling_link(tmp_path, open_cache, engine):
    (tmp_path / "link").symlink_to(tmp_path / "volume")
    with pytest.raises(ValueError, match="cannot use"):
        open_cache(disk=tmp_path / "link/kv")
    assert not (tmp_path / "volume").exists()
    assert write(open_cache(disk=tmp_path / ".cache/app/kv"), engine, "disk")
    assert len(records(tmp_path)) == 4


@pytest.mark.parametrize(("kind", "created"), [("nfs4", True), ("ext4", False)])
def test_a_shared_directory_is_created_with_its_parents_only_on_a_network_volume(
    kind, created, tmp_path, open_cache, engine, monkeypatch
):
    volume = tmp_path / "volume"
    volume.mkdir()
    table = tmp_path / "mounts"
    table.write_text(f"{Path(mounts.MOUNTS).read_text()}server:/ {volume} {kind} rw 0 0\n")
    monkeypatch.setattr(mounts, "MOUNTS", table)
    assert write(open_cache(remote=f"file://{volume}/team/model/kv"), engine, "remote") == created
    assert any(volume.iterdir()) == created


def test_a_shared_directory_below_a_missing_folder_reports_an_error_until_that_appears(tmp_path, open_cache, engine):
    cache = open_cache(remote=f"file://{tmp_path}/volume/kv")
    assert not write(cache, engine, "remote")
    wait_until(lambda: "mount" in cache.stats()["trouble"].get("remote", ""))
    assert not any(tmp_path.iterdir())
    (tmp_path / "volume").mkdir()
    wait_until(lambda: write(cache, engine, "remote") and cache.stats()["healthy"])


def test_a_shared_directory_that_two_threads_create_at_once_has_not_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "MOUNTS", os.devnull)  # so that all is on the root volume
    directory = tmp_path / "kv"
    folder = Folder(str(directory), private=False)

    def find_absent_and_be_overtaken(path):
        overtaking.undo()
        folder.ensure_exists()
        return False

    with monkeypatch.context() as overtaking:
        overtaking.setattr(os.path, "lexists", find_absent_and_be_overtaken)
        assert stat.S_ISDIR(folder.ensure_exists().st_mode)
    directory.rmdir()
    with pytest.raises(mounts.NotMounted, match="has gone"):
        folder.ensure_exists()


def test_an_empty_mount_point_of_fstab_is_refused(tmp_path, open_cache, monkeypatch):
    mount_point = tmp_path / "a volume"
    mount_point.mkdir()
    fstab = tmp_path / "fstab"
    fstab.write_text(f"# a comment\nserver:/export {tmp_path}/a\\040volume nfs nofail 0 0\n")
    monkeypatch.setattr(mounts, "FSTAB", fstab)
    for directory in (mount_point, mount_point / "kv"):
        with pytest.raises(ResourceUnavailable, match="a volume is not mounted"):
            open_cache(disk=directory)
    assert not any(mount_point.iterdir())
    open_cache(disk=tmp_path / "a volume 2")


@pytest.mark.parametrize("path", ["/no-such-volume", "/no-such-volume/kv", "/mnt/kv"])
def test_a_new_directory_where_containers_mount_volumes_needs_a_volume(path):
    with pytest.raises(mounts.NotMounted, match="no volume is mounted there"):
        mounts.check_new_directory(Path(path), Path("/"), seen_before=False)
    mounts.check_new_directory(Path(path), Path("/"), seen_before=True)
    mounts.check_new_directory(Path(path, "cache"), Path(path), seen_before=False)


def test_a_volume_that_is_unmounted_gets_no_local_stand_in_and_is_used_again_once_back(
    namespace, tmp_path, socket_path, cleanup, open_cache, engine
):
    for name in ("device", "point"):
        (tmp_path / name).mkdir()
    mount_point = tmp_path / "point"
    volume = namespace.tmpfs(tmp_path / "device")
    namespace.run("mount", "--bind", tmp_path / "device", mount_point)
    command = [*namespace.enter, sys.executable, "-m", "kvloom", "server", f"--listen={socket_path}", "--http=off"]
    command += [
        "--memory=8MiB",
        f"--chunk-size={CHUNK}",
        f"--disk={mount_point}/disk",
        f"--remote=file://{mount_point}/shared",
    ]
    services.ServerProcess(cleanup, command, lambda: is_listening(socket_path))
    cache = open_cache(address=socket_path)
    admin = kvloom.Admin(socket_path)
    admin.quota(salt="a", disk="1MiB")  # so there is a file of state, which is written again when it is deleted

    def write_both(seed):
        engine.store(cache, prompt(CHUNK, seed))
        return cache.flush()

    assert write_both(0)
    namespace.run("umount", "--lazy", mount_point)
    assert not write_both(1)
    wait_until(lambda: all("is not mounted" in cache.stats()["trouble"].get(tier, "") for tier in ("disk", "remote")))
    with pytest.raises(OSError, match="is not mounted"):
        admin.quota(salt="b", disk="1MiB")
    assert not any(mount_point.iterdir())

    namespace.run("mount", "--bind", tmp_path / "device", mount_point)
    wait_until(lambda: write_both(2) and cache.stats()["healthy"])
    assert [hit(cache, prompt(CHUNK), tiers=[tier]) for tier in ("disk", "remote")] == [CHUNK, CHUNK]

    for name in ("disk", "shared"):  # with the volume in place, it was the user who deleted them
        (volume / name).rename(volume / f"old-{name}")
    wait_until(lambda: write_both(3))
    assert len(records(volume / "disk")) == len(records(volume / "shared")) == 1


@BOTH_TIERS
@pytest.mark.parametrize("call", ["open", "read"])
def test_a_stale_handle_of_one_file_is_one_miss(tier, call, tmp_path, open_cache, engine, monkeypatch):
    cache = open_cache(**settings(tier, tmp_path))
    other = prompt(2 * CHUNK, seed=1)
    assert write(cache, engine, tier)
    assert write(cache, engine, tier, other)
    stale = str(record_of(tmp_path, FOUR_CHUNKS, 2))

    def fail(*_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def for_one_file(real):
        def call_or_fail(path, *args, **options):
            if path == stale:
                fail()
            return real(path, *args, **options)

        return call_or_fail

    def readv_with_stale_reads(fd, buffers, real=os.readv):
        if path_of(fd) == stale:
            fail()
        return real(fd, buffers)

    def open_with_stale_reads(path, *args, real=open, **options):
        file = real(path, *args, **options)
        if path == stale:
            file.readinto = fail
        return file

    with monkeypatch.context() as patch:
        if call == "open":
            for module, name in ((builtins, "open"), (os, "stat"), (os, "utime")):
                patch.setattr(module, name, for_one_file(getattr(module, name)))
        else:
            patch.setattr(builtins, "open", open_with_stale_reads)
            patch.setattr(os, "readv", readv_with_stale_reads)
        assert engine.load(cache, FOUR_CHUNKS) == 2 * CHUNK
        assert engine.load(cache, other) == 2 * CHUNK
        assert cache.flush()
        stats = cache.stats()
        assert stats["healthy"]
        assert not any(count for name, count in stats.items() if name.endswith("_errors"))
    assert engine.load(cache, FOUR_CHUNKS) == 4 * CHUNK


def path_of(fd):
    return os.readlink(f"/proc/self/fd/{fd}")


@BOTH_TIERS
def test_a_volume_smaller_than_the_bound_keeps_room_free_and_stays_healthy(
    tier, namespace, tmp_path, open_cache, engine
):
    volume = namespace.tmpfs(tmp_path, f"size={40 * RECORD}")
    cache = open_cache(**settings(tier, volume))
    for seed in range(25):
        assert write(cache, engine, tier, prompt(4 * CHUNK, seed))
        assert shutil.disk_usage(volume).free >= RECORD
    assert cache.stats()["healthy"]
    assert not cache.stats()[f"{tier}_write_errors"]
    assert len(records(volume)) >= 25
    assert [hit(cache, prompt(4 * CHUNK, seed)) for seed in (0, 24)] == [0, 4 * CHUNK]

    (volume / "another program's").write_bytes(bytes(shutil.disk_usage(volume).free))
    assert write(cache, engine, tier, prompt(4 * CHUNK, 25))
    wait_until(lambda: cache.flush() and shutil.disk_usage(volume).free >= RECORD)
    assert cache.stats()["healthy"]


@BOTH_TIERS
def test_a_volume_that_other_files_fill_reports_an_error_until_they_go(tier, namespace, tmp_path, open_cache, engine):
    volume = namespace.tmpfs(tmp_path, f"size={40 * RECORD}")
    other = volume / "another program's"
    other.write_bytes(bytes(39 * RECORD))
    cache = open_cache(**settings(tier, volume))
    assert not write(cache, engine, tier)
    assert "full" in cache.stats()["trouble"][tier]
    other.unlink()
    assert write(cache, engine, tier)
    assert cache.stats()["healthy"]


def test_a_disk_that_runs_out_of_files_evicts(namespace, tmp_path, open_cache, engine):
    cache = open_cache(disk=namespace.tmpfs(tmp_path, "size=64m,nr_inodes=300"))
    for seed in range(20):
        assert write(cache, engine, "disk", prompt(16 * CHUNK, seed))
    assert cache.stats()["healthy"]
    assert [hit(cache, prompt(16 * CHUNK, seed)) for seed in (0, 19)] == [0, 16 * CHUNK]
