"""The files in deploy/. Each one's command line runs here, in a temporary folder and on a free port of loopback."""

import http.client
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import kvloom
from kvloom.core.parsing import parse_size
from kvloom.daemon.server import DRAIN_SECONDS, is_listening

from services import free_port
from support import CHUNK, kvloom_command, prompt, records, wait_until

ROOT = Path(__file__).parents[1]
UNIT = (ROOT / "deploy/kvloom.service").read_text()
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
POD = yaml.safe_load((ROOT / "deploy/daemonset.yaml").read_text())["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def lines_after(text, start):
    """Return the rest of each line that starts with this pattern."""
    return re.findall(rf"(?m)^{start}(.*)", text)


def without_capabilities():
    """Return the words that run a command with no capabilities, or none if this user cannot drop them."""
    command = ["setpriv", "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all"]
    works = shutil.which("setpriv") and not subprocess.run([*command, "true"], capture_output=True).returncode
    return command if works else []  # only root has any to drop


class Deployed:
    """A daemon that runs with a deployment's arguments and variables."""

    def __init__(self, stack, folder, arguments, variables):
        self.folder = folder
        self.port = free_port()
        self.address = f"{folder}/run/kvloom/kvloom.sock"
        os.makedirs(f"{folder}/var/cache/kvloom")  # as the unit, the image and the manual's steps for a node do
        variables = {"KVLOOM_MEMORY": "8MiB", "KVLOOM_HTTP": "127.0.0.1:8080", **variables}
        environment = os.environ | {name: self.localize(value) for name, value in variables.items() if name != "PATH"}
        command = [*without_capabilities(), sys.executable, "-m", "kvloom", *map(self.localize, arguments)]
        self.process = stack.enter_context(subprocess.Popen(command, env=environment))
        stack.callback(self.process.kill)
        wait_until(lambda: is_listening(self.address) or self.process.poll() is not None)

    def localize(self, text):
        """Return the text with its paths in the temporary folder, its port on loopback, and little memory."""
        text = re.sub(r"(?<![\w/])/(run|var|tmp)\b", rf"{self.folder}/\1", text).replace("=16GiB", "=8MiB")
        return re.sub(r"[\d.]+:8080", f"127.0.0.1:{self.port}", text)

    def get(self, path):
        """Return the HTTP status of a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status


def systemd_unit():
    """Return the unit's arguments and variables."""
    program, *arguments = shlex.split(lines_after(UNIT, "ExecStart=")[0])
    assert program.endswith("/kvloom")
    return arguments, dict(line.split("=") for line in lines_after(UNIT, "Environment="))


def docker_image():
    """Return the image's arguments and variables."""
    assert json.loads(lines_after(DOCKERFILE, "ENTRYPOINT")[0]) == ["kvloom"]
    variables = dict(pair.split("=") for line in lines_after(DOCKERFILE, "ENV") for pair in line.split())
    return json.loads(lines_after(DOCKERFILE, "CMD")[0]), variables


def kubernetes_pod():
    """Return the pod's arguments and variables."""
    return CONTAINER["args"], docker_image()[1] | {secret["name"]: "k" * 32 for secret in CONTAINER["env"]}


@pytest.fixture
def deploy(cleanup, socket_path):
    return lambda deployment: Deployed(cleanup, os.path.dirname(socket_path), *deployment())


@pytest.mark.parametrize("deployment", [systemd_unit, docker_image, kubernetes_pod])
def test_each_deployments_command_serves_an_engine_and_stops_with_the_writes_done(
    deployment, deploy, open_cache, engine
):
    daemon = deploy(deployment)
    cache = open_cache(address=daemon.address)
    assert engine.store(cache, prompt(512)) == engine.load(cache, prompt(512)) == 512
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    assert len(records(f"{daemon.folder}/var/cache/kvloom")) == 2


def test_the_images_health_check_passes_only_while_the_daemon_runs(deploy, open_cache):
    daemon = deploy(docker_image)
    open_cache(address=daemon.address).stats()
    check = [sys.executable, *map(daemon.localize, json.loads(lines_after(DOCKERFILE, "HEALTHCHECK CMD")[0])[1:])]
    assert subprocess.run(check).returncode == 0
    daemon.process.kill()
    daemon.process.wait()
    assert subprocess.run(check, capture_output=True).returncode == 1


def test_the_pods_probes_pass_without_the_key_that_its_other_routes_need(deploy, open_cache):
    daemon = deploy(kubernetes_pod)
    open_cache(address=daemon.address).stats()
    (port,) = CONTAINER["ports"]
    assert f"--http=0.0.0.0:{port['containerPort']}" in CONTAINER["args"]
    assert daemon.get("/status") == 401
    probes = [probe["httpGet"] for name, probe in CONTAINER.items() if name.endswith("Probe")]
    assert {(probe["port"], daemon.get(probe["path"])) for probe in probes} == {(port["name"], 200)}


def test_the_pod_is_unprivileged_and_has_room_and_time_for_what_it_runs():
    assert lines_after(DOCKERFILE, "USER ") == ["{runAsUser}:{runAsGroup}".format(**POD["securityContext"])]
    assert CONTAINER["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert not {"hostIPC", "hostNetwork", "hostPID", "initContainers"} & POD.keys()
    assert CONTAINER["image"] == f"kvloom:{kvloom.__version__}"
    (memory,) = lines_after("\n".join(CONTAINER["args"]), "--memory=")
    assert parse_size(CONTAINER["resources"]["limits"]["memory"]) >= parse_size(memory) + (1 << 30)
    assert min(POD["terminationGracePeriodSeconds"], int(lines_after(UNIT, "TimeoutStopSec=")[0])) >= DRAIN_SECONDS + 5


def test_what_the_image_copies_builds_the_wheel(tmp_path):
    for line in lines_after(DOCKERFILE, "COPY (?!--from)"):
        for name in line.split()[:-1]:
            (tmp_path / name).symlink_to(ROOT / name)
            assert f"!{name}" in (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    subprocess.run([sys.executable, "-m", "hatchling", "build", "--target", "wheel"], cwd=tmp_path, check=True)


def is_restarted(status):
    """Return whether systemd restarts the unit after this exit status."""
    assert lines_after(UNIT, "Restart=") == ["on-failure"]
    return status != 0 and str(status) not in lines_after(UNIT, "RestartPreventExitStatus=")[0].split()


@pytest.mark.parametrize(
    "command",
    [
        "server --listen {socket} --memory 1MiB --http {busy}",
        "server --listen {socket} --memory 1MiB --http off --fleet redis://{busy} --fleet-listen {busy}",
        "coordinator --fleet redis://{busy} --http {busy}",
    ],
)
def test_the_unit_restarts_after_a_busy_port_for_as_long_as_it_takes(command, socket_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        done = kvloom_command(*command.format(socket=socket_path, busy=busy).split())
    assert is_restarted(done.returncode)
    assert f"on {busy}" in done.stderr
    assert "Traceback" not in done.stderr
    assert lines_after(UNIT, "StartLimitIntervalSec=") == ["0"]
    assert int(lines_after(UNIT, "RestartSec=")[0]) >= 1


@pytest.mark.parametrize(("memory", "restarted"), [("1MiB", True), ("1000TiB", False)])
def test_the_unit_restarts_after_a_shortage_of_memory_unless_it_can_never_fit(memory, restarted, socket_path):
    code = "from kvloom.core import host; host.available_memory = lambda: 0; from kvloom.cli.main import main; main()"
    flags = ["--listen", socket_path, "--http", "off", "--memory", memory]
    done = subprocess.run([sys.executable, "-c", code, "server", *flags], capture_output=True, text=True)
    assert "'memory' is" in done.stderr
    assert is_restarted(done.returncode) == restarted


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="it needs systemd-analyze")
def test_systemd_finds_nothing_wrong_with_the_unit(tmp_path):
    file = tmp_path / "kvloom.service"
    file.write_text(UNIT.replace("/opt/kvloom/bin/kvloom", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    assert done.returncode == 0
    assert "kvloom.service" not in done.stderr


def test_sigterm_ends_a_daemon_within_its_bound_though_a_tier_hangs(
    tmp_path, socket_path, start_python, open_cache, engine
):
    daemon = start_python(f"""
        from kvloom.cli.main import main
        from kvloom.daemon import server
        from kvloom.store.tiers.disk import DiskTier

        server.DRAIN_SECONDS = 1
        DiskTier.write = lambda *_, **__: (print("hangs"), time.sleep(600))
        sys.argv[1:] = "server --listen {socket_path} --http off --memory 8MiB --disk {tmp_path}".split()
        main()
    """)
    wait_until(lambda: is_listening(socket_path))
    engine.store(open_cache(address=socket_path, chunk_size=CHUNK), prompt(4 * CHUNK))
    assert daemon.stdout.readline().startswith("hangs")
    signal_time = time.monotonic()
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait(10) == 0
    assert time.monotonic() - signal_time >= 1
