import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("kind", ["settings", "traces", "records", "state"])
def test_a_bad_file_is_read_or_refused_with_a_short_reason_within_the_caps(kind, tmp_path):
    command = [sys.executable, "-m", "fuzz.files", kind, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert not done.returncode, (done.stderr[-3000:], (tmp_path / "input").read_bytes()[:1000])
    assert json.loads(done.stdout).keys() == {"taken", "refused"}
