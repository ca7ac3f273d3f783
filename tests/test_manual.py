"""Checks that the manual's links, settings, examples and commands are true."""

import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from kvloom.cli.main import app
from kvloom.config import SETTING_SPECS, Settings, load_settings
from kvloom.engines.vllm.startup.support import find_extra_config

from support import CHUNK, Api, Engine, hit, prompt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SETTINGS_PAGE = "docs/reference/settings.md"

# A row of a table of settings: the name, and the default.
SETTING_ROW = re.compile(r"(?m)^\| `([a-z_]+)` \| ([^|]+) \|")
# A link within the repository: the file, and the heading's anchor. Either may be empty.
LOCAL_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)")
# A line of shell. It continues past a line break within single quotes, or after a backslash.
SHELL_LINE = re.compile(r"(?m)^(?:'[^']*'|\\\n|#.*|[^'\n])+")
VARIABLE_ASSIGNMENT = re.compile(r"[A-Z_]+=")
ELLIPSIS = "…"  # in a command's output, for lines that the page leaves out


def read(page):
    return (ROOT / page).read_text()


def code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", read(page))


def first_command(line):
    """Return the words of a line of shell, without leading variables and without what follows a `|` or an `&`."""
    words = []
    for word in shlex.split(line.replace("\\\n", " "), comments=True):
        if word in ("|", "&", "&&"):
            break
        if words or not VARIABLE_ASSIGNMENT.match(word):
            words.append(word)
    return words


def commands(page, *programs):
    """Return the words of each command in the page's shell blocks that starts one of the programs."""
    lines = [line for block in code_blocks(page, "sh") for line in SHELL_LINE.findall(block)]
    return [words for words in map(first_command, lines) if words and words[0] in programs]


def commands_on_all_pages(program):
    """Return the arguments of each of the manual's commands that starts the program."""
    found = [words[1:] for page in PAGES for words in commands(page, program)]
    assert found
    return found


def shown_output(page, command):
    """Return the lines that the page shows as the command's output."""
    output = re.search(rf"(?s)```sh\n{re.escape(command)}\n```\n```\n(.*?)```", read(page))[1]
    return [line for line in output.splitlines() if line != ELLIPSIS]


def run_kvloom(arguments, folder):
    """Run a command that must succeed, and return the lines of its output."""
    environment = os.environ | {"COLUMNS": "200"}
    command = [sys.executable, "-m", "kvloom", *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return [line.rstrip() for line in result.stdout.splitlines()]


def anchors(page):
    """Return the anchor that GitHub gives each of the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", read(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def documented_defaults():
    return dict(SETTING_ROW.findall(read(SETTINGS_PAGE)))


def test_the_settings_page_lists_every_setting_and_no_other():
    assert documented_defaults().keys() == SETTING_SPECS.keys()


def test_the_settings_page_gives_the_true_defaults():
    documented = documented_defaults()
    for field in dataclasses.fields(Settings):
        if field.default is not None:
            value = documented[field.name].split("which is ")[-1].strip("`")
            assert SETTING_SPECS[field.name]["parse"](value) == field.default


def test_links_lead_to_a_page_and_a_heading():
    links = [(page, name, anchor) for page in PAGES for name, anchor in LOCAL_LINK.findall(read(page))]
    assert links
    broken = []
    for page, name, anchor in links:
        target = page.parent / (name or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {ROOT / name for name, _ in LOCAL_LINK.findall(read("README.md"))}
    assert set(PAGES) - linked == {ROOT / "README.md"}


@pytest.mark.parametrize(
    "page",
    [
        "docs/reference/cache.md",
        "docs/extending.md",
        pytest.param("README.md", marks=pytest.mark.hub),
        pytest.param("docs/reference/blend.md", marks=pytest.mark.hub),
    ],
)
def test_a_pages_example_prints_what_its_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = code_blocks(page, "python")[0]
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)


def test_every_kvloom_command_has_flags_that_exist():
    for name, *arguments in commands_on_all_pages("kvloom"):
        command = typer.main.get_command(app).commands[name]
        subcommands = getattr(command, "commands", {})
        if arguments and arguments[0] in subcommands:
            name, *arguments = arguments
            command = subcommands[name]
        command.make_context(name, arguments)


def test_every_vllm_command_has_settings_that_exist():
    for arguments in commands_on_all_pages("vllm"):
        config = json.loads(arguments[arguments.index("--kv-transfer-config") + 1])
        extra_config = find_extra_config(config["kv_connector"], config.get("kv_connector_extra_config", {}))
        assert extra_config is not None
        load_settings(extra_config)


def test_every_make_command_has_a_target_that_exists():
    for target, *_ in commands_on_all_pages("make"):
        assert f"\n{target}:" in read("Makefile")


@pytest.mark.parametrize("script", ["examples/hand_off_proxy.py", "examples/vllm_blend.py"])
def test_every_example_command_has_flags_that_exist(script):
    flags = {word for arguments in commands_on_all_pages(script) for word in arguments if word.startswith("--")}
    assert flags <= set(re.findall(r'add_argument\("(--[\w-]+)"', read(script)))


def needs_only_a_daemon(words):
    """Whether a command can run without a model or an engine, and ends by itself."""
    talks_to_an_engine = "--url" in words or any("/v1/" in word for word in words)
    return not talks_to_an_engine and "MODEL" not in words and "server" not in words


@pytest.mark.parametrize(
    "page",
    [
        "docs/guides/chat-and-agents.md",
        "docs/guides/misses.md",
        "docs/guides/sizing.md",
        "docs/reference/operations.md",
        "docs/reference/server.md",
        SETTINGS_PAGE,
    ],
)
def test_a_pages_commands_run_on_a_daemon_that_has_served_a_prompt(
    page, start_daemon, open_cache, tmp_path, monkeypatch
):
    api = Api()
    daemon = start_daemon("--disk", tmp_path / "kv", "--http", api.endpoint)
    cache = open_cache(address=daemon.address)
    served = prompt(4 * CHUNK)
    Engine().store(cache, served)
    hit(cache, served)
    cache.flush()

    for name in ("ids.json", "trace.jsonl"):
        (tmp_path / name).write_text(json.dumps(served.tokens))
    settings_file = code_blocks(SETTINGS_PAGE, "yaml")[0]
    (tmp_path / "cache.yaml").write_text(settings_file.replace("/var/cache", str(tmp_path)))
    if page != SETTINGS_PAGE:  # its file has a daemon's settings, which are an error beside an address
        monkeypatch.setenv("KVLOOM_ADDRESS", daemon.address)

    runnable = list(filter(needs_only_a_daemon, commands(page, "kvloom", "curl")))
    assert runnable
    for program, *arguments in runnable:
        if program == "kvloom":
            run_kvloom(arguments, tmp_path)
            continue
        Engine().store(cache, prompt(4 * CHUNK, salt="tenant A"))
        route = "/" + arguments[0].partition("/")[2]
        if "-d" in arguments:
            status, _ = api.send("POST", route, arguments[-1].replace("[1, 2, 3]", str(served.tokens)))
        else:
            status, _ = api.send("GET", route)
        assert status == 200


@pytest.mark.parametrize("flags", ["", " --engine-pool 24GiB --memory 8GiB --disk-size 8GiB --policy lru"])
def test_the_sizing_guide_shows_the_real_hit_rates(flags, tmp_path, monkeypatch):
    page = "docs/guides/sizing.md"
    command = f"kvloom simulate trace.jsonl --bytes-per-token 131072{flags}"
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-c", code_blocks(page, "python")[0]], check=True)
    assert set(shown_output(page, command)) <= set(run_kvloom(command.split()[1:], tmp_path))


def test_the_lmcache_guide_shows_the_real_settings(tmp_path):
    page = "docs/guides/from-lmcache.md"
    command = "kvloom config lmcache.yaml"
    (tmp_path / "lmcache.yaml").write_text(code_blocks(page, "yaml")[0])
    assert set(shown_output(page, command)) <= set(run_kvloom(command.split()[1:], tmp_path))


def test_the_guide_to_several_nodes_checks_a_remote_tier(own_redis, tmp_path):
    (doctor,) = [words for words in commands("docs/guides/several-nodes.md", "kvloom") if "doctor" in words]
    *arguments, url = doctor[1:]
    assert url == "redis://HOST:6379"
    findings = [line.split()[:2] for line in run_kvloom([*arguments, own_redis.fresh_url()], tmp_path)]
    assert ["ok", "remote"] in findings
