"""Real processes of other users of the machine. Starting them takes root."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

OWNER, STRANGER = 61_001, 61_002


def as_user(uid):
    """The start of a command that runs as `uid`. It may read any file, as Python can lie in root's home."""
    if not _can_change_user():
        pytest.skip("needs root, with the right to pass on a capability, and setpriv")
    return _setpriv(uid)


def python_as(uid, code, *arguments):
    return [*as_user(uid), sys.executable, "-u", "-c", code, *map(str, arguments)]


def output_of(command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def directory_of(stack, uid, mode=0o755):
    """A new directory with a short path."""
    as_user(uid)
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    os.chown(path, uid, uid)
    path.chmod(mode)
    return path


_REQUESTS = """
import http.client, json, sys
answers = []
for method, path, body in json.loads(sys.argv[2]):
    connection = http.client.HTTPConnection(sys.argv[1], timeout=60)
    connection.request(method, path, body and json.dumps(body), json.loads(sys.argv[3]))
    reply = connection.getresponse()
    answers.append((reply.status, reply.read().decode()))
print(json.dumps(answers))
"""


def send_as(uid, endpoint, requests, headers=None):
    """The status and text of the answer to each (method, path, body)."""
    return json.loads(output_of(python_as(uid, _REQUESTS, endpoint, json.dumps(requests), json.dumps(headers or {}))))


def _setpriv(uid):
    capabilities = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *capabilities]


@functools.cache
def _can_change_user():
    return shutil.which("setpriv") and not subprocess.run([*_setpriv(OWNER), "true"], capture_output=True).returncode
