"""Runs `fuzz.replies` for each kind of server, in a process of its own, as that caps its memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import services


@pytest.mark.parametrize("server", ["daemon", "peer", "valkey"])
def test_a_bad_reply_is_taken_or_refused_within_the_caps_and_the_next_good_one_works(server, cleanup, tmp_path):
    url = "" if server == "daemon" else services.Valkey(cleanup, tmp_path).url
    command = [sys.executable, "-m", "fuzz.replies", server, url]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    assert json.loads(result.stdout).keys() == {"taken", "refused"}
