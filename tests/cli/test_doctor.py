"""The doctor's findings about the environment."""

import pytest

from kvloom.cli import doctor


@pytest.mark.parametrize(("plugins", "loads"), [(None, True), ("a,kvloom", True), ("a, kvloom", False), ("", False)])
def test_the_doctor_finds_a_list_of_vllms_plugins_that_leaves_kvloom_out(monkeypatch, tmp_path, plugins, loads):
    (tmp_path / "vllm.py").touch()  # it only has to be installed
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if plugins is not None:
        monkeypatch.setenv("VLLM_PLUGINS", plugins)
    findings = doctor.run_checks({"memory": "1MiB"})
    errors = [finding.check for finding in findings if finding.level == "error"]
    assert errors == ([] if loads else ["vllm plugins"])
