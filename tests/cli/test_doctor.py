"""What `kvloom doctor` finds in the environment, and what its trial daemon leaves behind."""

import json

import pytest

from kvloom.cli import doctor

from support import kvloom_command


@pytest.mark.parametrize(
    ("plugins", "loads_kvloom"), [(None, True), ("a,kvloom", True), ("a, kvloom", False), ("", False)]
)
def test_the_doctor_finds_a_list_of_vllms_plugins_that_leaves_kvloom_out(monkeypatch, tmp_path, plugins, loads_kvloom):
    (tmp_path / "vllm.py").touch()  # it only has to be installed
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    if plugins is not None:
        monkeypatch.setenv("VLLM_PLUGINS", plugins)
    findings = doctor.run_checks({"memory": "1MiB"})
    errors = [finding.check for finding in findings if finding.level == "error"]
    assert errors == ([] if loads_kvloom else ["vllm plugins"])


def test_a_healthy_trial_daemon_logs_nothing_and_leaves_no_record(own_redis, tmp_path):
    flags = ["--memory=8MiB", f"--remote={own_redis.url}", f"--disk={tmp_path}/disk", "--disk-size=8MiB"]
    result = kvloom_command("doctor", *flags)
    assert result.returncode == 0
    assert result.stderr == ""
    assert own_redis.call("KEYS", "*") == [b"kvloom:notes:clears"]  # the log of clears, which any daemon creates


def test_the_doctor_finds_a_trace_directory_that_the_daemon_would_refuse(tmp_path):
    def levels(name):
        settings = tmp_path / "settings.json"
        settings.write_text(json.dumps({"memory": "8MiB", "trace": str(tmp_path / name)}))
        done = kvloom_command("doctor", "--config", settings, "--json")
        return [finding["level"] for finding in json.loads(done.stdout)["findings"] if finding["check"] == "trace"]

    (tmp_path / "file").touch()
    assert (levels("folder"), levels("file")) == (["ok"], ["error"])
    assert not list((tmp_path / "folder").iterdir())
