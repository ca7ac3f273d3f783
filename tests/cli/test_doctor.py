"""The doctor's findings about the environment."""

import pytest

from kvloom.cli import doctor


@pytest.mark.parametrize(("plugins", "loads"), [(None, True), ("a,kvloom", True), ("a, kvloom", False), ("", False)])
def test_it_finds_a_list_of_vllms_plugins_that_leaves_kvloom_out(monkeypatch, tmp_path, plugins, loads):
    (tmp_path / "vllm.py").touch()  # it only has to be installed
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if plugins is not None:
        monkeypatch.setenv("VLLM_PLUGINS", plugins)
    errors = [one.check for one in doctor.examine({"memory": "1MiB"}) if one.level == "error"]
    assert errors == ([] if loads else ["vllm plugins"])
