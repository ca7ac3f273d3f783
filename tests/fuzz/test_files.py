"""Runs `fuzz.files` for each kind of file, in a process of its own, as that caps its memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("kind", ["settings", "traces", "records", "state"])
def test_a_bad_file_is_read_or_refused_with_a_short_reason_within_the_caps(kind, tmp_path):
    command = [sys.executable, "-m", "fuzz.files", kind, tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, (result.stderr[-3000:], (tmp_path / "input").read_bytes()[:1000])
    assert json.loads(result.stdout).keys() == {"taken", "refused"}
