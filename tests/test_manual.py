"""The manual's links, settings, examples and commands."""

import dataclasses
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from kvloom.cli.main import app
from kvloom.config import FIELDS, Settings, load_settings
from kvloom.engines.vllm.support import find_extra_config

from support import CHUNK, Api, Engine, hit, prompt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SETTINGS = dict(re.findall(r"(?m)^\| `([a-z_]+)` \| ([^|]+) \|", (ROOT / "docs/reference/settings.md").read_text()))


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def commands(page, *programs):
    """The words of each command in the page's shell blocks that starts one of these programs."""
    found = []
    for block in blocks(page, "sh"):
        for line in re.findall(r"(?m)^(?:'[^']*'|\\\n|#.*|[^'\n])+", block):
            words = shlex.split(line.replace("\\\n", " "), comments=True)
            words = words[bool(words and re.match(r"[A-Z_]+=", words[0])) :]
            found += [words] * bool(words and words[0] in programs)
    return found


def test_the_settings_page_lists_every_setting_and_no_other():
    assert SETTINGS.keys() == FIELDS.keys()


def test_it_gives_their_true_defaults():
    for field in (field for field in dataclasses.fields(Settings) if field.default is not None):
        assert FIELDS[field.name]["parse"](SETTINGS[field.name].split("which is ")[-1].strip("`")) == field.default


def test_links_lead_to_a_page_and_a_heading():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text())]
    assert links
    for page, name, anchor in links:
        assert (target := page.parent / (name or page.name)).exists(), (page.name, name)
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
            page.name,
            anchor,
        )


@pytest.mark.parametrize(
    "page",
    [
        *("docs/reference/cache.md", "docs/extending.md"),
        *(pytest.param(page, marks=pytest.mark.hub) for page in ("README.md", "docs/reference/blend.md")),
    ],
)
def test_a_pages_example_prints_what_its_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(example := blocks(page, "python")[0], {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)


def test_every_command_has_flags_targets_and_settings_that_exist():
    found = [words for page in PAGES for words in commands(page, "kvloom", "vllm", "make")]
    assert {words[0] for words in found} == {"kvloom", "vllm", "make"}
    for program, *words in found:
        if program == "kvloom":
            typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
        elif program == "vllm":
            config = json.loads(words[words.index("--kv-transfer-config") + 1])
            extra_config = find_extra_config(config["kv_connector"], config.get("kv_connector_extra_config", {}))
            assert extra_config is not None
            load_settings(extra_config)
        else:
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", ["reference/server", "reference/operations", "guides/sizing", "reference/settings"])
def test_a_pages_commands_run(page, start_daemon, open_cache, tmp_path, monkeypatch):
    """All but those that need a model, on a daemon that has served a prompt."""
    daemon = start_daemon("--disk", tmp_path / "kv", "--http", (api := Api()).endpoint)
    cache, asked = open_cache(address=daemon.address), prompt(4 * CHUNK)
    Engine().store(cache, asked), hit(cache, asked), cache.flush()
    for name in ("ids.json", "trace.jsonl"):
        (tmp_path / name).write_text(json.dumps(asked.tokens))
    (tmp_path / "cache.yaml").write_text(
        blocks("docs/reference/settings.md", "yaml")[0].replace("/var/cache", str(tmp_path))
    )
    if page != "reference/settings":
        monkeypatch.setenv("KVLOOM_ADDRESS", daemon.address)
    found = [words for words in commands(f"docs/{page}.md", "kvloom", "curl") if not {"MODEL", "server"} & {*words}]
    assert found
    for program, *words in found:
        if program == "curl":
            body = words[-1].replace("[1, 2, 3]", str(asked.tokens)) if "-d" in words else None
            Engine().store(cache, prompt(4 * CHUNK, salt="tenant A"))
            assert api.send("POST" if body else "GET", "/" + words[0].partition("/")[2], body)[0] == 200
        else:
            words = [daemon.address if word.endswith(".sock") else word for word in words]
            subprocess.run([sys.executable, "-m", "kvloom", *words], cwd=tmp_path, check=True)
